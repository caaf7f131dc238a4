// Adds dynamic loss scaling to an f16 step, as `torch.amp.GradScaler` does.

#include "passes/Passes.h"
#include "passes/optimizer/StepRewriter.h"

using namespace mlir;

namespace meshwright {
#define GEN_PASS_DEF_SCALELOSSPASS
#include "passes/Passes.h.inc"

namespace {

/// Halves `scaleBuffer` after an overflow, down to `minScale`, and doubles it
/// after `lossScaleGrowthInterval` consecutive updates. A failed step changes
/// nothing.
void emitScaleUpdate(StepRewriter &rewriter, Value scaleBuffer,
                     double minScale) {
  exec::Builder &builder = rewriter.builder;
  Value countBuffer = rewriter.declareScalar(
      "steps_at_scale", exec::Role::Counter, builder.getI64Type());
  Array succeeded = rewriter.wrapScalar(rewriter.step.getSucceeded());
  Array applied = rewriter.wrapScalar(rewriter.step.getApplied());
  Array scale = builder.readScalar(scaleBuffer),
        oldCount = builder.readScalar(countBuffer);
  Array count = select(applied, oldCount + 1, 0);
  Array grows =
      count >= static_cast<double>(rewriter.settings.lossScaleGrowthInterval);
  Array newScale =
      select(applied, select(grows & (scale < kMaxFloat / 2), scale * 2, scale),
             maximum(scale * 0.5, minScale));
  // Both values are computed before either buffer changes.
  Array newCount = select(succeeded, select(grows, 0, count), oldCount);
  builder.writeBuffer(select(succeeded, newScale, scale), scaleBuffer);
  builder.writeBuffer(newCount, countBuffer);
}

LogicalResult scaleLoss(StepRewriter &rewriter) {
  const Settings &settings = rewriter.settings;
  if (!settings.usesLossScaling() || rewriter.step.getLossScale())
    return success();
  exec::Builder &builder = rewriter.builder;
  exec::OptimizerStepOp step = rewriter.step;
  Value scaleBuffer =
      rewriter.declareScalar(program::kLossScaleName, exec::Role::Counter,
                             builder.getF32Type(), settings.initialLossScale);
  for (auto op : llvm::make_early_inc_range(
           rewriter.function.getOps<exec::LossScaleOp>())) {
    OpBuilder opBuilder(op);
    op.replaceAllUsesWith(
        exec::ReadOp::create(opBuilder, op.getLoc(), op.getType(), scaleBuffer)
            .getResult());
    op.erase();
  }

  double minScale = std::min(1.0, settings.initialLossScale);
  Array scale = builder.readScalar(scaleBuffer), inverseScale = 1 / scale;
  for (OpOperand *operand :
       {&step.getGradientNormMutable(), &step.getGradientScaleMutable()})
    operand->set((rewriter.wrapScalar(operand->get()) * inverseScale).value);
  step.getLossScaleMutable().assign(scale.value);
  // An overflow is not an error while the scale can still be lowered.
  step.getCanSkipMutable().assign((scale > minScale).value);

  builder.setInsertionPointAfter(step);
  emitScaleUpdate(rewriter, scaleBuffer, minScale);
  return success();
}

struct ScaleLossPass : impl::ScaleLossPassBase<ScaleLossPass> {
  void runOnOperation() override {
    if (failed(rewriteSteps(getOperation(), scaleLoss)))
      signalPassFailure();
  }
};

} // namespace
} // namespace meshwright
