// Implements the ops of Norms.td.

#include "dialects/nn/Nn.h"

using namespace mlir;

namespace meshwright::nn {

//===----------------------------------------------------------------------===//
// LayerNormOp and RmsNormOp
//===----------------------------------------------------------------------===//

static ShardingRule getNormRule(Operation *op) {
  ShardingRule rule = getUnshardableDimRule(op->getOperand(0), -1);
  ShardingRule::Map affine{rule.operands[0].back()};
  rule.operands.append(std::min(op->getNumOperands() - 1, 2U), affine);
  return rule;
}

static Array emitRowMean(const Array &x) {
  return sum(x, -1) * (1.0 / static_cast<double>(x.getDimSize(-1)));
}

namespace {
/// The normalized rows, before the affine transform. The backward pass emits
/// the same ops again, which CSE replaces with those of the forward pass.
struct NormalizedRows {
  Array values, inverseStdDev;

  NormalizedRows(Array x, bool subtractMean, double eps) {
    if (subtractMean)
      x = x - emitRowMean(x);
    inverseStdDev = 1 / sqrt(emitRowMean(x * x) + eps);
    values = x * inverseStdDev;
  }
};
} // namespace

static Array lowerNorm(Operation *op, Emitter &emitter, bool subtractMean,
                       double eps) {
  Array y = NormalizedRows(emitter.getLocalArray(op->getOperand(0)),
                           subtractMean, eps)
                .values;
  if (op->getNumOperands() == 3)
    return fma(y, emitter.getLocalArray(op->getOperand(1)),
               emitter.getLocalArray(op->getOperand(2)));
  return op->getNumOperands() == 2
             ? y * emitter.getLocalArray(op->getOperand(1))
             : y;
}

static Arrays lowerNormGradient(Operation *op, Emitter &emitter,
                                const Array &dy, bool subtractMean,
                                double eps) {
  NormalizedRows normalized(emitter.getLocalArray(op->getOperand(0)),
                            subtractMean, eps);
  Array dNormalized = op->getNumOperands() > 1
                          ? dy * emitter.getLocalArray(op->getOperand(1))
                          : dy;
  Array dx = fma(normalized.values,
                 -emitRowMean(dNormalized * normalized.values), dNormalized);
  if (subtractMean)
    dx = dx - emitRowMean(dNormalized);
  return {dx * normalized.inverseStdDev, dy * normalized.values, dy};
}

static OpSpec sampleNorm(Sampler &sampler, int64_t maxAffineCount) {
  // A large eps keeps rows with a near-zero variance well conditioned.
  OpSpec spec{{sampler.sampleTensor(1)},
              {{"eps", sampler.getF64FloatAttr(0.25)}}};
  int64_t width = dist::getGlobalShape(spec.operands[0]).back();
  for (int64_t count = sampler.sampleInteger(0, maxAffineCount); count > 0;
       --count)
    spec.operands.push_back(sampler.sampleFloats(width));
  return spec;
}

ShardingRule LayerNormOp::getRule() { return getNormRule(*this); }
OpSpec LayerNormOp::sample(Sampler &sampler) { return sampleNorm(sampler, 2); }

Arrays LayerNormOp::lower(Emitter &emitter) {
  return {lowerNorm(*this, emitter, /*subtractMean=*/true, getEps())};
}

Arrays LayerNormOp::lowerGradient(Emitter &emitter, ArrayRef<Array> gradients) {
  return lowerNormGradient(*this, emitter, gradients[0], /*subtractMean=*/true,
                           getEps());
}

ShardingRule RmsNormOp::getRule() { return getNormRule(*this); }
OpSpec RmsNormOp::sample(Sampler &sampler) { return sampleNorm(sampler, 1); }

Arrays RmsNormOp::lower(Emitter &emitter) {
  return {lowerNorm(*this, emitter, /*subtractMean=*/false, getEps())};
}

Arrays RmsNormOp::lowerGradient(Emitter &emitter, ArrayRef<Array> gradients) {
  return lowerNormGradient(*this, emitter, gradients[0], /*subtractMean=*/false,
                           getEps());
}

//===----------------------------------------------------------------------===//
// SoftmaxOp and LogSoftmaxOp
//===----------------------------------------------------------------------===//

static OpSpec sampleSoftmax(Sampler &sampler) {
  Value x = sampler.sampleTensor(1);
  return {{x}, {{"dim", sampler.getI64IntegerAttr(sampler.sampleDim(x))}}};
}

static Array subtractMax(const Array &x, int64_t dim) {
  return x - reduce(x, dim, ReductionKind::Max);
}

LogicalResult SoftmaxOp::verify() { return verifyDims(*this, getDim()); }
ShardingRule SoftmaxOp::getRule() {
  return getUnshardableDimRule(getInput(), getDim());
}
OpSpec SoftmaxOp::sample(Sampler &sampler) { return sampleSoftmax(sampler); }

Arrays SoftmaxOp::lower(Emitter &emitter) {
  Array exponentials =
      exp(subtractMax(emitter.getLocalArray(getInput()), getDim()));
  return {exponentials * (1 / sum(exponentials, getDim()))};
}

Arrays SoftmaxOp::lowerGradient(Emitter &emitter, ArrayRef<Array> gradients) {
  Array y = emitter.getLocalArray(getResult());
  const Array &dy = gradients.front();
  return {y * (dy - sum(dy * y, getDim()))};
}

LogicalResult LogSoftmaxOp::verify() { return verifyDims(*this, getDim()); }
ShardingRule LogSoftmaxOp::getRule() {
  return getUnshardableDimRule(getInput(), getDim());
}
OpSpec LogSoftmaxOp::sample(Sampler &sampler) { return sampleSoftmax(sampler); }

Arrays LogSoftmaxOp::lower(Emitter &emitter) {
  Array shifted = subtractMax(emitter.getLocalArray(getInput()), getDim());
  return {shifted - log(sum(exp(shifted), getDim()))};
}

Arrays LogSoftmaxOp::lowerGradient(Emitter &emitter,
                                   ArrayRef<Array> gradients) {
  const Array &dy = gradients.front();
  return {fma(exp(emitter.getLocalArray(getResult())), -sum(dy, getDim()), dy)};
}

} // namespace meshwright::nn
