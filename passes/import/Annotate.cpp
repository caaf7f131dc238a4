// `--annotate`: applies a strategy to a model. The result is the step function:
// one function without arguments or calls, in which `dist.shard` ops hold the
// strategy's placements.

#include "passes/Passes.h"
#include "passes/import/IndexChecks.h"
#include "passes/import/Inline.h"
#include "passes/import/MeshDeclarations.h"
#include "passes/import/Metadata.h"
#include "passes/import/PipelineStages.h"
#include "passes/import/PlaceRules.h"
#include "passes/import/StepResults.h"
#include "passes/import/TrainingSetup.h"
#include "passes/import/UpdateFunctions.h"
#include "passes/strategy/Settings.h"

#include "llvm/Support/MemoryBuffer.h"

using namespace mlir;

namespace meshwright {
#define GEN_PASS_DEF_ANNOTATEPASS
#include "passes/Passes.h.inc"

namespace {

/// Throws `SourceError` if the strategy does not apply to the model.
LogicalResult annotateModule(ModuleOp module) {
  Settings settings = Settings::fromModule(module);
  if (failed(isolateUpdateFunctions(module, settings)))
    return failure();
  FailureOr<InlinedModel> model = inlineModel(module);
  if (failed(model))
    return failure();
  if (settings.evaluate && model->isTrainingOnly)
    return emitError(module.getLoc(),
                     "this model was exported in training mode, and its eval "
                     "mode computes a different function; evaluate the "
                     "evaluate.mlir in the same directory");
  Block &step = model->function.front();
  if (settings.oneDevice)
    removePlacements(module, step);
  declareMeshes(module, model->function, settings);
  verifyZeroAxis(module, settings);
  applyPlaceRules(module, *model, settings);
  verifyTrainingPatterns(*model, settings);
  freezeParameters(step, settings);
  assignDropoutStreams(step, settings.evaluate);
  if (failed(selectResults(model->function, settings)))
    return failure();
  eraseDeadOps(step);
  recordLabelInputs(module, step);
  insertIndexChecks(module, step);
  recordParameters(module, step);
  warnAboutUnusedAxes(module, step, settings);
  verifyGradientAveraging(step, settings);
  if (settings.pipeline.stages > 1)
    partitionPipelineStages(module, step, settings);
  return success();
}

struct AnnotatePass : impl::AnnotatePassBase<AnnotatePass> {
  using Base::Base;

  /// Sets the module attribute that corresponds to each given pass option.
  /// Throws `SourceError`.
  LogicalResult attachPassOptions() {
    MLIRContext *context = &getContext();
    ModuleOp module = getOperation();
    if (!device.empty()) {
      std::optional<dist::DeviceKind> kind = dist::symbolizeDeviceKind(device);
      if (!kind)
        return emitError(UnknownLoc::get(context))
               << "device is \"" << device << "\"; expected cpu or cuda";
      Settings settings = Settings::fromModule(module);
      module->setAttr(dist::kOptionsAttrName,
                      dist::CompileOptionsAttr::get(
                          context, *kind, settings.evaluate, settings.oneDevice,
                          settings.accumulate));
    }
    if (!strategy.empty()) {
      auto file = llvm::MemoryBuffer::getFile(strategy);
      if (!file)
        return emitError(FileLineColLoc::get(context, strategy, 0, 0),
                         "cannot read the strategy file: " +
                             file.getError().message());
      module->setAttr(dist::kStrategyAttrName,
                      Strategy::parse({strategy, (*file)->getBuffer().str()})
                          .toAttribute(context));
    }
    return success();
  }

  void runOnOperation() override {
    if (failed(runWithDiagnostics(&getContext(), [&] {
          return failure(failed(attachPassOptions()) ||
                         failed(annotateModule(getOperation())));
        })))
      signalPassFailure();
  }
};

} // namespace
} // namespace meshwright
