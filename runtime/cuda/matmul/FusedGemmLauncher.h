// Replaces a matmul and the kernel after it with one GEMM that has a fused
// epilogue, where that is faster.

#ifndef MESHWRIGHT_RUNTIME_CUDA_MATMUL_FUSEDGEMMLAUNCHER_H
#define MESHWRIGHT_RUNTIME_CUDA_MATMUL_FUSEDGEMMLAUNCHER_H

#include "runtime/cuda/DeviceKernels.h"
#include "runtime/cuda/matmul/MatmulLauncher.h"

namespace meshwright::runtime::cuda {

class FusedGemmLauncher {
public:
  FusedGemmLauncher(const program::Program &program,
                    std::span<const ResolvedLaunch> actions,
                    const DeviceKernels &kernels,
                    const MatmulLauncher &matmuls);

  /// Returns one fused-versus-unfused problem per plan. Tune `matmuls` first,
  /// since the unfused variant uses its algorithms.
  std::vector<TuningProblem> getTuningProblems();

  /// Returns whether `action` is the matmul or the kernel of a pair that runs
  /// fused, and so must be passed to `launch`.
  bool isFused(const ResolvedLaunch &action) const;
  /// Launches the fused GEMM for the kernel of a pair, and nothing for its
  /// matmul.
  void launch(const ResolvedLaunch &action, CUstream stream) const;
  /// Returns whether `action` is a kernel that also computes the preceding
  /// matmul.
  bool absorbsMatmul(const ResolvedLaunch &action) const {
    return action.getCallAs<program::KernelCall>() && isFused(action);
  }

private:
  enum Variant : uint8_t { Fused, Unfused };
  struct FusionPlan {
    /// The matmul and the kernel.
    std::span<const ResolvedLaunch> example;
    CUlaunchConfig launchConfig{};
    size_t variant = Fused;
  };

  const program::FusedGemmKernel &
  getFusedKernelCode(const ResolvedLaunch &kernel) const;
  CUlaunchConfig chooseLaunchConfig(const ResolvedLaunch &kernel) const;
  void launchFused(std::span<const ResolvedLaunch> pair,
                   CUlaunchConfig launchConfig, CUstream stream) const;

  const program::Program &program;
  const DeviceKernels &kernels;
  const MatmulLauncher &matmuls;
  /// Keyed by the matmul's cache key and the kernel index.
  std::map<std::pair<std::string, int32_t>, FusionPlan> plans;
  std::map<const ResolvedLaunch *, const FusionPlan *> planByAction;
};

} // namespace meshwright::runtime::cuda

#endif // MESHWRIGHT_RUNTIME_CUDA_MATMUL_FUSEDGEMMLAUNCHER_H
