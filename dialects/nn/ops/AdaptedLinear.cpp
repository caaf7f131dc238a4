// Implements `nn.adapted_linear`. On a GPU, the adapter extends the contraction
// of the base GEMM, so that its term is never stored:
//
//   y  = [x,  x * down^T] * [weight, up]^T
//   dx = [dy, dy * up]    * [weight^T, down^T]^T
//
// Adding `up * down` to the weight instead would round small updates away.
// In FP8, only the base GEMMs are quantized, and add to the adapter's term.

#include "dialects/nn/ops/Matmul.h"

using namespace mlir;

namespace meshwright::nn {

namespace {

/// Returns whether extending the contraction saves memory traffic. It avoids
/// writing and reading the result once, but copies the weight. An input that a
/// library call computes is copied too.
bool shouldExtendContraction(ArrayRef<Array> parts, const Array &weight,
                             int64_t rank) {
  constexpr int64_t kAlignment = 8;
  int64_t m = parts.front().shape[0], k = weight.shape[0], n = weight.shape[1];
  bool copiesInput =
      parts.size() == 1 && !parts.front().value.getDefiningOp<exec::MapOp>();
  return weight.builder->getTarget().isGpu() &&
         exec::isHalf(weight.getElementType()) && weight.size() > 0 &&
         (k | n | rank) % kAlignment == 0 &&
         3 * m * n > 4 * k * (n + (copiesInput ? m : 0));
}

/// Returns the matrices `parts` side by side, in rows of `rowLength` elements.
/// The remaining columns are undefined.
Array concatWithPitch(ArrayRef<Array> parts, int64_t rowLength) {
  SmallVector<exec::InsertedSlice> slices;
  int64_t offset = 0;
  for (const Array &part : parts) {
    slices.push_back({part, exec::StridedIndexMap::getStrided(
                                part.shape, {rowLength, 1}, offset)});
    offset += part.shape[1];
  }
  const Array &first = parts.front();
  return first.builder->insertSlices({first.shape[0], rowLength},
                                     first.getElementType(), slices,
                                     /*zeroesGaps=*/false);
}

/// Returns a row length for `columnCount` columns that aligns rows to 128
/// bytes.
int64_t getRowLength(int64_t columnCount) {
  return static_cast<int64_t>(llvm::alignTo(columnCount, 64));
}

struct Projection {
  /// Null, or the matrix that holds the other two side by side.
  Array extended;
  Array input, projection;
  /// Without `extended`: `input` as the base GEMM reads it.
  exec::ScaledMatrix operand;
};

/// Emits `x * down` for the matrix `x` whose column blocks are `parts`. Calls
/// with equal arguments share their ops.
Projection emitProjection(const LinearLowering &base, Fp8Operand role,
                          ArrayRef<Array> parts, const Array &weight,
                          const Array &down) {
  auto [k, rank] = std::pair(down.shape[0], down.shape[1]);
  if (base.usesFp8() || !shouldExtendContraction(parts, weight, rank)) {
    Array x = concat(parts, 1);
    // Emitted first, so that it fuses with the kernel that computes `parts`.
    exec::ScaledMatrix operand = base.prepareOperand(role, parts);
    return {{}, x, getOrCreateMatmul(x, down), operand};
  }
  Array extended =
      appendProduct(concatWithPitch(parts, getRowLength(k + rank)), down);
  return {extended, slice(extended, 1, 0, k), slice(extended, 1, k, k + rank)};
}

/// Emits `x * (weight + down * up) + bias`, for `weight` [k, n] and `up` [rank,
/// n].
Array emitAdaptedProduct(const LinearLowering &base,
                         const Projection &projected, const Array &weight,
                         const Array &up, const Array &bias) {
  const auto &[extended, x, projection, operand] = projected;
  Type type = x.getElementType();
  if (!extended) {
    Type sumType =
        x.builder->getTarget().isGpu() ? type : x.builder->getF32Type();
    Array sum = matmul(projection, up, sumType, bias);
    if (sum.size() > 0 && x.size() > 0)
      sum = addMatmul(sum, operand, base.prepareOperand(Fp8Weight, weight));
    return convert(sum, type);
  }
  int64_t depth = weight.shape[0] + up.shape[0];
  // The alias keeps a recomputed layer from reusing, and so saving, this copy.
  Array extendedWeight =
      isTransposed(weight)
          ? transpose(slice(
                concatWithPitch({transpose(weight), createAlias(transpose(up))},
                                getRowLength(depth)),
                1, 0, depth))
          : exec::concat({weight, up}, 0);
  return matmul(slice(extended, 1, 0, depth), extendedWeight, type, bias);
}

/// The operands of one adapted layer that is equivalent to several.
struct FusedOperands {
  FusedOperands(ArrayRef<AdaptedLinearOp> ops, Emitter &emitter) {
    Arrays weights, downs, ups, biases;
    for (AdaptedLinearOp op : ops) {
      input = emitter.getLocalArray(op.getInput());
      weights.push_back(emitter.getLocalArray(op.getWeight()));
      downs.push_back(emitter.getLocalArray(op.getDown()));
      ups.push_back(emitter.getLocalArray(op.getUp()));
      if (op.getBias())
        biases.push_back(emitter.getLocalArray(op.getBias()));
      scale = op.getScale();
    }
    weight = concat(weights, 0);
    down = concat(downs, 0);
    if (!biases.empty())
      bias = concat(biases, 0);
    up = convert(createBlockDiagonal(ups) * scale, input.getElementType());
  }

  /// `blocks` have equal column counts.
  static Array createBlockDiagonal(ArrayRef<Array> blocks) {
    Array stacked = concat(blocks, 0);
    auto [rowCount, width] = std::pair(stacked.shape[0], stacked.shape[1]);
    if (blocks.size() == 1)
      return stacked;
    Array rows =
        reshape(stacked.builder->createIota(rowCount), {rowCount, 1, 1});
    Array blockIndices =
        stacked.builder->createConstant({}, rows.getElementType(), 0);
    int64_t end = 0;
    for (auto [index, block] : llvm::enumerate(blocks.drop_back())) {
      end += block.shape[0];
      blockIndices = select(rows < static_cast<double>(end), blockIndices,
                            static_cast<double>(index + 1));
    }
    int64_t blockCount = std::ssize(blocks);
    Array columns =
        reshape(stacked.builder->createIota(blockCount), {blockCount, 1});
    return reshape(select(equal(blockIndices, columns),
                          reshape(stacked, {rowCount, 1, width}), 0),
                   {rowCount, blockCount * width});
  }

  /// `up` includes the scale.
  Array input, weight, down, up, bias;
  double scale = 1;
};

} // namespace

Array emitAdaptedLinears(ArrayRef<AdaptedLinearOp> ops, Emitter &emitter) {
  FusedOperands fused(ops, emitter);
  Shape shape = fused.input.shape;
  shape.back() = fused.weight.shape[0];
  Array weight = transpose(fused.weight);
  LinearLowering base(ops.front(), emitter);
  Projection projected =
      emitProjection(base, Fp8Input, flattenToMatrix(fused.input), weight,
                     transpose(fused.down));
  return reshape(emitAdaptedProduct(base, projected, weight,
                                    transpose(fused.up), fused.bias),
                 shape);
}

SmallVector<Arrays> emitAdaptedLinearGradients(ArrayRef<AdaptedLinearOp> ops,
                                               Emitter &emitter,
                                               ArrayRef<Array> gradients) {
  FusedOperands fused(ops, emitter);
  Type type = fused.input.getElementType();
  LinearLowering base(ops.front(), emitter);
  Projection forward =
      emitProjection(base, Fp8Input, flattenToMatrix(fused.input),
                     transpose(fused.weight), transpose(fused.down));
  auto parts = llvm::map_to_vector(gradients, flattenToMatrix);
  Projection backward =
      emitProjection(base, Fp8Gradient, parts, fused.weight, fused.up);
  Array dy = backward.input;
  Array dUp =
      matmul(transpose(dy), forward.projection, dy.builder->getF32Type());
  Array dDown = matmul(transpose(backward.projection), forward.input, type);
  // Emitted last, so that its user can become its epilogue.
  Array dx = emitAdaptedProduct(base, backward, fused.weight, fused.down, {});
  Arrays baseGradients = base.emitGradients(forward.input, fused.weight, dy);

  SmallVector<Arrays> results;
  int64_t end = 0, rank = fused.down.shape[0] / std::ssize(ops);
  for (const Array &gradient : gradients) {
    int64_t begin = std::exchange(end, end + gradient.getDimSize(-1)),
            column = std::ssize(results) * rank;
    results.push_back(
        {reshape(dx, fused.input.shape), slice(baseGradients[1], 0, begin, end),
         slice(dDown, 0, column, column + rank),
         slice(slice(dUp, 0, begin, end), 1, column, column + rank) *
             fused.scale,
         slice(baseGradients[2], 0, begin, end)});
  }
  return results;
}

ShardingRule AdaptedLinearOp::getRule() {
  ShardingRule rule = getLinearRule(getInput(), getWeight());
  ShardingRule::Dim outFeatures = rule.operands[1][0],
                    inFeatures = rule.operands[1][1];
  ShardingRule::Dim rank =
      rule.addUnshardableFactor(dist::getGlobalShape(getDown()).front());
  rule.operands.append({{rank, inFeatures}, {outFeatures, rank}});
  if (!getFp8Slots())
    rule.addLinearOperands(0);
  if (getBias()) {
    rule.addend = rule.operands.size();
    rule.operands.push_back({outFeatures});
  }
  return rule;
}

double AdaptedLinearOp::getFlops() {
  Shape input = dist::getGlobalShape(getInput());
  double flopsPerRow = 0;
  for (Value weight : {getWeight(), getDown(), getUp()})
    flopsPerRow +=
        2 * static_cast<double>(llvm::product_of(dist::getGlobalShape(weight)));
  return flopsPerRow *
         static_cast<double>(llvm::product_of(ArrayRef(input).drop_back()));
}

Arrays AdaptedLinearOp::lower(Emitter &emitter) {
  return {emitAdaptedLinears(*this, emitter)};
}

Arrays AdaptedLinearOp::lowerGradient(Emitter &emitter,
                                      ArrayRef<Array> gradients) {
  return emitAdaptedLinearGradients(*this, emitter, gradients).front();
}

OpSpec AdaptedLinearOp::sample(Sampler &sampler) {
  OpSpec spec = LinearOp::sample(sampler);
  Shape weight = dist::getGlobalShape(spec.operands[1]);
  int64_t rank = sampler.sampleInteger(1, 3);
  spec.operands.insert(spec.operands.begin() + 2,
                       {sampler.sampleFloats({rank, weight[1]}),
                        sampler.sampleFloats({weight[0], rank})});
  spec.attributes.emplace_back("scale", sampler.getF64FloatAttr(0.5));
  return spec;
}

} // namespace meshwright::nn
