#include "passes/complete/ShardingPropagation.h"

#include "passes/complete/ShardableFactors.h"

#include <algorithm>

using namespace mlir;
using namespace meshwright::dist;

namespace meshwright {

ShardingPropagation::ShardingPropagation(Block &step, ShardingRuleCache &rules)
    : rules(rules), meshes(assignMeshes(step)), dependencies(step) {
  readAnnotations(step);
  auto ops = llvm::to_vector(step.getOps<nn::TensorOp>());
  for (Operation *op : ops) {
    setSharding(op, selectSharding(op));
    for (auto [index, operand] : llvm::enumerate(op->getOperands()))
      if (Layout required = getSharding(op).getOperandLayout(index);
          required != getLayout(operand) &&
          !llvm::is_contained(convertedLayouts[operand], required))
        convertedLayouts[operand].push_back(required);
  }
  convertedLayouts.clear();
  for (Operation *op : llvm::reverse(ops))
    propagateFromUsers(op);
}

void ShardingPropagation::readAnnotations(Block &step) {
  ShardableFactorAnalysis shardableFactors(step, rules);
  for (Operation &op : step) {
    if (!isAnnotation(&op))
      continue;
    Value value = op.getResult(0);
    const Mesh &mesh = *meshes.at(&op);
    auto placements = toPlacements(op.getAttrOfType<ArrayAttr>("placements"));
    if (dependencies.dependsOnParameter(value))
      shardableFactors.refinePlacements(value, mesh, placements);
    Layout layout = toLayout(placements, mesh, getGlobalShape(value));
    if (!dependencies.dependsOnParameter(value) &&
        dependencies.dependsOnInput(value) && !layout.dims.empty())
      for (Axis axis : getMeshAxes(layout.dims.front()))
        dataParallelAxes.insert(mesh.getDisplayName(axis));
    layouts[value] = layout;
  }
}

void ShardingPropagation::setSharding(Operation *op,
                                      const FactorSharding &sharding) {
  for (OpResult result : op->getResults())
    layouts[result] = sharding.getResultLayout(result.getResultNumber());
  shardings.insert_or_assign(op, sharding);
}

//===----------------------------------------------------------------------===//
// Cost model
//===----------------------------------------------------------------------===//

double ShardingPropagation::computeReshardCost(Value value,
                                               const Layout &source,
                                               const Layout &target) {
  return source == target
             ? 0
             : reshardPlans.getPlan(source, target, getScalarType(value)).cost;
}

/// Sharding a weight along a data-parallel axis only selects its storage, as in
/// FSDP, so the weight may be gathered. Sharding it along any other axis
/// requests tensor parallelism, so gathering it is penalized.
double ShardingPropagation::computeOperandCost(Operation *op,
                                               const FactorSharding &sharding) {
  constexpr double kWeightGatherPenalty = 1e6;
  double totalCost = 0;
  for (auto [index, operand] : llvm::enumerate(op->getOperands())) {
    Layout required = sharding.getOperandLayout(index);
    const Layout &current = getLayout(operand);
    if (current == required ||
        llvm::is_contained(convertedLayouts[operand], required))
      continue;
    double cost = computeReshardCost(operand, current, required);
    bool gathersTensorParallelWeight =
        dependencies.isWeight(operand) &&
        llvm::any_of(mapLayoutToMesh(current, *required.mesh).getShardedAxes(),
                     [&](Axis axis) {
                       return (sharding.getRule().keepsWeightsSharded ||
                               !dataParallelAxes.contains(
                                   required.mesh->getDisplayName(axis))) &&
                              !required.isShardedAlong(axis);
                     });
    totalCost +=
        gathersTensorParallelWeight ? cost * kWeightGatherPenalty : cost;
  }
  return totalCost;
}

/// Adds to the operand cost the conversion of each result to its annotated
/// layout or, for a partial result without an annotation, its all-reduce.
double ShardingPropagation::computeTotalCost(Operation *op,
                                             const FactorSharding &sharding) {
  double totalCost = computeOperandCost(op, sharding);
  for (OpResult result : op->getResults()) {
    Layout layout = sharding.getResultLayout(result.getResultNumber());
    ShardOp shard = findShardOp(result);
    totalCost += computeReshardCost(
        result, layout,
        shard ? getLayout(shard)
              : layout.withoutPartial(layout.getPartialAxes()));
  }
  return totalCost;
}

//===----------------------------------------------------------------------===//
// Forward sweep
//===----------------------------------------------------------------------===//

/// Propagates the partial axes of the operands through `op` if that lowers the
/// cost. On a tie the operand is reduced before `op`, so that the collective
/// applies to the value that the model produced as a partial. A scalar stays
/// partial on a tie, so that the loss needs no all-reduce of its own.
void ShardingPropagation::propagatePartials(Operation *op,
                                            FactorSharding &sharding) {
  bool isScalar = llvm::product_of(getGlobalShape(op->getResult(0))) == 1;
  for (auto [partialRuleIndex, partialRule] :
       llvm::enumerate(sharding.getRule().partialPropagationRules)) {
    if (partialRule.isForMicroBatches)
      continue;
    FactorSharding candidate = sharding;
    for (unsigned operandIndex : partialRule.operands) {
      const Layout &layout = getLayout(op->getOperand(operandIndex));
      for (Partial partial : layout.partials)
        if (layout.mesh == &sharding.getMesh() &&
            partial.kind == partialRule.kind)
          candidate.propagatePartial(partial.axis, partialRuleIndex);
    }
    if (candidate == sharding)
      continue;
    double savedCost =
        computeTotalCost(op, sharding) - computeTotalCost(op, candidate);
    if (savedCost > 0 || (savedCost == 0 && isScalar))
      sharding = candidate;
  }
}

/// Builds one candidate for each sharded operand or annotated result, by
/// merging its layout first and then the layouts of all the others. Returns the
/// candidate with the lowest cost.
FactorSharding ShardingPropagation::selectSharding(Operation *op) {
  const nn::ShardingRule &rule = rules.getRule(op);
  const Mesh &mesh = *meshes.at(op);
  SmallVector<std::pair<const nn::ShardingRule::Map *, Layout>, 3> proposals;
  auto addProposal = [&](const nn::ShardingRule::Map &map,
                         const Layout &layout) {
    if (!layout.getShardedAxes().empty())
      proposals.emplace_back(&map, mapLayoutToMesh(layout, mesh));
  };
  for (auto [map, result] : llvm::zip(rule.results, op->getResults()))
    if (ShardOp shard = findShardOp(result))
      addProposal(map, getLayout(shard));
  for (auto [map, operand] : llvm::zip(rule.operands, op->getOperands()))
    addProposal(map, getLayout(operand));

  SmallVector<FactorSharding, 2> candidates;
  for (const auto &[firstMap, firstLayout] : proposals) {
    FactorSharding candidate(rule, mesh);
    candidate.mergeSharding(*firstMap, firstLayout);
    for (const auto &[map, layout] : proposals)
      candidate.mergeSharding(*map, layout);
    if (!llvm::is_contained(candidates, candidate))
      candidates.push_back(candidate);
  }
  if (candidates.empty())
    candidates.emplace_back(rule, mesh);
  for (FactorSharding &candidate : candidates)
    propagatePartials(op, candidate);
  return *std::ranges::min_element(candidates, {},
                                   [&](const FactorSharding &candidate) {
                                     return computeTotalCost(op, candidate);
                                   });
}

//===----------------------------------------------------------------------===//
// Backward sweep
//===----------------------------------------------------------------------===//

/// Returns `std::nullopt` for a use by `dist.reshard` or `return`, which do not
/// constrain the producer.
std::optional<Layout>
ShardingPropagation::getRequiredLayout(OpOperand &use) const {
  Operation *user = use.getOwner();
  if (isa<ShardOp>(user))
    return getLayout(user->getResult(0));
  if (!isa<nn::TensorOp>(user))
    return std::nullopt;
  return getSharding(user).getOperandLayout(use.getOperandNumber());
}

/// Shards `op` further along the axes that all its users shard, unless that
/// increases the cost.
void ShardingPropagation::propagateFromUsers(Operation *op) {
  // The annotation of a parameter or input fixes its storage layout.
  if (op->getNumOperands() == 0 && findShardOp(op->getResult(0)))
    return;
  const FactorSharding &current = getSharding(op);
  SmallVector<std::pair<OpResult, Layout>, 2> requirements;
  for (OpOperand &use : op->getUses()) {
    std::optional<Layout> required = getRequiredLayout(use);
    if (!required)
      return;
    requirements.emplace_back(cast<OpResult>(use.get()), *required);
  }
  if (requirements.empty())
    return;
  const auto &[firstResult, firstRequired] = requirements.front();
  Layout common = mapLayoutToMesh(firstRequired, current.getMesh());
  for (const auto &[result, required] : requirements) {
    Layout mapped = mapLayoutToMesh(required, current.getMesh());
    for (Dimension &dimension : common.dims)
      truncateAxes(dimension,
                   [&](Axis axis) { return mapped.isShardedAlong(axis); });
  }
  FactorSharding refined = current;
  refined.mergeSharding(
      current.getRule().results[firstResult.getResultNumber()], common);
  if (refined == current)
    return;
  auto computeCostWithUsers = [&](const FactorSharding &sharding) {
    double totalCost = computeOperandCost(op, sharding);
    for (const auto &[result, required] : requirements)
      totalCost += computeReshardCost(
          result, sharding.getResultLayout(result.getResultNumber()), required);
    return totalCost;
  };
  if (computeCostWithUsers(refined) <= computeCostWithUsers(current))
    setSharding(op, refined);
}

} // namespace meshwright
