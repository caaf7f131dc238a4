#include "dialects/nn/ops/Elementwise.h"

#include "dialects/nn/Nn.h"

#include <numbers>

using namespace mlir;

namespace meshwright::nn {

ShardingRule getElementwiseRule(Operation *op,
                                ArrayRef<OperandSet> linearOperands) {
  Shape shape;
  for (Value operand : op->getOperands())
    shape = exec::broadcastShapes(shape, dist::getGlobalShape(operand));
  ShardingRule rule;
  rule.results = {rule.addParallelFactors(shape)};
  for (Value operand : op->getOperands())
    rule.operands.push_back(
        rule.getBroadcastMap(rule.results[0], dist::getGlobalShape(operand)));
  if (isa<MultiplyOp>(op) && op->hasAttr(kPerMicroBatchAttrName)) {
    rule.partialPropagationRules.push_back(
        {ReductionKind::Sum, {0, 1}, /*isForMicroBatches=*/true});
    return rule;
  }
  for (const OperandSet &operands : linearOperands)
    if (!operands.empty())
      rule.addLinearOperands(operands);
  return rule;
}

OperandSet getCastLinearOperands(Operation *cast) {
  Type inputType = dist::getScalarType(cast->getOperand(0));
  Type resultType = dist::getScalarType(cast->getResult(0));
  return inputType == resultType || (inputType.isFloat() && resultType.isF32())
             ? OperandSet{0}
             : OperandSet{};
}

Array emitDropoutIndices(Emitter &emitter, Value result, Value rows) {
  Shape shape = dist::getGlobalShape(result);
  if (!rows || shape.empty())
    return emitter.emitGlobalIndices(result);
  Array rowIndices =
      convert(emitter.getLocalArray(rows), emitter.getBuilder().getI64Type());
  return rowIndices * static_cast<double>(shape.back()) +
         emitter.emitGlobalIndices({{result, std::ssize(shape) - 1}});
}

// The tanh approximation is computed as (1 + tanh(u)) / 2 = sigmoid(2u), which
// needs one exponential. These are the coefficients of 2u.
static constexpr double kGeluLinearCoefficient =
    M_2_SQRTPI * std::numbers::sqrt2;
static constexpr double kGeluCubicCoefficient =
    0.044715 * kGeluLinearCoefficient;

/// Emits the standard normal tail probability P(Z > x) for `x` >= 0, with an
/// absolute error under 2e-8. The polynomial approximates its logarithm, and
/// tends to -inf as `x` grows.
static Array emitNormalTail(const Array &x) {
  Array polynomial = fma(x, -1.61845966e-6, 2.33852268e-5);
  for (double coefficient :
       {-1.11800144e-4, -1.32879324e-4, 4.93996722e-3, -3.64135263e-2,
        -0.318291994, -0.797885907, -std::numbers::ln2})
    polynomial = fma(polynomial, x, coefficient);
  return exp(polynomial);
}

Array emitGeluCdf(const Array &x, StringRef approximate) {
  if (approximate == "tanh")
    return sigmoid(x *
                   fma(x * x, kGeluCubicCoefficient, kGeluLinearCoefficient));
  Array tail = emitNormalTail(abs(x));
  return select(x < 0, tail, 1 - tail);
}

Array emitGeluDerivative(const Array &x, StringRef approximate) {
  Array cdf = emitGeluCdf(x, approximate);
  Array cdfDerivative =
      approximate == "tanh"
          ? fma(-cdf, cdf, cdf) *
                fma(x * x, 3 * kGeluCubicCoefficient, kGeluLinearCoefficient)
          : exp(x * x * -0.5) * (std::numbers::inv_sqrtpi * M_SQRT1_2);
  return fma(x, cdfDerivative, cdf);
}

Array log1p(const Array &x) {
  Array sum = 1 + x;
  return select(equal(sum, 1), x, log(sum) * (x / (sum - 1)));
}

Array power(const Array &x, double exponent) {
  if (exponent == 0)
    return x.builder->createConstant(x.shape, x.builder->getF32Type(), 1);
  if (exponent < 0)
    return 1 / power(x, -exponent);
  if (exponent == 0.5)
    return sqrt(x);
  if (exponent != std::floor(exponent))
    return exp(log(x) * exponent);
  if (exponent == 1)
    return x;
  Array halfPower = power(x, std::floor(exponent / 2));
  return std::fmod(exponent, 2) == 0 ? halfPower * halfPower
                                     : halfPower * halfPower * x;
}

Array emitMaxGradientMask(const Array &lhs, const Array &rhs) {
  return select(equal(lhs, rhs), 0.5, select(lhs < rhs, 0, 1));
}

Array emitComparison(const Array &lhs, const Array &rhs, StringRef predicate) {
  if (predicate == "eq")
    return equal(lhs, rhs);
  if (predicate == "ne")
    return ~equal(lhs, rhs);
  auto [low, high] =
      predicate[0] == 'l' ? std::tie(lhs, rhs) : std::tie(rhs, lhs);
  return predicate[1] == 't' ? low < high : low <= high;
}

//===----------------------------------------------------------------------===//
// DetachOp
//===----------------------------------------------------------------------===//

ShardingRule DetachOp::getRule() {
  return getElementwiseRule(*this,
                            {getSurrogate() ? OperandSet{} : OperandSet{0}});
}

Arrays DetachOp::lower(Emitter &emitter) {
  Array input = emitter.getLocalArray(getInput());
  return {broadcast(
      input,
      exec::broadcastShapes(input.shape, emitter.getLocalShape(getResult())))};
}

bool DetachOp::isDifferentiable(unsigned operandIndex) {
  return operandIndex == 1;
}

Arrays DetachOp::lowerGradient(Emitter &, ArrayRef<Array> gradients) {
  return {Array(), gradients.front()};
}

OpSpec DetachOp::sample(Sampler &sampler) { return {{sampler.sampleTensor()}}; }

} // namespace meshwright::nn
