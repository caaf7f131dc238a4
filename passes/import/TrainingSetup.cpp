#include "passes/import/TrainingSetup.h"

#include "llvm/ADT/SetVector.h"

#include <format>

using namespace mlir;

namespace meshwright {

void verifyTrainingPatterns(const InlinedModel &model,
                            const Settings &settings) {
  for (const Strategy::ParameterGroup &group : settings.optimizer.groups)
    group.match.requireMatch(model.parameters, "parameter");
  for (const Glob &pattern : settings.recompute)
    pattern.requireMatch(model.scopes, "scope");
  for (const Glob &pattern :
       llvm::concat<const Glob>(settings.frozen, settings.constants))
    pattern.requireMatch(model.parameters, "parameter");
}

void freezeParameters(Block &step, const Settings &settings) {
  for (const Glob &pattern :
       llvm::concat<const Glob>(settings.frozen, settings.constants))
    for (auto parameter : step.getOps<nn::ParameterOp>())
      if (pattern.matches(parameter.getLabel()))
        parameter.setFrozen(true);
}

void assignDropoutStreams(Block &step, bool evaluate) {
  Builder builder(step.getParentOp());
  int64_t stream = 0;
  for (Operation &op : step) {
    if (!op.hasTrait<OpTrait::HasDropout>())
      continue;
    op.setAttr("stream", builder.getI64IntegerAttr(stream++));
    if (evaluate)
      op.setAttr("p", builder.getF64FloatAttr(0));
  }
}

/// Returns a mean reduction from which `loss` is computed through scalar ops,
/// or null.
static Operation *findMeanReduction(Value loss) {
  llvm::SetVector<Operation *> worklist;
  worklist.insert(loss.getDefiningOp());
  for (size_t index = 0; index < worklist.size(); ++index) {
    if (auto op = dyn_cast<nn::TensorOp>(worklist[index]);
        op && op.isMeanReduction())
      return op;
    for (Value operand : worklist[index]->getOperands())
      if (llvm::product_of(dist::getGlobalShape(operand)) == 1)
        worklist.insert(operand.getDefiningOp());
  }
  return nullptr;
}

void verifyGradientAveraging(Block &step, const Settings &settings) {
  if (!settings.averageGradients)
    return;
  if (Operation *mean = findMeanReduction(step.getTerminator()->getOperand(0)))
    settings.throwError(
        std::format("gradient_sync.average needs a loss that is a sum, but the "
                    "loss is averaged already, at {}; remove the key",
                    formatSourceLocation(mean->getLoc())));
}

} // namespace meshwright
