#include "passes/complete/ShardableFactors.h"

#include "passes/analysis/StepFunction.h"

#include <algorithm>
#include <utility>

using namespace mlir;

namespace meshwright {

// Sweeps backward, forward and backward. The third sweep reaches the weight of
// an op whose other operand received its shardable factor in the second.
ShardableFactorAnalysis::ShardableFactorAnalysis(Block &step,
                                                 ShardingRuleCache &rules) {
  constexpr int kSweepCount = 3;
  auto ops = llvm::to_vector(step.getOps<nn::TensorOp>());
  for (int sweep = 0; sweep < kSweepCount; ++sweep) {
    std::ranges::reverse(ops);
    for (nn::TensorOp op : ops)
      propagateThroughOp(op, rules);
  }
}

void ShardableFactorAnalysis::propagateThroughOp(Operation *op,
                                                 ShardingRuleCache &rules) {
  const nn::ShardingRule &rule = rules.getRule(op);
  auto forEachDimension = [&](auto callback) {
    for (auto [values, maps] :
         {std::pair(ValueRange(op->getResults()), ArrayRef(rule.results)),
          std::pair(ValueRange(op->getOperands()), ArrayRef(rule.operands))})
      for (auto [value, map] : llvm::zip(values, maps))
        for (auto [dim, factorIndices] : llvm::enumerate(map))
          callback(DimensionKey(stripAnnotations(value), dim), factorIndices);
  };

  // A dimension that consists of one factor of the rule passes its shardable
  // factor on to that factor.
  llvm::SmallDenseMap<unsigned, ShardableFactor> byRuleFactor;
  forEachDimension(
      [&](DimensionKey key, const nn::ShardingRule::Dim &factorIndices) {
        if (auto found = shardableFactors.find(key);
            factorIndices.size() == 1 && found != shardableFactors.end())
          byRuleFactor.try_emplace(factorIndices.front(), found->second);
      });

  // Each dimension then takes its major-most factor that the rule can shard.
  forEachDimension([&](DimensionKey key,
                       const nn::ShardingRule::Dim &factorIndices) {
    int64_t majorSize = 1;
    for (unsigned index : factorIndices) {
      const nn::ShardingRule::Factor &factor = rule.factors[index];
      if (factor.requiresReplication) {
        majorSize *= factor.size;
        continue;
      }
      ShardableFactor nested =
          byRuleFactor.lookup_or(index, ShardableFactor{1, factor.size});
      if (factor.size > 1 &&
          (factorIndices.size() > 1 || byRuleFactor.contains(index)))
        shardableFactors.try_emplace(
            key, ShardableFactor{majorSize * nested.majorSize, nested.size});
      return;
    }
  });
}

void ShardableFactorAnalysis::refinePlacements(
    Value value, const dist::Mesh &mesh,
    MutableArrayRef<dist::Placement> placements) const {
  for (auto [dim, dimSize] : llvm::enumerate(dist::getGlobalShape(value))) {
    auto found = shardableFactors.find({stripAnnotations(value), dim});
    if (found == shardableFactors.end())
      continue;
    SmallVector<dist::Placement *> shardPlacements;
    int64_t shardCount = 1;
    for (auto [placement, axisSize] : llvm::zip(placements, mesh.getShape()))
      if (placement.kind == dist::Placement::Kind::Shard &&
          std::cmp_equal(placement.dim, dim) && placement.factors.empty()) {
        shardPlacements.push_back(&placement);
        shardCount *= axisSize;
      }
    auto [majorSize, factorSize] = found->second;
    if (factorSize < shardCount)
      continue;
    for (dist::Placement *placement : shardPlacements) {
      placement->factors = {majorSize, factorSize,
                            dimSize / majorSize / factorSize};
      placement->factor = 1;
    }
  }
}

} // namespace meshwright
