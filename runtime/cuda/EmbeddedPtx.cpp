// Holds the PTX of all variants of the kernels in kernels/.
//
// ccache:disable, since ccache does not track #embed files.

#include "runtime/cuda/EmbeddedPtx.h"

#include "support/Error.h"

#include <algorithm>
#include <format>

namespace meshwright::runtime::cuda {
namespace {
#include "EmbeddedPtx.inc"
} // namespace

const char *getEmbeddedPtx(std::string_view name) {
  const auto *found = std::ranges::find(
      kPtxByName, name, [](const auto &entry) { return entry.first; });
  if (found == std::end(kPtxByName))
    throw RunError(std::format("there are no embedded kernels \"{}\"", name));
  return found->second;
}

void launchEmbeddedKernel(const OwnedModule &module, const char *name,
                          LaunchDimensions grid, void *parameters,
                          CUstream stream) {
  std::string operation = std::format("launching the kernel {}", name);
  CUfunction kernel = nullptr;
  check(cuModuleGetFunction(&kernel, module.get(), name), operation);
  setMaxSharedBytes(kernel, grid.sharedBytes);
  check(cuLaunchKernel(kernel, grid.blockCount, 1, 1, grid.threadCount, 1, 1,
                       grid.sharedBytes, stream, &parameters, nullptr),
        operation);
}

} // namespace meshwright::runtime::cuda
