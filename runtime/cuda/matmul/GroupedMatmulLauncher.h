// Launches the kernels of `program::GroupedMatmul`.

#ifndef MESHWRIGHT_RUNTIME_CUDA_MATMUL_GROUPEDMATMULLAUNCHER_H
#define MESHWRIGHT_RUNTIME_CUDA_MATMUL_GROUPEDMATMULLAUNCHER_H

#include "runtime/core/Backend.h"
#include "runtime/cuda/Driver.h"

#include <map>

namespace meshwright::runtime::cuda {

class GroupedMatmulLauncher {
public:
  /// Loads the kernels that `actions` need.
  GroupedMatmulLauncher(const program::Program &program,
                        std::span<const ResolvedLaunch> actions,
                        const Gpu &gpu);

  void launch(const ResolvedLaunch &action, CUstream stream) const;

private:
  bool usesSm90(const ResolvedLaunch &action) const;
  const char *getPtx(const ResolvedLaunch &action) const;
  void launchSm80(const ResolvedLaunch &action, CUstream stream) const;
  void launchSm90(const ResolvedLaunch &action, CUstream stream) const;

  bool allowsHopper;
  int smCount;
  std::map<const char *, OwnedModule> modules;
};

} // namespace meshwright::runtime::cuda

#endif // MESHWRIGHT_RUNTIME_CUDA_MATMUL_GROUPEDMATMULLAUNCHER_H
