#include "runtime/cuda/DeviceArena.h"

#include "support/Error.h"

#include <bit>
#include <format>
#include <utility>

namespace meshwright::runtime::cuda {

static size_t roundUp(size_t value, size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

DeviceArena::DeviceArena(int64_t bytes, bool isGrowable) {
  if (!isGrowable) {
    fixedAllocation = Memory(program::MemorySpace::Device, bytes, "the arena");
    start = fixedAllocation.data();
    accessibleBytes = bytes;
    return;
  }
  constexpr std::string_view kOperation = "reserving addresses for the arena";
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  check(cuCtxGetDevice(&properties.location.id), kOperation);
  check(cuMemGetAllocationGranularity(&granularity, &properties,
                                      CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
        kOperation);
  size_t totalBytes = 0;
  check(cuDeviceTotalMem(&totalBytes, properties.location.id), kOperation);
  reservedBytes = roundUp(totalBytes, granularity);
  CUdeviceptr address = 0;
  check(cuMemAddressReserve(&address, reservedBytes, /*alignment=*/0,
                            /*addr=*/0, /*flags=*/0),
        kOperation);
  start = std::bit_cast<std::byte *>(address);
  try {
    grow(bytes);
  } catch (...) {
    release();
    throw;
  }
}

DeviceArena::~DeviceArena() { release(); }

void DeviceArena::release() {
  if (reservedBytes == 0 || !isGpuCleanupEnabled())
    return;
  CUdeviceptr address = getDeviceAddress(start);
  for (size_t size : mappingSizes)
    cuMemUnmap(std::exchange(address, address + size), size);
  cuMemAddressFree(getDeviceAddress(start), reservedBytes);
}

void DeviceArena::grow(int64_t bytes) {
  if (std::cmp_less_equal(bytes, accessibleBytes))
    return;
  size_t freeBytes = 0, totalBytes = 0;
  check(cuMemGetInfo(&freeBytes, &totalBytes), "querying free GPU memory");
  size_t addedBytes = roundUp(bytes, granularity) - accessibleBytes;
  std::string operation = std::format(
      "allocating {} MiB of GPU memory for the arena, with {} MiB free",
      addedBytes >> 20, freeBytes >> 20);
  if (accessibleBytes + addedBytes > reservedBytes)
    check(CUDA_ERROR_OUT_OF_MEMORY, operation);
  CUmemGenericAllocationHandle handle = 0;
  check(cuMemCreate(&handle, addedBytes, &properties, /*flags=*/0), operation);
  CUdeviceptr address = getDeviceAddress(start) + accessibleBytes;
  CUresult mapResult =
      cuMemMap(address, addedBytes, /*offset=*/0, handle, /*flags=*/0);
  // A mapping keeps its allocation alive.
  check(cuMemRelease(handle), operation);
  check(mapResult, operation);
  mappingSizes.push_back(addedBytes);
  accessibleBytes += addedBytes;
  CUmemAccessDesc access{properties.location,
                         CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check(cuMemSetAccess(address, addedBytes, &access, 1), operation);
}

} // namespace meshwright::runtime::cuda
