#include "runtime/core/HostKernels.h"

#include "support/Format.h"
#include "support/Parallel.h"

#include <cstring>
#include <sys/mman.h>

using namespace meshwright::program;

namespace meshwright::runtime {

static int getHostCpuLevel() {
  if (__builtin_cpu_supports("x86-64-v4"))
    return 4;
  if (__builtin_cpu_supports("x86-64-v3"))
    return 3;
  return __builtin_cpu_supports("x86-64-v2") ? 2 : 1;
}

HostKernels::HostKernels(const Program &program, int threadCount)
    : program(program), threadCount(threadCount),
      entryPoints(program.kernels.size()) {
  constexpr size_t kAlignment = 64;
  auto getAlignedCodeSize = [](const Kernel &kernel) -> size_t {
    if (kernel.device != Device::Cpu)
      return 0;
    return (kernel.code.size() + kAlignment - 1) / kAlignment * kAlignment;
  };
  size_t totalBytes = 0;
  for (const Kernel &kernel : program.kernels)
    totalBytes += getAlignedCodeSize(kernel);
  if (totalBytes == 0)
    return;
  if (program.hostIsaLevel > getHostCpuLevel())
    throwInputError(kNoLocation,
                    "the program needs an x86-64-v{} processor, but this one "
                    "is x86-64-v{}; compile it on this machine",
                    program.hostIsaLevel, getHostCpuLevel());

  code = MemoryMapping::allocate(totalBytes);
  std::byte *next = code.data();
  for (size_t i = 0; i < entryPoints.size(); ++i) {
    const Kernel &kernel = program.kernels[i];
    if (kernel.device != Device::Cpu)
      continue;
    std::memcpy(next, kernel.code.data(), kernel.code.size());
    entryPoints[i] =
        reinterpret_cast<HostKernelFunction>(next + kernel.entryOffset);
    next += getAlignedCodeSize(kernel);
  }
  if (mprotect(code.data(), code.size(), PROT_READ | PROT_EXEC) != 0)
    throwErrnoError("cannot make the kernels executable");
}

// Generated code lacks the type signature that -fsanitize=function checks.
[[clang::no_sanitize("function")]] static void
callKernel(HostKernelFunction kernel, const ResolvedLaunch &resolvedLaunch,
           int64_t first, int64_t last) {
  kernel(resolvedLaunch.operandAddresses.data(),
         resolvedLaunch.integerArguments.data(), first, last);
}

void HostKernels::runKernel(const ResolvedLaunch &resolvedLaunch) const {
  // For fewer operand bytes, waking the threads takes longer than the kernel.
  constexpr int64_t kMinParallelBytes = 64 << 10;
  int64_t bytes = 0;
  for (const Operand &operand : resolvedLaunch.launch->operands)
    bytes += operand.byteCount;
  int32_t kernel = resolvedLaunch.getCallAs<KernelCall>()->kernelIndex;
  parallelFor(bytes < kMinParallelBytes ? 1 : threadCount,
              program.kernels[kernel].blockCount,
              [&](int64_t first, int64_t last) {
                callKernel(entryPoints[kernel], resolvedLaunch, first, last);
              });
}

} // namespace meshwright::runtime
