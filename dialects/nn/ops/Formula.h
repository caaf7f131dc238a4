// Evaluates a block of element-wise ops on scalars, such as an optimizer or an
// activation function, for each element of arrays.

#ifndef MESHWRIGHT_DIALECTS_NN_OPS_FORMULA_H
#define MESHWRIGHT_DIALECTS_NN_OPS_FORMULA_H

#include "dialects/nn/Nn.h"

namespace meshwright::nn {

/// Checks the ops of `block`. An error calls the block `description`.
mlir::LogicalResult verifyFormula(mlir::Block &block,
                                  llvm::StringRef description);

class FormulaEvaluator final : private Emitter {
public:
  /// Emits the ops of `block`.
  FormulaEvaluator(exec::Builder &builder, mlir::Block &block,
                   ArrayRef<Array> arguments);

  /// Returns the operands of the terminator.
  Arrays getResults() const;
  /// Emits the gradients of the arguments from that of the only result.
  Arrays emitGradients(const Array &resultGradient);

private:
  exec::Builder &getBuilder() override { return builder; }
  Array getLocalArray(mlir::Value value) override { return arrays.at(value); }
  Shape getLocalShape(mlir::Value) override { return {}; }
  Array emitGlobalIndices(ArrayRef<TensorDim>, mlir::Type) override {
    llvm_unreachable("a formula does not depend on positions");
  }
  Array emitLocalIndices(TensorDim, const Array &) override {
    llvm_unreachable("a formula does not depend on positions");
  }
  Array emitRandomBits(exec::Function, const Array &, uint64_t) override {
    llvm_unreachable("a formula is not random");
  }
  void emitIndexCheck(const Array &, int64_t) override {
    llvm_unreachable("a formula has no indices");
  }

  mlir::Block &block;
  exec::Builder &builder;
  llvm::DenseMap<mlir::Value, Array> arrays;
};

} // namespace meshwright::nn

#endif // MESHWRIGHT_DIALECTS_NN_OPS_FORMULA_H
