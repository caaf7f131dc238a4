// Assembles the JSON report, and computes its summary metrics.

#include "planner/explain/Report.h"

#include "passes/Driver.h"
#include "planner/cost/LaunchCost.h"
#include "planner/cost/MemoryOverhead.h"

using namespace meshwright::program;

namespace meshwright::planner {
namespace {

struct RankUtilization {
  /// The time during which at least one kernel runs.
  double computeSeconds = 0;
  /// The time during which communication or a copy runs, but no kernel.
  double exposedCommunicationSeconds = 0;
  double flops = 0;
};

RankUtilization computeUtilization(const RankTimeline &timeline) {
  RankUtilization utilization;
  // The time, +1 for a start or -1 for an end, and whether it is a transfer.
  std::vector<std::tuple<double, int, bool>> events;
  for (const TimedLaunch &timed : timeline.launches) {
    Stream stream = timed.launch->stream;
    bool isTransfer = stream == Stream::Communication ||
                      std::holds_alternative<Copy>(timed.launch->call);
    if (stream == Stream::Host)
      continue;
    events.emplace_back(timed.startTime, 1, isTransfer);
    events.emplace_back(timed.endTime, -1, isTransfer);
    utilization.flops += countFlops(*timed.launch);
  }
  llvm::sort(events);
  int kernelCount = 0, transferCount = 0;
  double previousTime = 0;
  for (auto [time, delta, isTransfer] : events) {
    double elapsed = time - std::exchange(previousTime, time);
    if (kernelCount > 0)
      utilization.computeSeconds += elapsed;
    else if (transferCount > 0)
      utilization.exposedCommunicationSeconds += elapsed;
    (isTransfer ? transferCount : kernelCount) += delta;
  }
  return utilization;
}

void addSimulationResults(Json &report, const LoweredProgram &lowered,
                          const Cluster &cluster) {
  const Program &program = lowered.program;
  Simulation simulation = simulateStep(program, cluster);
  double stepSeconds = simulation.stepSeconds;
  Json rankClasses = Json::array(), collectives = Json::array();
  RankUtilization mean;
  // Maxima over ranks.
  int64_t arenaBytes = 0, hostBytes = 0, totalBytes = 0;
  for (auto [rankProgram, launches, buffers] :
       llvm::zip(program.rankPrograms, simulation.timelines, lowered.buffers)) {
    RankTimeline timeline{program, rankProgram, launches, stepSeconds};
    int64_t overheadBytes =
        estimateOverheadBytes(rankProgram, program, cluster);
    arenaBytes = std::max(arenaBytes, rankProgram.deviceArenaBytes);
    hostBytes = std::max(hostBytes, rankProgram.hostArenaBytes);
    totalBytes =
        std::max(totalBytes, rankProgram.deviceArenaBytes + overheadBytes);
    RankUtilization utilization = computeUtilization(timeline);
    for (auto metric : {&RankUtilization::computeSeconds,
                        &RankUtilization::exposedCommunicationSeconds,
                        &RankUtilization::flops})
      mean.*metric += utilization.*metric *
                      static_cast<double>(rankProgram.ranks.size()) /
                      program.rankCount;
    rankClasses.push_back({{"ranks", rankProgram.ranks},
                           {"arena_bytes", rankProgram.deviceArenaBytes},
                           {"overhead_bytes", overheadBytes},
                           {"memory", describeMemory(timeline, buffers)},
                           {"timeline", describeTimeline(timeline)}});
    for (Json &row : describeCollectives(timeline))
      collectives.push_back(std::move(row));
  }
  report.update(
      {{"step_ms", toMilliseconds(stepSeconds)},
       {"utilisation",
        roundToSignificantDigits(mean.computeSeconds / stepSeconds, 4)},
       {"exposed_communication",
        roundToSignificantDigits(mean.exposedCommunicationSeconds / stepSeconds,
                                 4)},
       {"tflops_per_rank",
        roundToSignificantDigits(mean.flops / stepSeconds / 1e12, 4)},
       {"arena_bytes", arenaBytes},
       {"host_bytes", hostBytes},
       {"total_bytes", totalBytes},
       {"memory_bytes", static_cast<int64_t>(cluster.memoryBytes)},
       {"fits", static_cast<double>(totalBytes) <= cluster.memoryBytes},
       {"rank_classes", std::move(rankClasses)},
       {"collectives", std::move(collectives)}});
}

} // namespace

Json buildReport(const CompileRequest &request, const Cluster &cluster) {
  std::unique_ptr<mlir::MLIRContext> context = createContext();
  TensorReport tensorReport;
  LoweredProgram lowered =
      lowerModel(*context, request, tensorReport.createObservers());
  Json report{{"model", request.model.name},
              {"strategy", request.strategy.name},
              {"cluster", cluster.name},
              {"device", request.device == Device::Cpu ? "cpu" : "cuda"},
              {"ranks", lowered.program.rankCount},
              {"micro_batches", lowered.program.microBatchCount},
              {"meshes", std::move(tensorReport.meshes)}};
  addSimulationResults(report, lowered, cluster);
  report["tensors"] = std::move(tensorReport.tensors);
  report["linear_layers"] = std::move(tensorReport.fp8Layers);
  report["experts"] = std::move(tensorReport.experts);
  // An all-gather is reported if its result reaches 16 MiB or 1/16 of the
  // arena.
  int64_t thresholdBytes =
      std::min<int64_t>(16 << 20, report["arena_bytes"].get<int64_t>() / 16);
  report["gathered"] = Json::array();
  for (Json &row : tensorReport.allGathers)
    if (row["local_bytes"] >= thresholdBytes)
      report["gathered"].push_back(std::move(row));
  return report;
}

} // namespace meshwright::planner
