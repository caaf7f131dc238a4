#include "program/LaunchList.h"

#include "program/ValidationContext.h"
#include "support/Format.h"

#include <algorithm>
#include <format>
#include <utility>

namespace meshwright::program {
namespace {

ResolvedLaunch resolveLaunch(const Launch &launch, const Task &task,
                             const RankProgramView &view,
                             ArenaBaseAddresses arenas) {
  ResolvedLaunch resolved{&launch, {}, {}};
  resolved.operandAddresses.reserve(launch.operands.size());
  for (const Operand &operand : launch.operands) {
    int64_t offset =
        view.resolveValue(operand.offset, task.microBatch) +
        (operand.frameIndex < 0 ? 0 : task.frameOffsets[operand.frameIndex]);
    resolved.operandAddresses.push_back(
        arenas[std::to_underlying(operand.space)] + offset);
  }
  for (RankDependentInt argument : getIntegerArguments(launch.call))
    resolved.integerArguments.push_back(
        view.resolveValue(argument, task.microBatch));
  return resolved;
}

void validateCollectiveOnRank(const ValidationContext &context,
                              const ResolvedLaunch &collective,
                              const std::vector<int32_t> &group, int rank) {
  context.require(std::ranges::contains(group, rank),
                  "process group {} has ranks {}, expected it to include the "
                  "calling rank {}",
                  collective.integerArguments[0], group, rank);
  CollectiveKind kind = collective.getCallAs<Collective>()->kind;
  int64_t sourceChunkCount =
      kind == CollectiveKind::ReduceScatter ? std::ssize(group) : 1;
  int64_t resultChunkCount =
      kind == CollectiveKind::AllGather ? std::ssize(group) : 1;
  int64_t sourceBytes = collective.getOperandByteCount(0),
          resultBytes = collective.getOperandByteCount(1);
  context.require(
      sourceBytes % sourceChunkCount == 0 &&
          resultBytes % resultChunkCount == 0 &&
          sourceBytes / sourceChunkCount == resultBytes / resultChunkCount,
      "the source has {} bytes and the result {} on rank {}, "
      "expected a ratio of {}:{}",
      sourceBytes, resultBytes, rank, sourceChunkCount, resultChunkCount);
}

void validateExchangeOnRank(const ValidationContext &context,
                            const ResolvedLaunch &exchange, int rank) {
  const std::vector<int64_t> &peers = exchange.integerArguments;
  context.require(!std::ranges::contains(peers, rank),
                  "the peers of rank {} are {}, expected only other ranks",
                  rank, peers);
  std::vector<std::pair<int64_t, bool>> peerDirections;
  for (size_t i = 0; i < peers.size(); ++i)
    peerDirections.emplace_back(peers[i], exchange.launch->operands[i].isRead);
  std::ranges::sort(peerDirections);
  auto duplicate = std::ranges::adjacent_find(peerDirections);
  if (duplicate != peerDirections.end())
    context.throwError("rank {} has {} {} rank {}, expected at most 1", rank,
                       std::ranges::count(peerDirections, *duplicate),
                       duplicate->second ? "sends to" : "receives from",
                       duplicate->first);
}

/// Checks the invariants that depend on `rank`. `validateProgram` omits them,
/// because checking all ranks would take O(rank count * launch count) time.
void validateOnRank(const ResolvedLaunch &resolved, const Program &program,
                    int rank) {
  std::string_view label = program.launchLabels[resolved.launch->labelIndex];
  if (resolved.getCallAs<Collective>())
    validateCollectiveOnRank(
        {kNoLocation, "collective launch", label}, resolved,
        program.processGroups[resolved.integerArguments[0]], rank);
  else if (resolved.getCallAs<Exchange>())
    validateExchangeOnRank({kNoLocation, "exchange launch", label}, resolved,
                           rank);
}

} // namespace

RankProgramView::RankProgramView(const Program &program, int rank) {
  for (const RankProgram &candidate : program.rankPrograms) {
    auto rankIterator = std::ranges::find(candidate.ranks, rank);
    if (rankIterator != candidate.ranks.end()) {
      rankProgram = &candidate;
      rankIndex = rankIterator - candidate.ranks.begin();
      return;
    }
  }
  throw RunError(std::format("the program has no rank {}; expected 0 to {}",
                             rank, program.rankCount - 1));
}

LaunchList::LaunchList(const Program &program, int rank,
                       ArenaBaseAddresses arenas) {
  RankProgramView view(program, rank);
  const RankProgram &rankProgram = *view.rankProgram;
  for (const std::vector<Task> *section : rankProgram.getSections()) {
    for (const Task &task : *section) {
      for (const Launch &launch :
           rankProgram.fragments[task.fragmentIndex].launches) {
        launches.push_back(resolveLaunch(launch, task, view, arenas));
        validateOnRank(launches.back(), program, rank);
      }
    }
    sectionOffsets.push_back(launches.size());
  }
}

std::span<const ResolvedLaunch>
LaunchList::getSectionLaunches(Section section) const {
  if (section == Section::Step)
    return getAllLaunches().subspan(
        sectionOffsets[std::to_underlying(Section::Gradients)]);
  size_t index = std::to_underlying(section);
  return getAllLaunches().subspan(
      sectionOffsets[index], sectionOffsets[index + 1] - sectionOffsets[index]);
}

} // namespace meshwright::program
