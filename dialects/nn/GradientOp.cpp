#include "dialects/nn/GradientOp.h"

#include "dialects/nn/LayoutVerifier.h"

#include "mlir/IR/ExtensibleDialect.h"

using namespace mlir;

namespace meshwright::nn {

static constexpr StringLiteral kGradientOpSuffix = "_grad";
static constexpr StringLiteral kOperandIndicesAttrName = "wrt";

GradientOp GradientOp::dynCast(Operation *op) {
  return GradientOp(
      op->getName().getStringRef().ends_with(kGradientOpSuffix) ? op : nullptr);
}

GradientOp GradientOp::create(OpBuilder &builder, TensorOp forward,
                              ValueRange resultGradients,
                              ArrayRef<int32_t> operandIndices,
                              TypeRange types) {
  OperationState state(
      forward.getLoc(),
      (forward->getName().getStringRef() + kGradientOpSuffix).str());
  state.addOperands(resultGradients);
  state.addOperands(forward->getResult(0));
  state.addTypes(types);
  state.addAttribute(kOperandIndicesAttrName,
                     builder.getDenseI32ArrayAttr(operandIndices));
  return GradientOp(builder.create(state));
}

TensorOp GradientOp::getForward() const {
  return op->getOperands().back().getDefiningOp<TensorOp>();
}

ArrayRef<int32_t> GradientOp::getOperandIndices() const {
  return op->getAttrOfType<DenseI32ArrayAttr>(kOperandIndicesAttrName)
      .asArrayRef();
}

static LogicalResult verifyGradient(Operation *op) {
  GradientOp gradient = GradientOp::dynCast(op);
  TensorOp forward = op->getNumOperands() ? gradient.getForward() : nullptr;
  StringRef name =
      op->getName().getStringRef().drop_back(kGradientOpSuffix.size());
  if (!forward || forward->getName().getStringRef() != name)
    return op->emitOpError()
           << "expected its last operand to be a result of '" << name << "'";
  if (!op->hasAttrOfType<DenseI32ArrayAttr>(kOperandIndicesAttrName) ||
      gradient.getOperandIndices().size() != op->getNumResults() ||
      gradient.getResultGradients().size() != forward->getNumResults())
    return op->emitOpError()
           << "expected " << forward->getNumResults()
           << " gradient operands, one for each forward result, and "
           << op->getNumResults() << " 'wrt' indices, one for each result";
  for (auto [index, result] :
       llvm::zip(gradient.getOperandIndices(), op->getResults()))
    if (static_cast<unsigned>(index) >= forward->getNumOperands() ||
        dist::getGlobalShape(forward->getOperand(index)) !=
            dist::getGlobalShape(result))
      return op->emitOpError()
             << "has 'wrt' index " << index
             << "; expected a forward operand with the shape of result "
             << result.getResultNumber();
  return verifyGradientLayouts(gradient);
}

static ParseResult parseGradient(OpAsmParser &parser, OperationState &state) {
  SmallVector<OpAsmParser::UnresolvedOperand> operands;
  FunctionType type;
  if (parser.parseOperandList(operands) || parser.parseKeyword("of") ||
      parser.parseOperand(operands.emplace_back()) ||
      parser.parseKeyword(kOperandIndicesAttrName))
    return failure();
  Attribute indices = DenseI32ArrayAttr::parse(parser, {});
  if (!indices || parser.parseOptionalAttrDict(state.attributes) ||
      parser.parseColonType(type))
    return failure();
  state.addAttribute(kOperandIndicesAttrName, indices);
  state.addTypes(type.getResults());
  return parser.resolveOperands(operands, type.getInputs(), parser.getNameLoc(),
                                state.operands);
}

static void printGradient(Operation *op, OpAsmPrinter &printer, StringRef) {
  GradientOp gradient = GradientOp::dynCast(op);
  printer << op->getName() << " " << gradient.getResultGradients() << " of "
          << op->getOperands().back() << " " << kOperandIndicesAttrName << " ["
          << gradient.getOperandIndices() << "]";
  printer.printOptionalAttrDict(op->getAttrs(), {kOperandIndicesAttrName});
  printer << " : ";
  printer.printFunctionalType(op);
}

void GradientOp::registerGradientOps(ExtensibleDialect *dialect) {
  SmallVector<RegisteredOperationName> names(
      dialect->getContext()->getRegisteredOperations());
  for (RegisteredOperationName name : names)
    if (name.hasInterface<TensorOp>() &&
        !name.hasTrait<OpTrait::ZeroOperands>())
      dialect->registerDynamicOp(DynamicOpDefinition::get(
          (name.stripDialect() + kGradientOpSuffix).str(), dialect,
          verifyGradient, [](Operation *) { return success(); }, parseGradient,
          printGradient));
}

} // namespace meshwright::nn
