#include "dialects/exec/FunctionSignature.h"

using namespace mlir;

namespace meshwright::exec {

FunctionSignature getSignature(Function function) {
  using enum FunctionSignature::ResultKind;
  switch (function) {
  case Function::Negate:
  case Function::Abs:
  case Function::Sqrt:
  case Function::Exp:
  case Function::Log:
  case Function::Sin:
  case Function::Cos:
  case Function::Tanh:
  case Function::Sigmoid:
  case Function::Erf:
  case Function::FloorPowerOfTwo:
  case Function::Not:
  case Function::Convert:
    return {1, OperandType};
  case Function::Add:
  case Function::Subtract:
  case Function::Multiply:
  case Function::Divide:
  case Function::Remainder:
  case Function::Max:
  case Function::Min:
  case Function::And:
  case Function::Or:
    return {2, OperandType};
  case Function::Equal:
  case Function::Less:
  case Function::LessEqual:
    return {2, Boolean};
  case Function::Fma:
  case Function::Select:
    return {3, OperandType};
  case Function::Random16:
  case Function::Random24:
    return {3, RandomBits};
  }
  llvm_unreachable("invalid Function");
}

Type inferResultType(Function function, Type operandType) {
  using enum FunctionSignature::ResultKind;
  switch (getSignature(function).resultKind) {
  case OperandType:
    return operandType;
  case Boolean:
    return IntegerType::get(operandType.getContext(), 1);
  case RandomBits:
    return IntegerType::get(operandType.getContext(), 32);
  }
  llvm_unreachable("invalid ResultKind");
}

} // namespace meshwright::exec
