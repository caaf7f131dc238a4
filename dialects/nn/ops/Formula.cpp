#include "dialects/nn/ops/Formula.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace meshwright::nn {

LogicalResult verifyFormula(Block &block, StringRef description) {
  for (Operation &op : block.without_terminator())
    if ((!op.hasTrait<OpTrait::PointwiseFormula>() &&
         !isa<ConstantOp, DetachOp>(op)) ||
        op.hasTrait<OpTrait::HasDropout>() || op.getNumResults() != 1 ||
        op.getResult(0).getType() !=
            RankedTensorType::get({}, getElementTypeOrSelf(op.getResult(0))))
      return emitError(op.getLoc())
             << "'" << op.getName() << "' is not allowed in " << description
             << "; expected a constant or an element-wise op on scalars";
  return success();
}

FormulaEvaluator::FormulaEvaluator(exec::Builder &builder, Block &block,
                                   ArrayRef<Array> arguments)
    : block(block), builder(builder) {
  for (auto [argument, array] :
       llvm::zip_equal(block.getArguments(), arguments))
    arrays[argument] = array;
  for (Operation &op : block.without_terminator())
    arrays[op.getResult(0)] = convert(cast<TensorOp>(op).lower(*this).front(),
                                      dist::getScalarType(op.getResult(0)));
}

Arrays FormulaEvaluator::getResults() const {
  return llvm::map_to_vector<3>(
      block.getTerminator()->getOperands(),
      [&](Value result) { return arrays.at(result); });
}

Arrays FormulaEvaluator::emitGradients(const Array &resultGradient) {
  llvm::DenseMap<Value, Array> gradients{
      {block.getTerminator()->getOperand(0), resultGradient}};
  for (Operation &op : llvm::reverse(block.without_terminator())) {
    Array gradient = gradients.lookup(op.getResult(0));
    if (!gradient || op.getNumOperands() == 0)
      continue;
    for (auto [operand, term] :
         llvm::zip(op.getOpOperands(),
                   cast<TensorOp>(op).lowerGradient(*this, gradient)))
      if (term && dist::getScalarType(operand.get()).isFloat() &&
          cast<TensorOp>(op).isDifferentiable(operand.getOperandNumber())) {
        Array &total = gradients[operand.get()];
        total = total ? total + term : term;
      }
  }
  return llvm::map_to_vector<3>(block.getArguments(), [&](Value argument) {
    return gradients.lookup_or(
        argument,
        builder.createConstant(resultGradient.shape, builder.getF32Type(), 0));
  });
}

} // namespace meshwright::nn
