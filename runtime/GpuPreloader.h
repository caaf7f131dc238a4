// Starts CUDA while the caller still imports and compiles its model.

#ifndef MESHWRIGHT_RUNTIME_GPUPRELOADER_H
#define MESHWRIGHT_RUNTIME_GPUPRELOADER_H

#include <future>
#include <memory>

namespace meshwright::runtime {

/// Loads the CUDA libraries on another thread. If there is only one GPU that a
/// session could select, also holds its primary context until destruction.
/// Failures are ignored, because the session reports them.
class GpuPreloader {
public:
  GpuPreloader();

private:
  std::future<std::shared_ptr<void>> context;
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_GPUPRELOADER_H
