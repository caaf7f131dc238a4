// Stores FP8 matrices transposed. A thread computes a block of 8 x 8 elements
// and transposes it in registers. Four threads with vertically adjacent blocks
// then fill a 32-byte sector.

#ifndef MESHWRIGHT_PASSES_CODEGEN_NVPTX_TRANSPOSINGSTORES_H
#define MESHWRIGHT_PASSES_CODEGEN_NVPTX_TRANSPOSINGSTORES_H

#include "passes/codegen/KernelBodyEmitter.h"
#include "passes/codegen/KernelEmitters.h"

namespace meshwright {

constexpr int64_t kTransposeBlockSize = 8;

/// Removes up to `maxCount` aligned transposing stores from the `elementStores`
/// of `analysis`, and returns them.
SmallVector<exec::StoreOp> extractTransposingStores(KernelAnalysis &analysis,
                                                    size_t maxCount = SIZE_MAX);

/// Stores the block of `op` at (`firstRow`, `firstColumn`), of which `rows` has
/// one vector per row. Rows beyond the matrix are not stored.
void storeTransposedBlock(const KernelAnalysis &analysis, llvm::IRBuilder<> &b,
                          KernelBodyEmitter &body, exec::StoreOp op,
                          ArrayRef<llvm::Value *> rows, llvm::Value *firstRow,
                          llvm::Value *firstColumn);

/// Emits an element-wise kernel whose `transposingStores` have been extracted.
LaunchDimensions
emitTransposingKernel(const KernelAnalysis &analysis,
                      ArrayRef<exec::StoreOp> transposingStores,
                      llvm::Module &module);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_CODEGEN_NVPTX_TRANSPOSINGSTORES_H
