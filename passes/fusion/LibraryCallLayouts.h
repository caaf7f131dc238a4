// Decides which views of its operands a library call can read without a copy,
// and which operand its result can overwrite.

#ifndef MESHWRIGHT_PASSES_FUSION_LIBRARYCALLLAYOUTS_H
#define MESHWRIGHT_PASSES_FUSION_LIBRARYCALLLAYOUTS_H

#include "passes/fusion/BufferSlice.h"

namespace meshwright {

/// Returns whether `call` can access the value at `position` directly in
/// `slice`. `position` counts the operands and then the results.
bool isSupportedOperandLayout(exec::LibraryCallOp call, unsigned position,
                              const BufferSlice &slice);

/// An operand of a library call, expressed as a slice of `base`.
struct ResolvedView {
  mlir::Value base;
  /// Indexes the elements of `base`; `slice.buffer` is null.
  BufferSlice slice;
};

/// Folds the longest chain of `exec.view` ops that defines operand
/// `operandIndex` and whose composed layout `call` supports. For example, a
/// GEMM reads a transposed matrix through its strides.
ResolvedView resolveOperandViews(exec::LibraryCallOp call,
                                 unsigned operandIndex);

/// Returns the operand whose storage holds the result of `op`, or null if `op`
/// does not run in place.
mlir::OpOperand *getOverwrittenOperand(mlir::Operation *op);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_FUSION_LIBRARYCALLLAYOUTS_H
