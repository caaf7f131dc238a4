// The launch parameters and shared memory sizes of the sm_80 attention kernels.
// Both host and device code include this header.

#ifndef MESHWRIGHT_KERNELS_ATTENTION_SM80_PARAMETERS_H
#define MESHWRIGHT_KERNELS_ATTENTION_SM80_PARAMETERS_H

#include "kernels/attention/Parameters.h"

namespace meshwright::flash::sm80 {

/// The mask words and softmax statistics of a tile's 64 queries.
struct TileMetadata {
  uint32_t keepMask[kTileRows / kKeysPerWord][kTileRows],
      attentionMask[kTileRows / kKeysPerWord][kTileRows];
  float logSumExp[kTileRows], deltas[kTileRows];
};

/// Rows in shared memory are padded by 16 bytes, so that eight consecutive rows
/// are in different banks.
constexpr int getPitch(int headDim) { return 2 * headDim + 16; }
/// Returns the size of one of the two buffers: two tiles and their metadata.
constexpr int getBufferBytes(int headDim) {
  return 2 * kTileRows * getPitch(headDim) +
         static_cast<int>(sizeof(TileMetadata));
}

struct Parameters : CommonParameters {
  TensorView<uint16_t> q, k, v, out, dOut, dQ, dK, dV;
  /// For each query, FlashAttention's D: the dot product of `dOut` and `out`.
  float *deltas;
};

} // namespace meshwright::flash::sm80

#endif // MESHWRIGHT_KERNELS_ATTENTION_SM80_PARAMETERS_H
