#include "passes/complete/FactorSharding.h"

#include "llvm/ADT/STLExtras.h"

using namespace meshwright::dist;

namespace meshwright {

void truncateAxes(Dimension &dimension,
                  llvm::function_ref<bool(Axis)> shouldKeep) {
  for (Factor &factor : dimension)
    factor.axes.erase(llvm::find_if_not(factor.axes, shouldKeep),
                      factor.axes.end());
}

FactorSharding::FactorSharding(const nn::ShardingRule &rule, const Mesh &mesh)
    : rule(&rule), mesh(&mesh) {
  for (const nn::ShardingRule::Factor &factor : rule.factors)
    factors.push_back({Factor{factor.size, {}}});
}

bool FactorSharding::usesAxis(Axis axis) const {
  return std::ranges::contains(propagatedPartials, axis,
                               &PropagatedPartial::axis) ||
         llvm::any_of(factors, [&](const Dimension &factor) {
           return llvm::is_contained(getMeshAxes(factor), axis);
         });
}

void FactorSharding::mergeSharding(const nn::ShardingRule::Map &map,
                                   const Layout &layout) {
  for (auto [factorIndices, dimension] : llvm::zip(map, layout.dims)) {
    if (getMeshAxes(dimension).empty())
      continue;
    SmallVector<Dimension> proposedFactors =
        splitDimension(dimension, rule->getFactorSizes(factorIndices), *mesh);
    for (auto [index, proposed] : llvm::zip(factorIndices, proposedFactors)) {
      Axes currentAxes = getMeshAxes(factors[index]);
      truncateAxes(proposed, [&](Axis axis) {
        return llvm::is_contained(currentAxes, axis) || !usesAxis(axis);
      });
      // Accept only a strict superset of the factor's current axes.
      Axes proposedAxes = getMeshAxes(proposed);
      if (!rule->factors[index].requiresReplication &&
          proposedAxes.size() > currentAxes.size() &&
          llvm::all_of(currentAxes, [&](Axis axis) {
            return llvm::is_contained(proposedAxes, axis);
          }))
        factors[index] = simplifyDimension(proposed, *mesh);
    }
  }
}

void FactorSharding::propagatePartial(Axis axis, unsigned partialRuleIndex) {
  ReductionKind kind = rule->partialPropagationRules[partialRuleIndex].kind;
  if (!usesAxis(axis) &&
      llvm::all_of(getResultPartials(),
                   [&](Partial partial) { return partial.kind == kind; }))
    propagatedPartials.push_back({axis, partialRuleIndex});
}

/// Shards `dimension` along the micro-batch axis on the same factor as
/// `microBatchDimension`.
static Dimension addMicroBatchAxis(const Dimension &dimension,
                                   const Dimension &microBatchDimension,
                                   const Mesh &mesh) {
  const Factor *batchFactor =
      llvm::find_if(microBatchDimension,
                    [](const Factor &factor) { return !factor.axes.empty(); });
  if (batchFactor == microBatchDimension.end())
    return dimension;
  int64_t majorSize =
      getElementCount(Dimension(microBatchDimension.begin(), batchFactor));
  int64_t minorSize =
      getElementCount(microBatchDimension) / majorSize / batchFactor->size;
  SmallVector<Dimension> parts = splitDimension(
      dimension, {majorSize, batchFactor->size, minorSize}, mesh);
  Dimension &batchPart = parts[1];
  if (batchPart.front().size % mesh.getAxisSize(kMicroBatchAxis) != 0)
    batchPart = {Factor{batchFactor->size, getMeshAxes(batchPart)}};
  batchPart.front().axes.insert(batchPart.front().axes.begin(),
                                kMicroBatchAxis);
  parts[0].append(batchPart);
  parts[0].append(parts[2]);
  return simplifyDimension(parts[0], mesh);
}

Layout addMicroBatchSharding(Layout layout, const Layout &microBatchLayout) {
  for (auto [dimension, microBatchDimension] :
       llvm::zip(layout.dims, microBatchLayout.dims))
    dimension = addMicroBatchAxis(dimension, microBatchDimension, *layout.mesh);
  std::optional<ReductionKind> kind =
      microBatchLayout.getPartialKind(kMicroBatchAxis);
  return kind ? layout.withPartial(kMicroBatchAxis, *kind) : layout;
}

void FactorSharding::addMicroBatchSharding(
    const FactorSharding &microBatchSharding) {
  for (auto [factor, microBatchFactor] :
       llvm::zip(factors, microBatchSharding.factors))
    factor = addMicroBatchAxis(factor, microBatchFactor, *mesh);
  // A partial along the micro-batch axis is a sum, and an op may propagate only
  // one reduction kind.
  if (!microBatchSharding.getResultPartials().empty())
    llvm::erase_if(propagatedPartials, [&](PropagatedPartial partial) {
      return rule->partialPropagationRules[partial.partialRuleIndex].kind !=
             ReductionKind::Sum;
    });
  propagatedPartials.append(microBatchSharding.propagatedPartials);
}

Layout
FactorSharding::getShardedLayout(const nn::ShardingRule::Map &map) const {
  Layout layout{mesh, {}, {}};
  for (const nn::ShardingRule::Dim &factorIndices : map) {
    Dimension dimension;
    for (unsigned index : factorIndices)
      dimension.append(factors[index]);
    layout.dims.push_back(simplifyDimension(dimension, *mesh));
  }
  return layout;
}

SmallVector<Partial, 2> FactorSharding::getResultPartials() const {
  SmallVector<Partial, 2> partials;
  for (auto [factor, ruleFactor] : llvm::zip(factors, rule->factors))
    if (ruleFactor.reduction)
      for (Axis axis : getMeshAxes(factor))
        partials.push_back({axis, *ruleFactor.reduction});
  for (auto [axis, partialRuleIndex] : propagatedPartials)
    partials.push_back(
        {axis, rule->partialPropagationRules[partialRuleIndex].kind});
  return partials;
}

Layout FactorSharding::getOperandLayout(unsigned operandIndex) const {
  Layout layout = getShardedLayout(rule->operands[operandIndex]);
  for (auto [axis, partialRuleIndex] : propagatedPartials)
    if (const auto &partialRule =
            rule->partialPropagationRules[partialRuleIndex];
        llvm::is_contained(partialRule.operands, operandIndex))
      layout = layout.withPartial(axis, partialRule.kind);
  // A bias is added on every rank, so it must be partial to be counted once.
  if (rule->addend == operandIndex)
    for (Partial partial : getResultPartials())
      layout = layout.withPartial(partial.axis);
  return layout;
}

Layout FactorSharding::getResultLayout(unsigned resultIndex) const {
  Layout layout = getShardedLayout(rule->results[resultIndex]);
  for (Partial partial : getResultPartials())
    layout = layout.withPartial(partial.axis, partial.kind);
  return layout;
}

Layout mapLayoutToMesh(const Layout &layout, const Mesh &mesh) {
  if (layout.mesh == &mesh)
    return layout;
  const Mesh &sourceMesh = *layout.mesh;
  bool matchByIndex =
      sourceMesh.getShape() == mesh.getShape() &&
      llvm::none_of(sourceMesh.getAxisNames(), [&](llvm::StringRef name) {
        return mesh.findAxis(name).has_value();
      });
  auto findMatchingAxis = [&](Axis axis) {
    return matchByIndex ? axis : mesh.findAxis(sourceMesh.getDisplayName(axis));
  };
  Layout result{&mesh, layout.dims, {}};
  for (Dimension &dimension : result.dims) {
    truncateAxes(dimension,
                 [&](Axis axis) { return findMatchingAxis(axis).has_value(); });
    for (Factor &factor : dimension)
      for (Axis &axis : factor.axes)
        axis = findMatchingAxis(axis).value_or(axis);
    dimension = simplifyDimension(dimension, mesh);
  }
  return result;
}

} // namespace meshwright
