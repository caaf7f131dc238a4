#include "passes/import/StepResults.h"

#include "dialects/nn/Nn.h"

#include "llvm/ADT/BitVector.h"

using namespace mlir;

namespace meshwright {

StringAttr getOutputName(func::FuncOp step, unsigned index) {
  return step.getResultAttrOfType<StringAttr>(index, nn::kNameAttrName);
}

StringAttr getAssignedName(func::FuncOp step, unsigned index) {
  return step.getResultAttrOfType<StringAttr>(index, nn::kAssignAttrName);
}

static LogicalResult verifyAssignments(func::FuncOp step,
                                       const Settings &settings) {
  llvm::DenseMap<StringAttr, nn::ParameterOp> unassigned;
  for (auto parameter : step.getOps<nn::ParameterOp>())
    if (parameter.getFrozen() && !settings.isConstant(parameter.getLabel()))
      unassigned[parameter.getLabelAttr()] = parameter;
  Operation *terminator = step.front().getTerminator();
  for (auto [index, type] : llvm::enumerate(step.getResultTypes())) {
    Attribute attribute = step.getResultAttr(index, nn::kAssignAttrName);
    if (!attribute)
      continue;
    auto reportError = [&] {
      return emitError(terminator->getLoc())
             << "result " << index << " is assigned to " << attribute;
    };
    if (index == 0 || getOutputName(step, index))
      return reportError() << ", so it cannot also be the loss or have a name";
    auto found = unassigned.find(getAssignedName(step, index));
    if (found == unassigned.end())
      return reportError() << "; expected the name of a frozen parameter that "
                              "no other result is assigned to";
    if (found->second.getType() != type)
      return reportError() << ", but has type " << type << "; expected "
                           << found->second.getType();
    if (settings.microBatches > 1 &&
        dist::getScalarType(found->second).isInteger(1))
      return reportError() << ", which is boolean; set micro_batches to 1";
    unassigned.erase(found);
  }
  return success();
}

LogicalResult selectResults(func::FuncOp step, const Settings &settings) {
  if (failed(verifyAssignments(step, settings)))
    return failure();
  // The loss is reported without its name.
  step.removeResultAttr(0,
                        StringAttr::get(step.getContext(), nn::kNameAttrName));
  llvm::DenseSet<StringAttr> names;
  removeResultsIf(step, [&](unsigned index) {
    if (getAssignedName(step, index))
      return settings.evaluate;
    StringAttr name = getOutputName(step, index);
    return index > 0 && !settings.evaluate &&
           (!name || !names.insert(name).second ||
            cast<ShapedType>(step.getResultTypes()[index]).getRank() > 0);
  });
  if (settings.evaluate)
    return success();
  // Scalar outputs are summed over ranks and micro-batches.
  Operation *terminator = step.front().getTerminator();
  ImplicitLocOpBuilder builder(terminator->getLoc(), terminator);
  for (OpOperand &result : terminator->getOpOperands())
    if (getOutputName(step, result.getOperandNumber()) &&
        dist::getScalarType(result.get()).isInteger(1))
      result.set(nn::createCast(builder, result.get(), builder.getF32Type()));
  step.setType(builder.getFunctionType({}, terminator->getOperandTypes()));
  return success();
}

void removeResultsIf(func::FuncOp step,
                     llvm::function_ref<bool(unsigned)> predicate) {
  llvm::BitVector isRemoved(step.getNumResults());
  for (unsigned index : llvm::seq(step.getNumResults()))
    isRemoved[index] = predicate(index);
  step.front().getTerminator()->eraseOperands(isRemoved);
  std::ignore = step.eraseResults(isRemoved);
}

} // namespace meshwright
