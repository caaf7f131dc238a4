#include "tools/meshwright/PlanArguments.h"

#include "program/Validate.h"
#include "support/Format.h"

using meshwright::planner::Cluster;

namespace meshwright::tool {

PlanArguments::PlanArguments(Command &command)
    : modelArguments(command, "The model, in MLIR", "the cluster's device") {
  command.addInputPath(
      "--cluster", "C.json", clusterPath,
      "The cluster description (default: one host with 8 H100s)");
  command.addNumber("--gpus", "N", gpuCount,
                    "Override the cluster's GPU count");
  command.addNumber("--memory", "GIB", memoryGiB,
                    "Override the memory per GPU; 0 keeps the cluster's value");
}

Cluster PlanArguments::readCluster() const {
  Cluster cluster = clusterPath.empty()
                        ? Cluster::getDefault()
                        : Cluster::parse(readSource(clusterPath));
  cluster.device = modelArguments.getDevice().value_or(cluster.device);
  if (memoryGiB > planner::kMaxGiB)
    throwInputError(kNoLocation,
                    "--memory is in GiB and must be at most {:.0f}, but is {}",
                    planner::kMaxGiB, memoryGiB);
  if (memoryGiB > 0)
    cluster.memoryBytes = memoryGiB * planner::kGiB;
  if (!gpuCount)
    return cluster;
  if (*gpuCount < 1 || *gpuCount > program::kMaxRanks ||
      (*gpuCount > cluster.gpusPerHost && *gpuCount % cluster.gpusPerHost != 0))
    throwInputError(kNoLocation,
                    "--gpus is {}; expected 1 to gpus_per_host ({}), or a "
                    "multiple of it up to {}",
                    *gpuCount, cluster.gpusPerHost, program::kMaxRanks);
  cluster.gpusPerHost = std::min(cluster.gpusPerHost, *gpuCount);
  cluster.hostCount = *gpuCount / cluster.gpusPerHost;
  return cluster;
}

CompileRequest PlanArguments::readRequest(const Cluster &cluster) const {
  CompileRequest request = modelArguments.readRequest();
  request.device = cluster.device;
  return request;
}

} // namespace meshwright::tool
