// Moves tiles between global memory, shared memory and register fragments, for
// the sm_80 attention kernels.

#ifndef MESHWRIGHT_KERNELS_ATTENTION_SM80_TILES_H
#define MESHWRIGHT_KERNELS_ATTENTION_SM80_TILES_H

#include "kernels/attention/Fragments.h"
#include "kernels/attention/sm80/Parameters.h"

namespace meshwright::flash::sm80 {

constexpr int kPitch = getPitch(kHeadDim);
constexpr int kTileBytes = kTileRows * kPitch,
              kBufferBytes = getBufferBytes(kHeadDim);

using Scores = Accumulator<kKeysPerWord>;

inline int getIndexInTile(unsigned row) { return row % kTileRows; }
/// Returns which of a tile's two mask words covers `row`.
inline int getMaskWord(unsigned row) { return row / kKeysPerWord % 2; }

/// The 16 rows that a warp computes. An out-of-range warp recomputes the last
/// 16 rows, and stores nothing.
struct WarpTile {
  WarpTile(int sample, int head, int tile, int rowCount, int headDim)
      : sample(sample), head(head), tileStart(tile * kTileRows),
        firstWarpRow(tileStart + getThreadIndex() / 32 * 16), headDim(headDim),
        isInBounds(firstWarpRow < rowCount) {
    firstWarpRow = isInBounds ? firstWarpRow : rowCount - 16;
  }

  int getRow(int half) const { return firstWarpRow + getLaneRow() + 8 * half; }

  OperandFragment<kHeadDim> load(const TensorView<uint16_t> &source) const {
    OperandFragment<kHeadDim> loaded;
    unrollLoop<kHeadDim / 4>([&](int i) {
      int column = i / 2 * 8;
      loaded.registers[i / 4][i % 4] =
          column < headDim ? *getPairPointer(source, i % 2, column) : 0;
    });
    return loaded;
  }

  /// Stores `accumulator`, with each row scaled by `getFactor(half)`.
  void store(Accumulator<kHeadDim> &accumulator,
             const TensorView<uint16_t> &destination, auto getFactor) const {
    accumulator.forEach([&](float &x, int half, int) { x *= getFactor(half); });
    unrollLoop<kHeadDim / 4>([&](int i) {
      if (int column = i / 2 * 8; isInBounds && column < headDim)
        *getPairPointer(destination, i % 2, column) =
            accumulator.getPackedPair(i % 2, column);
    });
  }

  uint32_t *getPairPointer(const TensorView<uint16_t> &tensor, int half,
                           int column) const {
    return reinterpret_cast<uint32_t *>(
        tensor.getRowPointer(sample, head, getRow(half)) + column +
        getLaneColumn());
  }

  int sample, head, tileStart, firstWarpRow, headDim;
  bool isInBounds;
};

/// `kKeysPerWord` rows of a tile in shared memory.
struct SharedSubtile {
  uint32_t start;

  /// Returns `left` times the transpose of these rows.
  Scores multiplyTransposed(const OperandFragment<kHeadDim> &left) const {
    Scores scores;
    uint32_t laneAddress =
        start + (getLaneIndex() % 8 + getLaneIndex() / 16 * 8) * kPitch +
        getLaneIndex() / 8 % 2 * 16;
    unrollLoop<kHeadDim / 16>([&](int blockK) {
      unrollLoop<kKeysPerWord / 16>([&](int blockRow) {
        uint32_t b[4];
        loadMatrices(b, laneAddress + blockRow * 16 * kPitch + blockK * 32);
        issueMma(scores.registers[2 * blockRow], left.registers[blockK], b[0],
                 b[1]);
        issueMma(scores.registers[2 * blockRow + 1], left.registers[blockK],
                 b[2], b[3]);
      });
    });
    return scores;
  }

  /// Adds `probabilities` times these rows to `accumulator`.
  void
  multiplyAccumulate(Accumulator<kHeadDim> &accumulator,
                     const OperandFragment<kKeysPerWord> &probabilities) const {
    uint32_t laneAddress =
        start + getLaneIndex() % 16 * kPitch + getLaneIndex() / 16 * 16;
    unrollLoop<kKeysPerWord / 16>([&](int blockRow) {
      unrollLoop<kHeadDim / 16>([&](int blockK) {
        uint32_t b[4];
        loadMatricesTransposed(b, laneAddress + blockRow * 16 * kPitch +
                                      blockK * 32);
        issueMma(accumulator.registers[2 * blockK],
                 probabilities.registers[blockRow], b[0], b[1]);
        issueMma(accumulator.registers[2 * blockK + 1],
                 probabilities.registers[blockRow], b[2], b[3]);
      });
    });
  }
};

/// Streams rows [begin, end) of one head of two tensors through double-buffered
/// shared memory.
struct TileStream {
  const TensorView<uint16_t> &first, &second;
  int sample, head, begin, end, headDim;

  /// Calls `visit(row, first, second, metadata)` for each subtile, and
  /// `fetchMetadata(row, metadata)` one tile ahead. All threads of the block
  /// must call it.
  void forEach(auto fetchMetadata, auto visit) const {
    constexpr int kThreadsPerRow = kHeadDim / 8,
                  kRowsPerCopy = kThreadsPerTile / kThreadsPerRow;
    int column = getThreadIndex() % kThreadsPerRow * 8,
        threadRow = getThreadIndex() / kThreadsPerRow;
    bool isColumnValid = column < headDim;
    const uint16_t *next[2] = {
        first.getRowPointer(sample, head, begin + threadRow) +
            (isColumnValid ? column : 0),
        second.getRowPointer(sample, head, begin + threadRow) +
            (isColumnValid ? column : 0)};
    auto fetchTile = [&](int firstRow, uint32_t buffer) {
      if (firstRow >= end)
        return;
      uint32_t destination =
          getSharedBase() + buffer + threadRow * kPitch + column * 2;
      unrollLoop<kTileRows / kRowsPerCopy>([&](int copyIndex) {
        if (int row = copyIndex * kRowsPerCopy;
            row < kKeysPerWord || firstRow + kKeysPerWord < end) {
          issueAsyncCopy(destination + row * kPitch, next[0], isColumnValid);
          issueAsyncCopy(destination + row * kPitch + kTileBytes, next[1],
                         isColumnValid);
        }
        next[0] += kRowsPerCopy * first.positionStride;
        next[1] += kRowsPerCopy * second.positionStride;
      });
      fetchMetadata(firstRow, getMetadata(buffer));
    };

    uint32_t buffer = 0;
    // Other warps may still be reading the buffers of the previous stream.
    waitForAsyncCopies();
    fetchTile(begin, buffer);
    for (int row = begin; row < end; row += kTileRows, buffer ^= kBufferBytes) {
      waitForAsyncCopies();
      fetchTile(row + kTileRows, buffer ^ kBufferBytes);
#pragma nounroll
      for (int offset = 0; offset < kTileRows && row + offset < end;
           offset += kKeysPerWord) {
        uint32_t subtile = getSharedBase() + buffer + offset * kPitch;
        visit(row + offset, SharedSubtile{subtile},
              SharedSubtile{subtile + kTileBytes}, getMetadata(buffer));
      }
    }
  }

  static TileMetadata &getMetadata(uint32_t buffer) {
    return *static_cast<TileMetadata *>(
        __builtin_assume_aligned(sharedMemory + buffer + 2 * kTileBytes, 16));
  }
};

} // namespace meshwright::flash::sm80

#endif // MESHWRIGHT_KERNELS_ATTENTION_SM80_TILES_H
