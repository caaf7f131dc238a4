// Implements the ops of Indexing.td.

#include "dialects/nn/Nn.h"

using namespace mlir;

namespace meshwright::nn {

//===----------------------------------------------------------------------===//
// ArgsortOp and CumsumOp
//===----------------------------------------------------------------------===//

static int64_t getIndexCount(ArgsortOp op) {
  return op.getCount().value_or(dist::getGlobalShape(op.getInput()).back());
}

LogicalResult ArgsortOp::verify() {
  int64_t count = getIndexCount(*this),
          length = dist::getGlobalShape(getInput()).back();
  if (count < 1 || count > length)
    return emitOpError() << "has count " << count << "; expected 1 to "
                         << length;
  return success();
}

ShardingRule ArgsortOp::getRule() {
  ShardingRule rule = getUnshardableDimRule(getInput(), -1);
  rule.results[0].back() = rule.addUnshardableFactor(getIndexCount(*this));
  return rule;
}

Arrays ArgsortOp::lower(Emitter &emitter) {
  return {argsort(emitter.getLocalArray(getInput()), getDescending(),
                  getIndexCount(*this))};
}

// The keys are integers, so that rounding cannot change the order.
OpSpec ArgsortOp::sample(Sampler &sampler) {
  Shape shape = dist::getGlobalShape(sampler.sampleTensor(1));
  return {{sampler.sampleBoundedIndices(shape, 4)},
          {sampler.sampleBoolAttr("descending"),
           {"count",
            sampler.getI64IntegerAttr(sampler.sampleInteger(1, shape.back()))}},
          sampler.getI64Type()};
}

ShardingRule CumsumOp::getRule() {
  ShardingRule rule = getUnshardableDimRule(getInput(), -1);
  rule.addLinearOperands(0);
  return rule;
}

Arrays CumsumOp::lower(Emitter &emitter) {
  return {cumsum(emitter.getLocalArray(getInput()))};
}

Arrays CumsumOp::lowerGradient(Emitter &, ArrayRef<Array> gradients) {
  return {cumsum(gradients.front(), /*isReversed=*/true)};
}

OpSpec CumsumOp::sample(Sampler &sampler) {
  return {{sampler.sampleTensor(1)}};
}

//===----------------------------------------------------------------------===//
// GatherOp and ScatterOp
//===----------------------------------------------------------------------===//

/// Returns n for a `table` [..., n, width].
static int64_t getTableLength(Value table) {
  return dist::getGlobalShape(table).end()[-2];
}

/// Each op is a matmul with one-hot rows, and the transpose of the other.
static ShardingRule getIndexingRule(Value input, int64_t resultLength,
                                    bool isGather, ReductionKind reduction) {
  Shape shape = dist::getGlobalShape(input);
  ShardingRule rule;
  ShardingRule::Map batch =
      rule.addParallelFactors(ArrayRef(shape).drop_back(2));
  ShardingRule::Dim inputRows =
                        rule.addReductionFactor(shape.end()[-2], reduction),
                    resultRows = rule.addParallelFactors(resultLength),
                    width = rule.addParallelFactors(shape.back());
  rule.operands = {appendDims(batch, isGather ? resultRows : inputRows),
                   appendDims(batch, {inputRows, width})};
  rule.results = {appendDims(batch, {resultRows, width})};
  if (reduction == ReductionKind::Sum)
    rule.addLinearOperands(1);
  return rule;
}

namespace {
/// The rows that `indices` select in a rank's shard of `table`.
class RowSelection {
public:
  RowSelection(Emitter &emitter, Value indices, Value table)
      : builder(emitter.getBuilder()),
        tableShape(emitter.getLocalShape(table)) {
    Array global =
        convert(emitter.getLocalArray(indices), builder.getI64Type());
    batchSize = llvm::product_of(ArrayRef(tableShape).drop_back(2));
    rows = reshape(
        emitter.emitLocalIndices({table, std::ssize(tableShape) - 2}, global),
        {batchSize, global.shape.back(), 1});
    selectedShape = global.shape;
    selectedShape.push_back(tableShape.back());
  }

  Array gatherRows(const Array &table) const {
    Array selected =
        gather(reshape(table, {batchSize * getLength(), getWidth()}),
               maximum(getFlatRows(), 0));
    return reshape(select(reshape(rows, {rows.size(), 1}) >= 0, selected, 0),
                   selectedShape);
  }

  Array scatterRows(const Array &source, ReductionKind reduction) const {
    // A reduction needs no atomics, which would contend for few rows.
    constexpr int64_t kMaxReducedLength = 128;
    double identity = reduction == ReductionKind::Sum
                          ? 0
                          : -std::numeric_limits<double>::infinity();
    int64_t indexCount = rows.shape[1];
    Array terms =
        reshape(upcastToF32(source), {batchSize, 1, indexCount, getWidth()});
    if (getWidth() == 1 &&
        std::min(getLength(), indexCount) <= kMaxReducedLength) {
      Array isSelected =
          equal(reshape(rows, {batchSize, 1, indexCount, 1}),
                reshape(builder.createIota(getLength()), {getLength(), 1, 1}));
      return reshape(reduce(select(isSelected, terms, identity), 2, reduction),
                     tableShape);
    }
    Array table = builder.createConstant({batchSize * getLength(), getWidth()},
                                         terms.getElementType(), identity);
    return reshape((reduction == ReductionKind::Sum
                        ? exec::scatter
                        : exec::scatterMax)(table, getFlatRows(), terms),
                   tableShape);
  }

private:
  int64_t getLength() const { return tableShape.end()[-2]; }
  int64_t getWidth() const { return tableShape.back(); }
  Array getFlatRows() const {
    Array starts = reshape(builder.createIota(batchSize), {batchSize, 1, 1}) *
                   static_cast<double>(getLength());
    return flatten(select(rows >= 0, rows + starts, -1));
  }

  exec::Builder &builder;
  Shape tableShape, selectedShape;
  int64_t batchSize = 0;
  /// [batchSize, m, 1], with -1 for a row of another shard.
  Array rows;
};
} // namespace

ShardingRule GatherOp::getRule() {
  Shape indices = dist::getGlobalShape(getIndices());
  return getIndexingRule(getInput(), indices.empty() ? 1 : indices.back(),
                         /*isGather=*/true, ReductionKind::Sum);
}

std::optional<IndexRange> GatherOp::getIndexRange(unsigned operandIndex) {
  return operandIndex == 0 ? std::optional(IndexRange{
                                 getTableLength(getInput()), std::nullopt})
                           : std::nullopt;
}

Arrays GatherOp::lower(Emitter &emitter) {
  return {RowSelection(emitter, getIndices(), getInput())
              .gatherRows(emitter.getLocalArray(getInput()))};
}

Arrays GatherOp::lowerGradient(Emitter &emitter, ArrayRef<Array> gradients) {
  return {Array(), RowSelection(emitter, getIndices(), getInput())
                       .scatterRows(gradients.front(), ReductionKind::Sum)};
}

OpSpec GatherOp::sample(Sampler &sampler) {
  Value x = sampler.sampleTensor(2);
  Shape indices = dist::getGlobalShape(x);
  indices.pop_back();
  indices.back() = sampler.sampleExtent();
  return {{sampler.sampleIndices(indices, getTableLength(x)), x}};
}

static ReductionKind getReduction(ScatterOp op) {
  return op.getMaximum() ? ReductionKind::Max : ReductionKind::Sum;
}

LogicalResult ScatterOp::verify() {
  if (getMaximum() && !dist::getScalarType(getInput()).isInteger())
    return emitOpError("has `maximum`; expected an input of integers");
  return success();
}

ShardingRule ScatterOp::getRule() {
  return getIndexingRule(getInput(), getTableLength(getResult()),
                         /*isGather=*/false, getReduction(*this));
}

std::optional<IndexRange> ScatterOp::getIndexRange(unsigned operandIndex) {
  return operandIndex == 0 ? std::optional(IndexRange{
                                 getTableLength(getResult()), std::nullopt})
                           : std::nullopt;
}

Arrays ScatterOp::lower(Emitter &emitter) {
  return {
      RowSelection(emitter, getIndices(), getResult())
          .scatterRows(emitter.getLocalArray(getInput()), getReduction(*this))};
}

Arrays ScatterOp::lowerGradient(Emitter &emitter, ArrayRef<Array> gradients) {
  return {Array(), RowSelection(emitter, getIndices(), getResult())
                       .gatherRows(gradients.front())};
}

OpSpec ScatterOp::sample(Sampler &sampler) {
  Value x = sampler.sampleTensor(2);
  Shape shape = dist::getGlobalShape(x),
        indices(shape.begin(), shape.end() - 1);
  shape.end()[-2] = sampler.sampleExtent();
  return {{sampler.sampleIndices(indices, shape.end()[-2]), x}, {}, {}, shape};
}

} // namespace meshwright::nn
