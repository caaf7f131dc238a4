// Loads generated x86-64 kernels into executable memory, and runs them.

#ifndef MESHWRIGHT_RUNTIME_CORE_HOSTKERNELS_H
#define MESHWRIGHT_RUNTIME_CORE_HOSTKERNELS_H

#include "runtime/core/Backend.h"
#include "support/Posix.h"

namespace meshwright::runtime {

class HostKernels {
public:
  /// Throws an `InputError` if the kernels need a newer processor.
  HostKernels(const program::Program &program, int threadCount);

  /// Requires `resolvedLaunch` to be a `KernelCall` of a CPU kernel.
  void runKernel(const ResolvedLaunch &resolvedLaunch) const;

private:
  const program::Program &program;
  int threadCount;
  MemoryMapping code;
  /// Indexed like `Program::kernels`.
  std::vector<program::HostKernelFunction> entryPoints;
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_CORE_HOSTKERNELS_H
