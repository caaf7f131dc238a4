#include "runtime/cuda/Driver.h"

#include "runtime/cuda/Memsets.h"
#include "support/Format.h"

#include <atomic>
#include <bit>
#include <cstdio>
#include <cstdlib>

namespace meshwright::runtime::cuda {

static std::atomic<bool> isCleanupDisabled;

static const char *getErrorString(CUresult result) {
  const char *description = "unknown error";
  cuGetErrorString(result, &description);
  return description ? description : "unknown error";
}

void check(CUresult result, std::string_view operation) {
  if (result != CUDA_SUCCESS)
    throw RunError(std::format("CUDA error while {}: {}", operation,
                               getErrorString(result)));
}

void disableGpuCleanup() {
  if (isCleanupDisabled.exchange(true))
    return;
  on_exit(
      [](int status, void *) {
        std::fflush(nullptr);
        std::_Exit(status);
      },
      nullptr);
}

bool isGpuCleanupEnabled() { return !isCleanupDisabled; }

// The driver compiles one module at a time, but its kernels on all cores. Its
// linker accepts several threads, but generates relocatable code, which ignores
// `setmaxnreg` and uses more registers.
OwnedModule loadModule(const char *ptx, std::string_view operation) {
  std::array<char, 1024> log{};
  std::array options{CU_JIT_ERROR_LOG_BUFFER,
                     CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, CU_JIT_SPLIT_COMPILE};
  std::array<void *, 3> values{log.data(),
                               std::bit_cast<void *>(log.size() - 1), nullptr};
  OwnedModule module;
  CUresult result = cuModuleLoadDataEx(
      std::out_ptr(module), ptx, options.size(), options.data(), values.data());
  check(result, log[0] == 0 ? std::string(operation)
                            : std::format("{} ({})", operation, log.data()));
  return module;
}

CUtensorMap makeTensorMap(void *start, std::initializer_list<int64_t> extents,
                          std::initializer_list<int64_t> strides,
                          std::initializer_list<uint32_t> box) {
  std::vector<cuuint64_t> sizes(extents.begin(), extents.end()), byteStrides;
  for (int64_t stride : strides)
    byteStrides.push_back(2 * stride);
  std::vector<cuuint32_t> elementStrides(box.size(), 1);
  // If a row has several boxes, the next is loaded soon, so L2 fetches wider
  // lines.
  CUtensorMapL2promotion promotion = sizes[0] > *box.begin()
                                         ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                         : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  CUtensorMapSwizzle swizzle = 2 * *box.begin() == 128
                                   ? CU_TENSOR_MAP_SWIZZLE_128B
                                   : CU_TENSOR_MAP_SWIZZLE_NONE;
  CUtensorMap map;
  check(cuTensorMapEncodeTiled(
            &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), start,
            sizes.data(), byteStrides.data(), box.begin(),
            elementStrides.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
            promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        std::format("encoding a tensor map with extents {}", sizes));
  return map;
}

void setMaxSharedBytes(CUfunction kernel, int bytes) {
  check(cuFuncSetAttribute(
            kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes),
        std::format("requesting {} bytes of shared memory", bytes));
}

OwnedStream makeStream(Priority priority) {
  int lowestPriority = 0, highestPriority = 0;
  check(cuCtxGetStreamPriorityRange(&lowestPriority, &highestPriority),
        "creating a stream");
  OwnedStream stream;
  check(cuStreamCreateWithPriority(std::out_ptr(stream), CU_STREAM_NON_BLOCKING,
                                   priority == Priority::High ? highestPriority
                                                              : lowestPriority),
        "creating a stream");
  return stream;
}

OwnedEvent makeEvent(CUevent_flags flags) {
  OwnedEvent event;
  check(cuEventCreate(std::out_ptr(event), flags), "creating an event");
  return event;
}

OwnedGraph captureGraph(CUstream stream, const std::function<void()> &record,
                        const OnReplaced &onReplaced) {
  // Relaxed, since libraries may allocate or load code at their first use.
  check(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED),
        "capturing a graph");
  Owned<CUgraph, cuGraphDestroy> graph;
  try {
    record();
  } catch (...) {
    cuStreamEndCapture(stream, std::out_ptr(graph));
    throw;
  }
  check(cuStreamEndCapture(stream, std::out_ptr(graph)), "capturing a graph");
  replaceSmallMemsets(graph.get(), onReplaced);
  OwnedGraph instance;
  check(cuGraphInstantiate(std::out_ptr(instance), graph.get(),
                           CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY),
        "instantiating a graph");
  return instance;
}

void copyAsync(void *destination, const void *source, size_t bytes,
               CUstream stream) {
  if (bytes > 0)
    check(cuMemcpyAsync(getDeviceAddress(destination), getDeviceAddress(source),
                        bytes, stream),
          "enqueuing a memory copy");
}

static void freeDeviceMemory(void *pointer) {
  cuMemFree(getDeviceAddress(pointer));
}

void fillAsync(void *start, int64_t bytes, std::byte value, CUstream stream) {
  if (bytes > 0)
    check(cuMemsetD8Async(getDeviceAddress(start), static_cast<uint8_t>(value),
                          bytes, stream),
          "setting memory with cuMemsetD8Async");
}

Memory::Memory(program::MemorySpace space, int64_t bytes,
               std::string_view purpose)
    : bytes(bytes) {
  constexpr size_t kAlignment = 4096;
  if (bytes == 0)
    return;
  size_t paddedBytes = bytes + kAlignment;
  void *pointer = nullptr;
  if (space == program::MemorySpace::Host) {
    check(cuMemHostAlloc(&pointer, paddedBytes, 0),
          std::format("allocating {} MiB of pinned memory for {}", bytes >> 20,
                      purpose));
    allocation = Owned<void *, cuMemFreeHost>(pointer);
  } else {
    size_t free = 0, total = 0;
    check(cuMemGetInfo(&free, &total), "querying free GPU memory");
    CUdeviceptr address = 0;
    check(
        cuMemAlloc(&address, paddedBytes),
        std::format("allocating {} MiB of GPU memory for {}, with {} MiB free",
                    bytes >> 20, purpose, free >> 20));
    pointer = std::bit_cast<void *>(address);
    allocation = Owned<void *, freeDeviceMemory>(pointer);
  }
  start = static_cast<std::byte *>(
      std::align(kAlignment, bytes, pointer, paddedBytes));
}

Gpu::Gpu(const Rank &rank) {
  if (CUresult result = cuInit(0); result != CUDA_SUCCESS)
    throwInputError(kNoLocation,
                    "there is no usable GPU here ({}); use --device cpu",
                    getErrorString(result));
  int count = 0;
  check(cuDeviceGetCount(&count), "querying the GPU count");
  check(cuDeviceGet(&device, rank.indexOnHost % std::max(count, 1)),
        "selecting a GPU");

  CUuuid localUuid{};
  check(cuDeviceGetUuid(&localUuid, device), "querying the GPU's UUID");
  std::map<std::string, int> rankCountByGpu;
  for (const CUuuid &uuid :
       rank.transport.allGather(localUuid, "choosing GPUs"))
    ++rankCountByGpu[{uuid.bytes, sizeof uuid.bytes}];
  int64_t gpuCount = std::ssize(rankCountByGpu);
  sharing = {.byThisRank =
                 rankCountByGpu[{localUuid.bytes, sizeof localUuid.bytes}] > 1,
             .byAnyRank = gpuCount < rank.transport.size()};
  if (sharing.byAnyRank && rank.getIndex() == 0)
    std::fputs(
        std::format("note: {} ranks share {} GPU{}; results are correct, "
                    "but timings are not representative\n",
                    rank.transport.size(), gpuCount, gpuCount == 1 ? "" : "s")
            .c_str(),
        stderr);

  check(cuDevicePrimaryCtxRetain(&context, device),
        "retaining the GPU's primary context");
  makeCurrent();
}

Gpu::~Gpu() {
  if (isGpuCleanupEnabled())
    cuDevicePrimaryCtxRelease(device);
}

void Gpu::makeCurrent() const {
  check(cuCtxSetCurrent(context), "making the GPU's context current");
}

int Gpu::getAttribute(CUdevice_attribute attribute) const {
  int value = 0;
  check(cuDeviceGetAttribute(&value, attribute, device),
        std::format("querying device attribute {}",
                    std::to_underlying(attribute)));
  return value;
}

void Gpu::checkSupportsFp8() const {
  std::pair capability(
      getComputeCapabilityMajor(),
      getAttribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
  if (capability < std::pair(8, 9))
    throwInputError(kNoLocation,
                    "the program uses FP8, but the {} has the compute "
                    "capability {}.{}; expected at least 8.9, "
                    "or the precision \"bf16\"",
                    getName(), capability.first, capability.second);
}

int Gpu::getSmCount() const {
  return getAttribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
}

int Gpu::getComputeCapabilityMajor() const {
  return getAttribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
}

bool Gpu::isHopper() const {
  return getComputeCapabilityMajor() == 9 &&
         getAttribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) == 0;
}

std::string Gpu::getName() const {
  std::array<char, 256> name{};
  check(cuDeviceGetName(name.data(), name.size(), device),
        "querying the GPU's name");
  return name.data();
}

} // namespace meshwright::runtime::cuda
