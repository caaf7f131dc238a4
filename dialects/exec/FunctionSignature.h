// The operand count and the result type of each function of `exec.map`.

#ifndef MESHWRIGHT_DIALECTS_EXEC_FUNCTIONSIGNATURE_H
#define MESHWRIGHT_DIALECTS_EXEC_FUNCTIONSIGNATURE_H

#include "dialects/exec/Exec.h"

namespace meshwright::exec {

struct FunctionSignature {
  enum class ResultKind : uint8_t { OperandType, Boolean, RandomBits };

  size_t operandCount;
  ResultKind resultKind;
};

FunctionSignature getSignature(Function function);

/// Returns the element type of the result of `function` for operands of
/// `operandType`. The result of `Function::Convert` may also have other types.
mlir::Type inferResultType(Function function, mlir::Type operandType);

} // namespace meshwright::exec

#endif // MESHWRIGHT_DIALECTS_EXEC_FUNCTIONSIGNATURE_H
