// Implements the ops of Scopes.td.

#include "dialects/nn/Nn.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

using namespace mlir;

namespace meshwright::nn {

template <typename Op>
static LogicalResult verifyCallee(Op op, SymbolTableCollection &symbols) {
  auto callee =
      symbols.lookupNearestSymbolFrom<func::FuncOp>(op, op.getCalleeAttr());
  if (!callee || callee.isDeclaration())
    return op.emitOpError() << "calls " << op.getCalleeAttr()
                            << "; expected the name of a function with a body";
  auto type = FunctionType::get(op.getContext(), op->getOperandTypes(),
                                op->getResultTypes());
  if (type != callee.getFunctionType())
    return op.emitOpError()
           << "has the type " << type << ", but " << op.getCalleeAttr()
           << " has " << callee.getFunctionType();
  return success();
}

LogicalResult CallOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyCallee(*this, symbols);
}

LogicalResult RepeatOp::verifySymbolUses(SymbolTableCollection &symbols) {
  if (!llvm::equal(getResultTypes(),
                   getInputs().take_front(getNumResults()).getTypes()))
    return emitOpError() << "has result types (" << getResultTypes()
                         << "); expected a prefix of its operand types ("
                         << getInputs().getTypes() << ")";
  return verifyCallee(*this, symbols);
}

} // namespace meshwright::nn
