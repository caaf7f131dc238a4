// Selects the fastest candidate of each tuning problem by timing, and caches
// the selection on disk.

#ifndef MESHWRIGHT_RUNTIME_CUDA_MATMUL_TUNER_H
#define MESHWRIGHT_RUNTIME_CUDA_MATMUL_TUNER_H

#include "runtime/core/Backend.h"
#include "runtime/cuda/matmul/MatmulProblem.h"

namespace meshwright::runtime::cuda {

struct TuningProblem {
  /// Equal for problems that perform the same computation.
  std::string key;
  /// Candidate 0 is the heuristic default.
  size_t candidateCount;
  /// Timing overwrites the operands of these actions, except live state.
  std::span<const ResolvedLaunch> actions;
  std::function<void(size_t candidate, LaunchContext)> launch;
  size_t &selectedIndex;
};

/// Times the candidates of each of `problems` and sets its `selectedIndex`.
/// Collective: ranks with the same `key` select the same candidate. Keeps the
/// default candidate if `program.deterministic`, if ranks share `gpu`, or if
/// tuning is disabled in `options`. Does not modify `liveState`.
void autotune(std::span<const TuningProblem> problems,
              const program::Program &program, const Gpu &gpu,
              Transport &transport, const ExecutorOptions &options,
              Bytes liveState);

} // namespace meshwright::runtime::cuda

#endif // MESHWRIGHT_RUNTIME_CUDA_MATMUL_TUNER_H
