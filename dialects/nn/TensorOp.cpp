#include "dialects/nn/TensorOp.h"

#include "dialects/nn/LayoutVerifier.h"

#include <format>
#include <utility>

using namespace mlir;

namespace meshwright::nn {

#include "dialects/nn/NnInterfaces.cpp.inc"

LogicalResult verifyTensorType(Location location, Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  if (!tensor || !tensor.hasStaticShape())
    return emitError(location)
           << type
           << " is not supported; expected a tensor type with a static shape";
  if (tensor.getRank() > kMaxTensorRank)
    return emitError(location) << type << " exceeds the limit of "
                               << kMaxTensorRank << " dimensions";
  // A rank's shard may be empty.
  if (isa_and_present<dist::LayoutAttr>(tensor.getEncoding()))
    return success();
  int64_t remainingCapacity = kMaxElementCount;
  for (int64_t size : tensor.getShape()) {
    if (size < 1)
      return emitError(location)
             << type
             << " is empty; expected a size of at least 1 in every dimension";
    remainingCapacity /= size;
  }
  if (remainingCapacity == 0)
    return emitError(location) << type << " exceeds the limit of 2^44 elements";
  return success();
}

static LogicalResult verifyShapes(Operation *op, StringRef valueKind,
                                  ValueRange values, const ShardingRule &rule,
                                  ArrayRef<ShardingRule::Map> maps) {
  if (values.size() != maps.size())
    return op->emitOpError() << "has " << values.size() << " " << valueKind
                             << "s, but should have " << maps.size();
  for (const auto &[index, value, map] : llvm::enumerate(values, maps))
    if (Shape shape = dist::getGlobalShape(value);
        shape != rule.computeShape(map))
      return op->emitOpError()
             << valueKind << " " << index << " has shape "
             << std::format("{}", shape) << ", but should have "
             << std::format("{}", rule.computeShape(map));
  return success();
}

LogicalResult verifyTensorOp(Operation *op) {
  for (NamedAttribute attribute : op->getDiscardableAttrs()) {
    if (attribute.getName().strref().contains('.'))
      continue;
    InFlightDiagnostic error = op->emitOpError("has no attribute ")
                               << attribute.getName();
    StringRef separator = "; expected one of ";
    for (StringAttr name : op->getName().getAttributeNames())
      error << std::exchange(separator, ", ") << name;
    return error;
  }
  for (Type type : op->getResultTypes())
    if (failed(verifyTensorType(op->getLoc(), type)))
      return failure();
  // The types of other operands are checked by the ops that define them.
  for (Value operand : op->getOperands())
    if (isa<BlockArgument>(operand) &&
        failed(verifyTensorType(op->getLoc(), operand.getType())))
      return failure();
  ShardingRule rule = cast<TensorOp>(op).getRule();
  return success(succeeded(verifyShapes(op, "operand", op->getOperands(), rule,
                                        rule.operands)) &&
                 succeeded(verifyShapes(op, "result", op->getResults(), rule,
                                        rule.results)) &&
                 succeeded(verifyLayouts(op, rule)));
}

ParseResult parseTensorOp(OpAsmParser &parser, OperationState &state) {
  SmallVector<OpAsmParser::UnresolvedOperand> operands;
  SMLoc location = parser.getCurrentLocation();
  Type type;
  auto emitError = [&] {
    return parser.emitError(location) << "'" << state.name << "' op ";
  };
  if (parser.parseOperandList(operands) ||
      parser.parseOptionalAttrDict(state.attributes) ||
      failed(state.name.verifyInherentAttrs(state.attributes, emitError)) ||
      parser.parseColonType(type))
    return failure();
  if (state.name.hasTrait<OpTrait::OneRegion>() &&
      parser.parseRegion(*state.addRegion(), {}, /*enableNameShadowing=*/true))
    return failure();
  if (auto function = dyn_cast<FunctionType>(type)) {
    state.addTypes(function.getResults());
    return parser.resolveOperands(operands, function.getInputs(), location,
                                  state.operands);
  }
  state.addTypes(type);
  return parser.resolveOperands(operands, type, state.operands);
}

void printTensorOp(OpAsmPrinter &printer, Operation *op) {
  if (op->getNumOperands() > 0)
    printer << " " << op->getOperands();
  printer.printOptionalAttrDict(op->getAttrs());
  printer << " : ";
  if (op->getNumResults() == 1 &&
      llvm::all_of(op->getOperandTypes(), [&](Type type) {
        return type == op->getResult(0).getType();
      }))
    printer << op->getResult(0).getType();
  else
    printer.printFunctionalType(op);
  for (Region &region : op->getRegions()) {
    printer << " ";
    printer.printRegion(region);
  }
}

} // namespace meshwright::nn
