#include "dialects/nn/Sampler.h"

#include "dialects/nn/TensorOp.h"

using namespace mlir;

namespace meshwright::nn {

Operation *createOp(OpBuilder &builder, Location location, StringRef name,
                    const OpSpec &spec) {
  Type type = spec.elementType ? spec.elementType
                               : dist::getScalarType(spec.operands.back());
  OperationState state(location, name, spec.operands,
                       RankedTensorType::get(spec.shape, type),
                       spec.attributes);
  // A temporary op with a placeholder result type provides the rule.
  OwningOpRef<Operation *> temporaryOp(Operation::create(state));
  ShardingRule rule = cast<TensorOp>(*temporaryOp).getRule();
  state.types.clear();
  for (const ShardingRule::Map &map : rule.results)
    state.addTypes(RankedTensorType::get(rule.computeShape(map), type));
  if (spec.buildRegion) {
    ImplicitLocOpBuilder regionBuilder(location, builder.getContext());
    regionBuilder.createBlock(state.addRegion());
    spec.buildRegion(regionBuilder);
  }
  return builder.create(state);
}

int64_t Sampler::sampleDim(Value x) {
  return sampleInteger(0, cast<ShapedType>(x.getType()).getRank() - 1);
}

Shape Sampler::sampleBroadcastableShape(ArrayRef<int64_t> shape) {
  if (sampleBool())
    return Shape(shape);
  Shape result(
      shape.take_back(sampleInteger(0, static_cast<int64_t>(shape.size()))));
  for (int64_t &size : result)
    if (sampleInteger(0, 2) == 0)
      size = 1;
  return result;
}

Value Sampler::sampleBroadcastableTensor(Value x) {
  return sampleFloats(sampleBroadcastableShape(dist::getGlobalShape(x)));
}

NamedAttribute Sampler::sampleBoolAttr(StringRef name) {
  return getNamedAttr(name, getBoolAttr(sampleBool()));
}

} // namespace meshwright::nn
