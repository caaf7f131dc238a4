// Chooses the placements on the tensor-parallel axis from the ops' sharding
// rules. Each op selects a factor to shard and each value selects a layout;
// `PairwiseCostSolver` minimizes the compute and resharding time of the forward
// and backward passes.

#ifndef MESHWRIGHT_PLANNER_SEARCH_TENSORPARALLELPLAN_H
#define MESHWRIGHT_PLANNER_SEARCH_TENSORPARALLELPLAN_H

#include "planner/cost/CommunicationCost.h"
#include "planner/search/Model.h"

namespace meshwright::planner {

/// The "place" rules from which sharding completion infers all other layouts.
struct TensorParallelPlan {
  /// The tensor dimension that each mesh axis shards, or -1.
  struct ShardDims {
    int64_t dataParallel = -1, tensorParallel = -1;

    auto operator<=>(const ShardDims &) const = default;
  };

  /// Glob patterns for the values that get each pair of placements.
  std::map<ShardDims, std::vector<std::string>> patternsByShardDims;
  /// An optimistic time for one tensor-parallel group to process the full
  /// batch.
  double lowerBoundSeconds = 0;
};

/// Returns the fastest plan for a tensor-parallel group with `topology`, and a
/// plan that trades time for memory, each with and without rules for
/// activations; duplicates are omitted. `batchFraction` is the fraction of the
/// batch that one group processes.
std::vector<TensorParallelPlan> findTensorParallelPlans(const Model &model,
                                                        GroupTopology topology,
                                                        double batchFraction,
                                                        const Cluster &cluster);

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_SEARCH_TENSORPARALLELPLAN_H
