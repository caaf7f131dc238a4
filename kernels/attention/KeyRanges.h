// Finds the tiles that a mask of key ranges leaves to compute.

#ifndef MESHWRIGHT_KERNELS_ATTENTION_KEYRANGES_H
#define MESHWRIGHT_KERNELS_ATTENTION_KEYRANGES_H

#include "kernels/attention/Fragments.h"

namespace meshwright::flash {

constexpr int kMaxIndex = 0x7fffffff;

inline int computeWarpMin(int x) { return __nvvm_redux_sync_min(x, ~0U); }
inline int computeWarpMax(int x) { return __nvvm_redux_sync_max(x, ~0U); }

/// Returns a range within the keys. An out-of-range `query` has an empty one.
inline KeyRange loadKeyRange(const CommonParameters &p, int sample, int query) {
  if (query >= p.queryLength)
    return {};
  KeyRange range = *p.keyRanges.getRowPointer(sample, 0, query);
  range = {range.begin < 0 ? 0 : range.begin, min(range.end, p.keyLength)};
  return range.begin < range.end ? range : KeyRange{};
}

/// The keys that any query of a tile attends to, and those that all do.
struct TileRanges {
  KeyRange any, all;

  /// All lanes of a warp must call it.
  static TileRanges load(const CommonParameters &p, int sample,
                         int firstQuery) {
    TileRanges ranges{{kMaxIndex, 0}, {0, kMaxIndex}};
    unrollLoop<kTileRows / 32>([&](int i) {
      KeyRange range =
          loadKeyRange(p, sample, firstQuery + 32 * i + getLaneIndex());
      ranges.any = {
          min(ranges.any.begin, range.end > 0 ? range.begin : kMaxIndex),
          -min(-ranges.any.end, -range.end)};
      ranges.all = {-min(-ranges.all.begin, -range.begin),
                    min(ranges.all.end, range.end)};
    });
    int end = computeWarpMax(ranges.any.end);
    return {{min(computeWarpMin(ranges.any.begin), end), end},
            {computeWarpMax(ranges.all.begin), computeWarpMin(ranges.all.end)}};
  }
};

/// Returns the smallest interval of [0, count) outside which no
/// `getRange(index)` overlaps the tile of keys from `firstKey`. All lanes of a
/// warp must call it.
inline KeyRange findOverlappingRanges(int count, int firstKey, auto getRange) {
  int first = kMaxIndex, end = 0;
  for (int index = getLaneIndex(); index < count; index += 32)
    if (KeyRange range = getRange(index);
        range.begin < firstKey + kTileRows && firstKey < range.end) {
      first = min(first, index);
      end = index + 1;
    }
  end = computeWarpMax(end);
  return {min(computeWarpMin(first), end), end};
}

} // namespace meshwright::flash

#endif // MESHWRIGHT_KERNELS_ATTENTION_KEYRANGES_H
