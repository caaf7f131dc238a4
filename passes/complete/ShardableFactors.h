// Selects the factor of a dimension that a `shard(d)` placement applies to when
// the placement does not name one.

#ifndef MESHWRIGHT_PASSES_COMPLETE_SHARDABLEFACTORS_H
#define MESHWRIGHT_PASSES_COMPLETE_SHARDABLEFACTORS_H

#include "dialects/dist/Placement.h"
#include "passes/complete/ShardingRuleCache.h"

namespace meshwright {

/// Finds, for each dimension, the factor that the surrounding ops can keep
/// sharded without communication. For a fused QKV weight with 3 x 12 x 64 rows
/// it is the 12 heads: contiguous shards would separate Q from K and V.
class ShardableFactorAnalysis {
public:
  ShardableFactorAnalysis(mlir::Block &step, ShardingRuleCache &rules);

  /// Sets the factor of each shard placement of `value` that has none, if the
  /// dimension's shardable factor has at least as many elements as shards.
  void
  refinePlacements(mlir::Value value, const dist::Mesh &mesh,
                   llvm::MutableArrayRef<dist::Placement> placements) const;

private:
  /// The middle factor of a dimension of `majorSize * size * minorSize`.
  struct ShardableFactor {
    int64_t majorSize = 1, size = 1;
  };
  /// A value without its annotations, and the index of one of its dimensions.
  using DimensionKey = std::pair<mlir::Value, size_t>;

  void propagateThroughOp(mlir::Operation *op, ShardingRuleCache &rules);

  /// A dimension without an entry has no preferred factor.
  llvm::DenseMap<DimensionKey, ShardableFactor> shardableFactors;
};

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_COMPLETE_SHARDABLEFACTORS_H
