// Implements the ops of Lookups.td.

#include "dialects/nn/Nn.h"

using namespace mlir;

namespace meshwright::nn {

//===----------------------------------------------------------------------===//
// EmbeddingOp
//===----------------------------------------------------------------------===//

static int64_t getRowCount(EmbeddingOp op) {
  return dist::getGlobalShape(op.getTable()).front();
}

LogicalResult EmbeddingOp::verify() {
  int64_t paddingIndex = getPaddingIdx().value_or(0);
  if (paddingIndex < 0 || paddingIndex >= getRowCount(*this))
    return emitOpError() << "has padding_idx " << paddingIndex
                         << "; expected 0 <= padding_idx < "
                         << getRowCount(*this);
  return success();
}

// A lookup is a matmul with one-hot rows, so the row dimension is a reduction.
ShardingRule EmbeddingOp::getRule() {
  ShardingRule rule;
  ShardingRule::Map ids =
      rule.addParallelFactors(dist::getGlobalShape(getIds()));
  ShardingRule::Dim rows = rule.addReductionFactor(getRowCount(*this));
  ShardingRule::Dim width =
      rule.addParallelFactors(dist::getGlobalShape(getTable())[1]);
  rule.operands = {ids, {rows, width}};
  rule.results = {appendDims(ids, width)};
  rule.addLinearOperands(1);
  return rule;
}

std::optional<IndexRange> EmbeddingOp::getIndexRange(unsigned) {
  return IndexRange{getRowCount(*this), std::nullopt};
}

/// Emits the row of each id in the rank's shard of the table, or -1 for an id
/// that belongs to another shard.
static Array emitLocalRowIndices(EmbeddingOp op, Emitter &emitter) {
  Array ids = convert(emitter.getLocalArray(op.getIds()),
                      emitter.getBuilder().getI64Type());
  return emitter.emitLocalIndices({op.getTable(), 0}, ids);
}

Arrays EmbeddingOp::lower(Emitter &emitter) {
  Array rows = emitLocalRowIndices(*this, emitter);
  Array gatheredRows =
      gather(emitter.getLocalArray(getTable()), maximum(rows, 0));
  Shape columnShape = rows.shape;
  columnShape.push_back(1);
  return {select(reshape(rows, columnShape) >= 0, gatheredRows, 0)};
}

Arrays EmbeddingOp::lowerGradient(Emitter &emitter, ArrayRef<Array> gradients) {
  Array rows = emitLocalRowIndices(*this, emitter);
  if (std::optional<int64_t> paddingIndex = getPaddingIdx())
    rows = select(equal(emitter.getLocalArray(getIds()),
                        static_cast<double>(*paddingIndex)),
                  -1, rows);
  return {Array(), scatter(emitter.getBuilder().createConstant(
                               emitter.getLocalShape(getTable()),
                               emitter.getBuilder().getF32Type(), 0),
                           rows, gradients.front())};
}

OpSpec EmbeddingOp::sample(Sampler &sampler) {
  Shape ids = dist::getGlobalShape(sampler.sampleTensor());
  ids.truncate(std::min<size_t>(ids.size(), 2));
  int64_t rows = sampler.sampleExtent() * sampler.sampleInteger(1, 2);
  OpSpec spec{{sampler.sampleIndices(ids, rows),
               sampler.sampleFloats({rows, sampler.sampleExtent()})}};
  if (sampler.sampleBool())
    spec.attributes.emplace_back("padding_idx",
                                 sampler.getI64IntegerAttr(rows / 2));
  return spec;
}

//===----------------------------------------------------------------------===//
// SelectTokensOp
//===----------------------------------------------------------------------===//

ShardingRule SelectTokensOp::getRule() {
  ShardingRule rule = getUnshardableDimRule(getInput(), 1);
  Shape slots = dist::getGlobalShape(getSlots());
  ShardingRule::Dim rows = rule.operands[0][0], tokens = rule.operands[0][1];
  rule.results[0][1] =
      rule.addUnshardableFactor(slots.empty() ? 1 : slots.back());
  rule.operands.append({{rows, rule.results[0][1]}, {rows, tokens}});
  rule.addLinearOperands(0);
  return rule;
}

static Array emitSelection(const Array &x, const Array &slots) {
  exec::Builder &builder = *x.builder;
  auto [rowCount, slotCount] =
      std::pair(x.shape[0], static_cast<double>(x.shape[1]));
  Shape shape = x.shape;
  shape[1] = slots.shape[1];
  Array isValid = (slots >= 0) & (slots < slotCount);
  Array indices =
      select(isValid, convert(slots, builder.getI64Type()), 0) +
      reshape(builder.createIota(rowCount), {rowCount, 1}) * slotCount;
  Array table = reshape(x, {rowCount * x.shape[1],
                            llvm::product_of(ArrayRef(x.shape).drop_front(2))});
  return reshape(select(reshape(isValid, {rowCount, shape[1], 1}),
                        gather(table, indices), 0),
                 shape);
}

Arrays SelectTokensOp::lower(Emitter &emitter) {
  return {emitSelection(emitter.getLocalArray(getInput()),
                        emitter.getLocalArray(getSlots()))};
}

Arrays SelectTokensOp::lowerGradient(Emitter &emitter,
                                     ArrayRef<Array> gradients) {
  return {
      emitSelection(gradients.front(), emitter.getLocalArray(getInverse()))};
}

// Every plan computes the same gradient, even if `inverse` is not the inverse.
OpSpec SelectTokensOp::sample(Sampler &sampler) {
  Value x = sampler.sampleTensor(2);
  Shape shape = dist::getGlobalShape(x);
  int64_t count = sampler.sampleExtent();
  return {{x, sampler.sampleIndices({shape[0], count}, shape[1] + 1),
           sampler.sampleIndices({shape[0], shape[1]}, count + 1)},
          {},
          sampler.getF32Type()};
}

//===----------------------------------------------------------------------===//
// CrossEntropyOp
//===----------------------------------------------------------------------===//

ShardingRule CrossEntropyOp::getRule() {
  ShardingRule rule = getUnshardableDimRule(getLogits(), -1);
  rule.results[0].pop_back();
  rule.operands.push_back(rule.results[0]);
  if (getReduction() != "none")
    rule.results[0].clear();
  return rule;
}

std::optional<IndexRange> CrossEntropyOp::getIndexRange(unsigned) {
  return IndexRange{dist::getGlobalShape(getLogits()).back(), getIgnoreIndex()};
}

bool CrossEntropyOp::isMeanReduction() { return getReduction() == "mean"; }

static Value createCompare(ImplicitLocOpBuilder &builder, Value lhs,
                           StringRef predicate, Value rhs) {
  return createValue<CompareOp>(builder,
                                {{lhs, rhs},
                                 {{"is", builder.getStringAttr(predicate)}},
                                 builder.getI1Type()});
}

static Value createScale(ImplicitLocOpBuilder &builder, Value x,
                         double factor) {
  return createValue<ScaleOp>(builder,
                              {{x}, {{"by", builder.getF64FloatAttr(factor)}}});
}

/// Builds the unreduced loss of each token, logsumexp(logits) - logits[label].
/// Only reductions cross the class dimension, so it can stay sharded.
static Value createTokenLosses(ImplicitLocOpBuilder &builder, Value logits,
                               Value labels, double smoothing) {
  NamedAttribute lastDim("dims", builder.getI64ArrayAttr(-1));
  Shape columnShape = dist::getGlobalShape(labels);
  columnShape.push_back(1);
  Value label = createValue<ReshapeOp>(
      builder,
      {{createValue<CastOp>(builder, {{labels}, {}, builder.getI32Type()})},
       {},
       {},
       columnShape});
  Value classes = createValue<IotaOp>(
      builder,
      {{}, {}, builder.getI32Type(), {dist::getGlobalShape(logits).back()}});

  Value maxLogit = createValue<MaxOp>(
      builder, {{createValue<DetachOp>(builder, {{logits}})},
                {lastDim, {"keepdim", builder.getBoolAttr(true)}}});
  Value shifted = createValue<SubtractOp>(builder, {{logits, maxLogit}});
  Value expSum = createValue<SumOp>(
      builder, {{createValue<ExpOp>(builder, {{shifted}})}, {lastDim}});
  Value labelLogits = createValue<SelectOp>(
      builder, {{createCompare(builder, classes, "eq", label), shifted,
                 createScalar(builder, 0, builder.getF32Type())}});
  Value targetLogit = createValue<SumOp>(builder, {{labelLogits}, {lastDim}});
  if (smoothing > 0)
    targetLogit = createValue<AddOp>(
        builder,
        {{createScale(builder, targetLogit, 1 - smoothing),
          createScale(builder,
                      createValue<MeanOp>(builder, {{shifted}, {lastDim}}),
                      smoothing)}});
  return createValue<SubtractOp>(
      builder, {{createValue<LogOp>(builder, {{expSum}}), targetLogit}});
}

Value CrossEntropyOp::expand(ImplicitLocOpBuilder &builder, bool) {
  Type f32 = builder.getF32Type();
  Value isCounted =
      createCompare(builder, getLabels(), "ne",
                    createScalar(builder, static_cast<double>(getIgnoreIndex()),
                                 dist::getScalarType(getLabels())));
  // Counted before the logits are read, so that the logits' gradient, which
  // needs the count, can fuse with the forward kernel.
  Value labelCount =
      createValue<SumOp>(builder, {{createCast(builder, isCounted, f32)}});
  Value loss = createValue<SelectOp>(
      builder,
      {{isCounted,
        createTokenLosses(builder, createCast(builder, getLogits(), f32),
                          getLabels(), getLabelSmoothing()),
        createScalar(builder, 0, f32)}});
  if (getReduction() != "none")
    loss = createValue<SumOp>(builder, {{loss}});
  if (getReduction() == "mean")
    loss = createValue<DivideOp>(builder, {{loss, labelCount}});
  return createCast(builder, loss, getType().getElementType());
}

OpSpec CrossEntropyOp::sample(Sampler &sampler) {
  Value logits = sampler.sampleTensor(1);
  Shape labels = dist::getGlobalShape(logits);
  int64_t classes = labels.pop_back_val();
  // The mean would be NaN if every label were ignored.
  bool ignoresLabels = sampler.sampleBool();
  StringRef reduction = sampler.sampleBool() ? "none"
                        : ignoresLabels      ? "sum"
                                             : "mean";
  return {
      {logits, sampler.sampleIndices(labels, classes)},
      {{"ignore_index", sampler.getI64IntegerAttr(ignoresLabels ? 0 : -100)},
       {"label_smoothing",
        sampler.getF64FloatAttr(sampler.sampleBool() ? 0.125 : 0)},
       {"reduction", sampler.getStringAttr(reduction)}},
      sampler.getF32Type()};
}

//===----------------------------------------------------------------------===//
// CheckIndexOp
//===----------------------------------------------------------------------===//

LogicalResult CheckIndexOp::verify() {
  if (getLimit() < 0)
    return emitOpError() << "has limit " << getLimit()
                         << "; expected at least 0";
  return success();
}

ShardingRule CheckIndexOp::getRule() {
  ShardingRule rule;
  rule.operands = {rule.addParallelFactors(dist::getGlobalShape(getIndices()))};
  rule.results = {rule.operands.front()};
  return rule;
}

std::optional<IndexRange> CheckIndexOp::getIndexRange(unsigned) {
  return IndexRange{getLimit(), getIgnoreIndex()};
}

Arrays CheckIndexOp::lower(Emitter &emitter) {
  Array indices = convert(emitter.getLocalArray(getIndices()),
                          emitter.getBuilder().getI64Type());
  Array isValid = (indices >= 0) & (indices < static_cast<double>(getLimit()));
  if (std::optional<int64_t> ignored = getIgnoreIndex())
    isValid = isValid | equal(indices, static_cast<double>(*ignored));
  emitter.emitIndexCheck(isValid, getId());
  return {emitter.getLocalArray(getIndices())};
}

OpSpec CheckIndexOp::sample(Sampler &sampler) {
  int64_t limit = sampler.sampleExtent();
  return {{sampler.sampleIndices(dist::getGlobalShape(sampler.sampleTensor()),
                                 limit)},
          {{"limit", sampler.getI64IntegerAttr(limit)}}};
}

} // namespace meshwright::nn
