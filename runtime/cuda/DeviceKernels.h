// Loads generated PTX through the driver's JIT compiler, and launches it.

#ifndef MESHWRIGHT_RUNTIME_CUDA_DEVICEKERNELS_H
#define MESHWRIGHT_RUNTIME_CUDA_DEVICEKERNELS_H

#include "runtime/core/Backend.h"
#include "runtime/cuda/Driver.h"

namespace meshwright::runtime::cuda {

/// Returns pointers to the kernel arguments of `action`, for `cuLaunchKernel`.
std::vector<void *> getKernelArguments(const ResolvedLaunch &action);

class DeviceKernels {
public:
  /// Loads the kernels that `actions` call.
  DeviceKernels(const program::Program &program,
                std::span<const ResolvedLaunch> actions, const Gpu &gpu);

  void launch(const ResolvedLaunch &action, CUstream stream) const;
  /// Returns null unless the kernel has a fused GEMM variant that this GPU can
  /// run.
  CUfunction getFusedFunction(const program::KernelCall &call) const {
    return fusedKernels.functions[call.kernelIndex];
  }

private:
  struct LoadedKernels {
    OwnedModule module;
    /// Indexed like `Program::kernels`.
    std::vector<CUfunction> functions;
  };

  /// Loads the nonempty elements of `sources` as one module.
  LoadedKernels loadKernels(std::span<const std::string_view> sources) const;

  const program::Program &program;
  LoadedKernels standaloneKernels, fusedKernels;
};

} // namespace meshwright::runtime::cuda

#endif // MESHWRIGHT_RUNTIME_CUDA_DEVICEKERNELS_H
