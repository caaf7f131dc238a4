// The launch parameters that all FlashAttention kernels share. Both host and
// device code include this header.

#ifndef MESHWRIGHT_KERNELS_ATTENTION_PARAMETERS_H
#define MESHWRIGHT_KERNELS_ATTENTION_PARAMETERS_H

#include <stdint.h>

namespace meshwright::flash {

/// A tile has `kTileRows` queries or keys. It is computed by `kThreadsPerTile`
/// threads: four warps of 16 rows each.
constexpr int kThreadsPerTile = 128, kTileRows = 64;
constexpr int getTileCount(int rowCount) {
  return (rowCount + kTileRows - 1) / kTileRows;
}
/// The number of keys in one word of a bit mask.
constexpr int kKeysPerWord = 32;

/// A view of a [batch, head, position, ...] tensor, with strides in elements.
template <typename Element, typename Stride = int64_t>
struct TensorView {
  Element *start;
  Stride batchStride, headStride, positionStride;

  Element *getRowPointer(int sample, int head, int row) const {
    return start +
           (sample * batchStride + head * headStride + row * positionStride);
  }
};

/// One bit per query and key. With a mask, both sequence lengths are multiples
/// of `kKeysPerWord`.
using BitMask = TensorView<uint32_t, uint32_t>;

/// The keys [begin, end) that a query attends to.
struct alignas(8) KeyRange {
  int32_t begin, end;
};

/// The parameters that do not depend on how a kernel addresses its tensors.
struct CommonParameters {
  /// A set bit means that the score is unmasked, or is kept by dropout. The
  /// `start` of an absent mask is null.
  BitMask attentionMask, keepMask;
  /// If `start` is not null, it replaces all masks. It has no head stride.
  TensorView<KeyRange> keyRanges;
  /// Only the kernels that modify scores use these. `softCap` is 0, and a
  /// `start` is null, if absent. `biasGradient` must be zeroed.
  TensorView<uint16_t> bias, biasGradient;
  float softCap;
  /// For each query, the log-sum-exp of its scores.
  float *logSumExp;
  int batchSize, headCount, kvHeadCount, queryLength, keyLength, headDim;
  float scale, dropoutScale;
  bool causal;
};

} // namespace meshwright::flash

#endif // MESHWRIGHT_KERNELS_ATTENTION_PARAMETERS_H
