// Describes which elements of a tensor a rank holds, and their arena addresses.

#ifndef MESHWRIGHT_RUNTIME_CORE_SHARD_H
#define MESHWRIGHT_RUNTIME_CORE_SHARD_H

#include "program/LaunchList.h"

#include <algorithm>
#include <cstddef>

namespace meshwright::runtime {

/// `count` elements that are contiguous both in the global tensor, starting at
/// `globalIndex`, and in a `ShardRegion`, starting at `localIndex`.
struct ContiguousRun {
  int64_t globalIndex, localIndex, count;
};

/// The elements of a tensor that one shard holds. The tensor is viewed as a
/// row-major array with one dimension per factor; the factors select a box of
/// that array, and the shard holds elements [begin, end) of the box. Global
/// indices increase with local indices.
///
/// For example, columns 2 and 3 of a 3x4 tensor have the factors {3, 0, 3} and
/// {4, 2, 2}, with `begin` = 0 and `end` = 6.
struct ShardRegion {
  /// Selects [offset, offset + extent) of a dimension of `size` elements.
  struct Factor {
    int64_t size, offset, extent;
    bool operator==(const Factor &) const = default;
  };
  std::vector<Factor> factors;
  int64_t begin = 0, end = 0;

  /// Returns the region of elements [begin, end) of a tensor of `size`
  /// elements.
  static ShardRegion createFlat(int64_t size, int64_t begin, int64_t end) {
    return {{{size, 0, size}}, begin, end};
  }

  bool operator==(const ShardRegion &) const = default;
  int64_t getElementCount() const { return end - begin; }
  /// Returns the longest contiguous run that starts at `localIndex`.
  ContiguousRun getRunAt(int64_t localIndex) const;
  /// Returns the first local index whose global index is at least
  /// `globalIndex`.
  int64_t findLowerBound(int64_t globalIndex) const;

  void forEachRun(auto &&visit) const {
    for (int64_t localIndex = 0; localIndex < getElementCount();) {
      ContiguousRun run = getRunAt(localIndex);
      visit(run);
      localIndex += run.count;
    }
  }
};

/// Calls `visit(indexInA, indexInB, count)` for each contiguous run in the
/// intersection of `a` and `b`, two regions of one tensor whose factors may
/// differ.
void forEachOverlap(const ShardRegion &a, const ShardRegion &b, auto &&visit) {
  if (a.getElementCount() == 0 || b.getElementCount() == 0)
    return;
  int64_t i = a.findLowerBound(b.getRunAt(0).globalIndex);
  int64_t j = b.findLowerBound(a.getRunAt(0).globalIndex);
  while (i < a.getElementCount() && j < b.getElementCount()) {
    ContiguousRun runA = a.getRunAt(i), runB = b.getRunAt(j);
    int64_t endA = runA.globalIndex + runA.count,
            endB = runB.globalIndex + runB.count;
    int64_t first = std::max(runA.globalIndex, runB.globalIndex),
            last = std::min(endA, endB);
    if (first < last)
      visit(i + first - runA.globalIndex, j + first - runB.globalIndex,
            last - first);
    if (endA <= endB)
      i += runA.count;
    else
      j += runB.count;
  }
}

/// Copies the elements of `region` from the global tensor to a dense array.
void extractRegion(const ShardRegion &region, int64_t elementBytes,
                   const std::byte *globalData, std::byte *localData);
/// The inverse of `extractRegion`.
void insertRegion(const ShardRegion &region, int64_t elementBytes,
                  const std::byte *localData, std::byte *globalData);

/// A byte offset in one of a rank's arenas.
struct Address {
  program::MemorySpace space = program::MemorySpace::Device;
  int64_t offset = 0;
};

/// A region of a tensor that is stored densely at `address`.
struct Shard {
  int32_t tensor = 0;
  ShardRegion region;
  Address address;
  int64_t bytes = 0;
  /// True on exactly one of the ranks that hold replicas of this region.
  bool isOwner = false;
};

/// A rank's non-empty shards, indexed like `Program::tensors`.
using ShardTable = std::vector<std::vector<Shard>>;
ShardTable getRankShards(const program::Program &program, int rank);

/// Returns the index in `program.tensors` of the tensor with `role` and `name`.
std::optional<int32_t> findTensor(const program::Program &program,
                                  program::Role role, std::string_view name);

/// Returns whether tensors with `role` persist across steps.
constexpr bool isState(program::Role role) {
  return role == program::Role::Weight ||
         role == program::Role::OptimizerState ||
         role == program::Role::Counter;
}

/// Returns the name of `role` in checkpoints and messages, such as "weight".
std::string_view getRoleName(program::Role role);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_CORE_SHARD_H
