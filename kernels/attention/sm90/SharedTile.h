// A 64 x 64 tile in shared memory, and the TMA and wgmma instructions on it.

#ifndef MESHWRIGHT_KERNELS_ATTENTION_SM90_SHAREDTILE_H
#define MESHWRIGHT_KERNELS_ATTENTION_SM90_SHAREDTILE_H

#include "kernels/attention/Fragments.h"
#include "kernels/attention/sm90/Parameters.h"
#include "kernels/ptx/Sm90.h"

namespace meshwright::flash::sm90 {

static_assert(kHeadDim == kMaxHeadDim);

/// The shuffle tells ptxas that the result is warp-uniform.
inline int getWarpIndex() {
  return static_cast<int>(shuffleIndex(getThreadIndex() / 32, 0));
}
inline int getWarpgroupIndex() { return getWarpIndex() / 4; }

using ScoreTile = Accumulator<kTileRows>;

inline int getRowInTile(int half) {
  return getThreadIndex() % kThreadsPerTile / 32 * 16 + getLaneRow() + 8 * half;
}

/// The coordinates of the first row of a tile.
struct TileOrigin {
  int sample, head, row;
};

struct TileSource {
  const TensorMap *map;
  TileOrigin origin;
};

inline void fenceAccumulator(Accumulator<kHeadDim> &accumulator) {
  fenceRegisters(accumulator.registers);
}

/// Waits until at most `PendingGroupCount` wgmma groups are in flight.
/// `completed` lists the accumulators that may be read afterwards.
template <int PendingGroupCount>
void waitForWgmma(auto &...completed) {
  waitForWgmmaGroups<PendingGroupCount>();
  (fenceAccumulator(completed), ...);
}

/// A tile of 64 rows in shared memory, with the 128-byte swizzle.
struct SharedTile {
  uint32_t start;

  /// Returns this lane's `ldmatrix` or `stmatrix` address for the 16x16 block
  /// `blockK` of its warp's rows.
  uint32_t getMatrixAddress(int blockK) const {
    return start +
           (getThreadIndex() % kThreadsPerTile / 32 * 16 +
            getLaneIndex() % 16) *
               kRowBytes +
           ((2 * blockK + getLaneIndex() / 16) ^ getLaneIndex() % 8) * 16;
  }

  OperandFragment<kHeadDim> load() const {
    OperandFragment<kHeadDim> loaded;
    unrollLoop<kHeadDim / 16>([&](int blockK) {
      loadMatrices(loaded.registers[blockK], getMatrixAddress(blockK));
    });
    return loaded;
  }

  /// Issues `result = left * transpose(tile)`.
  void issueMultiplyTransposed(Accumulator<kHeadDim> &result,
                               const OperandFragment<kHeadDim> &left) const {
    result.forEach([](float &x, int, int) { asm volatile("" : "=f"(x)); });
    issueWgmma</*Accumulates=*/false>(result, left);
  }
  /// Issues `accumulator += probabilities * tile`.
  void issueMultiplyAccumulate(
      Accumulator<kHeadDim> &accumulator,
      const OperandFragment<kHeadDim> &probabilities) const {
    issueWgmma</*Accumulates=*/true>(accumulator, probabilities);
  }

  /// Stores `accumulator * factor` with TMA, using this tile as the staging
  /// buffer.
  void store(Accumulator<kHeadDim> &accumulator, float factor,
             const TensorMap &map, TileOrigin origin, int column = 0) const {
    accumulator.forEach([&](float &x, int, int) { x *= factor; });
    OperandFragment<kHeadDim> rounded = accumulator.roundToHalf();
    unrollLoop<kHeadDim / 16>([&](int blockK) {
      storeMatrices(getMatrixAddress(blockK), rounded.registers[blockK]);
    });
    fenceProxyAsync();
    synchronizeWarp();
    int first = getWarpIndex() % 4 * kStoreBoxRows;
    if (getLaneIndex() == 0)
      issueTmaStore(&map, column, origin.head, origin.row + first,
                    origin.sample, start + first * kRowBytes);
  }

private:
  /// Issues four k16 instructions. K runs over the tile's rows if
  /// `Accumulates`, else over its columns.
  template <bool Accumulates>
  void issueWgmma(Accumulator<kHeadDim> &accumulator,
                  const OperandFragment<kHeadDim> &left) const {
    constexpr uint32_t kStepBytes = Accumulates ? 16 * kRowBytes : 16 * 2;
    uint32_t descriptor = makeDescriptorLowWord(start);
    fenceWgmma();
    unrollLoop<4>([&](int blockK) {
      ptx::issueWgmma</*IsBKMajor=*/!Accumulates>(
          accumulator.registers, left.registers[blockK],
          descriptor + blockK * (kStepBytes / kDescriptorUnit),
          Accumulates || blockK > 0);
    });
    commitWgmma();
  }
};

} // namespace meshwright::flash::sm90

#endif // MESHWRIGHT_KERNELS_ATTENTION_SM90_SHAREDTILE_H
