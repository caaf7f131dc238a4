#include "tools/meshwright/measure/VisibleGpus.h"

#include "runtime/ranks/Rank.h"
#include "support/Format.h"
#include "support/Posix.h"

namespace meshwright::tool {
namespace {

/// Values of `CUdevice_attribute`. This tool builds without the CUDA headers.
constexpr int kSmCount = 16, kComputeCapabilityMajor = 75,
              kComputeCapabilityMinor = 76;

class CudaDriver {
public:
  CudaDriver()
      : library("libcuda.so.1", "measuring a GPU requires the NVIDIA driver") {
    if (int status = library.findSymbol<int(unsigned)>("cuInit")(0))
      throwInputError(kNoLocation,
                      "no usable GPU was found (cuInit returned {}); check "
                      "CUDA_VISIBLE_DEVICES, or use --device cpu",
                      status);
    callFunction("cuDeviceGet", &firstDevice, 0);
  }

  template <typename... Arguments>
  void callFunction(const char *name, Arguments... arguments) const {
    if (int status = library.findSymbol<int(Arguments...)>(name)(arguments...))
      throw RunError(std::format("{} failed with status {}", name, status));
  }

  int getAttribute(int attribute) const {
    int value = 0;
    callFunction("cuDeviceGetAttribute", &value, attribute, firstDevice);
    return value;
  }

  int firstDevice = 0;

private:
  SharedLibrary library;
};

} // namespace

VisibleGpus queryVisibleGpus() {
  ProcessShared<VisibleGpus> gpus;
  auto queryDriver = [&](const runtime::Rank &) {
    CudaDriver driver;
    driver.callFunction("cuDeviceGetCount", &gpus->count);
    driver.callFunction("cuDeviceGetName", +gpus->name, int{sizeof gpus->name},
                        driver.firstDevice);
    driver.callFunction("cuDeviceTotalMem_v2", &gpus->memoryBytes,
                        driver.firstDevice);
    gpus->smCount = driver.getAttribute(kSmCount);
    gpus->computeCapabilityMajor = driver.getAttribute(kComputeCapabilityMajor);
    gpus->computeCapabilityMinor = driver.getAttribute(kComputeCapabilityMinor);
  };
  runtime::runOnProcesses(1, runtime::kDefaultTimeout, queryDriver);
  return *gpus;
}

size_t queryFreeGpuBytes() {
  CudaDriver driver;
  void *context = nullptr;
  size_t freeBytes = 0, totalBytes = 0;
  driver.callFunction("cuDevicePrimaryCtxRetain", &context, driver.firstDevice);
  driver.callFunction("cuCtxPushCurrent_v2", context);
  driver.callFunction("cuMemGetInfo_v2", &freeBytes, &totalBytes);
  driver.callFunction("cuCtxPopCurrent_v2", &context);
  driver.callFunction("cuDevicePrimaryCtxRelease_v2", driver.firstDevice);
  return freeBytes;
}

} // namespace meshwright::tool
