#include "passes/fusion/BufferSlice.h"

using namespace mlir;
using namespace meshwright::exec;

namespace meshwright {

std::optional<BufferSlice>
BufferSlice::getSubslice(const StridedIndexMap &inner,
                         const RankDependentInt &innerShift) const {
  if (!innerShift.isConstant() &&
      !(shift.isConstant() && indexMap.isContiguous()))
    return std::nullopt;
  std::optional<StridedIndexMap> composedMap = indexMap.compose(inner);
  if (!composedMap)
    return std::nullopt;
  return BufferSlice{buffer, *composedMap,
                     innerShift.isConstant() ? shift : innerShift};
}

std::optional<BufferSlice>
BufferSlice::getSubslice(BufferAccessAttr inner) const {
  return getSubslice(getIndexMap(inner), inner.getShift()
                                             ? inner.getShift().getValue()
                                             : RankDependentInt{});
}

} // namespace meshwright
