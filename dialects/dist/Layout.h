// The layout of a tensor on a mesh: which mesh axes shard each dimension, and
// along which axes the tensor is a partial result.
//
// In `[8 ["dp"], 3 * 64 ["tp"]], sum "x"`, "dp" shards the 8 rows, "tp" shards
// each of the 3 blocks of 64 columns, and the ranks along "x" hold addends.

#ifndef MESHWRIGHT_DIALECTS_DIST_LAYOUT_H
#define MESHWRIGHT_DIALECTS_DIST_LAYOUT_H

#include "dialects/dist/Mesh.h"
#include "program/Program.h"

#include <optional>

namespace meshwright {
using program::ReductionKind;
} // namespace meshwright

namespace meshwright::dist {

/// The half-open index range [begin, end).
struct Interval {
  int64_t begin = 0, end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const Interval &) const = default;
};

/// Returns the range of `extent` that shard `index` of `count` owns. The shard
/// size is rounded up, so trailing shards may be short or empty: 5 elements in
/// 4 shards are [0,2) [2,4) [4,5) [5,5).
Interval getShardInterval(int64_t extent, int64_t index, int64_t count);

/// One mixed-radix digit of a dimension's index. Each of `axes` subdivides the
/// shards of the preceding axes: size 6 on two axes of size 2 gives shards of
/// sizes 2, 1, 2 and 1.
struct Factor {
  int64_t size = 1;
  Axes axes;

  Interval getShard(const Mesh &mesh, const Coordinate &coordinate) const;
  bool operator==(const Factor &) const = default;
};

/// The factors of a tensor dimension, from major to minor.
using Dimension = SmallVector<Factor, 1>;

int64_t getElementCount(const Dimension &dimension);
Axes getMeshAxes(const Dimension &dimension);

/// Returns the canonical form of `dimension`: the same shards, with the fewest
/// factors and no axis of size 1.
Dimension simplifyDimension(const Dimension &dimension, const Mesh &mesh);

/// Factors `dimension` into major-to-minor parts of the given `sizes`. An axis
/// whose shards are not aligned with the parts is dropped, so a rank's shard of
/// the result is a superset of its shard of `dimension`.
SmallVector<Dimension> splitDimension(const Dimension &dimension,
                                      ArrayRef<int64_t> sizes,
                                      const Mesh &mesh);

/// The global value is the reduction of the ranks' values along `axis`.
///
/// A layout may have several reduction kinds, but their order never matters. An
/// op produces or propagates only one kind, so any other kind was derived from
/// a replicated value, as copies (max, min) or as the value and zeros (sum).
struct Partial {
  Axis axis = 0;
  ReductionKind kind = ReductionKind::Sum;

  bool operator==(const Partial &) const = default;
};

/// Each mesh axis shards one factor, is partial, or replicates the tensor.
struct Layout {
  const Mesh *mesh = nullptr;
  SmallVector<Dimension, 4> dims;
  /// Sorted by axis.
  SmallVector<Partial, 2> partials;

  static Layout getReplicated(const Mesh &mesh, ArrayRef<int64_t> shape);

  Shape getGlobalShape() const;
  Shape getLocalShape(const Coordinate &coordinate) const;
  /// Returns the element count of the largest shard, which is always the first.
  int64_t getMaxShardElementCount() const;
  /// Returns the factors of all dimensions, in order.
  SmallVector<Factor, 4> getFactors() const;

  bool isShardedAlong(Axis axis) const;
  std::optional<ReductionKind> getPartialKind(Axis axis) const;
  bool usesAxis(Axis axis) const {
    return isShardedAlong(axis) || getPartialKind(axis);
  }
  /// These three lists exclude the micro-batch axis and axes of size 1.
  Axes getShardedAxes() const;
  Axes getPartialAxes() const;
  Axes getReplicatedAxes() const;

  Layout withPartial(Axis axis, ReductionKind kind = ReductionKind::Sum) const;
  Layout withoutPartial(ArrayRef<Axis> axes) const;
  /// Returns this layout with `axis` as the minor-most axis of
  /// `dims[dim][factor]`.
  Layout withSharding(size_t dim, size_t factor, Axis axis) const;
  /// Returns the layout after an all-gather along `axes`, or nothing unless
  /// `axes` are the minor-most axes of their factors.
  std::optional<Layout> withoutSharding(ArrayRef<Axis> axes) const;

  bool operator==(const Layout &) const = default;
  friend llvm::hash_code hash_value(const Layout &layout);
};

} // namespace meshwright::dist

#endif // MESHWRIGHT_DIALECTS_DIST_LAYOUT_H
