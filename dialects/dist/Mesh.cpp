#include "dialects/dist/Mesh.h"

#include "llvm/ADT/DenseSet.h"
#include "llvm/ADT/STLExtras.h"

#include <format>
#include <utility>

namespace meshwright::dist {

Mesh::Mesh(std::string name, std::vector<std::string> axisNames, Shape shape,
           std::vector<int64_t> ranks, int64_t microBatchCount)
    : name(std::move(name)), axisNames(std::move(axisNames)),
      shape(std::move(shape)), ranks(std::move(ranks)),
      microBatchCount(microBatchCount) {
  for (auto [rankIndex, rank] : llvm::enumerate(this->ranks))
    rankIndices[rank] = static_cast<int64_t>(rankIndex);
}

std::expected<void, std::string> Mesh::verify(ArrayRef<std::string> axisNames,
                                              ArrayRef<int64_t> shape,
                                              ArrayRef<int64_t> ranks) {
  if (axisNames.size() != shape.size())
    return std::unexpected(
        std::format("has {} axes but {} sizes; expected one size for each axis",
                    axisNames.size(), shape.size()));
  if (shape.empty() || shape.size() > kMaxAxes)
    return std::unexpected(
        std::format("has {} axes; expected 1 to {}", shape.size(), kMaxAxes));
  int64_t rankCount = 1;
  for (auto [axisName, size] : llvm::zip(axisNames, shape)) {
    if (llvm::count(axisNames, axisName) > 1)
      return std::unexpected(std::format(
          "names the axis \"{}\" twice; axis names must be unique", axisName));
    if (axisName == kMicroBatchAxisName)
      return std::unexpected(std::format(
          "uses the reserved axis name \"{}\"; rename the axis", axisName));
    if (size < 1)
      return std::unexpected(
          std::format("gives the axis \"{}\" size {}; expected at least 1",
                      axisName, size));
    if (size > kMaxRanks / rankCount)
      return std::unexpected(
          std::format("has shape {}, which exceeds the limit of {} ranks",
                      shape, kMaxRanks));
    rankCount *= size;
  }
  if (ranks.empty())
    return {};
  if (std::cmp_not_equal(ranks.size(), rankCount))
    return std::unexpected(
        std::format("lists {} ranks; expected {} for shape {}", ranks.size(),
                    rankCount, shape));
  llvm::DenseSet<int64_t> seenRanks;
  for (int64_t rank : ranks) {
    if (rank < 0 || rank >= kMaxRanks)
      return std::unexpected(std::format(
          "lists rank {}; expected a rank from 0 to {}", rank, kMaxRanks - 1));
    if (!seenRanks.insert(rank).second)
      return std::unexpected(
          std::format("lists rank {} twice; ranks must be unique", rank));
  }
  return {};
}

llvm::StringRef Mesh::getDisplayName(Axis axis) const {
  return axis == kMicroBatchAxis ? llvm::StringRef(kMicroBatchAxisName)
                                 : axisNames[axis];
}

std::optional<Axis> Mesh::findAxis(llvm::StringRef axisName) const {
  for (Axis axis = kMicroBatchAxis; axis < getNumAxes(); ++axis)
    if (getDisplayName(axis) == axisName)
      return axis;
  return std::nullopt;
}

int64_t Mesh::getAxisSize(ArrayRef<Axis> axes) const {
  int64_t size = 1;
  for (Axis axis : axes)
    size *= getAxisSize(axis);
  return size;
}

Coordinate Mesh::getCoordinate(int64_t rank, int64_t microBatch) const {
  Coordinate coordinate{shape, microBatch};
  int64_t rankIndex = rankIndices.at(rank);
  for (Axis axis = getNumAxes() - 1; axis >= 0; --axis) {
    coordinate.axisIndices[axis] = rankIndex % shape[axis];
    rankIndex /= shape[axis];
  }
  return coordinate;
}

int64_t Mesh::getRank(const Coordinate &coordinate) const {
  int64_t rankIndex = 0;
  for (auto [size, index] : llvm::zip(shape, coordinate.axisIndices))
    rankIndex = rankIndex * size + index;
  return ranks[rankIndex];
}

std::vector<int64_t> Mesh::getGroup(int64_t rank, ArrayRef<Axis> axes) const {
  Coordinate coordinate = getCoordinate(rank);
  std::vector<int64_t> group(getAxisSize(axes));
  for (auto [index, member] : llvm::enumerate(group)) {
    setIndexInGroup(coordinate, axes, static_cast<int64_t>(index));
    member = getRank(coordinate);
  }
  return group;
}

int64_t Mesh::getIndexInGroup(const Coordinate &coordinate,
                              ArrayRef<Axis> axes) const {
  int64_t index = 0;
  for (Axis axis : axes)
    index = index * getAxisSize(axis) + coordinate[axis];
  return index;
}

void Mesh::setIndexInGroup(Coordinate &coordinate, ArrayRef<Axis> axes,
                           int64_t index) const {
  for (Axis axis : llvm::reverse(axes)) {
    coordinate.axisIndices[axis] = index % shape[axis];
    index /= shape[axis];
  }
}

bool Mesh::operator==(const Mesh &other) const {
  return name == other.name && axisNames == other.axisNames &&
         shape == other.shape && ranks == other.ranks &&
         microBatchCount == other.microBatchCount;
}

} // namespace meshwright::dist
