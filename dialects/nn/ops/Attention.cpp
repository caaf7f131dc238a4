// The verifier, sharding rule, FLOP count and fuzzer sample of `nn.attention`.
// AttentionLowering.h declares its lowerings.

#include "dialects/nn/ops/AttentionLowering.h"

#include <numeric>

using namespace mlir;

namespace meshwright::nn {

LogicalResult AttentionOp::verify() {
  int64_t headCount = dist::getGlobalShape(getQuery())[1];
  int64_t kvHeadCount = dist::getGlobalShape(getKey())[1];
  if (headCount % kvHeadCount != 0)
    return emitOpError() << "has " << headCount
                         << " query heads; expected a multiple of its "
                         << kvHeadCount << " key/value heads";
  if (getWindow().value_or(1) < 1)
    return emitOpError() << "has window " << *getWindow()
                         << "; expected at least 1";
  if (getSoftCap() && !(*getSoftCap() > 0))
    return emitOpError() << "has soft_cap " << *getSoftCap()
                         << "; expected a positive number";
  if (getSinks() && !dist::getScalarType(getSinks()).isFloat())
    return emitOpError() << "has sinks of type "
                         << dist::getScalarType(getSinks())
                         << "; expected a floating-point type";
  return success();
}

ShardingRule AttentionOp::getRule() {
  using Dim = ShardingRule::Dim;
  Shape queryShape = dist::getGlobalShape(getQuery()),
        keyShape = dist::getGlobalShape(getKey());
  ShardingRule rule;
  Dim batchDim = rule.addParallelFactors(queryShape[0]),
      kvHeads = rule.addParallelFactors(keyShape[1]);
  Dim queryHeads = kvHeads;
  if (queryShape[1] != keyShape[1])
    queryHeads.append(rule.addParallelFactors(queryShape[1] / keyShape[1]));
  Dim queryDim = rule.addParallelFactors(queryShape[2]),
      keyDim = rule.addUnshardableFactor(keyShape[2]);
  Dim featureDim = rule.addUnshardableFactor(queryShape[3]);
  Dim valueFeatureDim =
      rule.addUnshardableFactor(dist::getGlobalShape(getValue())[3]);
  rule.operands = {{batchDim, queryHeads, queryDim, featureDim},
                   {batchDim, kvHeads, keyDim, featureDim},
                   {batchDim, kvHeads, keyDim, valueFeatureDim}};
  if (hasKeyRanges())
    rule.operands.push_back(
        {batchDim, {}, queryDim, rule.addUnshardableFactor(2)});
  else if (getMask())
    rule.operands.push_back(
        rule.getBroadcastMap({batchDim, queryHeads, queryDim, keyDim},
                             dist::getGlobalShape(getMask())));
  if (getHasSinks())
    rule.operands.push_back({queryHeads});
  rule.results = {{batchDim, queryHeads, queryDim, valueFeatureDim}};
  return rule;
}

double AttentionOp::getFlops() {
  auto queryElementCount = llvm::product_of(dist::getGlobalShape(getQuery()));
  return 4 * static_cast<double>(queryElementCount) * estimateKeyCount(*this);
}

OpSpec AttentionOp::sample(Sampler &sampler) {
  Value query = sampler.sampleTensor(4);
  Shape queryShape = dist::getGlobalShape(query);
  Shape keyShape{queryShape[0], std::gcd(queryShape[1], sampler.sampleExtent()),
                 sampler.sampleBool() ? queryShape[2] : sampler.sampleExtent(),
                 queryShape[3]};
  OpSpec spec{{query, sampler.sampleFloats(keyShape),
               sampler.sampleFloats({keyShape[0], keyShape[1], keyShape[2],
                                     sampler.sampleExtent()})},
              {sampler.sampleBoolAttr("causal"),
               {"p", sampler.getF64FloatAttr(sampler.sampleBool() ? 0.25 : 0)}},
              sampler.getF32Type()};
  Shape maskShape = sampler.sampleBroadcastableShape(
      {queryShape[0], queryShape[1], queryShape[2], keyShape[2]});
  if (sampler.sampleInteger(0, 2) == 0)
    spec.attributes.emplace_back(
        "window", sampler.getI64IntegerAttr(sampler.sampleInteger(1, 4)));
  int64_t maskKind = sampler.sampleInteger(0, 5);
  if (maskKind == 0)
    spec.operands.push_back(sampler.sampleFloats(maskShape));
  else if (maskKind == 1)
    spec.operands.push_back(
        sampler.sampleKeyRanges(queryShape[0], queryShape[2], keyShape[2]));
  else if (maskKind == 2 && queryShape[2] == keyShape[2])
    spec.operands.push_back(
        sampler.sampleSequenceMask(queryShape[0], queryShape[2]));
  else if (maskKind <= 3)
    spec.operands.push_back(sampler.sampleMask(maskShape));
  if (sampler.sampleInteger(0, 3) == 0)
    spec.attributes.emplace_back("soft_cap", sampler.getF64FloatAttr(1.5));
  int64_t variant = sampler.sampleInteger(0, 3);
  spec.attributes.emplace_back("finite_mask",
                               sampler.getBoolAttr(variant == 0));
  spec.attributes.emplace_back("has_sinks", sampler.getBoolAttr(variant == 1));
  if (variant == 1)
    spec.operands.push_back(sampler.sampleFloats(queryShape[1]));
  return spec;
}

LogicalResult SequenceMaskOp::verify() {
  if (int64_t rank = getPositions().getType().getRank(); rank != 2)
    return emitOpError() << "has positions of rank " << rank
                         << "; expected [batch, length]";
  return success();
}

ShardingRule SequenceMaskOp::getRule() {
  Shape shape = dist::getGlobalShape(getPositions());
  shape.resize(2, 1);
  ShardingRule rule;
  ShardingRule::Dim batch = rule.addParallelFactors(shape[0]),
                    queries = rule.addUnshardableFactor(shape[1]);
  rule.operands = {{batch, queries}};
  rule.results = {{batch, {}, queries, rule.addUnshardableFactor(shape[1])}};
  return rule;
}

Arrays SequenceMaskOp::lower(Emitter &emitter) {
  exec::Builder &builder = emitter.getBuilder();
  Array positions = emitter.getLocalArray(getPositions());
  auto [batchSize, length] = std::pair(positions.shape[0], positions.shape[1]);
  Array previous = pad(slice(positions, 1, 0, length - 1), 1, 1, length);
  Array indices = convert(builder.createIota(length), builder.getI32Type());
  Array starts = select(equal(positions, previous + 1), 0, indices);
  // The index at which each token's sequence starts.
  Array sequences = reduce(select(indices <= reshape(indices, {length, 1}),
                                  reshape(starts, {batchSize, 1, length}), 0),
                           -1, ReductionKind::Max);
  return {equal(reshape(sequences, {batchSize, 1, length, 1}),
                reshape(sequences, {batchSize, 1, 1, length}))};
}

OpSpec SequenceMaskOp::sample(Sampler &sampler) {
  return {{sampler.sampleIndices(
              {sampler.sampleExtent(), sampler.sampleExtent()}, 3)},
          {},
          sampler.getI1Type()};
}

} // namespace meshwright::nn
