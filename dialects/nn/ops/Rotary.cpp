// Implements `nn.rotary`, the rotary position embedding.

#include "dialects/nn/Nn.h"

using namespace mlir;

namespace meshwright::nn {

LogicalResult RotaryOp::verify() {
  int64_t headDim = dist::getGlobalShape(getInput()).back();
  if (headDim % 2 != 0)
    return emitOpError() << "has a last dimension of size " << headDim
                         << "; expected an even size";
  if (getBase() <= 0)
    return emitOpError() << "has base " << getBase()
                         << "; expected a positive number";
  return success();
}

ShardingRule RotaryOp::getRule() {
  ShardingRule rule = getUnshardableDimRule(getInput(), -1);
  if (getPositions()) {
    ShardingRule::Map positions = rule.results[0];
    positions.back().clear();
    rule.operands.push_back(
        rule.getBroadcastMap(positions, dist::getGlobalShape(getPositions())));
  }
  rule.addLinearOperands(0);
  return rule;
}

/// Rotates `x` by its positions' angles. `direction` is 1 for the forward pass,
/// and -1 for the gradient, which is the inverse rotation.
static Array emitRotation(RotaryOp op, Emitter &emitter, const Array &x,
                          double direction) {
  exec::Builder &builder = emitter.getBuilder();
  Type f32 = builder.getF32Type();
  int64_t halfDim = x.getDimSize(-1) / 2, sequenceLength = x.getDimSize(-2);
  Array frequency =
      exp(convert(builder.createIota(halfDim), f32) *
          (-std::log(op.getBase()) / static_cast<double>(halfDim)));
  Array position = op.getPositions()
                       ? emitter.getLocalArray(op.getPositions())
                       : reshape(emitter.emitGlobalIndices(
                                     {{op.getInput(), x.getRank() - 2}}),
                                 {sequenceLength, 1});
  Shape positionShape = position.shape;
  positionShape.push_back(1);
  Array angle = reshape(convert(position, f32), positionShape) * frequency;
  Array cosine = cos(angle), sine = sin(angle) * direction;

  Shape halvesShape(ArrayRef(x.shape).drop_back());
  halvesShape.append({2, halfDim});
  Array halves = reshape(x, halvesShape);
  Array firstHalf = slice(halves, -2, 0, 1),
        secondHalf = slice(halves, -2, 1, 2);
  Array isFirstHalf = equal(reshape(builder.createIota(2), {2, 1}), 0);
  return reshape(
      fma(halves, cosine, select(isFirstHalf, -secondHalf, firstHalf) * sine),
      x.shape);
}

Arrays RotaryOp::lower(Emitter &emitter) {
  return {emitRotation(*this, emitter, emitter.getLocalArray(getInput()), 1)};
}

Arrays RotaryOp::lowerGradient(Emitter &emitter, ArrayRef<Array> gradients) {
  return {emitRotation(*this, emitter, gradients.front(), -1)};
}

OpSpec RotaryOp::sample(Sampler &sampler) {
  Shape shape = dist::getGlobalShape(sampler.sampleTensor(2));
  shape.back() += shape.back() % 2;
  OpSpec spec{{sampler.sampleFloats(shape)}, {}, sampler.getF32Type()};
  shape.back() = 1;
  if (sampler.sampleBool())
    spec.operands.push_back(sampler.sampleIndices(shape, 50));
  return spec;
}

} // namespace meshwright::nn
