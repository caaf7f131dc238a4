// Implements `meshwright plan`: searches for the strategy with the shortest
// simulated step that fits in device memory. This header needs neither MLIR nor
// LLVM.

#ifndef MESHWRIGHT_PLANNER_SEARCH_SEARCH_H
#define MESHWRIGHT_PLANNER_SEARCH_SEARCH_H

#include "planner/cost/Cluster.h"

#include <vector>

namespace meshwright::planner {

/// A strategy that has been compiled and simulated.
struct Plan {
  /// The contents of a strategy file.
  std::string strategy;
  int64_t rankCount = 1;
  double stepSeconds = 0;
  /// Device arena size, maximum over ranks.
  int64_t arenaBytes = 0;
  /// Arena plus library workspaces, input queue, CUDA and NCCL overhead;
  /// maximum over ranks.
  int64_t totalBytes = 0;

  bool fitsInMemory(const Cluster &cluster) const {
    return static_cast<double>(totalBytes) <= cluster.memoryBytes;
  }
};

struct SearchResult {
  /// The fastest plan that fits or, if none fits, the plan with the lowest
  /// `totalBytes`.
  Plan bestPlan;
  int64_t candidateCount = 0, profileCount = 0, compilationCount = 0;
};

/// Preserves every setting in `request.strategy`. `effort` scales the number of
/// plans that are compiled. Deterministic. Throws `InputError`.
SearchResult searchPlans(const CompileRequest &request, const Cluster &cluster,
                         double effort = 1);

/// Returns descriptions of changes under which `searchPlans` finds a plan that
/// fits. `smallestPlan` is the `bestPlan` of the failed search.
std::vector<std::string> suggestMemoryFixes(const CompileRequest &request,
                                            const Cluster &cluster,
                                            const Plan &smallestPlan);

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_SEARCH_SEARCH_H
