// Helper functions for the op definitions in Elementwise.td.

#ifndef MESHWRIGHT_DIALECTS_NN_OPS_ELEMENTWISE_H
#define MESHWRIGHT_DIALECTS_NN_OPS_ELEMENTWISE_H

#include "dialects/nn/TensorOp.h"

namespace meshwright::nn {

using OperandSet = SmallVector<unsigned, 2>;

/// Returns the rule of a broadcasting element-wise `op` that propagates the
/// partial sums of each set in `linearOperands`.
ShardingRule getElementwiseRule(mlir::Operation *op,
                                ArrayRef<OperandSet> linearOperands);

/// Returns {0} if `cast` is exact, and so propagates a partial sum; otherwise
/// {}.
OperandSet getCastLinearOperands(mlir::Operation *cast);

/// Emits the standard normal CDF or its tanh approximation: GELU(x) = x *
/// CDF(x).
Array emitGeluCdf(const Array &x, llvm::StringRef approximate);
Array emitGeluDerivative(const Array &x, llvm::StringRef approximate);

/// Emits log(1 + x), accurately even if 1 + x rounds to 1.
Array log1p(const Array &x);
Array power(const Array &x, double exponent);
/// Emits the derivative of max(lhs, rhs) with respect to `lhs`: 1 where `lhs`
/// is larger, 0 where `rhs` is larger, and 0.5 where they are equal.
Array emitMaxGradientMask(const Array &lhs, const Array &rhs);
Array emitComparison(const Array &lhs, const Array &rhs,
                     llvm::StringRef predicate);

/// Returns the index that selects the random bits of each local element of
/// `result`. `rows` is the operand of `nn.dropout`, or null.
Array emitDropoutIndices(Emitter &emitter, mlir::Value result,
                         mlir::Value rows);

} // namespace meshwright::nn

#endif // MESHWRIGHT_DIALECTS_NN_OPS_ELEMENTWISE_H
