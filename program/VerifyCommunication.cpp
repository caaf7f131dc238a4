#include "program/VerifyCommunication.h"

#include <algorithm>
#include <expected>
#include <format>
#include <utility>
#include <variant>
#include <vector>

namespace meshwright::program {
namespace {

using SimulationResult = std::expected<void, std::string>;

/// One execution of a collective or an exchange.
struct CommunicationEvent {
  const Launch *launch;
  int32_t microBatch;
};

/// The properties that must be equal in matching calls on different ranks.
struct CallSignature {
  int64_t channelId = 0;
  int32_t microBatch = 0;
  ElementType type = ElementType::F32;
  /// For a point-to-point message, both sizes are the message size.
  int64_t sourceBytes = 0, resultBytes = 0;
  /// Meaningful for collectives only.
  CollectiveKind kind = CollectiveKind::AllReduce;
  ReductionKind reduction = ReductionKind::Sum;

  bool operator==(const CallSignature &) const = default;
};

/// Describes the first property in which `left` and `right` differ.
std::string describeMismatch(const CallSignature &left,
                             const CallSignature &right) {
  std::string description;
  auto compareField = [&](std::string_view name, auto CallSignature::*field) {
    if (description.empty() && left.*field != right.*field)
      description = std::format("{} {} versus {}, expected equal values", name,
                                static_cast<int64_t>(left.*field),
                                static_cast<int64_t>(right.*field));
  };
  compareField("channel ID", &CallSignature::channelId);
  compareField("micro-batch", &CallSignature::microBatch);
  compareField("CollectiveKind", &CallSignature::kind);
  compareField("ReductionKind", &CallSignature::reduction);
  compareField("ElementType", &CallSignature::type);
  compareField("source byte count", &CallSignature::sourceBytes);
  compareField("result byte count", &CallSignature::resultBytes);
  return description;
}

/// The progress of one rank through its communication events.
struct SimulatedRank {
  /// Marks an entry of `pendingPeers` whose message has been matched.
  static constexpr int32_t kMatched = -1;

  const RankProgram *rankProgram = nullptr;
  /// The index of this rank in `rankProgram->ranks`.
  size_t rankIndex = 0;
  const std::vector<CommunicationEvent> *events = nullptr;
  /// The event that the rank is blocked in, or will start next.
  size_t eventIndex = 0;
  bool isBlocked = false;
  /// While the rank is blocked in an exchange: the peer of each message, or
  /// `kMatched`. Otherwise empty.
  std::vector<int32_t> pendingPeers;

  const CommunicationEvent &getEvent() const { return (*events)[eventIndex]; }
  const Launch &getLaunch() const { return *getEvent().launch; }

  int32_t resolveForEvent(RankDependentInt value) const {
    return static_cast<int32_t>(
        rankProgram->resolveValue(value, rankIndex, getEvent().microBatch));
  }

  /// Returns the index of the process group of the collective that the rank is
  /// blocked in, or -1 if it is not blocked in a collective.
  int32_t getBlockingGroup() const {
    const auto *call =
        isBlocked ? std::get_if<Collective>(&getLaunch().call) : nullptr;
    return call ? resolveForEvent(call->groupIndex) : -1;
  }

  bool isSend(size_t messageIndex) const {
    return getLaunch().operands[messageIndex].isRead;
  }

  CallSignature getCollectiveSignature() const {
    const Launch &launch = getLaunch();
    const auto &call = std::get<Collective>(launch.call);
    return {.channelId = call.channelId,
            .microBatch = getEvent().microBatch,
            .type = call.type,
            .sourceBytes = launch.operands[0].byteCount,
            .resultBytes = launch.operands[1].byteCount,
            .kind = call.kind,
            .reduction = call.reduction};
  }

  CallSignature getMessageSignature(size_t messageIndex) const {
    const auto &call = std::get<Exchange>(getLaunch().call);
    int64_t messageBytes = getLaunch().operands[messageIndex].byteCount;
    return {.channelId = call.channelId,
            .microBatch = getEvent().microBatch,
            .type = call.type,
            .sourceBytes = messageBytes,
            .resultBytes = messageBytes};
  }
};

std::vector<CommunicationEvent>
collectCommunicationEvents(const RankProgram &rankProgram,
                           const std::vector<Task> &tasks) {
  std::vector<CommunicationEvent> events;
  for (const Task &task : tasks)
    for (const Launch &launch :
         rankProgram.fragments[task.fragmentIndex].launches)
      if (std::holds_alternative<Collective>(launch.call) ||
          std::holds_alternative<Exchange>(launch.call))
        events.push_back({&launch, task.microBatch});
  return events;
}

/// Simulates the communication of all ranks in one section. A rank blocks in
/// each event until all of its peers have started the matching events. All
/// communication of a rank is on one stream, so the outcome does not depend on
/// the order in which ranks are advanced.
class CommunicationSimulator {
public:
  /// `sectionIndex` is an index into `RankProgram::getSections()`.
  CommunicationSimulator(const Program &program, size_t sectionIndex)
      : program(program), ranks(program.rankCount),
        arrivalCounts(program.processGroups.size()),
        eventsByRankProgram(program.rankPrograms.size()) {
    for (size_t index = 0; index < program.rankPrograms.size(); ++index) {
      const RankProgram &rankProgram = program.rankPrograms[index];
      eventsByRankProgram[index] = collectCommunicationEvents(
          rankProgram, *rankProgram.getSections()[sectionIndex]);
      for (size_t rankIndex = 0; rankIndex < rankProgram.ranks.size();
           ++rankIndex) {
        int32_t rank = rankProgram.ranks[rankIndex];
        ranks[rank] = {&rankProgram, rankIndex, &eventsByRankProgram[index]};
        runnableRanks.push_back(rank);
      }
    }
  }

  /// Advances the ranks until each has finished or is blocked.
  SimulationResult runToCompletion() {
    while (!runnableRanks.empty()) {
      int32_t rank = runnableRanks.back();
      runnableRanks.pop_back();
      if (ranks[rank].eventIndex == ranks[rank].events->size())
        continue;
      if (SimulationResult result = startEvent(rank); !result)
        return result;
    }
    auto blocked = std::ranges::find_if(ranks, &SimulatedRank::isBlocked);
    if (blocked == ranks.end())
      return {};
    return std::unexpected(
        describeDeadlock(static_cast<int32_t>(blocked - ranks.begin())));
  }

private:
  SimulationResult startEvent(int32_t rank) {
    ranks[rank].isBlocked = true;
    const Call &call = ranks[rank].getLaunch().call;
    if (const auto *collective = std::get_if<Collective>(&call))
      return startCollective(
          rank, ranks[rank].resolveForEvent(collective->groupIndex));
    return startExchange(rank, std::get<Exchange>(call));
  }

  void completeEvent(int32_t rank) {
    ranks[rank].isBlocked = false;
    ++ranks[rank].eventIndex;
    runnableRanks.push_back(rank);
  }

  /// Completes the collective on all members if `rank` is the last to arrive.
  SimulationResult startCollective(int32_t rank, int32_t groupIndex) {
    const std::vector<int32_t> &members = program.processGroups[groupIndex];
    if (++arrivalCounts[groupIndex] < members.size())
      return {};
    arrivalCounts[groupIndex] = 0;
    CallSignature signature = ranks[rank].getCollectiveSignature();
    for (int32_t member : members) {
      // The arrival count is complete, so if a member is missing, a rank from
      // outside the group has called the collective.
      if (ranks[member].getBlockingGroup() != groupIndex)
        return std::unexpected(std::format(
            "{} calls a collective of process group {} without rank {}, "
            "expected exactly the ranks {}",
            describeEvent(rank), groupIndex, member, members));
      CallSignature memberSignature = ranks[member].getCollectiveSignature();
      if (memberSignature != signature)
        return createMismatchError(rank, signature, member, memberSignature);
    }
    for (int32_t member : members)
      completeEvent(member);
    return {};
  }

  /// Matches each message of `call` with a pending message of its peer.
  SimulationResult startExchange(int32_t rank, const Exchange &call) {
    SimulatedRank &state = ranks[rank];
    for (RankDependentInt peer : call.peers)
      state.pendingPeers.push_back(state.resolveForEvent(peer));
    for (size_t index = 0; index < state.pendingPeers.size(); ++index) {
      int32_t peer = state.pendingPeers[index];
      if (peer == rank)
        continue; // A message to the rank itself never completes.
      SimulatedRank &peerState = ranks[peer];
      for (size_t peerIndex = 0; peerIndex < peerState.pendingPeers.size();
           ++peerIndex) {
        if (peerState.pendingPeers[peerIndex] != rank ||
            peerState.isSend(peerIndex) == state.isSend(index))
          continue;
        CallSignature signature = state.getMessageSignature(index);
        CallSignature peerSignature = peerState.getMessageSignature(peerIndex);
        if (peerSignature != signature)
          return createMismatchError(rank, signature, peer, peerSignature);
        state.pendingPeers[index] = SimulatedRank::kMatched;
        peerState.pendingPeers[peerIndex] = SimulatedRank::kMatched;
        completeExchangeIfMatched(peer);
        break;
      }
    }
    completeExchangeIfMatched(rank);
    return {};
  }

  void completeExchangeIfMatched(int32_t rank) {
    std::vector<int32_t> &pendingPeers = ranks[rank].pendingPeers;
    if (std::ranges::any_of(pendingPeers, [](int32_t peer) {
          return peer != SimulatedRank::kMatched;
        }))
      return;
    pendingPeers.clear();
    completeEvent(rank);
  }

  /// Returns one of the ranks that the blocked `rank` waits for.
  int32_t findAwaitedRank(int32_t rank) const {
    int32_t groupIndex = ranks[rank].getBlockingGroup();
    if (groupIndex < 0)
      return std::ranges::max(ranks[rank].pendingPeers);
    return *std::ranges::find_if(
        program.processGroups[groupIndex], [&](int32_t member) {
          return ranks[member].getBlockingGroup() != groupIndex;
        });
  }

  std::string describeEvent(int32_t rank) const {
    const CommunicationEvent &event = ranks[rank].getEvent();
    std::string description = std::format(
        "rank {} in {}", rank, program.launchLabels[event.launch->labelIndex]);
    if (program.microBatchCount > 1)
      description += std::format(" of micro-batch {}", event.microBatch);
    return description;
  }

  std::unexpected<std::string>
  createMismatchError(int32_t rank, const CallSignature &signature,
                      int32_t peer, const CallSignature &peerSignature) const {
    return std::unexpected(std::format(
        "{} does not match {}: {}", describeEvent(rank), describeEvent(peer),
        describeMismatch(signature, peerSignature)));
  }

  /// Describes the wait-for chain from the blocked `rank`. The chain ends in a
  /// cycle, or at a rank that has finished the section.
  std::string describeDeadlock(int32_t rank) const {
    std::string chain;
    std::vector<bool> visited(ranks.size());
    for (; ranks[rank].isBlocked && !visited[rank];
         rank = findAwaitedRank(rank)) {
      visited[rank] = true;
      chain += std::format("{} waits for\n  ", describeEvent(rank));
    }
    return std::format("{}rank {}{}", chain, rank,
                       visited[rank] ? "" : ", which has finished");
  }

  const Program &program;
  std::vector<SimulatedRank> ranks;
  /// For each process group, the number of ranks blocked in its collective.
  std::vector<size_t> arrivalCounts;
  std::vector<std::vector<CommunicationEvent>> eventsByRankProgram;
  /// The worklist of ranks that are not blocked.
  std::vector<int32_t> runnableRanks;
};

} // namespace

SimulationResult verifyCommunication(const Program &program) {
  for (size_t index = 0; index < RankProgram::kTaskListCount; ++index)
    if (SimulationResult result =
            CommunicationSimulator(program, index).runToCompletion();
        !result)
      return result;
  return {};
}

} // namespace meshwright::program
