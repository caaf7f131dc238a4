// Assigns arena offsets to allocations with known live ranges.
//
// The algorithm is a linear scan with a best-fit free list. It visits the
// allocations by start time, the longest-lived first on a tie. Before each one,
// it frees those that have ended and coalesces adjacent free blocks. The arena
// grows only if no free block is large enough.

#ifndef MESHWRIGHT_PASSES_MEMORY_ARENA_H
#define MESHWRIGHT_PASSES_MEMORY_ARENA_H

#include "llvm/ADT/ArrayRef.h"

#include <cstdint>

namespace meshwright {

/// The alignment of device buffers, in bytes.
constexpr int64_t kBufferAlignment = 256;

struct Allocation {
  int64_t bytes = 0;
  /// The live range; both ends are inclusive.
  int64_t firstUse = 0, lastUse = 0;
  /// The result, in bytes from the start of the arena.
  int64_t offset = 0;
};

/// Sets the `offset` of each of `allocations` to a multiple of `alignment`, so
/// that allocations whose live ranges overlap have disjoint bytes. Returns the
/// arena size in bytes.
int64_t assignArenaOffsets(llvm::MutableArrayRef<Allocation> allocations,
                           int64_t alignment = kBufferAlignment);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_MEMORY_ARENA_H
