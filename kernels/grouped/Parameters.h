// The parameters and the launch geometry of the grouped GEMM kernels.

#ifndef MESHWRIGHT_KERNELS_GROUPED_PARAMETERS_H
#define MESHWRIGHT_KERNELS_GROUPED_PARAMETERS_H

#include "kernels/ptx/Sm90Assembly.h"

namespace meshwright::grouped {

/// The rows of a tile of the result, and the size of a box in shared memory.
constexpr int kTileRows = 128, kBoxSize = 64,
              kBoxBytes = kBoxSize * kBoxSize * 2;

constexpr int getTileCount(int size, int tileSize = kTileRows) {
  return (size + tileSize - 1) / tileSize;
}

/// As in `program::GroupedMatmul`.
struct Problem {
  const int32_t *ends;
  /// Null unless the operands are FP8.
  const float *aScale, *bScale;
  int groupCount, k, n;
  bool contractsRows, isBTransposed;

  float loadScale() const { return *aScale * *bScale; }
  int getBegin(int group) const { return group > 0 ? ends[group - 1] : 0; }
  /// Returns `groupCount` if `row` is in no group.
  int findGroup(int row) const {
    int first = 0;
    for (int last = groupCount; first < last;) {
      int middle = (first + last) / 2;
      if (ends[middle] <= row)
        first = middle + 1;
      else
        last = middle;
    }
    return first;
  }
};

namespace sm80 {
/// Shared memory has two stages of two boxes for each operand.
constexpr int kTileColumns = 128, kThreadCount = 256,
              kSharedBytes = 8 * kBoxBytes;

struct Parameters : Problem {
  const void *a, *b;
  void *c;
  int rowCount;
};
} // namespace sm80

namespace sm90 {
/// Two warpgroups multiply, and one more warp loads.
constexpr int kTileColumns = 256, kConsumerWarpCount = 8,
              kThreadCount = (kConsumerWarpCount + 1) * 32;
/// A warp stores boxes of `kStoreBoxRows` rows, two at a time.
constexpr int kStoreBoxRows = 16, kStoreBoxBytes = kStoreBoxRows * kBoxSize * 2;
constexpr int kStageCount = 4,
              kStageBytes = (kTileRows + kTileColumns) / kBoxSize * kBoxBytes,
              kStagingOffset = kStageCount * kStageBytes,
              kBarrierOffset =
                  kStagingOffset + kConsumerWarpCount * 2 * kStoreBoxBytes,
              kSharedBytes = kBarrierOffset + 2 * kStageCount * 8;

/// Each map has the dimensions column, row and group, and one of size 1.
struct Parameters : Problem {
  ptx::TensorMap a, b, c;
};
} // namespace sm90

} // namespace meshwright::grouped

#endif // MESHWRIGHT_KERNELS_GROUPED_PARAMETERS_H
