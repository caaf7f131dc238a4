// Strided index maps, which describe transposes, slices and broadcasts of flat
// arrays.

#ifndef MESHWRIGHT_DIALECTS_EXEC_STRIDEDINDEXMAP_H
#define MESHWRIGHT_DIALECTS_EXEC_STRIDEDINDEXMAP_H

#include "dialects/dist/Mesh.h"

#include <optional>
#include <utility>
#include <vector>

namespace meshwright::exec {

/// Maps one flat index to another. It decomposes the index into mixed-radix
/// digits, one per mode and major first, and returns `offset` plus the sum of
/// each digit times its stride. In `size:stride` notation over a 4x8 array, a
/// transpose is (8:1, 4:8), a broadcast of one row is (4:0, 8:1), and the right
/// half is 4 + (4:8, 4:1). A reshape changes no flat index, so `exec` has no
/// reshape op.
struct StridedIndexMap {
  struct Mode {
    int64_t size = 1, stride = 0;
    bool operator==(const Mode &) const = default;
  };

  int64_t offset = 0;
  /// Canonical: no mode has size 1, and no adjacent modes can be coalesced.
  SmallVector<Mode, 3> modes;

  static StridedIndexMap getDense(int64_t size, int64_t offset = 0);
  static StridedIndexMap getStrided(ArrayRef<int64_t> sizes,
                                    ArrayRef<int64_t> strides,
                                    int64_t offset = 0);

  /// Returns the number of indices in the map's domain.
  int64_t size() const;
  /// Returns the largest mapped index minus `offset`, plus 1.
  int64_t getSpan() const;
  bool isContiguous() const;
  /// Returns whether any mode has stride 0.
  bool isBroadcast() const;
  Mode getInnermostMode() const {
    return modes.empty() ? Mode{1, 1} : modes.back();
  }
  StridedIndexMap withOffset(int64_t newOffset) const {
    return {newOffset, modes};
  }
  int64_t operator()(int64_t index) const;

  /// Returns the map `(*this)(inner(index))`, or nullopt if it is not strided.
  std::optional<StridedIndexMap> compose(const StridedIndexMap &inner) const;

  /// Returns maps of `row` and of `column` whose sum equals this map at `row *
  /// columnCount + column`, or nullopt if there are none. The row map includes
  /// `offset`.
  std::optional<std::pair<StridedIndexMap, StridedIndexMap>>
  splitAt(int64_t columnCount) const;

  /// Returns one stride per dimension of `shape`, or nullopt if the map cannot
  /// be expressed in that form. Dimensions of size 1 get stride 0.
  std::optional<Shape> getStrides(ArrayRef<int64_t> shape) const;

  bool operator==(const StridedIndexMap &) const = default;
  friend llvm::hash_code hash_value(const StridedIndexMap &indexMap);
};

Shape getRowMajorStrides(ArrayRef<int64_t> shape);

} // namespace meshwright::exec

#endif // MESHWRIGHT_DIALECTS_EXEC_STRIDEDINDEXMAP_H
