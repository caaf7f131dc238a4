// RAII wrappers and error checking for the CUDA driver API.

#ifndef MESHWRIGHT_RUNTIME_CUDA_DRIVER_H
#define MESHWRIGHT_RUNTIME_CUDA_DRIVER_H

#include "runtime/cuda/LibraryRequirements.h"
#include "runtime/ranks/Rank.h"

#include <cuda.h>
#include <memory>

namespace meshwright::runtime::cuda {

/// Unless `result` is success, throws a `RunError` that names `operation`, such
/// as "creating a stream", and the driver's error.
void check(CUresult result, std::string_view operation);

/// Call it when a kernel may be waiting for a failed peer. Freeing a resource
/// would wait for that kernel, so afterwards all resources are leaked, and
/// `exit` skips the handlers that were registered earlier, such as CUDA's.
void disableGpuCleanup();
bool isGpuCleanupEnabled();

template <auto Destroy>
struct HandleDeleter {
  void operator()(auto *handle) const {
    if (isGpuCleanupEnabled())
      Destroy(handle);
  }
};

template <typename Handle, auto Destroy>
using Owned =
    std::unique_ptr<std::remove_pointer_t<Handle>, HandleDeleter<Destroy>>;

using OwnedStream = Owned<CUstream, cuStreamDestroy>;
using OwnedEvent = Owned<CUevent, cuEventDestroy>;
using OwnedGraph = Owned<CUgraphExec, cuGraphExecDestroy>;

using OwnedModule = Owned<CUmodule, cuModuleUnload>;

/// Compiles and loads `ptx`. An error includes `operation` and the JIT log.
OwnedModule loadModule(const char *ptx, std::string_view operation);

/// Returns a TMA descriptor of 16-bit elements; out-of-bounds reads give zeros.
/// A `box` with 128-byte rows is swizzled. Dimensions are listed innermost
/// first, and `strides`, in elements, omits the innermost.
CUtensorMap makeTensorMap(void *start, std::initializer_list<int64_t> extents,
                          std::initializer_list<int64_t> strides,
                          std::initializer_list<uint32_t> box);

/// Raises the dynamic shared memory limit of `kernel` to `bytes`.
void setMaxSharedBytes(CUfunction kernel, int bytes);

enum class Priority : uint8_t { Low, High };
OwnedStream makeStream(Priority priority = Priority::Low);
OwnedEvent makeEvent(CUevent_flags flags = CU_EVENT_DISABLE_TIMING);

/// Called before the captured node `original` is destroyed.
using OnReplaced =
    std::function<void(CUgraphNode original, CUgraphNode replacement)>;

/// Captures the work that `record` enqueues on `stream`, and instantiates it.
OwnedGraph captureGraph(CUstream stream, const std::function<void()> &record,
                        const OnReplaced &onReplaced = {});

/// With unified addressing, this is valid for both device and pinned host
/// memory.
inline CUdeviceptr getDeviceAddress(const void *pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}
void copyAsync(void *destination, const void *source, size_t bytes,
               CUstream stream);
void fillAsync(void *start, int64_t bytes, std::byte value, CUstream stream);

/// An allocation of device or pinned host memory, aligned to 4096 bytes.
class Memory {
public:
  Memory() = default;
  Memory(program::MemorySpace space, int64_t bytes, std::string_view purpose);

  std::byte *data() const { return start; }
  int64_t size() const { return bytes; }

private:
  std::shared_ptr<void> allocation;
  std::byte *start = nullptr;
  int64_t bytes = 0;
};

/// The stream and the workspace of a library call.
struct LaunchContext {
  CUstream stream;
  const Memory &workspace;
};

/// This rank's GPU, whose primary context it makes current.
class Gpu {
public:
  /// Collective. Throws an `InputError` if there is no GPU.
  explicit Gpu(const Rank &rank);
  Gpu(const Gpu &) = delete;
  Gpu &operator=(const Gpu &) = delete;
  ~Gpu();

  void makeCurrent() const;
  std::string getName() const;
  int getSmCount() const;
  /// Whether the compute capability is 9.0, the only one that runs sm_90a code.
  bool isHopper() const;
  int getComputeCapabilityMajor() const;
  /// Throws an `InputError` if the compute capability is below 8.9.
  void checkSupportsFp8() const;
  GpuSharing getSharing() const { return sharing; }

private:
  int getAttribute(CUdevice_attribute attribute) const;

  CUdevice device = 0;
  CUcontext context = nullptr;
  GpuSharing sharing;
};

} // namespace meshwright::runtime::cuda

#endif // MESHWRIGHT_RUNTIME_CUDA_DRIVER_H
