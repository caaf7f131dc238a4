#include "passes/lower/StepStatistics.h"

#include "passes/lower/ProcessGroup.h"

using namespace mlir;

namespace meshwright {

StepStatistics::StepStatistics(RankClass &ranks, const Settings &settings,
                               const dist::Mesh &world, bool checksIndices,
                               const std::map<StringRef, Shape> &outputShapes)
    : ranks(ranks), builder(ranks.builder), world(world),
      stepCounter(ranks.declareScalar(program::kStepCounterName,
                                      exec::Role::Counter, builder.getI64Type(),
                                      world)) {
  if (checksIndices)
    indexError = builder.createLocalBuffer(1, builder.getF32Type());
  if (settings.microBatches > 1)
    lossAccumulator = builder.createLocalBuffer(1, builder.getF32Type());
  int64_t outputCount = 0;
  for (const auto &[name, shape] : outputShapes) {
    localOutputs[name] = builder.createLocalBuffer(llvm::product_of(shape),
                                                   builder.getF32Type());
    outputCount += llvm::product_of(shape);
  }
  if (!settings.accumulate)
    return;
  lossWeight = builder.createLocalBuffer(1, builder.getF32Type());
  ranks.bindTensor(
      lossWeight,
      ranks.getTensorAttr(program::kLossWeightName, exec::Role::Input, {}),
      dist::Layout::getReplicated(world, {}));
  Type f32 = builder.getF32Type();
  if (outputCount > 0)
    weightedOutputs = createAccumulator(outputCount, f32);
  weightedLoss = createAccumulator(1, f32);
  maxIndexError = createAccumulator(1, f32);
  batchCount = createAccumulator(1, builder.getI64Type());
}

Array StepStatistics::readRandomCounter() {
  Array step = builder.readScalar(stepCounter);
  return batchCount ? step + builder.readScalar(batchCount) * 0x1p40 : step;
}

Value StepStatistics::createAccumulator(int64_t size, Type type) {
  Value buffer = builder.createBuffer(size, type);
  buffer.getDefiningOp<exec::BufferOp>().setAccumulator(true);
  return buffer;
}

void StepStatistics::emitInitialization() {
  builder.writeBuffer(builder.createConstant({}, builder.getI64Type(), 0),
                      stepCounter);
}

void StepStatistics::beginStep() {
  loss = builder.createConstant({}, builder.getF32Type(), 0);
  for (Value buffer : {lossAccumulator, indexError})
    if (buffer)
      builder.writeBuffer(loss, buffer);
  for (Value buffer : llvm::make_second_range(localOutputs))
    builder.writeBuffer(broadcast(loss, exec::getElementCount(buffer)), buffer);
}

void StepStatistics::addOutput(StringRef name, const Array &localValue) {
  builder.writeBuffer(builder.readBuffer(localOutputs[name]) +
                          convert(localValue, builder.getF32Type()),
                      localOutputs[name]);
}

void StepStatistics::addLoss(const Array &localLoss) {
  if (lossAccumulator)
    builder.writeBuffer(builder.readScalar(lossAccumulator) + localLoss,
                        lossAccumulator);
  else
    loss = upcastToF32(localLoss);
}

void StepStatistics::addIndexCheck(const Array &isValid, int64_t checkId) {
  if (isValid.size() == 0)
    return;
  Array errors = convert(~isValid, builder.getF32Type()) *
                 static_cast<double>(checkId + 1);
  Array error = reshape(reduce(flatten(errors), 0, ReductionKind::Max), {});
  builder.writeBuffer(maximum(builder.readScalar(indexError), error),
                      indexError);
}

void StepStatistics::reduceTotals(ValueRange trainedBuckets) {
  Array localLoss =
      lossAccumulator ? builder.readBuffer(lossAccumulator) : loss;
  totals = builder.createUniqueArray<exec::ReduceTotalsOp>(
      2, builder.getF32Type(), localLoss.value, trainedBuckets);
  if (indexError)
    totals =
        exec::concat({totals, getWorldGroup(ranks, world)
                                  .allReduce(builder.readBuffer(indexError),
                                             ReductionKind::Max)},
                     0);
  if (!localOutputs.empty())
    outputs = getWorldGroup(ranks, world)
                  .allReduce(exec::concat(
                      llvm::map_to_vector(llvm::make_second_range(localOutputs),
                                          [&](Value buffer) {
                                            return builder.readBuffer(buffer);
                                          }),
                      0));
  ranks.bindTensor(totals.value,
                   ranks.getTensorAttr(program::kLossAndNormName,
                                       exec::Role::Statistic, totals.shape),
                   dist::Layout::getReplicated(world, totals.shape));
}

Array StepStatistics::accumulateTotals() {
  auto addWeighted = [&](const Array &value, Value buffer) {
    builder.writeBuffer(
        fma(value, readLossWeight(), builder.readBuffer(buffer)), buffer);
  };
  builder.writeBuffer(builder.readScalar(batchCount) + 1, batchCount);
  addWeighted(getTotal(0), weightedLoss);
  if (outputs)
    addWeighted(outputs, weightedOutputs);
  Array isValid = abs(getTotal(0)) <= std::numeric_limits<float>::max();
  if (!indexError)
    return isValid;
  builder.writeBuffer(maximum(builder.readBuffer(maxIndexError), getTotal(2)),
                      maxIndexError);
  return isValid & equal(getTotal(2), 0);
}

void StepStatistics::reduceAccumulatedTotals(ValueRange trainedBuckets) {
  // The accumulated loss is a global sum already.
  Array localLoss =
      ranks.keepOnFirstRank(builder.readBuffer(weightedLoss), world, 0);
  totals = builder.createUniqueArray<exec::ReduceTotalsOp>(
      2, builder.getF32Type(), localLoss.value, trainedBuckets);
  if (indexError)
    totals = exec::concat({totals, builder.readBuffer(maxIndexError)}, 0);
  if (outputs)
    outputs = builder.readBuffer(weightedOutputs);
}

void StepStatistics::recordOutputs() {
  Shape shape{program::kMetricsRingSize, outputs.size()};
  Value ring =
      builder.createLocalBuffer(llvm::product_of(shape), builder.getF32Type());
  ranks.bindTensor(ring,
                   ranks.getTensorAttr(program::kScalarOutputsName,
                                       exec::Role::Statistic, shape),
                   dist::Layout::getReplicated(world, shape));
  writeRingEntry(ring, outputs, builder.readScalar(stepCounter),
                 builder.createConstant({}, builder.getI1Type(), 1));
}

Array StepStatistics::emitOptimizerStep(ValueRange trainedBuckets,
                                        const Array &fp8Status) {
  if (outputs)
    recordOutputs();
  Array totalLoss = getTotal(0), squaredNorm = getTotal(1), canSkip;
  if (fp8Status) {
    using enum program::Fp8Status;
    squaredNorm = select(equal(fp8Status, std::to_underlying(InRange)),
                         squaredNorm, std::numeric_limits<double>::infinity());
    canSkip = equal(fp8Status, std::to_underlying(OutOfRange));
  }
  Array norm = sqrt(squaredNorm);
  Value totalIndexError = indexError ? getTotal(2).value : nullptr;
  Type flagType = exec::Builder::getFlatType({}, builder.getI1Type());
  auto step = exec::OptimizerStepOp::create(
      builder, flagType, flagType, stepCounter, totalLoss.value,
      squaredNorm.value, norm.value,
      builder.createConstant({}, builder.getF32Type(), 1).value,
      totalIndexError,
      /*lossScale=*/nullptr, canSkip.value, trainedBuckets);
  step.getRegion().emplaceBlock();
  return {&builder, step.getSucceeded(), {}};
}

void writeRingEntry(Value ring, const Array &entry, const Array &step,
                    const Array &condition) {
  constexpr int64_t kSize = program::kMetricsRingSize;
  exec::Builder &builder = *entry.builder;
  Array entryIndex = reshape(builder.createIota(kSize), {kSize, 1});
  Array isCurrent =
      equal(entryIndex, map(exec::Function::Remainder, {step, kSize}));
  builder.writeBuffer(
      select(isCurrent & condition, entry,
             reshape(builder.readBuffer(ring), {kSize, entry.size()})),
      ring);
}

} // namespace meshwright
