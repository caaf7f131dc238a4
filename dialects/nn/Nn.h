// The nn dialect, and the helpers that its ops share.

#ifndef MESHWRIGHT_DIALECTS_NN_NN_H
#define MESHWRIGHT_DIALECTS_NN_NN_H

#include "dialects/nn/GradientOp.h"

#include "mlir/IR/ExtensibleDialect.h"

namespace meshwright::nn {
/// Returns the value of an integer or floating-point attribute.
double toDouble(mlir::Attribute number);
} // namespace meshwright::nn

#include "dialects/nn/NnDialect.h.inc"
#define GET_OP_CLASSES
#include "dialects/nn/NnOps.h.inc"

namespace meshwright::nn {

/// On an argument or a result of the model, or on any op with one result: the
/// name by which data files and strategies refer to the value.
constexpr llvm::StringLiteral kNameAttrName = "nn.name";
/// On a result of the model: the frozen parameter that it replaces after each
/// training batch.
constexpr llvm::StringLiteral kAssignAttrName = "nn.assign";
/// On an `nn.multiply` of two sums over the batch: the result is the sum of
/// each micro-batch's own product.
constexpr llvm::StringLiteral kPerMicroBatchAttrName = "nn.per_micro_batch";

Shape toIntegerVector(mlir::ArrayAttr integers);

/// Converts a negative `dim` of `tensor` to the equivalent non-negative one.
int64_t normalizeDim(int64_t dim, mlir::Value tensor);
/// Checks that `dims` are distinct dimensions of the first operand of `op`, or
/// of its result if it has no operands.
mlir::LogicalResult verifyDims(mlir::Operation *op, ArrayRef<int64_t> dims);

/// Returns the rule of an op that preserves the shape of `input` and cannot be
/// sharded along `dim`.
ShardingRule getUnshardableDimRule(mlir::Value input, int64_t dim);

mlir::Value createScalar(mlir::ImplicitLocOpBuilder &builder, double value,
                         mlir::Type type);
/// Casts `input` to the element type `type`, unless it already has that type.
mlir::Value createCast(mlir::ImplicitLocOpBuilder &builder, mlir::Value input,
                       mlir::Type type);

} // namespace meshwright::nn

#endif // MESHWRIGHT_DIALECTS_NN_NN_H
