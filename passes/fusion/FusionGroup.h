// The data model of element-wise fusion. A fusion group is the set of values
// that one generated kernel computes in a single loop over a flat index, the
// iteration index. Each output of the group is an expression tree of inlined
// ops whose leaves, the group's inputs, are fusion roots.

#ifndef MESHWRIGHT_PASSES_FUSION_FUSIONGROUP_H
#define MESHWRIGHT_PASSES_FUSION_FUSIONGROUP_H

#include "passes/fusion/BufferSlice.h"

#include <optional>

namespace meshwright {

struct FusionGroup;

/// A value that is computed once, rather than inlined into each user.
struct FusionRoot {
  mlir::Value value;
  /// Unset as long as only the producing group uses `value`.
  std::optional<BufferSlice> storage;
  /// The groups that compute `value` or slices of it.
  SmallVector<FusionGroup *, 1> producers;
  /// Set if the producing group holds `value` in registers. Maps that group's
  /// iteration index to the index of the element that it holds.
  std::optional<exec::StridedIndexMap> registerIndexMap;
};

/// A read of a root by an inlined expression.
struct FusionInput {
  FusionRoot *root;
  /// Maps the iteration index to an element index of `root`.
  exec::StridedIndexMap indexMap;
  /// Whether the element index is known only at run time, as for a gather's
  /// table or a shifted view. Such an input must be loaded from memory.
  bool isIndirect = false;
};

/// A value that a group computes. Either `root` or `destination` is set.
struct FusionOutput {
  mlir::Value value;
  /// Maps the iteration index to an element index of `value`: the identity, or
  /// the row index.
  exec::StridedIndexMap indexMap;
  /// The root that this output defines.
  FusionRoot *root = nullptr;
  /// The slice that `value` is copied to.
  std::optional<BufferSlice> destination;
};

/// The loop of a kernel: `elementCount` iterations, in rows of `columnCount`.
struct IterationSpace {
  int64_t elementCount = 1;
  /// 0 unless a reduction, a scatter or a transposing store determines the row
  /// length.
  int64_t columnCount = 0;
  /// The number of result rows of a column reduction; 0 if there is none.
  int64_t rowGroupCount = 0;
  bool isOnHost = false, hasRowReduction = false;
  /// A thread of a kernel with such a store computes several rows, which
  /// excludes reductions.
  bool hasTransposingStore = false;
  /// False for a scatter, which needs a kernel of its own.
  bool isFusible = true;
};

/// The outputs that one kernel computes, and the roots that it loads.
struct FusionGroup : IterationSpace {
  /// True until the group's launch is emitted; only an open group can grow.
  bool isOpen = true;
  SmallVector<FusionOutput, 2> outputs;
  SmallVector<FusionInput> inputs;
  /// The groups that must be launched before this group. Omits those that were
  /// already closed when the dependency was found.
  SmallVector<FusionGroup *, 2> predecessors;
};

/// Returns the map from `row * columnCount + column` to `row`.
inline exec::StridedIndexMap getRowIndexMap(int64_t rowCount,
                                            int64_t columnCount) {
  return exec::StridedIndexMap::getStrided({rowCount, columnCount}, {1, 0});
}

/// Returns the map from `row * columnCount + column` to `column`.
inline exec::StridedIndexMap getColumnIndexMap(int64_t rowCount,
                                               int64_t columnCount) {
  return exec::StridedIndexMap::getStrided({rowCount, columnCount}, {0, 1});
}

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_FUSION_FUSIONGROUP_H
