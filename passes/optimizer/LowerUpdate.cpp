// Lowers `exec.optimizer_step`: the error checks, the learning rate schedule,
// the update rules, the metrics and the counters.

#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"
#include "passes/lower/StepStatistics.h"
#include "passes/optimizer/StepRewriter.h"
#include "program/Hyperparameters.h"

#include "mlir/IR/IRMapping.h"

#include <numbers>

using namespace mlir;

namespace meshwright {
#define GEN_PASS_DEF_LOWERUPDATEPASS
#include "passes/Passes.h.inc"

namespace {

constexpr int64_t kMetricCount = sizeof(program::Report) / sizeof(float);

/// Returns the factor of the learning rate after `updateCount` updates.
Array emitLearningRateScale(const Strategy::Optimizer &optimizer,
                            const Array &updateCount) {
  using Decay = Strategy::Optimizer::Decay;
  auto warmupSteps = static_cast<double>(optimizer.warmupSteps);
  Array scale =
      updateCount.builder->createConstant({}, updateCount.getElementType(), 1);
  if (optimizer.decay != Decay::None) {
    Array progress =
        minimum((updateCount - warmupSteps) /
                    (static_cast<double>(optimizer.totalSteps) - warmupSteps),
                1);
    Array remaining = optimizer.decay == Decay::Linear
                          ? 1 - progress
                          : fma(cos(progress * std::numbers::pi), 0.5, 0.5);
    scale = fma(remaining, 1 - optimizer.finalRatio, optimizer.finalRatio);
  }
  return warmupSteps > 0 ? select(updateCount < warmupSteps,
                                  (updateCount + 1) / warmupSteps, scale)
                         : scale;
}

Array readElement(const Array &hyperparameters, exec::HyperparameterOp op) {
  return reshape(slice(hyperparameters, 0, op.getIndex(), op.getIndex() + 1),
                 {});
}

/// Like `inlineUpdateRule`, for a per-tensor rule.
nn::Arrays cloneUpdateRule(exec::Builder &builder, exec::UpdateRuleOp rule,
                           ArrayRef<Array> arguments,
                           const Array &hyperparameters) {
  IRMapping mapping;
  for (auto [argument, array] :
       llvm::zip_equal(rule.getBody()->getArguments(), arguments))
    mapping.map(argument, array.value);
  for (Operation &op : rule.getBody()->without_terminator())
    if (auto element = dyn_cast<exec::HyperparameterOp>(op))
      mapping.map(element.getResult(),
                  readElement(hyperparameters, element).value);
    else
      builder.clone(op, mapping);
  return llvm::map_to_vector<3>(
      rule.getBody()->getTerminator()->getOperands(),
      [&](Value value) { return builder.wrapTensor(mapping.lookup(value)); });
}

/// Emits the body of `rule` on `arguments`, and returns what it yields. Ops
/// whose operands are all scalars stay scalar, so buckets share them.
nn::Arrays inlineUpdateRule(exec::Builder &builder, exec::UpdateRuleOp rule,
                            ArrayRef<Array> arguments,
                            const Array &hyperparameters) {
  llvm::DenseMap<Value, Array> arrays;
  for (auto [argument, array] :
       llvm::zip_equal(rule.getBody()->getArguments(), arguments))
    arrays[argument] = array;
  for (Operation &op : rule.getBody()->without_terminator()) {
    Value result = op.getResult(0);
    Type type = exec::getScalarType(result);
    auto inputs = llvm::map_to_vector<3>(op.getOperands(), [&](Value input) {
      return exec::ArrayOrScalar(arrays.at(input));
    });
    if (auto constant = dyn_cast<exec::ConstantOp>(op))
      arrays[result] = builder.getOrCreateArray<exec::ConstantOp>(
          {}, type, constant.getValue());
    else if (auto element = dyn_cast<exec::HyperparameterOp>(op))
      arrays[result] = readElement(hyperparameters, element);
    else if (exec::Function function = cast<exec::MapOp>(op).getFunction();
             function == exec::Function::Convert)
      arrays[result] = convert(inputs.front().array, type);
    else
      arrays[result] = map(function, inputs);
  }
  return llvm::map_to_vector<3>(rule.getBody()->getTerminator()->getOperands(),
                                [&](Value value) { return arrays.at(value); });
}

class UpdateLowering {
public:
  UpdateLowering(StepRewriter &rewriter, const SymbolTable &symbols,
                 int64_t hyperparameterRowCount)
      : rewriter(rewriter), builder(rewriter.builder), step(rewriter.step),
        symbols(symbols), hyperparameterRowCount(hyperparameterRowCount) {}

  void run() {
    Array gradientsAreFinite =
        rewriter.wrapScalar(step.getSquaredNorm()) <= kMaxFloat;
    Array error = emitErrorCode(gradientsAreFinite);
    if (rewriter.settings.evaluate)
      lowerEvaluation(error);
    else
      lowerTraining(error, gradientsAreFinite);
    step.erase();
    eraseDeadOps(rewriter.function.front());
  }

private:
  /// The scalars that every `exec.update` of a step reads.
  struct UpdateScalars {
    Array gradientScale, learningRateScale, updateCount, applied;
    /// The flat hyperparameter input, or null if no rule reads it.
    Array hyperparameters;
  };

  /// Returns this step's `Report::error`.
  Array emitErrorCode(const Array &gradientsAreFinite) {
    Array isValid = gradientsAreFinite;
    if (step.getCanSkip())
      isValid = isValid | rewriter.wrapScalar(step.getCanSkip());
    isValid = isValid & (abs(rewriter.wrapScalar(step.getLoss())) <= kMaxFloat);
    Array error =
        convert(~isValid, builder.getF32Type()) * program::Report::kNonFinite;
    if (!step.getIndexError())
      return error;
    Array indexError = rewriter.wrapScalar(step.getIndexError());
    return select(indexError > 0, indexError, error);
  }

  void lowerEvaluation(const Array &error) {
    Array isActive = builder.createConstant({}, builder.getI1Type(), 1);
    writeMetrics(/*skipped=*/0, error, isActive);
    builder.writeBuffer(builder.readScalar(step.getStepCounter()) + 1,
                        step.getStepCounter());
    step->replaceAllUsesWith(ValueRange{isActive.value, isActive.value});
  }

  void lowerTraining(const Array &error, const Array &gradientsAreFinite) {
    Type f32 = builder.getF32Type(), i64 = builder.getI64Type();
    Value updateCounter = rewriter.declareScalar(program::kUpdateCounterName,
                                                 exec::Role::Counter, i64);
    Value pendingError = rewriter.declareScalar(program::kPendingErrorName,
                                                exec::Role::Statistic, f32);
    // The host enqueues many steps at once. Those after a failed one do
    // nothing.
    Array isActive = equal(builder.readScalar(pendingError), 0);
    Array firstError =
        select(isActive, error, builder.readScalar(pendingError));
    Array succeeded = equal(firstError, 0);
    Array applied = succeeded & gradientsAreFinite;

    Array hyperparameters = readHyperparameterInput();
    if (!step.getBody()->empty()) {
      Array previousUpdates = convert(builder.readScalar(updateCounter), f32);
      UpdateScalars scalars{
          rewriter.wrapScalar(step.getGradientScale()),
          emitLearningRateScale(rewriter.settings.optimizer, previousUpdates),
          previousUpdates + 1, applied};
      scalars.hyperparameters = hyperparameters;
      // The device computes the scalars, even for an update on the host.
      UpdateScalars flatScalars = scalars;
      if (rewriter.settings.zero.offload)
        for (Array *scalar :
             {&flatScalars.gradientScale, &flatScalars.learningRateScale,
              &flatScalars.updateCount, &flatScalars.applied,
              &flatScalars.hyperparameters})
          if (*scalar)
            *scalar = copyBetweenSpaces(*scalar, /*toHost=*/true);
      for (Operation &op : llvm::make_early_inc_range(*step.getBody()))
        if (auto update = dyn_cast<exec::UpdateOp>(op))
          applyUpdate(update, flatScalars);
        else if (auto tensorUpdate = dyn_cast<exec::UpdateTensorOp>(op))
          applyTensorUpdate(tensorUpdate, scalars);
        else
          op.moveBefore(step);
    }
    writeMetrics(convert(succeeded & ~applied, f32), error, isActive);
    Array newStep =
        builder.readScalar(step.getStepCounter()) + convert(succeeded, i64);
    builder.writeBuffer(newStep, step.getStepCounter());
    builder.writeBuffer(builder.readScalar(updateCounter) +
                            convert(applied, i64),
                        updateCounter);
    step->replaceAllUsesWith(ValueRange{succeeded.value, applied.value});

    // Fusion may recompute `succeeded` from `pendingError` for any user of the
    // step's results, so this write comes last in the fragment.
    Operation *fragmentEnd = step;
    while (!isa<exec::BeginFragmentOp, exec::ScheduleOp, func::ReturnOp>(
        fragmentEnd))
      fragmentEnd = fragmentEnd->getNextNode();
    builder.setInsertionPoint(fragmentEnd);
    builder.writeBuffer(firstError, pendingError);
  }

  /// Declares and reads the hyperparameter input. Returns null if it has no
  /// rows.
  Array readHyperparameterInput() {
    if (hyperparameterRowCount == 0)
      return {};
    Shape shape{hyperparameterRowCount, program::kHyperparameterCount, 2};
    Value buffer = builder.createLocalBuffer(llvm::product_of(shape),
                                             builder.getF32Type());
    rewriter.ranks.bindTensor(
        buffer,
        rewriter.ranks.getTensorAttr(program::kHyperparametersName,
                                     exec::Role::Input, shape),
        dist::Layout::getReplicated(rewriter.world, shape));
    return builder.readBuffer(buffer);
  }

  /// Returns the weight and the states after the step, from `oldValues`.
  nn::Arrays applyRule(FlatSymbolRefAttr name, Value gradient,
                       ArrayRef<Array> oldValues,
                       const UpdateScalars &scalars) {
    SmallVector<Array> arguments{
        oldValues.front(), builder.wrapTensor(gradient) * scalars.gradientScale,
        scalars.learningRateScale, scalars.updateCount};
    llvm::append_range(arguments, llvm::drop_begin(oldValues));
    auto rule = symbols.lookup<exec::UpdateRuleOp>(name.getAttr());
    nn::Arrays newValues =
        (rule.getStateShapes() ? cloneUpdateRule : inlineUpdateRule)(
            builder, rule, arguments, scalars.hyperparameters);
    for (auto [newValue, oldValue] : llvm::zip_equal(newValues, oldValues))
      newValue = select(scalars.applied, newValue, oldValue);
    return newValues;
  }

  void applyTensorUpdate(exec::UpdateTensorOp update,
                         const UpdateScalars &scalars) {
    auto oldValues = llvm::map_to_vector(update.getValues(), [&](Value value) {
      return builder.wrapTensor(value);
    });
    update->replaceAllUsesWith(
        llvm::map_to_vector(applyRule(update.getRuleAttr(),
                                      update.getGradient(), oldValues, scalars),
                            std::mem_fn(&Array::value)));
  }

  void applyUpdate(exec::UpdateOp update, const UpdateScalars &scalars) {
    SmallVector<Value> buffers{update.getWeights()};
    llvm::append_range(buffers, update.getStates());
    auto oldValues = llvm::map_to_vector(
        buffers, [&](Value buffer) { return builder.readBuffer(buffer); });
    // All values are computed before any buffer changes.
    nn::Arrays newValues = applyRule(update.getRuleAttr(), update.getGradient(),
                                     oldValues, scalars);
    for (auto [newValue, buffer] : llvm::zip_equal(newValues, buffers))
      builder.writeBuffer(newValue, buffer);
    if (update.getComputeWeights())
      writeComputeWeights(newValues.front(), rewriter.settings.zero.offload,
                          update.getComputeWeights(),
                          exec::Fp8Slot::fromWeightOp(update));
  }

  /// Writes the step's `Report` to its entry of the ring buffer if `isActive`.
  void writeMetrics(const exec::ArrayOrScalar &skipped, const Array &error,
                    const Array &isActive) {
    Value ring = builder.createBuffer(program::kMetricsRingSize * kMetricCount,
                                      builder.getF32Type());
    exec::MetricsBufferOp::create(builder, ring);
    rewriter.initializeBuffer(ring, 0);
    std::array<exec::ArrayOrScalar, kMetricCount> metrics{
        rewriter.wrapScalar(step.getLoss()),
        rewriter.wrapScalar(step.getGradientNorm()),
        step.getLossScale()
            ? exec::ArrayOrScalar(rewriter.wrapScalar(step.getLossScale()))
            : exec::ArrayOrScalar(1),
        skipped, error};
    Array metricIndex = builder.createIota(kMetricCount);
    Array entry = builder.createConstant({}, builder.getF32Type(), 0);
    for (auto [index, metric] : llvm::enumerate(metrics))
      entry =
          select(equal(metricIndex, static_cast<double>(index)), metric, entry);
    writeRingEntry(ring, entry, builder.readScalar(step.getStepCounter()),
                   isActive);
  }

  StepRewriter &rewriter;
  exec::Builder &builder;
  exec::OptimizerStepOp step;
  const SymbolTable &symbols;
  int64_t hyperparameterRowCount;
};

struct LowerUpdatePass : impl::LowerUpdatePassBase<LowerUpdatePass> {
  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    int64_t rowCount =
        Settings::fromModule(getOperation()).optimizer.getInputRowCount();
    for (auto rule : getOperation().getOps<exec::UpdateRuleOp>())
      for (auto element : rule.getOps<exec::HyperparameterOp>())
        rowCount = std::max(
            rowCount,
            element.getIndex() / (2 * program::kHyperparameterCount) + 1);
    if (rowCount > program::kMaxHyperparameterRows) {
      emitError(getOperation().getLoc()) << "the optimizers read " << rowCount
                                         << " input rows; expected at most "
                                         << program::kMaxHyperparameterRows;
      return signalPassFailure();
    }
    if (failed(rewriteSteps(
            getOperation(), [&](StepRewriter &rewriter) -> LogicalResult {
              Location location = rewriter.function.getLoc();
              if (!rewriter.function.getOps<exec::BucketOp>().empty())
                return emitError(location,
                                 "this pass needs the output of --zero");
              if (failed(rewriter.verifyLossScaled()))
                return failure();
              if (rewriter.settings.optimizer.clipNorm &&
                  !rewriter.settings.evaluate && !rewriter.step.getClipped())
                return emitError(
                    location, "this pass needs the output of --clip-gradients");
              UpdateLowering(rewriter, symbols, rowCount).run();
              return success();
            })))
      return signalPassFailure();
    for (auto rule : llvm::make_early_inc_range(
             getOperation().getOps<exec::UpdateRuleOp>()))
      rule.erase();
  }
};

} // namespace
} // namespace meshwright
