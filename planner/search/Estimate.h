// Estimates the step time and arena size of a candidate analytically, from a
// `Profile` and formulas for ZeRO and the pipeline schedules. This is much
// faster than compiling and simulating the candidate.

#ifndef MESHWRIGHT_PLANNER_SEARCH_ESTIMATE_H
#define MESHWRIGHT_PLANNER_SEARCH_ESTIMATE_H

#include "planner/search/Recompute.h"
#include "planner/search/SearchSpace.h"

namespace meshwright::planner {

struct Estimate {
  double stepSeconds = 0;
  /// Device arena size, maximum over ranks.
  double arenaBytes = 0;
  /// The part of the arena that recomputation cannot reduce: weights, optimizer
  /// state and accumulated gradients. Maximum over ranks.
  double stateBytes = 0;
  std::vector<RecomputeChoice> recomputeChoices;
};

/// A measurement, and the ratio of the candidate's micro-batch size to the
/// micro-batch size at which it was measured.
template <typename Measurement>
struct ScaledMeasurement {
  const Measurement *measurement = nullptr;
  double scale = 1;
};

class Estimator {
public:
  Estimator(const Model &model, const Cluster &cluster)
      : model(model), cluster(cluster) {}

  /// Returns an optimistic estimate that needs no profile.
  Estimate estimateLowerBound(const Candidate &candidate) const;

  /// Applies `recomputeCandidates`, if any, in order until every arena is at
  /// most `maxArenaBytes`, and returns the resulting estimate.
  Estimate estimateFromProfile(
      const Candidate &candidate, ScaledMeasurement<Profile> profile,
      ScaledMeasurement<RecomputeCandidates> recomputeCandidates,
      double maxArenaBytes);

private:
  struct StageAssignment {
    /// The stage of each section of each layer, in model order.
    std::vector<int32_t> stageBySection;
    /// The maximum number of elements that cross a stage boundary.
    double maxBoundaryElementCount = 0;
  };
  class PipelineModel;

  /// Predicts the result of pipeline partitioning, and caches it.
  const StageAssignment &getStageAssignment(const Candidate &candidate,
                                            const LayerStructure &structure);

  const Model &model;
  const Cluster &cluster;
  /// Keyed by the tensor-parallel plan, the stage count, the chunk count, and
  /// whether the schedule is V-shaped.
  std::map<std::tuple<const TensorParallelPlan *, int64_t, int64_t, bool>,
           StageAssignment>
      stageAssignments;
};

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_SEARCH_ESTIMATE_H
