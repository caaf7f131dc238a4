// The launch parameters and shared memory layout of the sm_90a kernels for key
// ranges. Both host and device code include this header.

#ifndef MESHWRIGHT_KERNELS_ATTENTION_SM90_RANGEPARAMETERS_H
#define MESHWRIGHT_KERNELS_ATTENTION_SM90_RANGEPARAMETERS_H

#include "kernels/attention/sm90/Parameters.h"

namespace meshwright::flash::sm90 {

/// A tile's columns are divided into boxes of this width.
constexpr int kBoxColumns = kMaxHeadDim;
/// The registers of the dK and dV kernel hold at most this many boxes of each.
/// A wider head takes several blocks.
constexpr int kMaxKeyGradientBoxes = 2;

/// What the dQ kernel passes to the dK and dV kernel for a tile of queries.
struct RangeStatistics : QueryStatistics {
  KeyRange ranges[kTileRows];
};

/// A block keeps `residentCount` tiles, and streams others through `slotCount`
/// slots.
struct RingShape {
  int residentCount, slotCount;
  bool hasStatistics = false;

  /// The tiles are followed by two `RangeStatistics`, and then the mbarriers.
  constexpr int getStatisticsOffset(int boxCount) const {
    return (residentCount + slotCount) * boxCount * kBoxBytes;
  }
  constexpr int getBarrierOffset(int boxCount) const {
    return getStatisticsOffset(boxCount) +
           (hasStatistics ? 2 * int{sizeof(RangeStatistics)} : 0);
  }
  constexpr int getSharedBytes(int boxCount) const {
    return getBarrierOffset(boxCount) + (slotCount + 1) * int{sizeof(uint64_t)};
  }
};
constexpr RingShape kForwardRing{1, 3}, kBackwardQueriesRing{2, 4},
    kBackwardKeysRing{2, 4, true};

struct RangeParameters : CommonParameters {
  TensorMap q, k, v, out, dOut, dQ, dK, dV;
  /// One entry per sample, head and query tile, and its tensor map.
  RangeStatistics *statistics;
  TensorMap statisticsMap;
  /// For each sample and query tile, the keys that any of its queries attends
  /// to.
  KeyRange *tileKeys;
};

} // namespace meshwright::flash::sm90

#endif // MESHWRIGHT_KERNELS_ATTENTION_SM90_RANGEPARAMETERS_H
