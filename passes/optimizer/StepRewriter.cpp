#include "passes/optimizer/StepRewriter.h"

#include "passes/analysis/StepFunction.h"
#include "passes/lower/ProcessGroup.h"

using namespace mlir;

namespace meshwright {

StepRewriter::StepRewriter(exec::OptimizerStepOp step, const Settings &settings,
                           const dist::Mesh &world)
    : step(step), function(cast<func::FuncOp>(step->getParentOp())),
      settings(settings), world(world),
      builder(step.getLoc(), settings.getTarget()),
      ranks(builder, function->getAttrOfType<DenseI64ArrayAttr>(kRanksAttrName),
            settings.microBatches) {
  builder.setInsertionPoint(step);
}

Value StepRewriter::declareScalar(StringRef name, exec::Role role, Type type,
                                  double initialValue) {
  Value buffer = ranks.declareScalar(name, role, type, world);
  initializeBuffer(buffer, initialValue);
  return buffer;
}

void StepRewriter::initializeBuffer(Value buffer, double value) {
  exec::BeginFragmentOp firstFragment =
      *function.getOps<exec::BeginFragmentOp>().begin();
  // `builder` could reuse a constant that is defined after this point.
  exec::Builder initializer(firstFragment.getLoc(), builder.getTarget());
  initializer.setInsertionPointAfter(firstFragment);
  initializer.writeBuffer(
      initializer.createConstant(exec::getElementCount(buffer),
                                 exec::getScalarType(buffer), value),
      buffer);
}

LogicalResult
rewriteSteps(ModuleOp module,
             function_ref<LogicalResult(StepRewriter &)> rewrite) {
  Settings settings = Settings::fromModule(module);
  const dist::Mesh &world = getWorldMesh(module);
  for (auto function : module.getOps<func::FuncOp>()) {
    auto steps = function.getOps<exec::OptimizerStepOp>();
    auto ranks = function->getAttrOfType<DenseI64ArrayAttr>(kRanksAttrName);
    if (!llvm::hasSingleElement(steps) || !ranks || ranks.empty() ||
        function.getOps<exec::BeginFragmentOp>().empty())
      return emitError(function.getLoc(),
                       "this pass needs the output of --lower-to-exec");
    StepRewriter rewriter(*steps.begin(), settings, world);
    if (failed(rewrite(rewriter)))
      return failure();
  }
  return success();
}

LogicalResult StepRewriter::verifyLossScaled() {
  if (settings.usesLossScaling() && !step.getLossScale())
    return emitError(function.getLoc(),
                     "this pass needs the output of --scale-loss");
  return success();
}

void writeComputeWeights(const Array &weights, bool isOnHost,
                         Value computeWeights, const exec::Fp8Slot &fp8Slot) {
  Array converted =
      convert(quantize(weights, fp8Slot), exec::getScalarType(computeWeights));
  weights.builder->writeBuffer(
      isOnHost ? copyBetweenSpaces(converted, /*toHost=*/false) : converted,
      computeWeights);
}

} // namespace meshwright
