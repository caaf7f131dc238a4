// Computes the intersection of two shards of one tensor, as strided copies
// between their local buffers.

#ifndef MESHWRIGHT_PASSES_RESHARD_SHARDINTERSECTION_H
#define MESHWRIGHT_PASSES_RESHARD_SHARDINTERSECTION_H

#include "dialects/dist/Layout.h"
#include "dialects/exec/StridedIndexMap.h"

namespace meshwright {

/// A strided copy: for each `i < size()`, element `source(i)` of the source
/// shard is element `target(i)` of the target shard. Both are row-major.
struct CopyRegion {
  exec::StridedIndexMap source, target;

  int64_t size() const { return source.size(); }
};

/// Refers to the shard of a tensor with `layout` at one mesh `coordinate`.
struct ShardRef {
  const dist::Layout &layout;
  const dist::Coordinate &coordinate;
};

/// Returns disjoint regions that cover the elements in both `source` and
/// `target`.
SmallVector<CopyRegion, 1> intersectShards(ShardRef source, ShardRef target);

/// Returns the number of global indices of dimension `dim` that are in both
/// `source` and `target`.
int64_t countCommonIndices(ShardRef source, ShardRef target, size_t dim);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_RESHARD_SHARDINTERSECTION_H
