// Finds and launches the kernels that the build compiles from kernels/.

#ifndef MESHWRIGHT_RUNTIME_CUDA_EMBEDDEDPTX_H
#define MESHWRIGHT_RUNTIME_CUDA_EMBEDDEDPTX_H

#include "runtime/cuda/Driver.h"

namespace meshwright::runtime::cuda {

/// `name` is that of a variant in kernels/CMakeLists.txt.
const char *getEmbeddedPtx(std::string_view name);

struct LaunchDimensions {
  int blockCount, threadCount, sharedBytes;
};

/// Launches the kernel `name`, whose only parameter is `*parameters`.
void launchEmbeddedKernel(const OwnedModule &module, const char *name,
                          LaunchDimensions grid, void *parameters,
                          CUstream stream);

} // namespace meshwright::runtime::cuda

#endif // MESHWRIGHT_RUNTIME_CUDA_EMBEDDEDPTX_H
