#include "dialects/nn/Nn.h"

using namespace mlir;

namespace meshwright::nn {

double toDouble(Attribute number) {
  if (auto integer = dyn_cast<IntegerAttr>(number))
    return static_cast<double>(integer.getInt());
  return cast<FloatAttr>(number).getValueAsDouble();
}

Shape toIntegerVector(ArrayAttr integers) {
  Shape values;
  for (auto integer : integers.getAsRange<IntegerAttr>())
    values.push_back(integer.getInt());
  return values;
}

int64_t normalizeDim(int64_t dim, Value tensor) {
  return dim < 0 ? dim + cast<ShapedType>(tensor.getType()).getRank() : dim;
}

LogicalResult verifyDims(Operation *op, ArrayRef<int64_t> dims) {
  Value tensor = op->getNumOperands() ? op->getOperand(0) : op->getResult(0);
  int64_t rank = cast<ShapedType>(tensor.getType()).getRank();
  Shape seenDims;
  for (int64_t dim : dims) {
    if (dim < -rank || dim >= rank)
      return op->emitOpError()
             << "names dimension " << dim << " of a tensor of rank " << rank;
    if (llvm::is_contained(seenDims, normalizeDim(dim, tensor)))
      return op->emitOpError() << "names dimension " << dim
                               << " twice; dimensions must be unique";
    seenDims.push_back(normalizeDim(dim, tensor));
  }
  return success();
}

ShardingRule getUnshardableDimRule(Value input, int64_t dim) {
  ShardingRule rule;
  ShardingRule::Map map = rule.addParallelFactors(dist::getGlobalShape(input));
  rule.factors[normalizeDim(dim, input)].requiresReplication = true;
  rule.operands = {map};
  rule.results = {map};
  return rule;
}

Value createScalar(ImplicitLocOpBuilder &builder, double value, Type type) {
  return createValue<ConstantOp>(
      builder, {{}, {{"value", builder.getF64FloatAttr(value)}}, type});
}

Value createCast(ImplicitLocOpBuilder &builder, Value input, Type type) {
  if (dist::getScalarType(input) == type)
    return input;
  return CastOp::create(
      builder, cast<RankedTensorType>(input.getType()).clone(type), input);
}

} // namespace meshwright::nn
