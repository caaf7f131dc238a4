// Enumerates the candidates of the search: the combinations of a mesh, a
// tensor-parallel plan, a micro-batch count, a pipeline and a ZeRO stage.

#ifndef MESHWRIGHT_PLANNER_SEARCH_SEARCHSPACE_H
#define MESHWRIGHT_PLANNER_SEARCH_SEARCHSPACE_H

#include "passes/schedule/PipelineSchedules.h"
#include "planner/search/TensorParallelPlan.h"

#include <deque>

namespace meshwright::planner {

/// All settings of a plan except recomputation, which `Estimator` chooses.
struct Candidate {
  int64_t getDataParallelSize() const {
    return mesh->getAxisSize(mesh->dataAxis);
  }
  int64_t getTensorParallelSize() const {
    return mesh->getAxisSize(mesh->tensorAxis);
  }
  int64_t getRankCount() const {
    return stageCount * getDataParallelSize() * getTensorParallelSize();
  }

  const StageMesh *mesh = nullptr;
  const TensorParallelPlan *tensorParallelPlan = nullptr;
  int64_t stageCount = 1, chunkCount = 1, microBatchCount = 1, zeroStage = 0;
  ScheduleKind schedule = ScheduleKind::OneForwardOneBackward;
};

/// Which keys the user's strategy sets. The search does not vary them.
struct FixedSettings {
  bool zeroStage = false, microBatchCount = false, stageCount = false,
       schedule = false, recompute = false;
};

class SearchSpace {
public:
  /// `model` and `cluster` must outlive this object. Throws `InputError` if
  /// `userStrategy` leaves no candidate.
  SearchSpace(const Model &model, const Source &userStrategy,
              const Cluster &cluster);

  /// The candidates point into this object.
  const std::vector<Candidate> &getCandidates() const { return candidates; }
  const FixedSettings &getFixedSettings() const { return fixed; }

private:
  void addCandidatesForAllMeshes();
  void addCandidatesForFixedMesh();
  void addCandidatesForMesh(const StageMesh &mesh,
                            const std::deque<TensorParallelPlan> &plans,
                            ArrayRef<int64_t> stageCounts);
  void addCandidatesForSchedules(Candidate candidate);
  std::vector<int64_t> getStageCounts(int64_t ranksPerStage) const;
  std::vector<int64_t> getMicroBatchCounts(int64_t dataParallelSize) const;

  const Model &model;
  const Cluster &cluster;
  FixedSettings fixed;
  /// The number of possible stage boundaries, which limits stages x chunks.
  int64_t stageBoundaryCount = 0;
  std::deque<StageMesh> meshes;
  std::map<int64_t, std::deque<TensorParallelPlan>> plansByTensorParallelSize;
  std::vector<Candidate> candidates;
};

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_SEARCH_SEARCHSPACE_H
