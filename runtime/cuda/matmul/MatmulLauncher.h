// Launches a rank's matmuls with cuBLASLt, each with its selected algorithm.

#ifndef MESHWRIGHT_RUNTIME_CUDA_MATMUL_MATMULLAUNCHER_H
#define MESHWRIGHT_RUNTIME_CUDA_MATMUL_MATMULLAUNCHER_H

#include "runtime/cuda/matmul/Tuner.h"

#include <map>

namespace meshwright::runtime::cuda {

class MatmulLauncher {
public:
  MatmulLauncher(const program::Program &program,
                 std::span<const ResolvedLaunch> actions);

  /// Returns one problem per shape, whose candidates are cuBLASLt's heuristic
  /// algorithms.
  std::vector<TuningProblem> getTuningProblems();

  int64_t getWorkspaceBytes(const ResolvedLaunch &action) const;
  void launch(const ResolvedLaunch &action, LaunchContext context) const;

private:
  struct MatmulPlan {
    MatmulProblem problem;
    size_t selectedIndex = 0;
  };

  Owned<cublasLtHandle_t, cublasLtDestroy> handle;
  /// Keyed by `MatmulProblem::getCacheKey`.
  std::map<std::string, MatmulPlan> plans;
  std::map<const ResolvedLaunch *, const MatmulPlan *> planByAction;
};

} // namespace meshwright::runtime::cuda

#endif // MESHWRIGHT_RUNTIME_CUDA_MATMUL_MATMULLAUNCHER_H
