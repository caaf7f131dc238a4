// Clips gradients by their global norm, as `torch.nn.utils.clip_grad_norm_`
// does.

#include "passes/Passes.h"
#include "passes/optimizer/StepRewriter.h"

using namespace mlir;

namespace meshwright {
#define GEN_PASS_DEF_CLIPGRADIENTSPASS
#include "passes/Passes.h.inc"

namespace {

LogicalResult clipGradients(StepRewriter &rewriter) {
  constexpr double kNormEpsilon = 1e-6;
  std::optional<double> maxNorm = rewriter.settings.optimizer.clipNorm;
  exec::OptimizerStepOp step = rewriter.step;
  if (!maxNorm || rewriter.settings.evaluate || step.getClipped())
    return success();
  if (failed(rewriter.verifyLossScaled()))
    return failure();
  step.setClipped(true);
  Array clipFactor = minimum(
      *maxNorm / (rewriter.wrapScalar(step.getGradientNorm()) + kNormEpsilon),
      1);
  step.getGradientScaleMutable().assign(
      (clipFactor * rewriter.wrapScalar(step.getGradientScale())).value);
  return success();
}

struct ClipGradientsPass : impl::ClipGradientsPassBase<ClipGradientsPass> {
  void runOnOperation() override {
    if (failed(rewriteSteps(getOperation(), clipGradients)))
      signalPassFailure();
  }
};

} // namespace
} // namespace meshwright
