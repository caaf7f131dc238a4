#include "passes/fusion/LibraryCallLayouts.h"

using namespace mlir;
using namespace meshwright::exec;

namespace meshwright {

bool isSupportedOperandLayout(LibraryCallOp call, unsigned position,
                              const BufferSlice &slice) {
  return call.supportsLayout(position, slice.indexMap, slice.shift);
}

ResolvedView resolveOperandViews(LibraryCallOp call, unsigned operandIndex) {
  Value value = call->getOperand(operandIndex);
  ResolvedView resolved{
      value, {nullptr, StridedIndexMap::getDense(getElementCount(value))}};
  BufferSlice slice = resolved.slice;
  while (auto view = value.getDefiningOp<ViewOp>()) {
    std::optional<BufferSlice> viewSlice =
        BufferSlice{nullptr, StridedIndexMap::getDense(
                                 getElementCount(view.getSource()))}
            .getSubslice(view.getBufferAccess());
    std::optional<BufferSlice> composedSlice =
        viewSlice ? viewSlice->getSubslice(slice.indexMap, slice.shift)
                  : std::nullopt;
    if (!composedSlice)
      break;
    value = view.getSource();
    slice = *composedSlice;
    if (isSupportedOperandLayout(call, operandIndex, slice))
      resolved = {value, slice};
  }
  return resolved;
}

OpOperand *getOverwrittenOperand(Operation *op) {
  if (auto scatter = dyn_cast<ScatterOp>(op))
    return &scatter.getTableMutable();
  auto call = dyn_cast<LibraryCallOp>(op);
  OpOperand *operand = call ? call.getInPlaceOperand() : nullptr;
  if (!operand || call.requiresInPlace())
    return operand;
  Value source = operand->get();
  auto read = source.getDefiningOp<ReadOp>();
  bool canOverwrite =
      (source.hasOneUse() || isZero(source)) &&
      !source.getDefiningOp<ViewOp>() &&
      !(read && read.getBuffer().getDefiningOp<BufferOp>().getPersistent());
  return canOverwrite ? operand : nullptr;
}

} // namespace meshwright
