#include "dialects/exec/StridedIndexMap.h"

#include "llvm/ADT/STLExtras.h"

namespace meshwright::exec {

/// Appends `mode` as the innermost mode, keeping `indexMap` canonical.
static void appendMode(StridedIndexMap &indexMap, StridedIndexMap::Mode mode) {
  if (mode.size == 1)
    return;
  if (indexMap.modes.empty() ||
      indexMap.modes.back().stride != mode.size * mode.stride)
    indexMap.modes.push_back(mode);
  else
    indexMap.modes.back() = {indexMap.modes.back().size * mode.size,
                             mode.stride};
}

StridedIndexMap StridedIndexMap::getDense(int64_t size, int64_t offset) {
  return getStrided(size, 1, offset);
}

StridedIndexMap StridedIndexMap::getStrided(ArrayRef<int64_t> sizes,
                                            ArrayRef<int64_t> strides,
                                            int64_t offset) {
  StridedIndexMap indexMap{offset, {}};
  for (auto [size, stride] : llvm::zip_equal(sizes, strides))
    appendMode(indexMap, {size, stride});
  return indexMap;
}

int64_t StridedIndexMap::size() const {
  int64_t size = 1;
  for (Mode mode : modes)
    size *= mode.size;
  return size;
}

int64_t StridedIndexMap::getSpan() const {
  int64_t span = 1;
  for (Mode mode : modes)
    span += (mode.size - 1) * mode.stride;
  return span;
}

bool StridedIndexMap::isContiguous() const {
  return modes.size() <= 1 && getInnermostMode().stride == 1;
}

bool StridedIndexMap::isBroadcast() const {
  return llvm::any_of(modes, [](Mode mode) { return mode.stride == 0; });
}

int64_t StridedIndexMap::operator()(int64_t index) const {
  int64_t result = offset;
  for (Mode mode : llvm::reverse(modes)) {
    result += index % mode.size * mode.stride;
    index /= mode.size;
  }
  return result;
}

// Each mode of `inner` increments one digit of this map, or several consecutive
// digits. The composition is strided if adding these increments to
// `inner.offset` never carries from one digit to the next.
std::optional<StridedIndexMap>
StridedIndexMap::compose(const StridedIndexMap &inner) const {
  if (modes.size() <= 1) {
    StridedIndexMap result{offset + inner.offset * getInnermostMode().stride,
                           {}};
    for (Mode mode : inner.modes)
      appendMode(result, {mode.size, mode.stride * getInnermostMode().stride});
    return result;
  }
  Shape sizes(llvm::map_range(modes, [](Mode mode) { return mode.size; }));
  Shape digitWeights = getRowMajorStrides(sizes), maxDigits;
  for (auto [size, weight] : llvm::zip(sizes, digitWeights))
    maxDigits.push_back(inner.offset / weight % size);

  SmallVector<Mode> reversedModes;
  for (Mode innerMode : llvm::reverse(inner.modes)) {
    while (innerMode.stride != 0 && innerMode.size > 1) {
      size_t digit = 0;
      while (digitWeights[digit] > innerMode.stride)
        ++digit;
      int64_t digitStep = innerMode.stride / digitWeights[digit],
              stepCount = innerMode.size;
      if (innerMode.stride % digitWeights[digit] != 0 ||
          digitStep >= sizes[digit])
        return std::nullopt;
      if ((stepCount - 1) * digitStep >= sizes[digit]) {
        stepCount = sizes[digit] / digitStep;
        if (sizes[digit] % digitStep != 0 || innerMode.size % stepCount != 0)
          return std::nullopt;
      }
      maxDigits[digit] += (stepCount - 1) * digitStep;
      if (maxDigits[digit] >= sizes[digit])
        return std::nullopt;
      reversedModes.push_back({stepCount, digitStep * modes[digit].stride});
      innerMode = {innerMode.size / stepCount, innerMode.stride * stepCount};
    }
    reversedModes.push_back({innerMode.size, 0});
  }
  StridedIndexMap result{(*this)(inner.offset), {}};
  for (Mode mode : llvm::reverse(reversedModes))
    appendMode(result, mode);
  return result;
}

std::optional<std::pair<StridedIndexMap, StridedIndexMap>>
StridedIndexMap::splitAt(int64_t columnCount) const {
  StridedIndexMap rowMap = *this, columnMap;
  while (columnCount > 1) {
    Mode mode = rowMap.modes.pop_back_val();
    if (columnCount % mode.size != 0) {
      if (mode.size % columnCount != 0)
        return std::nullopt;
      rowMap.modes.push_back(
          {mode.size / columnCount, mode.stride * columnCount});
      mode.size = columnCount;
    }
    columnMap.modes.insert(columnMap.modes.begin(), mode);
    columnCount /= mode.size;
  }
  return std::pair(rowMap, columnMap);
}

std::optional<Shape>
StridedIndexMap::getStrides(ArrayRef<int64_t> shape) const {
  Shape strides(shape.size(), 0);
  StridedIndexMap remainingMap = *this;
  for (auto [size, stride] : llvm::reverse(llvm::zip(shape, strides))) {
    auto rowAndColumnMaps = remainingMap.splitAt(size);
    if (!rowAndColumnMaps || rowAndColumnMaps->second.modes.size() > 1)
      return std::nullopt;
    if (size > 1)
      stride = rowAndColumnMaps->second.getInnermostMode().stride;
    remainingMap = rowAndColumnMaps->first;
  }
  return strides;
}

llvm::hash_code hash_value(const StridedIndexMap &indexMap) {
  auto hash = static_cast<size_t>(indexMap.offset);
  for (StridedIndexMap::Mode mode : indexMap.modes)
    hash = (hash * 1000003 + mode.size) * 1000003 + mode.stride;
  return llvm::hash_value(hash);
}

Shape getRowMajorStrides(ArrayRef<int64_t> shape) {
  Shape strides(shape.size(), 1);
  for (size_t dim = shape.size(); dim > 1; --dim)
    strides[dim - 2] = strides[dim - 1] * shape[dim - 1];
  return strides;
}

} // namespace meshwright::exec
