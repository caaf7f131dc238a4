#include "planner/cost/Simulate.h"

#include "planner/cost/CommunicationCost.h"
#include "planner/cost/LaunchCost.h"
#include "program/LaunchList.h"

#include <algorithm>
#include <array>
#include <bit>
#include <deque>
#include <limits>
#include <map>
#include <unordered_map>
#include <utility>

using namespace meshwright::program;

namespace meshwright::planner {
namespace {

constexpr double kInfiniteTime = std::numeric_limits<double>::infinity();

/// Returns, for each launch of a step on `rank`, the indices of the launches
/// that it depends on.
std::vector<std::vector<int32_t>> getPredecessors(const Program &program,
                                                  int rank) {
  // Addresses are only compared, so the arenas need not be allocated.
  auto toPointer = [](uintptr_t address) {
    return std::bit_cast<std::byte *>(address);
  };
  program::LaunchList launches(program, rank,
                               {toPointer(1ULL << 60), toPointer(1ULL << 61)});
  return program::findPredecessors(
      launches.getSectionLaunches(program::Section::Step));
}

struct SimulatedRank {
  const RankProgram *rankProgram;
  /// A launch's `endTime` is `kInfiniteTime` until the launch is scheduled.
  std::vector<TimedLaunch> launches;
  std::vector<std::vector<int32_t>> predecessors;
  /// For each stream, the indices of its unscheduled launches.
  std::array<std::deque<int32_t>, kStreamCount> streamQueues;
  /// The `Rendezvous` index of each unscheduled communication launch.
  std::deque<size_t> rendezvousQueue;
  bool isWaitingForPeers = false;
  double gpuIdleTime = 0;
  /// The stream whose front launch becomes ready first, and its ready time.
  size_t nextStream = 0;
  double nextReadyTime = kInfiniteTime;

  void selectNextStream() {
    nextReadyTime = kInfiniteTime;
    for (size_t stream = 0; stream < kStreamCount; ++stream) {
      if (streamQueues[stream].empty() ||
          (isWaitingForPeers &&
           static_cast<Stream>(stream) == Stream::Communication))
        continue;
      double readyTime = 0;
      for (int32_t predecessor : predecessors[streamQueues[stream].front()])
        readyTime = std::max(readyTime, launches[predecessor].endTime);
      if (readyTime < nextReadyTime) {
        nextStream = stream;
        nextReadyTime = readyTime;
      }
    }
  }

  TimedLaunch &getFrontLaunch(Stream stream) {
    return launches[streamQueues[std::to_underlying(stream)].front()];
  }

  void scheduleFrontLaunch(Stream stream, double startTime, double seconds) {
    getFrontLaunch(stream).startTime = startTime;
    getFrontLaunch(stream).endTime = startTime + seconds;
    streamQueues[std::to_underlying(stream)].pop_front();
    selectNextStream();
  }
};

/// A collective or exchange, which starts when all of its ranks have arrived.
struct Rendezvous {
  size_t expectedRankCount = 0;
  std::vector<SimulatedRank *> arrivedRanks;
  double startTime = 0, seconds = 0;
};

class Simulator {
public:
  Simulator(const Program &program, const Cluster &cluster)
      : program(program), cluster(cluster) {
    for (const RankProgram &rankProgram : program.rankPrograms)
      addRank(rankProgram);
  }

  Simulation runStep() {
    while (scheduleNextLaunch() || releaseBlockedRendezvous()) {
    }
    Simulation simulation;
    for (SimulatedRank &rank : ranks) {
      for (const TimedLaunch &launch : rank.launches)
        simulation.stepSeconds =
            std::max(simulation.stepSeconds, launch.endTime);
      simulation.timelines.push_back(std::move(rank.launches));
    }
    return simulation;
  }

private:
  /// A channel ID, a micro-batch, and the number of earlier launches on the
  /// same rank with that channel ID and micro-batch.
  using RendezvousKey = std::tuple<int64_t, int32_t, int32_t>;

  void addRank(const RankProgram &rankProgram) {
    SimulatedRank &rank = ranks.emplace_back(SimulatedRank{
        &rankProgram, {}, getPredecessors(program, rankProgram.ranks.front())});
    std::map<std::pair<int64_t, int32_t>, int32_t> occurrenceCounts;
    for (const auto *section : {&rankProgram.gradients, &rankProgram.update})
      for (const Task &task : *section)
        for (const Launch &launch :
             rankProgram.fragments[task.fragmentIndex].launches) {
          rank.streamQueues[std::to_underlying(launch.stream)].push_back(
              static_cast<int32_t>(rank.launches.size()));
          rank.launches.push_back(
              {&launch, &task, kInfiniteTime, kInfiniteTime});
          if (launch.stream != Stream::Communication)
            continue;
          int64_t channelId = getChannelId(launch);
          rank.rendezvousQueue.push_back(registerParticipant(
              {channelId, task.microBatch,
               occurrenceCounts[{channelId, task.microBatch}]++}));
        }
    rank.selectNextStream();
  }

  /// Returns the index of the `Rendezvous` for `key`, creating it if needed.
  size_t registerParticipant(const RendezvousKey &key) {
    auto [entry, inserted] =
        rendezvousIndices.try_emplace(key, rendezvousList.size());
    if (inserted)
      rendezvousList.emplace_back();
    ++rendezvousList[entry->second].expectedRankCount;
    return entry->second;
  }

  double getCachedDuration(const TimedLaunch &timed,
                           const SimulatedRank &rank) {
    auto [entry, inserted] = durationCache.try_emplace(timed.launch);
    if (inserted)
      entry->second =
          estimateLaunchSeconds(*timed.launch, timed.task->microBatch,
                                *rank.rankProgram, program, cluster);
    return entry->second;
  }

  /// Schedules the launch with the earliest ready time on any rank. Returns
  /// false if no launch is ready.
  bool scheduleNextLaunch() {
    SimulatedRank &rank =
        *std::ranges::min_element(ranks, {}, &SimulatedRank::nextReadyTime);
    if (rank.nextReadyTime == kInfiniteTime)
      return false;
    auto stream = static_cast<Stream>(rank.nextStream);
    double startTime = rank.nextReadyTime + cluster.launchLatency;
    double seconds = getCachedDuration(rank.getFrontLaunch(stream), rank);
    if (stream == Stream::Communication) {
      joinRendezvous(rank, startTime, seconds);
      return true;
    }
    if (stream != Stream::Copy && stream != Stream::Host) {
      startTime = std::max(startTime, rank.gpuIdleTime);
      // The next kernel may overlap the tail of this kernel.
      rank.gpuIdleTime =
          startTime + std::max(0.0, seconds - cluster.launchLatency);
    }
    rank.scheduleFrontLaunch(stream, startTime, seconds);
    return true;
  }

  void joinRendezvous(SimulatedRank &rank, double arrivalTime, double seconds) {
    Rendezvous &rendezvous = rendezvousList[rank.rendezvousQueue.front()];
    rendezvous.arrivedRanks.push_back(&rank);
    rendezvous.startTime = std::max(rendezvous.startTime, arrivalTime);
    rendezvous.seconds = std::max(rendezvous.seconds, seconds);
    rank.isWaitingForPeers = true;
    rank.selectNextStream();
    if (rendezvous.arrivedRanks.size() == rendezvous.expectedRankCount)
      completeRendezvous(rendezvous);
  }

  static void completeRendezvous(Rendezvous &rendezvous) {
    for (SimulatedRank *rank : std::exchange(rendezvous.arrivedRanks, {})) {
      --rendezvous.expectedRankCount;
      rank->rendezvousQueue.pop_front();
      rank->isWaitingForPeers = false;
      rank->scheduleFrontLaunch(Stream::Communication, rendezvous.startTime,
                                rendezvous.seconds);
    }
  }

  /// Resolves a spurious deadlock. A rank that omits an empty message has
  /// different occurrence counts in its `RendezvousKey`s, so it can be matched
  /// with a rank that is not its peer. Returns false if no rank is blocked.
  bool releaseBlockedRendezvous() {
    auto blockedRank =
        std::ranges::find_if(ranks, &SimulatedRank::isWaitingForPeers);
    if (blockedRank == ranks.end())
      return false;
    completeRendezvous(rendezvousList[blockedRank->rendezvousQueue.front()]);
    return true;
  }

  const Program &program;
  const Cluster &cluster;
  std::vector<SimulatedRank> ranks;
  std::vector<Rendezvous> rendezvousList;
  std::map<RendezvousKey, size_t> rendezvousIndices;
  std::unordered_map<const Launch *, double> durationCache;
};

} // namespace

Simulation simulateStep(const Program &program, const Cluster &cluster) {
  return Simulator(program, cluster).runStep();
}

} // namespace meshwright::planner
