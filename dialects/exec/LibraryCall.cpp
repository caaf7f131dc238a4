#include "dialects/exec/LibraryCall.h"

#include "dialects/exec/Exec.h"

using namespace mlir;

#include "dialects/exec/ExecInterfaces.cpp.inc"

namespace meshwright::exec {

void getLibraryCallEffects(Operation *op, MemoryEffectList &effects) {
  if (isCommunication(op) || isa_and_present<LaunchOp>(op->getParentOp()))
    effects.emplace_back(MemoryEffects::Write::get());
}

bool isCommunication(Operation *op) {
  auto call = dyn_cast_if_present<LibraryCallOp>(op);
  return call && call.getRequiredStream() == Stream::Communication;
}

bool isMatmulLike(Operation *op) {
  auto call = dyn_cast_if_present<LibraryCallOp>(op);
  return call && call.getFlops() > 0;
}

const StridedIndexMap &getLaunchIndexMap(Operation *call, unsigned position) {
  auto launch = cast<LaunchOp>(call->getParentOp());
  // An in-place result shares the launch's last buffer with an operand.
  return getIndexMap(
      launch.getBufferAccess(std::min(position, launch.getNumOperands() - 1)));
}

program::ElementType getProgramElementType(Value value) {
  using enum program::ElementType;
  Type type = getScalarType(value);
  for (auto [matches, result] : {std::pair(type.isF32(), F32),
                                 {type.isBF16(), BF16},
                                 {type.isF16(), F16},
                                 {isa<Float8E4M3FNType>(type), F8E4M3},
                                 {isa<Float8E5M2Type>(type), F8E5M2},
                                 {type.isInteger(64), I64},
                                 {type.isInteger(32), I32},
                                 {type.isInteger(1), Bool}})
    if (matches)
      return result;
  llvm::reportFatalInternalError(
      "unsupported element type; expected f32, bf16, f16, FP8, i64, i32 or i1");
}

} // namespace meshwright::exec
