// Sharding rules: a declarative description of an op's shapes, and of the ways
// in which it can be sharded.

#ifndef MESHWRIGHT_DIALECTS_NN_SHARDINGRULE_H
#define MESHWRIGHT_DIALECTS_NN_SHARDINGRULE_H

#include "dialects/dist/Layout.h"

namespace meshwright::nn {

/// Maps each dimension of each operand and result to a product of sized
/// factors. A matmul is (m,k),(k,n)->(m,n) with k summed; a reshape of
/// 8x4 to 2x16 is (ij,k)->(i,jk). For any sharding of the shardable factors,
/// running the op on the shards of its operands gives the shards of its
/// results.
struct ShardingRule {
  struct Factor {
    int64_t size = 1;
    /// Whether the factor must not be sharded.
    bool requiresReplication = false;
    /// If set, sharding the factor makes the results partial.
    std::optional<ReductionKind> reduction;
  };
  /// Indices into `factors`, major first. Empty for a dimension of size 1.
  using Dim = SmallVector<unsigned, 1>;
  /// The dimensions of one operand or result.
  using Map = SmallVector<Dim, 4>;

  /// If exactly `operands` are partial with reduction `kind`, so are the
  /// results.
  struct PartialPropagationRule {
    ReductionKind kind = ReductionKind::Sum;
    SmallVector<unsigned, 2> operands;
    /// Whether the rule does not apply along mesh axes.
    bool isForMicroBatches = false;
  };

  SmallVector<Factor> factors;
  SmallVector<Map, 3> operands;
  SmallVector<Map, 1> results;
  SmallVector<PartialPropagationRule, 2> partialPropagationRules;
  /// The index of an operand, such as a bias, that is added after the
  /// reduction. A partial result must include it only once.
  std::optional<unsigned> addend;
  /// Whether sharding a weight asks to divide the op's work even along an axis
  /// that also shards the batch, as in expert parallelism.
  bool keepsWeightsSharded = false;

  /// Each of these adds a factor, and returns a dimension that consists of it.
  Dim addParallelFactors(int64_t size) {
    return addFactor({size, false, std::nullopt});
  }
  Dim addUnshardableFactor(int64_t size) {
    return addFactor({size, true, std::nullopt});
  }
  Dim addReductionFactor(int64_t size,
                         ReductionKind kind = ReductionKind::Sum) {
    return addFactor({size, false, kind});
  }
  /// Adds a parallel factor for each dimension of `shape`.
  Map addParallelFactors(ArrayRef<int64_t> shape);

  /// Returns the map of a tensor of `shape` that broadcasts to `target`. If it
  /// cannot broadcast, the shape of the returned map differs from `shape`.
  Map getBroadcastMap(const Map &target, ArrayRef<int64_t> shape) const;

  /// Declares that the op is jointly linear in `operandIndices`, and so
  /// propagates their partial sums.
  void addLinearOperands(ArrayRef<unsigned> operandIndices);
  /// Declares that the op only copies elements of `operandIndices`, and so
  /// propagates every kind of partial value.
  void addDataMovementOperands(ArrayRef<unsigned> operandIndices);

  Shape getFactorSizes(const Dim &dim) const;
  Shape computeShape(const Map &map) const;

private:
  Dim addFactor(Factor factor);
};

/// Returns `map` followed by `dims`.
ShardingRule::Map appendDims(ShardingRule::Map map,
                             ArrayRef<ShardingRule::Dim> dims);

} // namespace meshwright::nn

#endif // MESHWRIGHT_DIALECTS_NN_SHARDINGRULE_H
