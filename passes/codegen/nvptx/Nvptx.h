// Constants and IR helpers that all generated GPU kernels use.

#ifndef MESHWRIGHT_PASSES_CODEGEN_NVPTX_NVPTX_H
#define MESHWRIGHT_PASSES_CODEGEN_NVPTX_NVPTX_H

#include "dialects/exec/Exec.h"

#include "llvm/IR/IRBuilder.h"

namespace meshwright {

constexpr int64_t kWarpSize = 32;
constexpr unsigned kGlobalAddressSpace = 1, kSharedAddressSpace = 3;

/// Adds a PTX entry to `module`, and moves `builder` into its first block. The
/// parameters are those of `kernel`, then `extraPointerCount` generic pointers.
llvm::Function *createGpuFunction(exec::KernelOp kernel, llvm::Module &module,
                                  llvm::IRBuilder<> &builder,
                                  int64_t threadCount,
                                  size_t extraPointerCount = 0);

/// Replaces each `!nontemporal` global load and store in `function` with inline
/// assembly that has the `.cs` (evict-first) cache operator. LLVM's NVPTX back
/// end ignores the metadata.
void lowerNontemporalAccesses(llvm::Function &function);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_CODEGEN_NVPTX_NVPTX_H
