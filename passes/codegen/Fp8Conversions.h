// Emits conversions between f32 and the FP8 types, whose values are i8.

#ifndef MESHWRIGHT_PASSES_CODEGEN_FP8CONVERSIONS_H
#define MESHWRIGHT_PASSES_CODEGEN_FP8CONVERSIONS_H

#include "mlir/IR/BuiltinTypes.h"
#include "llvm/IR/IRBuilder.h"

namespace meshwright {

/// Rounds the scalar or vector `x` to nearest, ties to even. Values beyond the
/// largest finite one saturate, and NaN stays NaN.
llvm::Value *emitRoundToFp8(llvm::IRBuilder<> &b, bool onGpu, llvm::Value *x,
                            mlir::FloatType type);

/// `x` must not be infinite, which no result of `emitRoundToFp8` is.
llvm::Value *emitWidenFp8(llvm::IRBuilder<> &b, bool onGpu, llvm::Value *x,
                          mlir::FloatType type);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_CODEGEN_FP8CONVERSIONS_H
