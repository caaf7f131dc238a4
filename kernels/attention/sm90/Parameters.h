// The launch parameters, block shapes and shared memory layout of the sm_90a
// attention kernels. Both host and device code include this header.

#ifndef MESHWRIGHT_KERNELS_ATTENTION_SM90_PARAMETERS_H
#define MESHWRIGHT_KERNELS_ATTENTION_SM90_PARAMETERS_H

#include "kernels/attention/Parameters.h"
#include "kernels/ptx/Sm90Assembly.h"

namespace meshwright::flash::sm90 {

/// A block has one producer warpgroup, and `consumerCount` consumer warpgroups
/// that each compute one tile. Register usage limits the count.
struct BlockShape {
  int consumerCount;

  constexpr int getThreadCount() const {
    return (consumerCount + 1) * kThreadsPerTile;
  }
  constexpr int getRowCount() const { return consumerCount * kTileRows; }
  /// A work item is `getRowCount()` rows of one head.
  constexpr int getWorkItemCount(int length) const {
    return (length + getRowCount() - 1) / getRowCount();
  }
};
constexpr BlockShape kForwardShape{4}, kSmallForwardShape{2},
    kBackwardQueriesShape{2}, kBackwardKeysShape{2};

/// Smaller head dimensions are padded with zeros.
constexpr int kMaxHeadDim = 64, kRowBytes = 2 * kMaxHeadDim;
constexpr int kBoxBytes = kTileRows * kRowBytes;
/// The height of the TMA box of an output, since each warp stores its own rows.
constexpr int kStoreBoxRows = 16;

/// The per-query values that the dK and dV kernel needs for a tile of queries:
/// the base-2 log-sum-exp, and FlashAttention's D.
struct QueryStatistics {
  float log2SumExp[kTileRows], deltas[kTileRows];
};

struct SharedLayout {
  static constexpr int kStageCount = 8;

  char tiles[kStageCount][2][kBoxBytes];
  char outputTiles[4][kBoxBytes];
  QueryStatistics statistics[kStageCount];
  uint64_t fullBarriers[kStageCount], emptyBarriers[kStageCount];
};

/// Each map describes a [batch, position, head, headDim] tensor.
using ptx::TensorMap;

struct Parameters : CommonParameters {
  TensorMap q, k, v, out, dOut, dQ, dK, dV;
  /// One entry per sample, head and query tile.
  QueryStatistics *statistics;
  /// A tensor map of `statistics`. compute-sanitizer's racecheck reports false
  /// races for a bulk copy without a tensor map.
  TensorMap statisticsMap;
};

} // namespace meshwright::flash::sm90

#endif // MESHWRIGHT_KERNELS_ATTENTION_SM90_PARAMETERS_H
