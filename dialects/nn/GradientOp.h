// Gradient ops. Every op `nn.x` that has operands has a dynamically registered
// op `nn.x_grad`, which refers to the forward op through its last operand.

#ifndef MESHWRIGHT_DIALECTS_NN_GRADIENTOP_H
#define MESHWRIGHT_DIALECTS_NN_GRADIENTOP_H

#include "dialects/nn/TensorOp.h"

namespace mlir {
class ExtensibleDialect;
} // namespace mlir

namespace meshwright::nn {

/// `%dx, %dw = nn.linear_grad %dy of %y wrt [0, 1]` computes the gradients of
/// operands 0 and 1 of the op that defines `%y`.
class GradientOp {
public:
  /// Returns null if `op` is not a gradient op.
  static GradientOp dynCast(mlir::Operation *op);
  static GradientOp create(mlir::OpBuilder &builder, TensorOp forward,
                           mlir::ValueRange resultGradients,
                           ArrayRef<int32_t> operandIndices,
                           mlir::TypeRange types);
  static void registerGradientOps(mlir::ExtensibleDialect *dialect);

  explicit operator bool() const { return op != nullptr; }
  mlir::Operation *operator->() const { return op; }

  TensorOp getForward() const;
  mlir::OperandRange getResultGradients() const {
    return op->getOperands().drop_back();
  }
  /// Returns, for each result, the index of the corresponding forward operand.
  ArrayRef<int32_t> getOperandIndices() const;

private:
  explicit GradientOp(mlir::Operation *op) : op(op) {}

  mlir::Operation *op;
};

} // namespace meshwright::nn

#endif // MESHWRIGHT_DIALECTS_NN_GRADIENTOP_H
