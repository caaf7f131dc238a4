#include "dialects/dist/Placement.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/ADT/StringExtras.h"

#include <format>
#include <utility>

namespace meshwright::dist {

/// Whether `factors` are positive and their product is `size`. Cannot overflow.
static bool isFactorization(ArrayRef<int64_t> factors, int64_t size) {
  for (int64_t factor : factors) {
    if (factor < 1 || size % factor != 0)
      return false;
    size /= factor;
  }
  return size == 1;
}

std::expected<void, std::string>
verifyPlacements(ArrayRef<Placement> placements, const Mesh &mesh,
                 ArrayRef<int64_t> shape) {
  if (std::cmp_not_equal(placements.size(), mesh.getNumAxes()))
    return std::unexpected(
        std::format("gives {} placements, but mesh @{} has {} axes (\"{}\")",
                    placements.size(), mesh.getName(), mesh.getNumAxes(),
                    llvm::join(mesh.getAxisNames(), "\", \"")));
  for (const Placement &placement : placements) {
    if (placement.kind != Placement::Kind::Shard)
      continue;
    if (placement.dim < 0 ||
        std::cmp_greater_equal(placement.dim, shape.size()))
      return std::unexpected(
          std::format("shards dimension {} of a tensor of rank {}",
                      placement.dim, shape.size()));
    for (const Placement &other : placements)
      if (other.kind == placement.kind && other.dim == placement.dim &&
          other.factors != placement.factors)
        return std::unexpected(
            std::format("factors dimension {} as both {} and {}; give all of "
                        "its shards the same factors",
                        placement.dim, placement.factors, other.factors));
    if (placement.factors.empty())
      continue;
    if (!isFactorization(placement.factors, shape[placement.dim]))
      return std::unexpected(std::format(
          "has factors {}, whose product is not {}, the size of dimension {}",
          placement.factors, shape[placement.dim], placement.dim));
    if (placement.factor < 0 ||
        std::cmp_greater_equal(placement.factor, placement.factors.size()))
      return std::unexpected(std::format(
          "shards factor {} of {}; expected an index from 0 to {}",
          placement.factor, placement.factors, placement.factors.size() - 1));
  }
  return {};
}

Layout toLayout(ArrayRef<Placement> placements, const Mesh &mesh,
                ArrayRef<int64_t> shape) {
  Layout layout = Layout::getReplicated(mesh, shape);
  Axes orderedAxes = llvm::to_vector<2>(llvm::seq(mesh.getNumAxes()));
  llvm::stable_sort(orderedAxes, [&](Axis lhs, Axis rhs) {
    return placements[lhs].order < placements[rhs].order;
  });
  for (Axis axis : orderedAxes) {
    const Placement &placement = placements[axis];
    if (placement.kind == Placement::Kind::Partial)
      layout = layout.withPartial(axis, placement.reduction);
    if (placement.kind != Placement::Kind::Shard)
      continue;
    Dimension &dimension = layout.dims[placement.dim];
    if (dimension.size() < placement.factors.size()) {
      dimension.clear();
      for (int64_t size : placement.factors)
        dimension.push_back({size, {}});
    }
    dimension[placement.factor].axes.push_back(axis);
  }
  for (Dimension &dimension : layout.dims)
    dimension = simplifyDimension(dimension, mesh);
  return layout;
}

SmallVector<Placement> toPlacements(const Layout &layout) {
  SmallVector<Placement> placements(layout.mesh->getNumAxes());
  for (Axis axis : layout.getPartialAxes())
    placements[axis] = {.kind = Placement::Kind::Partial,
                        .reduction = *layout.getPartialKind(axis)};
  for (auto [dim, dimension] : llvm::enumerate(layout.dims))
    for (auto [index, factor] : llvm::enumerate(dimension))
      for (auto [order, axis] : llvm::enumerate(factor.axes)) {
        if (axis == kMicroBatchAxis)
          continue;
        Placement &placement = placements[axis];
        placement.kind = Placement::Kind::Shard;
        placement.dim = static_cast<int64_t>(dim);
        placement.factor = static_cast<int64_t>(index);
        if (!llvm::is_sorted(factor.axes))
          placement.order = static_cast<int64_t>(order);
        if (dimension.size() > 1)
          for (const Factor &dimensionFactor : dimension)
            placement.factors.push_back(dimensionFactor.size);
      }
  return placements;
}

llvm::StringRef getDisplayName(ReductionKind reduction) {
  switch (reduction) {
  case ReductionKind::Sum:
    return "sum";
  case ReductionKind::Max:
    return "max";
  case ReductionKind::Min:
    return "min";
  }
  std::unreachable();
}

static std::string formatShard(const Placement &placement) {
  std::string text = std::format("shard({}", placement.dim);
  if (!placement.factors.empty())
    text +=
        std::format(", factor {} of {}", placement.factor, placement.factors);
  if (placement.order != 0)
    text += std::format(", order {}", placement.order);
  return text + ")";
}

std::string toString(const Placement &placement) {
  switch (placement.kind) {
  case Placement::Kind::Replicate:
    return "replicate";
  case Placement::Kind::Shard:
    return formatShard(placement);
  case Placement::Kind::Partial:
    return std::format("partial({})",
                       getDisplayName(placement.reduction).str());
  }
  std::unreachable();
}

} // namespace meshwright::dist
