#include "tools/meshwright/measure/Calibration.h"

#include "planner/Units.h"
#include "planner/cost/Simulate.h"
#include "runtime/Train.h"
#include "support/Parallel.h"
#include "support/Posix.h"
#include "tools/meshwright/measure/Microbenchmarks.h"
#include "tools/meshwright/measure/VisibleGpus.h"

#include <cmath>
#include <format>
#include <unistd.h>

using meshwright::planner::Cluster;
using meshwright::program::Device;

namespace meshwright::tool {
namespace {

struct BenchmarkResult {
  Microbenchmark benchmark;
  program::Program program;
  double stepSeconds = 0;
  /// The memory in use on the first GPU beyond the runtime's own allocations.
  double untrackedBytes = 0;

  /// Returns the relative error of the simulated step time on `cluster`.
  double computeSimulationError(const Cluster &cluster) const {
    return planner::simulateStep(program, cluster).stepSeconds / stepSeconds -
           1;
  }
};

void setGpuProperties(Cluster &cluster) {
  VisibleGpus gpus = queryVisibleGpus();
  cluster.name = std::format("{} {} on one host", gpus.count, +gpus.name);
  cluster.gpusPerHost = gpus.count;
  cluster.computeCapability =
      gpus.computeCapabilityMajor + gpus.computeCapabilityMinor / 10.0;
  cluster.memoryBytes = static_cast<double>(gpus.memoryBytes);
  cluster.smCount = gpus.smCount;
}

/// Models the host as one rank that uses all cores.
void setCpuProperties(Cluster &cluster) {
  cluster.name =
      std::format("one CPU rank with {} cores", getAvailableCoreCount());
  cluster.gpusPerHost = 1;
  cluster.smCount = 1;
  cluster.cacheBytes = cluster.computeCapability = 0;
  cluster.memoryBytes =
      static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
}

BenchmarkResult runBenchmark(const Microbenchmark &benchmark,
                             const Cluster &cluster) {
  // Long enough for the GPU's clock frequency to stabilize.
  constexpr double kMinSeconds = 1;
  BenchmarkResult result{benchmark,
                         compile({{"microbenchmark", benchmark.model},
                                  {"microbenchmark", benchmark.strategy},
                                  cluster.device})};
  ProcessShared<std::atomic<bool>> shouldStop;
  ProcessShared<double> freeBytes;
  runtime::TrainOptions options;
  options.steps = 1 << 20;
  options.stop = &*shouldStop;
  options.onStep = [&, elapsedSeconds =
                           0.0](const runtime::Progress &progress) mutable {
    if (cluster.device == Device::Cuda && progress.step == 2)
      *freeBytes = static_cast<double>(queryFreeGpuBytes());
    elapsedSeconds += progress.step > 1 ? progress.stepSeconds : 0;
    *shouldStop = elapsedSeconds > kMinSeconds && progress.step > 4;
  };
  runtime::TrainSummary summary = runtime::train(result.program, options);
  result.stepSeconds = summary.medianStepSeconds;
  if (cluster.device == Device::Cuda)
    result.untrackedBytes = cluster.memoryBytes - *freeBytes -
                            static_cast<double>(summary.peakBytes);
  return result;
}

/// Attributes the untracked memory of single-rank runs to the driver, and the
/// additional memory of multi-rank runs to an NCCL communicator.
void setMemoryOverheads(Cluster &cluster,
                        const std::vector<BenchmarkResult> &results) {
  constexpr const char *kProvenance =
      "Measured: the memory in use beyond peak_bytes";
  double singleRankBytes = 0, multiRankBytes = 0;
  for (const BenchmarkResult &result : results) {
    double &maxBytes =
        result.program.rankCount == 1 ? singleRankBytes : multiRankBytes;
    maxBytes = std::max(maxBytes, result.untrackedBytes);
  }
  cluster.driverBytes = singleRankBytes;
  cluster.setProvenance(&Cluster::driverBytes, kProvenance);
  if (multiRankBytes > singleRankBytes) {
    cluster.communicatorBytes = multiRankBytes - singleRankBytes;
    cluster.setProvenance(&Cluster::communicatorBytes, kProvenance);
  }
}

/// Bisects one parameter at a time on a logarithmic scale. The parameters are
/// nearly independent, so a few sweeps converge.
void fitParameters(Cluster &cluster,
                   const std::vector<BenchmarkResult> &results) {
  constexpr int kSweepCount = 6, kBisectionCount = 16;
  // The search range of each parameter, relative to the default cluster.
  constexpr double kMaxSpeedup = 30, kMaxSlowdown = 1e6;
  const Cluster baseline = cluster;
  for (int sweep = 0; sweep < kSweepCount; ++sweep)
    for (const BenchmarkResult &result : results) {
      double Cluster::*parameter = result.benchmark.parameter;
      bool isLatency = parameter == &Cluster::launchLatency ||
                       parameter == &Cluster::linkLatency;
      double lowerBound = 1 / kMaxSpeedup, upperBound = kMaxSlowdown;
      for (int iteration = 0; iteration < kBisectionCount; ++iteration) {
        double slowdown = std::sqrt(lowerBound * upperBound);
        cluster.*parameter =
            baseline.*parameter * (isLatency ? slowdown : 1 / slowdown);
        (result.computeSimulationError(cluster) > 0 ? upperBound : lowerBound) =
            slowdown;
      }
    }
}

} // namespace

Cluster
calibrateCluster(Device device,
                 const std::function<void(const std::string &)> &printLine) {
  constexpr double kMaxFitError = 0.05;
  Cluster cluster = Cluster::getDefault();
  cluster.device = device;
  for (auto &[key, description] : cluster.provenance)
    description = "Not measured";
  if (device == Device::Cuda) {
    setGpuProperties(cluster);
    printLine(std::format("{}: {} SMs, compute capability {:.1f}, {:.1f} GiB",
                          cluster.name, cluster.smCount,
                          cluster.computeCapability,
                          cluster.memoryBytes / planner::kGiB));
  } else {
    setCpuProperties(cluster);
  }
  for (auto parameter :
       {&Cluster::memoryBytes, &Cluster::computeCapability, &Cluster::smCount})
    cluster.setProvenance(parameter, "Reported by the system");

  std::vector<BenchmarkResult> results;
  for (const Microbenchmark &benchmark :
       createMicrobenchmarks(device, cluster.gpusPerHost)) {
    results.push_back(runBenchmark(benchmark, cluster));
    printLine(std::format("{}: {} per step", benchmark.description,
                          planner::formatSeconds(results.back().stepSeconds)));
    cluster.setProvenance(benchmark.parameter,
                          "Measured with " + benchmark.description);
  }
  setMemoryOverheads(cluster, results);
  fitParameters(cluster, results);
  for (const BenchmarkResult &result : results)
    if (double error = result.computeSimulationError(cluster);
        std::abs(error) > kMaxFitError) {
      printLine(
          std::format("warning: after fitting, the simulated time of {} has an "
                      "error of {:+.0f}%; check that the machine is idle",
                      result.benchmark.description, 100 * error));
      cluster.setProvenance(result.benchmark.parameter,
                            "Unreliable: the measured times are inconsistent");
    }
  return cluster;
}

} // namespace meshwright::tool
