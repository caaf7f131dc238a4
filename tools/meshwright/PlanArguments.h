// The arguments that `plan` and `explain` share.

#ifndef MESHWRIGHT_TOOLS_MESHWRIGHT_PLANARGUMENTS_H
#define MESHWRIGHT_TOOLS_MESHWRIGHT_PLANARGUMENTS_H

#include "planner/cost/Cluster.h"
#include "tools/meshwright/ModelArguments.h"

namespace meshwright::tool {

/// MODEL, --strategy, --cluster, and the flags that override the cluster file:
/// --device, --gpus and --memory.
class PlanArguments {
public:
  explicit PlanArguments(Command &command);

  planner::Cluster readCluster() const;
  /// Returns a request that targets `cluster.device`.
  CompileRequest readRequest(const planner::Cluster &cluster) const;

private:
  ModelArguments modelArguments;
  Path clusterPath;
  std::optional<int64_t> gpuCount;
  double memoryGiB = 0;
};

} // namespace meshwright::tool

#endif // MESHWRIGHT_TOOLS_MESHWRIGHT_PLANARGUMENTS_H
