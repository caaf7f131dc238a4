#include "dialects/dist/Layout.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"

#include <numeric>

namespace meshwright::dist {

Interval getShardInterval(int64_t extent, int64_t index, int64_t count) {
  int64_t size = (extent + count - 1) / count;
  return {std::min(index * size, extent), std::min((index + 1) * size, extent)};
}

Interval Factor::getShard(const Mesh &mesh,
                          const Coordinate &coordinate) const {
  Interval shard{0, size};
  for (Axis axis : axes) {
    Interval subrange = getShardInterval(shard.size(), coordinate[axis],
                                         mesh.getAxisSize(axis));
    shard = {shard.begin + subrange.begin, shard.begin + subrange.end};
  }
  return shard;
}

int64_t getElementCount(const Dimension &dimension) {
  int64_t size = 1;
  for (const Factor &factor : dimension)
    size *= factor.size;
  return size;
}

Axes getMeshAxes(const Dimension &dimension) {
  Axes axes;
  for (const Factor &factor : dimension)
    axes.append(factor.axes);
  return axes;
}

Dimension simplifyDimension(const Dimension &dimension, const Mesh &mesh) {
  Dimension result{Factor{}};
  for (Factor factor : dimension) {
    llvm::erase_if(factor.axes,
                   [&](Axis axis) { return mesh.getAxisSize(axis) == 1; });
    if (factor == Factor{})
      continue;
    Factor &major = result.back();
    int64_t shardCount = mesh.getAxisSize(major.axes);
    if (major.size == shardCount ||
        (factor.axes.empty() && major.size % shardCount == 0)) {
      major.size *= factor.size;
      major.axes.append(factor.axes);
    } else {
      result.push_back(factor);
    }
  }
  return result;
}

/// Removes and returns the major part of `factor` that has `size` elements,
/// with the leading axes that divide `size` evenly. `factor` keeps its other
/// axes only if each shard of the major part has exactly one element.
static Factor extractMajorFactor(Factor &factor, int64_t size,
                                 const Mesh &mesh) {
  Factor major{size, {}};
  int64_t shardCount = 1;
  while (!factor.axes.empty() &&
         size % (shardCount * mesh.getAxisSize(factor.axes.front())) == 0) {
    shardCount *= mesh.getAxisSize(factor.axes.front());
    major.axes.push_back(factor.axes.front());
    factor.axes.erase(factor.axes.begin());
  }
  if (shardCount != size)
    factor.axes.clear();
  factor.size /= size;
  return major;
}

SmallVector<Dimension> splitDimension(const Dimension &dimension,
                                      ArrayRef<int64_t> sizes,
                                      const Mesh &mesh) {
  Dimension remainingFactors(llvm::reverse(dimension));
  SmallVector<Dimension> parts;
  for (int64_t remainingSize : sizes) {
    Dimension part;
    while (!remainingFactors.empty() &&
           remainingSize % remainingFactors.back().size == 0) {
      remainingSize /= remainingFactors.back().size;
      part.push_back(remainingFactors.pop_back_val());
    }
    if (remainingSize > 1 && !remainingFactors.empty()) {
      int64_t commonSize =
          std::gcd(remainingSize, remainingFactors.back().size);
      part.push_back(
          extractMajorFactor(remainingFactors.back(), commonSize, mesh));
      remainingSize /= commonSize;
    }
    if (remainingSize > 1) {
      part.push_back({remainingSize, {}});
      remainingFactors.clear();
    }
    parts.push_back(simplifyDimension(part, mesh));
  }
  return parts;
}

Layout Layout::getReplicated(const Mesh &mesh, ArrayRef<int64_t> shape) {
  Layout layout{&mesh, {}, {}};
  for (int64_t size : shape)
    layout.dims.push_back({Factor{size, {}}});
  return layout;
}

Shape Layout::getGlobalShape() const {
  Shape shape;
  for (const Dimension &dimension : dims)
    shape.push_back(getElementCount(dimension));
  return shape;
}

Shape Layout::getLocalShape(const Coordinate &coordinate) const {
  Shape shape(dims.size(), 1);
  for (auto [extent, dimension] : llvm::zip(shape, dims))
    for (const Factor &factor : dimension)
      extent *= factor.getShard(*mesh, coordinate).size();
  return shape;
}

int64_t Layout::getMaxShardElementCount() const {
  return llvm::product_of(getLocalShape({Shape(mesh->getNumAxes(), 0)}));
}

SmallVector<Factor, 4> Layout::getFactors() const {
  SmallVector<Factor, 4> result;
  for (const Dimension &dimension : dims)
    result.append(dimension);
  return result;
}

bool Layout::isShardedAlong(Axis axis) const {
  for (const Dimension &dimension : dims)
    for (const Factor &factor : dimension)
      if (llvm::is_contained(factor.axes, axis))
        return true;
  return false;
}

std::optional<ReductionKind> Layout::getPartialKind(Axis axis) const {
  for (Partial partial : partials)
    if (partial.axis == axis)
      return partial.kind;
  return std::nullopt;
}

static Axes filterAxes(const Mesh &mesh,
                       llvm::function_ref<bool(Axis)> predicate) {
  Axes axes;
  for (Axis axis : llvm::seq(mesh.getNumAxes()))
    if (mesh.getAxisSize(axis) > 1 && predicate(axis))
      axes.push_back(axis);
  return axes;
}

Axes Layout::getShardedAxes() const {
  return filterAxes(*mesh, [&](Axis axis) { return isShardedAlong(axis); });
}

Axes Layout::getPartialAxes() const {
  return filterAxes(
      *mesh, [&](Axis axis) { return getPartialKind(axis).has_value(); });
}

Axes Layout::getReplicatedAxes() const {
  return filterAxes(*mesh, [&](Axis axis) { return !usesAxis(axis); });
}

Layout Layout::withPartial(Axis axis, ReductionKind kind) const {
  Layout result = withoutPartial(axis);
  if (mesh->getAxisSize(axis) > 1)
    result.partials.insert(
        llvm::find_if(result.partials,
                      [&](Partial partial) { return partial.axis > axis; }),
        {axis, kind});
  return result;
}

Layout Layout::withoutPartial(ArrayRef<Axis> axes) const {
  Layout result = *this;
  llvm::erase_if(result.partials, [&](Partial partial) {
    return llvm::is_contained(axes, partial.axis);
  });
  return result;
}

Layout Layout::withSharding(size_t dim, size_t factor, Axis axis) const {
  Layout result = withoutPartial(axis);
  result.dims[dim][factor].axes.push_back(axis);
  result.dims[dim] = simplifyDimension(result.dims[dim], *mesh);
  return result;
}

std::optional<Layout> Layout::withoutSharding(ArrayRef<Axis> axes) const {
  auto isGathered = [&](Axis axis) { return llvm::is_contained(axes, axis); };
  Layout result = *this;
  for (Dimension &dimension : result.dims) {
    for (Factor &factor : dimension) {
      while (!factor.axes.empty() && isGathered(factor.axes.back()))
        factor.axes.pop_back();
      if (llvm::any_of(factor.axes, isGathered))
        return std::nullopt;
    }
    dimension = simplifyDimension(dimension, *mesh);
  }
  return result;
}

llvm::hash_code hash_value(const Layout &layout) {
  size_t hash = layout.dims.size();
  auto addToHash = [&](int64_t value) { hash = hash * 1000003 + value; };
  for (const Dimension &dimension : layout.dims)
    for (const Factor &factor : dimension) {
      addToHash(factor.size);
      llvm::for_each(factor.axes, addToHash);
    }
  for (Partial partial : layout.partials)
    addToHash(partial.axis);
  return llvm::hash_combine(layout.mesh, hash);
}

} // namespace meshwright::dist
