#include "dialects/nn/ops/Matmul.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace meshwright::nn {

using Dim = ShardingRule::Dim;

Array flattenToMatrix(const Array &x) {
  return reshape(
      x, {llvm::product_of(ArrayRef(x.shape).drop_back()), x.getDimSize(-1)});
}

//===----------------------------------------------------------------------===//
// MatmulOp
//===----------------------------------------------------------------------===//

ShardingRule MatmulOp::getRule() {
  Shape lhs = dist::getGlobalShape(getLhs()),
        rhs = dist::getGlobalShape(getRhs());
  ArrayRef lhsBatch = ArrayRef(lhs).drop_back(2);
  ArrayRef rhsBatch = ArrayRef(rhs).drop_back(2);
  ShardingRule rule;
  ShardingRule::Map batch =
      rule.addParallelFactors(exec::broadcastShapes(lhsBatch, rhsBatch));
  Dim m = rule.addParallelFactors(lhs.end()[getTransposeLhs() ? -1 : -2]);
  Dim k = rule.addReductionFactor(lhs.end()[getTransposeLhs() ? -2 : -1]);
  Dim n = rule.addParallelFactors(rhs.end()[getTransposeRhs() ? -2 : -1]);
  auto getOperandMap = [&](ArrayRef<int64_t> shape, Dim rows, Dim columns,
                           bool transposed) {
    if (transposed)
      std::swap(rows, columns);
    return appendDims(rule.getBroadcastMap(batch, shape), {rows, columns});
  };
  rule.operands = {getOperandMap(lhsBatch, m, k, getTransposeLhs()),
                   getOperandMap(rhsBatch, k, n, getTransposeRhs())};
  rule.results = {appendDims(batch, {m, n})};
  rule.addLinearOperands(0);
  rule.addLinearOperands(1);
  return rule;
}

static Array transposeIf(bool condition, const Array &x) {
  return condition ? transpose(x) : x;
}

Arrays MatmulOp::lower(Emitter &emitter) {
  Array lhs = transposeIf(getTransposeLhs(), emitter.getLocalArray(getLhs()));
  return {matmul(
      lhs, transposeIf(getTransposeRhs(), emitter.getLocalArray(getRhs())),
      lhs.getElementType())};
}

Arrays MatmulOp::lowerGradient(Emitter &emitter, ArrayRef<Array> gradients) {
  Array lhs = transposeIf(getTransposeLhs(), emitter.getLocalArray(getLhs()));
  Array rhs = transposeIf(getTransposeRhs(), emitter.getLocalArray(getRhs()));
  Array dy = gradients.front();
  // Each gradient is computed in its operand's orientation, which avoids a
  // copy.
  auto emitMatmul = [&](const Array &x, const Array &y, bool transposed) {
    return transposed ? matmul(transpose(y), transpose(x), dy.getElementType())
                      : matmul(x, y, dy.getElementType());
  };
  Array dLhs = emitMatmul(dy, transpose(rhs), getTransposeLhs());
  if (rhs.getRank() == 2)
    std::tie(lhs, dy) = std::pair(flattenToMatrix(lhs), flattenToMatrix(dy));
  return {dLhs, emitMatmul(transpose(lhs), dy, getTransposeRhs())};
}

OpSpec MatmulOp::sample(Sampler &sampler) {
  Value lhs = sampler.sampleTensor(2);
  bool transposeLhs = sampler.sampleBool(), transposeRhs = sampler.sampleBool();
  Shape shape = dist::getGlobalShape(lhs);
  Shape rhs = sampler.sampleBroadcastableShape(ArrayRef(shape).drop_back(2));
  rhs.append({shape.end()[transposeLhs ? -2 : -1], sampler.sampleExtent()});
  if (transposeRhs)
    std::swap(rhs.end()[-1], rhs.end()[-2]);
  return {{lhs, sampler.sampleFloats(rhs)},
          {{"transpose_lhs", sampler.getBoolAttr(transposeLhs)},
           {"transpose_rhs", sampler.getBoolAttr(transposeRhs)}}};
}

//===----------------------------------------------------------------------===//
// LinearOp
//===----------------------------------------------------------------------===//

ShardingRule getLinearRule(Value x, Value weight) {
  Shape input = dist::getGlobalShape(x);
  ShardingRule rule;
  ShardingRule::Map batch =
      rule.addParallelFactors(ArrayRef(input).drop_back());
  Dim inFeatures = rule.addReductionFactor(input.back());
  Dim outFeatures =
      rule.addParallelFactors(dist::getGlobalShape(weight).front());
  rule.operands = {appendDims(batch, inFeatures), {outFeatures, inFeatures}};
  rule.results = {appendDims(batch, outFeatures)};
  return rule;
}

ShardingRule LinearOp::getRule() {
  ShardingRule rule = getLinearRule(getInput(), getWeight());
  // Quantization is not linear.
  if (!getFp8Slots()) {
    rule.addLinearOperands(0);
    rule.addLinearOperands(1);
  }
  if (getBias()) {
    rule.operands.push_back({rule.results[0].back()});
    rule.addend = 2;
  }
  return rule;
}

ArrayRef<int64_t> getFp8Slots(Operation *op) {
  return llvm::TypeSwitch<Operation *, ArrayRef<int64_t>>(op)
      .Case<LinearOp, AdaptedLinearOp>([](auto layer) {
        return layer.getFp8Slots().value_or(ArrayRef<int64_t>());
      })
      .Default(ArrayRef<int64_t>());
}

LinearLowering::LinearLowering(Operation *layer, Emitter &emitter)
    : type(dist::getScalarType(layer->getResult(0))) {
  for (auto [slot, index] : llvm::zip(slots, getFp8Slots(layer)))
    slot = emitter.getFp8Slot(index);
}

// Each part is quantized by the kernel that computes it.
exec::ScaledMatrix LinearLowering::prepareOperand(Fp8Operand operand,
                                                  ArrayRef<Array> parts) const {
  auto matrices = llvm::map_to_vector(parts, [&](const Array &part) {
    return quantize(flattenToMatrix(part), slots[operand]);
  });
  return {concat(matrices, 1), slots[operand]};
}

Array LinearLowering::emitResult(const Array &x, const Array &weight,
                                 const Array &bias) const {
  Shape shape = x.shape;
  shape.back() = weight.getDimSize(0);
  exec::ScaledMatrix xMatrix = prepareOperand(Fp8Input, x);
  return reshape(
      matmul(xMatrix, transpose(prepareOperand(Fp8Weight, weight)), type, bias),
      shape);
}

Arrays LinearLowering::emitGradients(const Array &x, const Array &weight,
                                     ArrayRef<Array> gradients) const {
  exec::ScaledMatrix dy = prepareOperand(Fp8Gradient, gradients),
                     xMatrix = prepareOperand(Fp8Input, x);
  // Emitted first, so that it fuses with the kernel that computes `dy`.
  auto columnSums = llvm::map_to_vector(
      usesFp8() ? gradients : ArrayRef(dy.values), [&](const Array &gradient) {
        return convert(sumRows(flattenToMatrix(gradient)), type);
      });
  Array dBias = concat(columnSums, 0);
  // Computed in the weight's storage order, which avoids a transposing copy.
  Array dWeight = isTransposed(weight)
                      ? transpose(matmul(transpose(xMatrix), dy, type))
                      : matmul(transpose(dy), xMatrix, type);
  return {reshape(matmul(dy, prepareOperand(Fp8Weight, weight), type), x.shape),
          dWeight, dBias};
}

Arrays LinearOp::lower(Emitter &emitter) {
  Array x = emitter.getLocalArray(getInput()),
        weight = emitter.getLocalArray(getWeight());
  return {
      LinearLowering(*this, emitter)
          .emitResult(x, weight,
                      getBias() ? emitter.getLocalArray(getBias()) : Array())};
}

Arrays LinearOp::lowerGradient(Emitter &emitter, ArrayRef<Array> gradients) {
  Array x = emitter.getLocalArray(getInput());
  return LinearLowering(*this, emitter)
      .emitGradients(x, emitter.getLocalArray(getWeight()), gradients);
}

OpSpec LinearOp::sample(Sampler &sampler) {
  Value x = sampler.sampleTensor(1);
  int64_t outFeatures = sampler.sampleExtent() * sampler.sampleInteger(1, 2);
  OpSpec spec{
      {x, sampler.sampleFloats({outFeatures, dist::getGlobalShape(x).back()})}};
  if (sampler.sampleBool())
    spec.operands.push_back(sampler.sampleFloats(outFeatures));
  return spec;
}

} // namespace meshwright::nn
