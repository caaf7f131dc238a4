// Implements the best-fit allocator that Arena.h describes.

#include "passes/memory/Arena.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/MathExtras.h"

#include <algorithm>
#include <map>
#include <set>

namespace meshwright {
namespace {

/// The free blocks of a growing arena. No two free blocks are adjacent.
class FreeList {
public:
  /// Returns the offset of `bytes` bytes from the smallest sufficient free
  /// block, or else from the end of the arena.
  int64_t allocateBlock(int64_t bytes) {
    auto bestFit = blocksBySize.lower_bound({bytes, 0});
    if (bestFit != blocksBySize.end()) {
      auto [blockBytes, offset] = *bestFit;
      removeFreeBlock(offset);
      if (blockBytes > bytes)
        insertFreeBlock(offset + bytes, blockBytes - bytes);
      return offset;
    }
    int64_t offset = removeBlockEndingAt(arenaBytes);
    arenaBytes = offset + bytes;
    return offset;
  }

  void freeBlock(int64_t offset, int64_t bytes) {
    int64_t end = offset + bytes;
    if (blocksByOffset.contains(end))
      end += removeFreeBlock(end);
    offset = removeBlockEndingAt(offset);
    insertFreeBlock(offset, end - offset);
  }

  int64_t arenaBytes = 0;

private:
  void insertFreeBlock(int64_t offset, int64_t bytes) {
    blocksByOffset[offset] = bytes;
    blocksBySize.emplace(bytes, offset);
  }

  /// Removes the free block at `offset` and returns its size.
  int64_t removeFreeBlock(int64_t offset) {
    int64_t bytes = blocksByOffset.extract(offset).mapped();
    blocksBySize.erase({bytes, offset});
    return bytes;
  }

  /// Removes the free block that ends at `end` and returns its offset. Returns
  /// `end` if there is no such block.
  int64_t removeBlockEndingAt(int64_t end) {
    auto nextBlock = blocksByOffset.lower_bound(end);
    if (nextBlock == blocksByOffset.begin())
      return end;
    auto [offset, bytes] = *std::prev(nextBlock);
    return offset + bytes == end ? end - removeFreeBlock(offset) : end;
  }

  std::map<int64_t, int64_t> blocksByOffset;
  std::set<std::pair<int64_t, int64_t>> blocksBySize;
};

} // namespace

int64_t assignArenaOffsets(llvm::MutableArrayRef<Allocation> allocations,
                           int64_t alignment) {
  auto getAlignedBytes = [&](const Allocation *allocation) {
    return llvm::divideCeilSigned(std::max<int64_t>(allocation->bytes, 1),
                                  alignment) *
           alignment;
  };
  auto sortedAllocations =
      llvm::to_vector(llvm::make_pointer_range(allocations));
  std::ranges::stable_sort(
      sortedAllocations, {}, [](const Allocation *allocation) {
        return std::pair(allocation->firstUse, -allocation->lastUse);
      });
  FreeList freeList;
  std::multimap<int64_t, const Allocation *> liveByLastUse;
  for (Allocation *allocation : sortedAllocations) {
    while (!liveByLastUse.empty() &&
           liveByLastUse.begin()->first < allocation->firstUse) {
      const Allocation *expired =
          liveByLastUse.extract(liveByLastUse.begin()).mapped();
      freeList.freeBlock(expired->offset, getAlignedBytes(expired));
    }
    allocation->offset = freeList.allocateBlock(getAlignedBytes(allocation));
    liveByLastUse.emplace(allocation->lastUse, allocation);
  }
  return freeList.arenaBytes;
}

} // namespace meshwright
