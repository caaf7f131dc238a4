// Translates an `exec.kernel` to LLVM IR. Each emitter adds one function to
// `module`, and returns its launch dimensions.

#ifndef MESHWRIGHT_PASSES_CODEGEN_KERNELEMITTERS_H
#define MESHWRIGHT_PASSES_CODEGEN_KERNELEMITTERS_H

#include "dialects/exec/Exec.h"

#include "llvm/IR/Module.h"

namespace meshwright {

struct LaunchDimensions {
  int64_t blockCount = 1, threadCount = 1;
};

LaunchDimensions emitHostKernel(exec::KernelOp kernel, llvm::Module &module);
LaunchDimensions emitGpuKernel(exec::KernelOp kernel, llvm::Module &module,
                               bool deterministic);

/// Emits a GEMM whose epilogue is the body of `kernel`. Returns the maximum
/// cluster count, the threads per block, and the shared memory bytes.
std::array<int32_t, 3> emitFusedGemmKernel(exec::KernelOp kernel,
                                           llvm::Module &module);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_CODEGEN_KERNELEMITTERS_H
