// Builds the "collectives" and "timeline" entries of the report from the
// simulated launches of a rank.

#include "planner/cost/CommunicationCost.h"
#include "planner/cost/LaunchCost.h"
#include "planner/explain/Report.h"

#include "llvm/ADT/MapVector.h"

using namespace meshwright::program;
using llvm::StringRef;

namespace meshwright::planner {

LaunchPhases RankTimeline::getLaunchPhases() const {
  LaunchPhases phases;
  for (const Fragment &fragment : rankProgram.fragments) {
    StringRef phase = StringRef(fragment.name).split(' ').first;
    std::vector<StringRef> &fragmentPhases = phases.emplace_back();
    for (const Launch &launch : fragment.launches) {
      // Without a pipeline, the forward fragment also contains the backward
      // pass, which starts at the first gradient op.
      StringRef opName =
          StringRef(program.launchLabels[launch.labelIndex]).split(' ').first;
      if (phase == "forward" && opName.ends_with("_grad"))
        phase = "backward";
      fragmentPhases.push_back(phase);
    }
  }
  return phases;
}

static StringRef getPhase(const TimedLaunch &timed,
                          const RankProgram &rankProgram,
                          const LaunchPhases &phases) {
  int32_t fragment = timed.task->fragmentIndex;
  return phases[fragment]
               [timed.launch - rankProgram.fragments[fragment].launches.data()];
}

static const char *getCommunicationKind(const Launch &launch) {
  constexpr std::array kNames{"all_reduce", "all_gather", "reduce_scatter"};
  if (const auto *call = std::get_if<Collective>(&launch.call))
    return kNames[std::to_underlying(call->kind)];
  return llvm::all_of(launch.operands, std::mem_fn(&Operand::isRead)) ? "send"
         : llvm::none_of(launch.operands, std::mem_fn(&Operand::isRead))
             ? "recv"
             : "exchange";
}

/// Returns the process group of a collective, or the peers of an exchange.
static std::vector<int32_t>
getParticipatingRanks(const TimedLaunch &timed, const RankTimeline &timeline) {
  auto resolveForRank = [&](RankDependentInt value) {
    return static_cast<int32_t>(
        timeline.rankProgram.resolveValue(value, 0, timed.task->microBatch));
  };
  if (const auto *call = std::get_if<Collective>(&timed.launch->call))
    return timeline.program.processGroups[resolveForRank(call->groupIndex)];
  std::vector<int32_t> peers;
  for (RankDependentInt peer : std::get<Exchange>(timed.launch->call).peers)
    peers.push_back(resolveForRank(peer));
  llvm::sort(peers);
  peers.erase(llvm::unique(peers), peers.end());
  return peers;
}

/// Returns the scope and the source location in a launch label such as
/// "nn.linear h.0.mlp model.mlir:14:8". A missing component is empty.
static std::pair<StringRef, StringRef> parseLaunchLabel(StringRef label) {
  if (label.count(':') < 2)
    return {};
  StringRef remainder = label.substr(label.find(' ') + 1);
  StringRef scope = remainder.split(' ').first;
  if (scope.contains(':') || scope.contains('/'))
    scope = "";
  return {scope, remainder.substr(scope.size()).ltrim()};
}

Json describeCollectives(const RankTimeline &timeline) {
  // The first execution of each launch, and its number of executions per step.
  llvm::MapVector<const Launch *, std::pair<const TimedLaunch *, int64_t>>
      executions;
  for (const TimedLaunch &timed : timeline.launches)
    if (timed.launch->stream == Stream::Communication)
      ++executions.try_emplace(timed.launch, &timed, 0).first->second.second;
  LaunchPhases phases = timeline.getLaunchPhases();
  Json rows = Json::array();
  for (auto [timed, callCount] : llvm::make_second_range(executions)) {
    const Launch &launch = *timed->launch;
    auto [scope, location] =
        parseLaunchLabel(timeline.program.launchLabels[launch.labelIndex]);
    bool isBucket = std::holds_alternative<Collective>(launch.call) &&
                    getChannelId(launch) < 0;
    rows.push_back(
        {{"kind", getCommunicationKind(launch)},
         {"bytes", getTransferredBytes(launch)},
         {"rank", timeline.rankProgram.ranks.front()},
         {"group", getParticipatingRanks(*timed, timeline)},
         {"phase", getPhase(*timed, timeline.rankProgram, phases).str()},
         {"carries", isBucket && !location.empty() ? "bucket" : "tensor"},
         {"name", scope.str()},
         {"source", location.str()},
         {"calls", callCount},
         {"ms", roundToSignificantDigits(
                    (timed->endTime - timed->startTime) * 1e3, 4)}});
  }
  return rows;
}

Json describeTimeline(const RankTimeline &timeline) {
  // Intervals are merged across gaps narrower than a pixel of the chart.
  constexpr double kPixelsPerStep = 1500;
  double secondsPerPixel = timeline.stepSeconds / kPixelsPerStep;
  struct Interval {
    StringRef activity;
    int32_t microBatch;
    double startTime, endTime;
  };
  std::vector<TimedLaunch> launches = timeline.launches;
  std::ranges::stable_sort(launches, {}, &TimedLaunch::startTime);
  LaunchPhases phases = timeline.getLaunchPhases();
  std::vector<Interval> computeTrack, communicationTrack;
  for (const TimedLaunch &timed : launches) {
    bool isCommunication = timed.launch->stream == Stream::Communication;
    Interval interval =
        isCommunication
            ? Interval{"communication", 0, timed.startTime, timed.endTime}
            : Interval{getPhase(timed, timeline.rankProgram, phases),
                       timed.task->microBatch, timed.startTime, timed.endTime};
    std::vector<Interval> &track =
        isCommunication ? communicationTrack : computeTrack;
    bool extendsPrevious =
        !track.empty() &&
        interval.startTime - track.back().endTime < secondsPerPixel &&
        ((track.back().activity == interval.activity &&
          track.back().microBatch == interval.microBatch) ||
         (timed.launch->stream == Stream::SmallKernels &&
          interval.endTime - interval.startTime < secondsPerPixel));
    if (extendsPrevious)
      track.back().endTime = std::max(track.back().endTime, interval.endTime);
    else
      track.push_back(interval);
  }
  Json rows = Json::array();
  for (const Interval &interval :
       llvm::concat<const Interval>(computeTrack, communicationTrack))
    rows.push_back({{"what", interval.activity.str()},
                    {"micro_batch", interval.microBatch},
                    {"start_ms", toMilliseconds(interval.startTime)},
                    {"end_ms", toMilliseconds(interval.endTime)}});
  return rows;
}

} // namespace meshwright::planner
