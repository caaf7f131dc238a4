// Represents one sharding of an op as the mesh axes on each factor of its
// sharding rule, from which the operand and result layouts follow.

#ifndef MESHWRIGHT_PASSES_COMPLETE_FACTORSHARDING_H
#define MESHWRIGHT_PASSES_COMPLETE_FACTORSHARDING_H

#include "dialects/nn/ShardingRule.h"

#include "llvm/ADT/STLFunctionalExtras.h"

namespace meshwright {

/// For a matmul with the rule (m,k),(k,n)->(m,n), the sharding {m: "dp",
/// k: "tp"} gives the operand layouts [m ["dp"], k ["tp"]] and [k ["tp"], n],
/// and the result layout [m ["dp"], n], sum "tp".
///
/// Invariant: a mesh axis shards at most one factor, or else is a propagated
/// partial axis, or else is unused.
class FactorSharding {
public:
  /// Creates the fully replicated sharding. `rule` and `mesh` must outlive it.
  FactorSharding(const nn::ShardingRule &rule, const dist::Mesh &mesh);

  const nn::ShardingRule &getRule() const { return *rule; }
  const dist::Mesh &getMesh() const { return *mesh; }
  bool usesAxis(dist::Axis axis) const;

  /// Adds the sharded axes of `layout`, the layout of the operand or result
  /// that `map` describes. Skips axes that the rule forbids or that conflict
  /// with the current sharding.
  void mergeSharding(const nn::ShardingRule::Map &map,
                     const dist::Layout &layout);
  /// Propagates the partial `axis` from the operands to the results through the
  /// rule's `PartialPropagationRule` at `partialRuleIndex`. Does nothing if
  /// `axis` is in use or the results are partial with another reduction kind.
  void propagatePartial(dist::Axis axis, unsigned partialRuleIndex);
  /// Adds `microBatchSharding`, a sharding of the same op that uses only the
  /// micro-batch axis.
  void addMicroBatchSharding(const FactorSharding &microBatchSharding);

  dist::Layout getOperandLayout(unsigned operandIndex) const;
  dist::Layout getResultLayout(unsigned resultIndex) const;

  bool operator==(const FactorSharding &) const = default;

private:
  /// An axis along which both the operands and the results are partial.
  struct PropagatedPartial {
    dist::Axis axis;
    /// Index of the `PartialPropagationRule` that permits it.
    unsigned partialRuleIndex;

    bool operator==(const PropagatedPartial &) const = default;
  };

  /// Returns the layout, without partial axes, of the tensor that `map`
  /// describes.
  dist::Layout getShardedLayout(const nn::ShardingRule::Map &map) const;
  SmallVector<dist::Partial, 2> getResultPartials() const;

  const nn::ShardingRule *rule;
  const dist::Mesh *mesh;
  /// Parallel to `rule->factors`. Each is a `Dimension`, because a sharding may
  /// subdivide a factor of the rule.
  SmallVector<dist::Dimension, 4> factors;
  SmallVector<PropagatedPartial, 1> propagatedPartials;
};

/// Adds to `layout` the sharded or partial micro-batch axis of
/// `microBatchLayout`. The micro-batch axis becomes the major axis of its
/// factor, so that a collective never crosses micro-batches.
dist::Layout addMicroBatchSharding(dist::Layout layout,
                                   const dist::Layout &microBatchLayout);

/// Returns the closest equivalent of `layout` on `mesh`. Axes are matched by
/// name, or by index if the meshes have equal shapes and no common axis name.
/// If the meshes differ, unmatched axes and all partial axes are dropped.
dist::Layout mapLayoutToMesh(const dist::Layout &layout,
                             const dist::Mesh &mesh);

/// Truncates the axes of each factor of `dimension` at the first axis for which
/// `shouldKeep` is false.
void truncateAxes(dist::Dimension &dimension,
                  llvm::function_ref<bool(dist::Axis)> shouldKeep);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_COMPLETE_FACTORSHARDING_H
