// Between layouts without partial axes a single collective is optimal, because
// every plan must deliver to each rank the target elements that it is missing.
// The search (Dijkstra's algorithm over layouts) therefore covers only the ways
// to reduce the partial axes.

#include "passes/reshard/ReshardPlan.h"

#include "passes/reshard/ShardIntersection.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"

#include <map>

using namespace meshwright::dist;

namespace meshwright {
namespace {

using StepKind = ReshardStep::Kind;

/// The search returns its best plan so far after visiting this many layouts.
/// Only meshes with many axes reach the limit.
constexpr size_t kMaxVisitedLayouts = 400;
/// Bounds the number of sharded layouts that are tried before a `MakePartial`.
constexpr size_t kMaxPaddingCandidates = kMaxVisitedLayouts / 8;

/// Returns the axes that shard `finer` but not `coarser`, major to minor.
Axes getExtraShardedAxes(const Layout &finer, const Layout &coarser) {
  Axes axes;
  for (const Dimension &dimension : finer.dims)
    axes.append(getMeshAxes(dimension));
  llvm::erase_if(axes, [&](Axis axis) { return coarser.isShardedAlong(axis); });
  return axes;
}

/// Whether each shard of `finer` is a slice of the same rank's `coarser` shard.
bool isRefinement(const Layout &finer, const Layout &coarser) {
  std::optional<Layout> gathered =
      finer.withoutSharding(getExtraShardedAxes(finer, coarser));
  return gathered && gathered->dims == coarser.dims;
}

/// Returns `layout` with each dimension replaced by that of `target`, if the
/// latter only shards it further along `axes`.
Layout refineTowardTarget(const Layout &layout, const Layout &target,
                          ArrayRef<Axis> axes) {
  Layout result = layout;
  for (auto [dimension, targetDimension] :
       llvm::zip(result.dims, target.dims)) {
    auto gathered =
        Layout{layout.mesh, {targetDimension}, {}}.withoutSharding(axes);
    if (gathered && gathered->dims.front() == dimension)
      dimension = targetDimension;
  }
  return result;
}

/// Returns every layout that shards one factor of `layout` further along
/// `axis`.
SmallVector<Layout> enumerateShardings(const Layout &layout, Axis axis) {
  SmallVector<Layout> shardings;
  for (auto [dim, dimension] : llvm::enumerate(layout.dims))
    for (size_t factor : llvm::seq(dimension.size()))
      shardings.push_back(layout.withSharding(dim, factor, axis));
  return shardings;
}

double getMaxShardSize(const Layout &layout) {
  return static_cast<double>(layout.getMaxShardElementCount());
}

/// Returns the maximum, over ranks, of the number of elements in a rank's
/// `target` shard that are not in its `source` shard. Samples only the first
/// and last coordinate of a long axis, so that the running time is independent
/// of the number of ranks.
double estimateMaxMissingElements(const Layout &source, const Layout &target) {
  constexpr int64_t kMaxFullySampledAxisSize = 4;
  const Mesh &mesh = *source.mesh;
  SmallVector<Coordinate> samples{{Shape(mesh.getNumAxes(), 0)}};
  for (Axis axis : llvm::seq(mesh.getNumAxes())) {
    if (!source.isShardedAlong(axis) && !target.isShardedAlong(axis))
      continue;
    int64_t axisSize = mesh.getAxisSize(axis);
    int64_t firstIndex = axisSize > kMaxFullySampledAxisSize ? axisSize - 1 : 1;
    for (Coordinate sample : SmallVector<Coordinate>(samples))
      for (int64_t index = firstIndex; index < axisSize; ++index) {
        sample.axisIndices[axis] = index;
        samples.push_back(sample);
      }
  }
  int64_t maxMissingCount = 0;
  for (const Coordinate &sample : samples) {
    int64_t localCount = 1;
    for (size_t dim : llvm::seq(source.dims.size()))
      localCount *= countCommonIndices({source, sample}, {target, sample}, dim);
    maxMissingCount =
        std::max(maxMissingCount,
                 llvm::product_of(target.getLocalShape(sample)) - localCount);
  }
  return static_cast<double>(maxMissingCount);
}

/// Whether `source` and `target` have the same shards, on different ranks.
bool isShardPermutation(const Layout &source, const Layout &target) {
  // Equal keys imply equal shard boundaries. The boundaries of an uneven
  // sharding depend on the size of each axis, not only on their product.
  auto getBoundaryKey = [&](const Factor &factor) {
    Shape sizes{factor.size};
    for (Axis axis : factor.axes)
      sizes.push_back(source.mesh->getAxisSize(axis));
    int64_t shardCount = source.mesh->getAxisSize(factor.axes);
    return factor.size % shardCount == 0 ? Shape{factor.size, shardCount}
                                         : sizes;
  };
  return llvm::equal(llvm::map_range(source.getFactors(), getBoundaryKey),
                     llvm::map_range(target.getFactors(), getBoundaryKey));
}

/// Returns the axes along which a rank may have to receive elements: those that
/// shard a dimension of `source` that differs in `target`.
Axes getExchangeAxes(const Layout &source, const Layout &target) {
  Axes axes;
  for (auto [sourceDimension, targetDimension] :
       llvm::zip(source.dims, target.dims))
    if (sourceDimension != targetDimension)
      axes.append(getMeshAxes(sourceDimension));
  llvm::erase(axes, kMicroBatchAxis);
  llvm::sort(axes);
  return axes;
}

/// Requires that both or neither of `source` and `target` are sharded along the
/// micro-batch axis. The `append...` methods return an extended copy of a plan.
class ReshardSearch {
public:
  ReshardSearch(const Layout &source, const Layout &target,
                int64_t elementBytes)
      : source(source), target(target),
        elementBytes(static_cast<double>(elementBytes)) {}

  ReshardPlan run() {
    // All-reducing first gives an upper bound on the cost.
    ReshardPlan allReducePlan;
    for (Axes axes = getAxesToReduce(source); !axes.empty();
         axes = getAxesToReduce(getFinalLayout(allReducePlan)))
      allReducePlan = appendAllReduce(allReducePlan, axes);
    bestPlan = appendFinalSteps(allReducePlan);
    if (bestPlan.cost == 0 || source.getPartialAxes().empty())
      return bestPlan;

    frontier.emplace(0, ReshardPlan{});
    SmallVector<Layout> visited;
    while (!frontier.empty() && visited.size() < kMaxVisitedLayouts) {
      ReshardPlan plan = std::move(frontier.extract(frontier.begin()).mapped());
      const Layout &layout = getFinalLayout(plan);
      if (plan.cost >= bestPlan.cost || llvm::is_contained(visited, layout))
        continue;
      visited.push_back(layout);
      if (getAxesToReduce(layout).empty())
        if (ReshardPlan completePlan = appendFinalSteps(plan);
            completePlan.cost < bestPlan.cost)
          bestPlan = completePlan;
      if (!layout.getPartialAxes().empty())
        enqueueSuccessors(plan);
    }
    return bestPlan;
  }

private:
  const Layout &getFinalLayout(const ReshardPlan &plan) const {
    return plan.steps.empty() ? source : plan.steps.back().resultLayout;
  }

  /// `receivedElements` is the maximum over ranks. Merges consecutive slices.
  ReshardPlan appendStep(ReshardPlan plan, StepKind kind,
                         const Layout &resultLayout, const Axes &axes = {},
                         double receivedElements = 0) const {
    if (kind != StepKind::Slice && kind != StepKind::MakePartial)
      plan.cost += kLatencyBytes + receivedElements * elementBytes;
    if (kind == StepKind::Slice && !plan.steps.empty() &&
        plan.steps.back().kind == kind)
      plan.steps.pop_back();
    plan.steps.push_back({kind, resultLayout, axes});
    return plan;
  }

  /// Returns the partial axes of `layout` that are not partial in `target`,
  /// restricted to the reduction kind of the first, so that one collective can
  /// reduce them.
  Axes getAxesToReduce(const Layout &layout) const {
    Axes axes;
    for (Axis axis : layout.getPartialAxes()) {
      bool staysPartial =
          layout.mesh->getShape() == target.mesh->getShape() &&
          target.getPartialKind(axis) == layout.getPartialKind(axis);
      if (!staysPartial &&
          (axes.empty() ||
           layout.getPartialKind(axes.front()) == layout.getPartialKind(axis)))
        axes.push_back(axis);
    }
    return axes;
  }

  /// Returns the size of a process group that spans `axes`, minus one.
  double getPeerCount(ArrayRef<Axis> axes) const {
    return static_cast<double>(source.mesh->getAxisSize(axes) - 1);
  }

  /// The cost is that of a ring all-reduce.
  ReshardPlan appendAllReduce(const ReshardPlan &plan, const Axes &axes) const {
    const Layout &layout = getFinalLayout(plan);
    double peerCount = getPeerCount(axes);
    return appendStep(
        plan, StepKind::AllReduce, layout.withoutPartial(axes), axes,
        2 * getMaxShardSize(layout) * peerCount / (peerCount + 1));
  }

  /// Adds `plan` to the frontier unless a lower bound on its final cost shows
  /// that it cannot improve on `bestPlan`.
  void enqueuePlan(const ReshardPlan &plan) {
    bool needsCollective = !getAxesToReduce(getFinalLayout(plan)).empty();
    if (plan.cost + (needsCollective ? kLatencyBytes : 0) < bestPlan.cost)
      frontier.emplace(plan.cost, plan);
  }

  /// Returns layouts that shard `layout` further along all of `axes`. The one
  /// that matches `target` comes first; for more than two axes it is the only
  /// candidate.
  SmallVector<Layout> getShardingCandidates(const Layout &layout,
                                            ArrayRef<Axis> axes) const {
    SmallVector<Layout> candidates;
    if (layout.mesh == target.mesh)
      if (Layout refined = refineTowardTarget(layout, target, axes);
          getExtraShardedAxes(refined, layout).size() == axes.size())
        candidates.push_back(refined);
    if (axes.size() == 1)
      candidates.append(enumerateShardings(layout, axes.front()));
    if (axes.size() == 2)
      for (auto [first, second] : {std::pair(0, 1), std::pair(1, 0)})
        for (const Layout &sharded : enumerateShardings(layout, axes[first]))
          candidates.append(enumerateShardings(sharded, axes[second]));
    return candidates;
  }

  void enqueueSuccessors(const ReshardPlan &plan) {
    const Layout &layout = getFinalLayout(plan);
    SmallVector<Axes> axisGroups;
    if (Axes axes = getAxesToReduce(layout); axes.size() > 1)
      axisGroups.push_back(axes);
    for (Axis axis : layout.getPartialAxes())
      axisGroups.push_back({axis});
    for (const Axes &axes : axisGroups) {
      enqueuePlan(appendAllReduce(plan, axes));
      for (const Layout &sharded :
           getShardingCandidates(layout.withoutPartial(axes), axes))
        enqueuePlan(appendStep(plan, StepKind::ReduceScatter, sharded,
                               getExtraShardedAxes(sharded, layout),
                               getMaxShardSize(sharded) * getPeerCount(axes)));
    }
    for (Axis axis : layout.getReplicatedAxes())
      for (const Layout &sharded : getShardingCandidates(layout, axis))
        enqueuePlan(appendStep(plan, StepKind::Slice, sharded));
    // Redistributing before the reduction can be cheaper if the new shards are
    // better balanced or match the target.
    for (Axis axis : layout.getShardedAxes())
      if (std::optional<Layout> gathered = layout.withoutSharding(axis))
        for (const Layout &sharded : getShardingCandidates(*gathered, axis))
          enqueuePlan(appendRedistribution(plan, sharded));
  }

  /// Extends `plan` to `next`, which must have the same partial axes as the
  /// final layout of `plan`.
  ReshardPlan appendRedistribution(const ReshardPlan &plan,
                                   const Layout &next) const {
    const Layout &current = getFinalLayout(plan);
    if (current == next)
      return plan;
    if (current.mesh != next.mesh)
      return appendStep(plan, StepKind::Transfer, next, {},
                        getMaxShardSize(next));
    if (isRefinement(next, current))
      return appendStep(plan, StepKind::Slice, next);
    double missingCount = estimateMaxMissingElements(current, next);
    Layout sliced =
        refineTowardTarget(current, next, getExtraShardedAxes(next, current));
    if (isRefinement(sliced, next))
      return appendStep(
          sliced == current ? plan : appendStep(plan, StepKind::Slice, sliced),
          StepKind::AllGather, next, getExtraShardedAxes(sliced, next),
          missingCount);
    return appendStep(plan,
                      isShardPermutation(current, next) ? StepKind::Permute
                                                        : StepKind::AllToAll,
                      next, getExchangeAxes(current, next), missingCount);
  }

  /// Extends `plan`, which has no axes left to reduce, to `target`. Padding a
  /// shard with zeros makes it a partial sum, so an axis that is a partial sum
  /// in `target` need not be gathered.
  ReshardPlan appendFinalSteps(const ReshardPlan &plan) const {
    const Layout &current = getFinalLayout(plan);
    Axes newPartialAxes;
    for (Partial partial : target.partials)
      if (!current.getPartialKind(partial.axis))
        newPartialAxes.push_back(partial.axis);
    if (newPartialAxes.empty())
      return appendRedistribution(plan, target);

    SmallVector<Layout> candidates{target.withoutPartial(newPartialAxes)};
    for (Axis axis : newPartialAxes)
      if (axis != kMicroBatchAxis &&
          target.getPartialKind(axis) == ReductionKind::Sum &&
          candidates.size() < kMaxPaddingCandidates)
        for (const Layout &candidate : SmallVector<Layout>(candidates))
          candidates.append(enumerateShardings(candidate, axis));
    ReshardPlan cheapest = appendRedistribution(plan, candidates.front());
    for (const Layout &candidate : llvm::drop_begin(candidates))
      if (ReshardPlan alternative = appendRedistribution(plan, candidate);
          alternative.cost < cheapest.cost)
        cheapest = alternative;
    cheapest = appendStep(cheapest, StepKind::MakePartial, target);

    // Padding before the redistribution may reduce the latter to a slice.
    for (Axis axis : newPartialAxes) {
      std::optional<Layout> gathered = current.withoutSharding(axis);
      if (cheapest.cost == plan.cost || current.mesh != target.mesh ||
          !gathered || !current.isShardedAlong(axis) ||
          target.getPartialKind(axis) != ReductionKind::Sum)
        continue;
      ReshardPlan alternative = appendFinalSteps(
          appendStep(plan, StepKind::MakePartial, gathered->withPartial(axis)));
      if (alternative.cost < cheapest.cost)
        cheapest = alternative;
    }
    return cheapest;
  }

  const Layout &source, &target;
  double elementBytes;
  /// The cheapest plan found so far that reaches `target`.
  ReshardPlan bestPlan;
  /// The incomplete plans that remain to be extended, keyed by cost.
  std::multimap<double, ReshardPlan> frontier;
};

/// Returns `layout` without the mesh axes of the dimension that the micro-batch
/// axis shards. Removes the micro-batch axis too unless `keepMicroBatchAxis`.
Layout unshardBatchDimension(const Layout &layout, bool keepMicroBatchAxis) {
  Layout result = layout;
  for (Dimension &dimension : result.dims) {
    if (!llvm::is_contained(getMeshAxes(dimension), kMicroBatchAxis))
      continue;
    for (Factor &factor : dimension)
      llvm::erase_if(factor.axes, [&](Axis axis) {
        return axis != kMicroBatchAxis || !keepMicroBatchAxis;
      });
    dimension = simplifyDimension(dimension, *layout.mesh);
  }
  return result;
}

} // namespace

// The micro-batch axis has no collectives, so sharding along it is added or
// removed locally, at a point where no mesh axis shards the batch dimension.
ReshardPlan planReshard(const Layout &source, const Layout &target,
                        int64_t elementBytes) {
  if (source.isShardedAlong(kMicroBatchAxis) ==
      target.isShardedAlong(kMicroBatchAxis))
    return ReshardSearch(source, target, elementBytes).run();
  if (target.isShardedAlong(kMicroBatchAxis)) {
    ReshardPlan plan = planReshard(
        source, unshardBatchDimension(target, /*keepMicroBatchAxis=*/false),
        elementBytes);
    plan.steps.push_back({StepKind::Slice, target, {}});
    return plan;
  }
  ReshardPlan plan = planReshard(
      source, unshardBatchDimension(source, /*keepMicroBatchAxis=*/true),
      elementBytes);
  Layout padded = unshardBatchDimension(source, /*keepMicroBatchAxis=*/false)
                      .withPartial(kMicroBatchAxis);
  plan.steps.push_back({StepKind::MakePartial, padded, {}});
  ReshardPlan suffix = planReshard(padded, target, elementBytes);
  plan.steps.append(suffix.steps);
  plan.cost += suffix.cost;
  return plan;
}

} // namespace meshwright
