#include "passes/analysis/StepFunction.h"

#include <format>

using namespace mlir;

namespace meshwright {

Block *getStepBody(ModuleOp module, bool completed) {
  auto functions = module.getOps<func::FuncOp>();
  if (!llvm::hasSingleElement(functions) ||
      (*functions.begin()).getNumArguments() > 0 ||
      (*functions.begin()).isDeclaration()) {
    emitError(module.getLoc(), "this pass needs the output of --annotate");
    return nullptr;
  }
  Block &block = (*functions.begin()).front();
  for (Operation &op : block)
    if (completed && !llvm::all_of(op.getResults(), dist::getLayoutAttr)) {
      emitError(op.getLoc(), "this pass needs the output of --complete");
      return nullptr;
    }
  return &block;
}

int64_t countRanks(ModuleOp module) {
  int64_t maxRank = 0;
  for (auto mesh : module.getOps<dist::MeshOp>())
    maxRank = std::max(
        maxRank, *llvm::max_element(mesh.getMesh().getValue().getRanks()));
  return maxRank + 1;
}

void eraseDeadOps(Block &block) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(block))) {
    bool shardsParameter = isa<dist::ShardOp>(op) &&
                           op.getOperand(0).getDefiningOp<nn::ParameterOp>();
    if (op.getNumResults() > 0 && op.use_empty() && isMemoryEffectFree(&op) &&
        !isa<nn::ParameterOp>(op) && !shardsParameter)
      op.erase();
  }
}

bool isAnnotation(Operation *op) {
  return isa<dist::ShardOp, dist::ReshardOp>(op);
}

Value stripAnnotations(Value value) {
  while (isAnnotation(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

StringRef getScopeName(Location location) {
  auto nameLocation = dyn_cast<NameLoc>(location);
  return nameLocation ? nameLocation.getName().getValue() : "";
}

std::string formatSourceLocation(Location location) {
  auto filePosition = location->findInstanceOf<FileLineColLoc>();
  if (!filePosition)
    return "";
  return std::format("{}:{}:{}", filePosition.getFilename().str(),
                     filePosition.getLine(), filePosition.getColumn());
}

ValueDependencyAnalysis::ValueDependencyAnalysis(Block &block) {
  for (Operation &op : block)
    analyzeOp(&op);
}

void ValueDependencyAnalysis::analyzeOp(Operation *op) {
  unsigned mask = isa<nn::InputOp>(op) ? kDependsOnInput : 0;
  if (auto parameter = dyn_cast<nn::ParameterOp>(op))
    mask = parameter.getFrozen() ? kDependsOnParameter
                                 : kDependsOnParameter | kNeedsGradient;
  for (OpOperand &operand : op->getOpOperands())
    mask |= getDependencies(operand.get()) &
            (propagatesGradient(operand) ? ~0U : ~kNeedsGradient);
  for (Value result : op->getResults())
    dependencyMasks[result] =
        dist::getScalarType(result).isFloat() ? mask : mask & ~kNeedsGradient;
}

bool ValueDependencyAnalysis::propagatesGradient(OpOperand &operand) const {
  auto op = dyn_cast<nn::TensorOp>(operand.getOwner());
  return needsGradient(operand.get()) &&
         (!op || op.isDifferentiable(operand.getOperandNumber()));
}

} // namespace meshwright
