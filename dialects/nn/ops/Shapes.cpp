// Implements the ops of Shapes.td.

#include "dialects/nn/Nn.h"

#include <numeric>

using namespace mlir;

namespace meshwright::nn {

using Dim = ShardingRule::Dim;
using Map = ShardingRule::Map;

/// Folds `op`, which does not reorder elements, to its input if both have the
/// same type. A result that has a name, a mesh or a `dist.shard` is kept,
/// because those would otherwise be lost or apply to the input.
static OpFoldResult foldIdentity(Operation *op) {
  Value input = op->getOperand(0);
  if (input.getType() != op->getResult(0).getType() ||
      !op->getDiscardableAttrs().empty() ||
      llvm::any_of(op->getUsers(), llvm::IsaPred<dist::ShardOp>))
    return {};
  return input;
}

//===----------------------------------------------------------------------===//
// ReshapeOp
//===----------------------------------------------------------------------===//

LogicalResult ReshapeOp::verify() {
  if (failed(verifyTensorType(getLoc(), getType())))
    return failure();
  int64_t inputCount = llvm::product_of(dist::getGlobalShape(getInput()));
  int64_t resultCount = llvm::product_of(dist::getGlobalShape(getResult()));
  if (inputCount != resultCount)
    return emitOpError() << "reshapes " << inputCount << " elements to "
                         << resultCount << "; expected equal element counts";
  return success();
}

OpFoldResult ReshapeOp::fold(FoldAdaptor) { return foldIdentity(*this); }

namespace {
/// Iterates over the dimensions of a reshape's input or result, and assigns
/// factors to them from major to minor.
struct ReshapeCursor {
  /// For each dimension, the size that no factor covers yet.
  Shape unassignedSizes;
  Map map;
  size_t dim = 0;

  explicit ReshapeCursor(Value value)
      : unassignedSizes(dist::getGlobalShape(value)),
        map(unassignedSizes.size()) {}

  /// Returns the unassigned size of the first incomplete dimension, or 1 if
  /// there is none.
  int64_t getNextSize() {
    while (dim < unassignedSizes.size() && unassignedSizes[dim] == 1)
      ++dim;
    return dim < unassignedSizes.size() ? unassignedSizes[dim] : 1;
  }

  void assignFactor(const Dim &factor, int64_t size) {
    map[dim].append(factor);
    unassignedSizes[dim] /= size;
  }
};
} // namespace

// Where the two shapes have no common factor, as in 3x4 to 4x3, the dimensions
// are unshardable until the two sides have covered equal element counts.
ShardingRule ReshapeOp::getRule() {
  ShardingRule rule;
  ReshapeCursor input(getInput()), result(getResult());
  while (input.getNextSize() > 1) {
    if (int64_t size = std::gcd(input.getNextSize(), result.getNextSize());
        size > 1) {
      Dim factor = rule.addParallelFactors(size);
      input.assignFactor(factor, size);
      result.assignFactor(factor, size);
      continue;
    }
    int64_t inputSize = 1, resultSize = 1;
    do {
      auto [cursor, coveredSize] = inputSize <= resultSize
                                       ? std::tie(input, inputSize)
                                       : std::tie(result, resultSize);
      int64_t size = cursor.getNextSize();
      cursor.assignFactor(rule.addUnshardableFactor(size), size);
      coveredSize *= size;
    } while (inputSize != resultSize);
  }
  rule.operands = {input.map};
  rule.results = {result.map};
  rule.addDataMovementOperands(0);
  return rule;
}

Arrays ReshapeOp::lower(Emitter &emitter) {
  return {reshape(emitter.getLocalArray(getInput()),
                  emitter.getLocalShape(getResult()))};
}

Arrays ReshapeOp::lowerGradient(Emitter &emitter, ArrayRef<Array> gradients) {
  return {reshape(gradients.front(), emitter.getLocalShape(getInput()))};
}

OpSpec ReshapeOp::sample(Sampler &sampler) {
  Value x = sampler.sampleTensor(1);
  int64_t remainingSize = llvm::product_of(dist::getGlobalShape(x));
  Shape shape;
  for (int64_t count = sampler.sampleInteger(0, 3); count > 0; --count) {
    shape.push_back(std::gcd(remainingSize,
                             sampler.sampleExtent() * sampler.sampleExtent()));
    remainingSize /= shape.back();
  }
  shape.push_back(remainingSize);
  return {{x}, {}, {}, shape};
}

//===----------------------------------------------------------------------===//
// BroadcastOp and TransposeOp
//===----------------------------------------------------------------------===//

ShardingRule BroadcastOp::getRule() {
  ShardingRule rule;
  rule.results = {rule.addParallelFactors(dist::getGlobalShape(getResult()))};
  rule.operands = {
      rule.getBroadcastMap(rule.results[0], dist::getGlobalShape(getInput()))};
  rule.addDataMovementOperands(0);
  return rule;
}

Arrays BroadcastOp::lower(Emitter &emitter) {
  return {broadcast(emitter.getLocalArray(getInput()),
                    emitter.getLocalShape(getResult()))};
}

Arrays BroadcastOp::lowerGradient(Emitter &, ArrayRef<Array> gradients) {
  return {gradients.front()};
}

OpSpec BroadcastOp::sample(Sampler &sampler) {
  Shape shape = dist::getGlobalShape(sampler.sampleTensor());
  if (shape.size() < 3)
    shape.insert(shape.begin(), sampler.sampleExtent());
  return {{sampler.sampleFloats(sampler.sampleBroadcastableShape(shape))},
          {},
          {},
          shape};
}

LogicalResult TransposeOp::verify() {
  if (std::cmp_not_equal(getDims().size(), getInput().getType().getRank()))
    return emitOpError() << "has " << getDims().size()
                         << " dims; expected a permutation of the input's "
                         << getInput().getType().getRank() << " dimensions";
  return verifyDims(*this, toIntegerVector(getDims()));
}

static Shape getPermutation(TransposeOp op) {
  Shape dims = toIntegerVector(op.getDims());
  for (int64_t &dim : dims)
    dim = normalizeDim(dim, op.getInput());
  return dims;
}

OpFoldResult TransposeOp::fold(FoldAdaptor) {
  return llvm::is_sorted(getPermutation(*this)) ? foldIdentity(*this)
                                                : OpFoldResult();
}

ShardingRule TransposeOp::getRule() {
  ShardingRule rule;
  rule.operands = {rule.addParallelFactors(dist::getGlobalShape(getInput()))};
  rule.results.emplace_back();
  for (int64_t dim : getPermutation(*this))
    rule.results[0].push_back(rule.operands[0][dim]);
  rule.addDataMovementOperands(0);
  return rule;
}

Arrays TransposeOp::lower(Emitter &emitter) {
  return {transpose(emitter.getLocalArray(getInput()), getPermutation(*this))};
}

Arrays TransposeOp::lowerGradient(Emitter &, ArrayRef<Array> gradients) {
  Shape inverse(getDims().size());
  for (auto [index, dim] : llvm::enumerate(getPermutation(*this)))
    inverse[dim] = static_cast<int64_t>(index);
  return {transpose(gradients.front(), inverse)};
}

OpSpec TransposeOp::sample(Sampler &sampler) {
  Value x = sampler.sampleTensor(2);
  Shape dims;
  for (int64_t dim : llvm::seq(cast<ShapedType>(x.getType()).getRank()))
    dims.insert(dims.begin() + sampler.sampleInteger(0, dim), dim);
  return {{x}, {{"dims", sampler.getI64ArrayAttr(dims)}}};
}

//===----------------------------------------------------------------------===//
// SliceOp, SplitOp and ConcatOp
//===----------------------------------------------------------------------===//

/// Returns a map for each of `sizes`: the shape of `x`, with that size along
/// `dim`. Each size is a multiple of `blockSize`. Only the factor within a
/// block is shardable, so a fused QKV projection of 3 x 768 is sharded by
/// heads.
static SmallVector<Map> createBlockMaps(ShardingRule &rule, Value x,
                                        int64_t dim, int64_t blockSize,
                                        ArrayRef<int64_t> sizes) {
  Shape shape = dist::getGlobalShape(x);
  dim = normalizeDim(dim, x);
  shape[dim] = blockSize;
  SmallVector<Map> maps(sizes.size(), rule.addParallelFactors(shape));
  for (auto [map, size] : llvm::zip(maps, sizes))
    if (size != blockSize)
      map[dim].insert(map[dim].begin(),
                      rule.addUnshardableFactor(size / blockSize).front());
  return maps;
}

static int64_t computeGcd(ArrayRef<int64_t> sizes) {
  return std::reduce(sizes.begin(), sizes.end(), int64_t{0},
                     std::gcd<int64_t, int64_t>);
}

static int64_t getExtent(Value x, int64_t dim) {
  return dist::getGlobalShape(x)[normalizeDim(dim, x)];
}

/// Converts `bound`, a global index at a block boundary along `dim`, to an
/// index in the rank's shard of `x`.
static int64_t getLocalBound(Emitter &emitter, Value x, int64_t dim,
                             int64_t bound) {
  int64_t divisor = std::gcd(bound, getExtent(x, dim));
  return emitter.getLocalShape(x)[normalizeDim(dim, x)] /
         (getExtent(x, dim) / divisor) * (bound / divisor);
}

/// Splits `array` along `dim` into slices with the local shapes of `parts`.
static Arrays splitIntoParts(Emitter &emitter, const Array &array, int64_t dim,
                             ValueRange parts) {
  Arrays arrays;
  int64_t begin = 0;
  for (Value part : parts) {
    int64_t end = begin + emitter.getLocalShape(part)[normalizeDim(dim, part)];
    arrays.push_back(slice(array, dim, std::exchange(begin, end), end));
  }
  return arrays;
}

LogicalResult SliceOp::verify() {
  if (failed(verifyDims(*this, getDim())))
    return failure();
  int64_t extent = getExtent(getInput(), getDim());
  if (getStart() < 0 || getStart() >= getEnd() || getEnd() > extent)
    return emitOpError() << "has start " << getStart() << " and end "
                         << getEnd()
                         << "; expected 0 <= start < end <= " << extent;
  return success();
}

ShardingRule SliceOp::getRule() {
  ShardingRule rule;
  int64_t extent = getExtent(getInput(), getDim());
  auto maps = createBlockMaps(rule, getInput(), getDim(),
                              computeGcd({extent, getStart(), getEnd()}),
                              {extent, getEnd() - getStart()});
  rule.operands = {maps[0]};
  rule.results = {maps[1]};
  rule.addDataMovementOperands(0);
  return rule;
}

Arrays SliceOp::lower(Emitter &emitter) {
  return {slice(emitter.getLocalArray(getInput()), getDim(),
                getLocalBound(emitter, getInput(), getDim(), getStart()),
                getLocalBound(emitter, getInput(), getDim(), getEnd()))};
}

Arrays SliceOp::lowerGradient(Emitter &emitter, ArrayRef<Array> gradients) {
  return {pad(gradients.front(), getDim(),
              getLocalBound(emitter, getInput(), getDim(), getStart()),
              emitter.getLocalArray(getInput()).getDimSize(getDim()))};
}

OpSpec SliceOp::sample(Sampler &sampler) {
  Value x = sampler.sampleTensor(1);
  int64_t dim = sampler.sampleDim(x),
          start = sampler.sampleInteger(0, getExtent(x, dim) - 1);
  return {{x},
          {{"dim", sampler.getI64IntegerAttr(dim)},
           {"start", sampler.getI64IntegerAttr(start)},
           {"end", sampler.getI64IntegerAttr(
                       sampler.sampleInteger(start + 1, getExtent(x, dim)))}}};
}

LogicalResult SplitOp::verify() {
  if (failed(verifyDims(*this, getDim())))
    return failure();
  Shape sizes = toIntegerVector(getSizes());
  int64_t extent = getExtent(getInput(), getDim());
  auto isValidSize = [&](int64_t size) { return size >= 1 && size <= extent; };
  if (!llvm::all_of(sizes, isValidSize) || llvm::sum_of(sizes) != extent)
    return emitOpError() << "has sizes " << getSizes()
                         << "; expected positive sizes that add up to "
                         << extent;
  return success();
}

ShardingRule SplitOp::getRule() {
  ShardingRule rule;
  Shape sizes = toIntegerVector(getSizes());
  sizes.push_back(getExtent(getInput(), getDim()));
  auto maps =
      createBlockMaps(rule, getInput(), getDim(), computeGcd(sizes), sizes);
  rule.operands = {maps.pop_back_val()};
  rule.results.assign(maps);
  rule.addDataMovementOperands(0);
  return rule;
}

Arrays SplitOp::lower(Emitter &emitter) {
  return splitIntoParts(emitter, emitter.getLocalArray(getInput()), getDim(),
                        getParts());
}

Arrays SplitOp::lowerGradient(Emitter &, ArrayRef<Array> gradients) {
  return {concat(gradients, getDim())};
}

OpSpec SplitOp::sample(Sampler &sampler) {
  Value x = sampler.sampleTensor(1);
  int64_t dim = sampler.sampleDim(x), remainingSize = getExtent(x, dim);
  Shape sizes;
  for (; remainingSize > 0; remainingSize -= sizes.back())
    sizes.push_back(
        sampler.sampleInteger((remainingSize + 2) / 3, remainingSize));
  return {{x},
          {{"dim", sampler.getI64IntegerAttr(dim)},
           {"sizes", sampler.getI64ArrayAttr(sizes)}}};
}

LogicalResult ConcatOp::verify() {
  if (!llvm::all_equal(llvm::map_range(getInputs(), [](Value input) {
        return cast<ShapedType>(input.getType()).getRank();
      })))
    return emitOpError() << "has operand types (" << getInputs().getTypes()
                         << "); expected tensors of equal rank";
  return verifyDims(*this, getDim());
}

ShardingRule ConcatOp::getRule() {
  ShardingRule rule;
  Shape sizes;
  for (Value input : getInputs())
    sizes.push_back(getExtent(input, getDim()));
  sizes.push_back(llvm::sum_of(sizes));
  auto maps =
      createBlockMaps(rule, getOperand(0), getDim(), computeGcd(sizes), sizes);
  rule.results = {maps.pop_back_val()};
  rule.operands.assign(maps);
  rule.addDataMovementOperands(llvm::to_vector(llvm::seq(getNumOperands())));
  return rule;
}

Arrays ConcatOp::lower(Emitter &emitter) {
  Arrays inputs;
  for (Value input : getInputs())
    inputs.push_back(emitter.getLocalArray(input));
  return {concat(inputs, getDim())};
}

Arrays ConcatOp::lowerGradient(Emitter &emitter, ArrayRef<Array> gradients) {
  return splitIntoParts(emitter, gradients.front(), getDim(), getInputs());
}

OpSpec ConcatOp::sample(Sampler &sampler) {
  Value x = sampler.sampleTensor(1);
  int64_t dim = sampler.sampleDim(x);
  Shape shape = dist::getGlobalShape(x);
  if (sampler.sampleBool())
    shape[dim] = sampler.sampleExtent();
  return {{x, sampler.sampleFloats(shape)},
          {{"dim", sampler.getI64IntegerAttr(dim)}}};
}

} // namespace meshwright::nn
