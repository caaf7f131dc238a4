// A device arena that can grow without moving.

#ifndef MESHWRIGHT_RUNTIME_CUDA_DEVICEARENA_H
#define MESHWRIGHT_RUNTIME_CUDA_DEVICEARENA_H

#include "runtime/cuda/Driver.h"

#include <vector>

namespace meshwright::runtime::cuda {

/// CUDA graphs and TMA descriptors hold addresses, so a growable arena reserves
/// an address range as large as the GPU's memory, and maps memory into it on
/// demand. Any other arena is one ordinary allocation.
class DeviceArena {
public:
  DeviceArena(int64_t bytes, bool isGrowable);
  DeviceArena(const DeviceArena &) = delete;
  DeviceArena &operator=(const DeviceArena &) = delete;
  ~DeviceArena();

  std::byte *data() const { return start; }
  /// Makes the first `bytes` accessible, and preserves their contents.
  void grow(int64_t bytes);

private:
  void release();

  Memory fixedAllocation;
  std::byte *start = nullptr;
  CUmemAllocationProp properties{};
  size_t granularity = 1, reservedBytes = 0, accessibleBytes = 0;
  /// The size of each mapping, in address order.
  std::vector<size_t> mappingSizes;
};

} // namespace meshwright::runtime::cuda

#endif // MESHWRIGHT_RUNTIME_CUDA_DEVICEARENA_H
