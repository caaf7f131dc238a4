// Implements the ops of Reductions.td.

#include "dialects/nn/Nn.h"

using namespace mlir;

namespace meshwright::nn {

template <typename Op>
static Shape getReducedDims(Op op) {
  if (!op.getDims())
    return llvm::to_vector<4>(llvm::seq(op.getInput().getType().getRank()));
  Shape dims = toIntegerVector(*op.getDims());
  for (int64_t &dim : dims)
    dim = normalizeDim(dim, op.getInput());
  return dims;
}

template <typename Op>
static LogicalResult verifyReduction(Op op) {
  return op.getDims() ? verifyDims(op, toIntegerVector(*op.getDims()))
                      : success();
}

template <typename Op>
static ShardingRule getReductionRule(Op op, ReductionKind kind) {
  ShardingRule rule;
  rule.operands.emplace_back();
  rule.results.emplace_back();
  Shape dims = getReducedDims(op);
  for (auto [dim, size] :
       llvm::enumerate(dist::getGlobalShape(op.getInput()))) {
    bool isReduced = llvm::is_contained(dims, static_cast<int64_t>(dim));
    ShardingRule::Dim factor = isReduced ? rule.addReductionFactor(size, kind)
                                         : rule.addParallelFactors(size);
    rule.operands[0].push_back(factor);
    if (!isReduced || op.getKeepdim())
      rule.results[0].push_back(isReduced ? ShardingRule::Dim() : factor);
  }
  rule.partialPropagationRules.push_back({kind, {0}});
  return rule;
}

template <typename Op>
static Array lowerReduction(Op op, Emitter &emitter, ReductionKind kind) {
  return reshape(
      reduce(emitter.getLocalArray(op.getInput()), getReducedDims(op), kind),
      emitter.getLocalShape(op.getResult()));
}

/// Broadcasts the result's `gradient` to the shape of the input.
template <typename Op>
static Array broadcastGradient(Op op, Emitter &emitter, const Array &gradient) {
  Shape inputShape = emitter.getLocalShape(op.getInput()),
        keepdimShape = inputShape;
  for (int64_t dim : getReducedDims(op))
    keepdimShape[dim] = 1;
  return broadcast(reshape(gradient, keepdimShape), inputShape);
}

static OpSpec sampleReduction(Sampler &sampler) {
  Value x = sampler.sampleTensor(1);
  Shape dims;
  for (int64_t dim : llvm::seq(cast<ShapedType>(x.getType()).getRank()))
    if (sampler.sampleInteger(0, 2) == 0)
      dims.push_back(dim);
  if (dims.empty())
    dims.push_back(-1);
  return {{x},
          {{"dims", sampler.getI64ArrayAttr(dims)},
           sampler.sampleBoolAttr("keepdim")}};
}

//===----------------------------------------------------------------------===//
// SumOp and MeanOp
//===----------------------------------------------------------------------===//

LogicalResult SumOp::verify() { return verifyReduction(*this); }
ShardingRule SumOp::getRule() {
  return getReductionRule(*this, ReductionKind::Sum);
}
OpSpec SumOp::sample(Sampler &sampler) { return sampleReduction(sampler); }

Arrays SumOp::lower(Emitter &emitter) {
  return {lowerReduction(*this, emitter, ReductionKind::Sum)};
}

Arrays SumOp::lowerGradient(Emitter &emitter, ArrayRef<Array> gradients) {
  return {broadcastGradient(*this, emitter, gradients.front())};
}

/// Returns 1 / (number of reduced elements). It uses global shapes, so that the
/// partial sums of uneven shards add up to the mean.
static double getMeanScale(MeanOp op) {
  return static_cast<double>(
             llvm::product_of(dist::getGlobalShape(op.getResult()))) /
         static_cast<double>(
             llvm::product_of(dist::getGlobalShape(op.getInput())));
}

LogicalResult MeanOp::verify() { return verifyReduction(*this); }
ShardingRule MeanOp::getRule() {
  return getReductionRule(*this, ReductionKind::Sum);
}
bool MeanOp::isMeanReduction() { return true; }
OpSpec MeanOp::sample(Sampler &sampler) { return sampleReduction(sampler); }

Arrays MeanOp::lower(Emitter &emitter) {
  return {lowerReduction(*this, emitter, ReductionKind::Sum) *
          getMeanScale(*this)};
}

Arrays MeanOp::lowerGradient(Emitter &emitter, ArrayRef<Array> gradients) {
  return {broadcastGradient(*this, emitter,
                            gradients.front() * getMeanScale(*this))};
}

//===----------------------------------------------------------------------===//
// MaxOp and MinOp
//===----------------------------------------------------------------------===//

/// Expands a max or min so that its gradient is that of the mean of the
/// elements that equal the extremum. Those are known only after all shards are
/// reduced.
template <typename Op>
static Value expandExtremum(Op op, ImplicitLocOpBuilder &builder) {
  Value x = op.getInput();
  Type type = dist::getScalarType(x);
  NamedAttribute dims("dims", builder.getI64ArrayAttr(getReducedDims(op)));
  NamedAttribute keepdim("keepdim", builder.getBoolAttr(true));
  Value extremum = createValue<Op>(
      builder, {{createValue<DetachOp>(builder, {{x}})}, {dims, keepdim}});
  Value isExtremum =
      createValue<CompareOp>(builder, {{x, extremum},
                                       {{"is", builder.getStringAttr("eq")}},
                                       builder.getI1Type()});
  Value extremumElements = createValue<SelectOp>(
      builder, {{isExtremum, x, createScalar(builder, 0, type)}});
  Value tieCount = createValue<SumOp>(
      builder, {{createValue<CastOp>(builder, {{isExtremum}, {}, type})},
                {dims, keepdim}});
  Value mean = createValue<DivideOp>(
      builder,
      {{createValue<SumOp>(builder, {{extremumElements}, {dims, keepdim}}),
        tieCount}});
  return ReshapeOp::create(builder, op.getType(),
                           createValue<DetachOp>(builder, {{extremum, mean}}));
}

LogicalResult MaxOp::verify() { return verifyReduction(*this); }
ShardingRule MaxOp::getRule() {
  return getReductionRule(*this, ReductionKind::Max);
}
OpSpec MaxOp::sample(Sampler &sampler) { return sampleReduction(sampler); }

Arrays MaxOp::lower(Emitter &emitter) {
  return {lowerReduction(*this, emitter, ReductionKind::Max)};
}

Value MaxOp::expand(ImplicitLocOpBuilder &builder, bool needsGradient) {
  return needsGradient ? expandExtremum(*this, builder) : Value();
}

LogicalResult MinOp::verify() { return verifyReduction(*this); }
ShardingRule MinOp::getRule() {
  return getReductionRule(*this, ReductionKind::Min);
}
OpSpec MinOp::sample(Sampler &sampler) { return sampleReduction(sampler); }

Arrays MinOp::lower(Emitter &emitter) {
  return {lowerReduction(*this, emitter, ReductionKind::Min)};
}

Value MinOp::expand(ImplicitLocOpBuilder &builder, bool needsGradient) {
  return needsGradient ? expandExtremum(*this, builder) : Value();
}

//===----------------------------------------------------------------------===//
// ArgmaxOp
//===----------------------------------------------------------------------===//

LogicalResult ArgmaxOp::verify() { return verifyDims(*this, getDim()); }

ShardingRule ArgmaxOp::getRule() {
  ShardingRule rule = getUnshardableDimRule(getInput(), getDim());
  rule.results[0].erase(&rule.results[0][normalizeDim(getDim(), getInput())]);
  return rule;
}

Arrays ArgmaxOp::lower(Emitter &emitter) {
  Array x = emitter.getLocalArray(getInput());
  int64_t dim = normalizeDim(getDim(), getInput());
  Shape iotaShape(x.getRank(), 1);
  iotaShape[dim] = x.shape[dim];
  // As in PyTorch, NaN compares greater than every number.
  Array isExtremum =
      equal(x, reduce(x, dim, ReductionKind::Max)) | ~equal(x, x);
  Array indices = select(
      isExtremum,
      reshape(emitter.getBuilder().createIota(iotaShape[dim]), iotaShape),
      static_cast<double>(iotaShape[dim]));
  return {reshape(reduce(indices, dim, ReductionKind::Min),
                  emitter.getLocalShape(getResult()))};
}

OpSpec ArgmaxOp::sample(Sampler &sampler) {
  Value x = sampler.sampleTensor(1);
  return {{x},
          {{"dim", sampler.getI64IntegerAttr(sampler.sampleDim(x))}},
          sampler.getI64Type()};
}

} // namespace meshwright::nn
