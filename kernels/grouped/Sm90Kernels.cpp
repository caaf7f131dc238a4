// Grouped GEMMs for sm_90a. The kernels are persistent and warp-specialized:
// one thread loads boxes of a and b into a ring of stages with TMA, and two
// warpgroups each compute 64 x 256 elements of a tile. TMA clips the boxes at
// the edges of each matrix.

#pragma clang force_cuda_host_device begin
#include "kernels/grouped/Parameters.h"
#include "kernels/grouped/Types.h"
#include "kernels/ptx/Sm90.h"

namespace meshwright::grouped::sm90 {
namespace {

using namespace ptx;

template <bool ContractsRows>
constexpr bool kIsAKMajor = kIsFp8 || !ContractsRows;

struct Tile {
  /// The position in c. `group` is 0 unless the rows are contracted.
  int row, column, group;
  /// The range of the contracted dimension, in 16-bit elements.
  int begin, end;
};

/// Consecutive tiles share their rows of a, and most share their matrix of b.
template <bool ContractsRows>
void forEachTile(const Problem &p, auto visit) {
  int columnTileCount = getTileCount(p.n, kTileColumns),
      tilesPerGroup = getTileCount(p.k);
  int rowTileCount = ContractsRows ? p.groupCount * tilesPerGroup
                                   : p.ends[p.groupCount - 1] / kTileRows;
  for (int index = getBlockIndex(); index < rowTileCount * columnTileCount;
       index += getBlockCount()) {
    int rowTile = index / columnTileCount,
        column = index % columnTileCount * kTileColumns,
        group = rowTile / tilesPerGroup;
    visit(ContractsRows ? Tile{rowTile % tilesPerGroup * kTileRows, column,
                               group, p.getBegin(group) / kValuesPerElement,
                               p.ends[group] / kValuesPerElement}
                        : Tile{rowTile * kTileRows, column, 0, 0,
                               p.k / kValuesPerElement});
  }
}

/// Counts the stages across all tiles of a block.
struct RingPosition {
  unsigned count = 0;

  uint32_t getStage() const {
    return getSharedBase() + count % kStageCount * kStageBytes;
  }
  uint32_t getParity() const { return count / kStageCount % 2; }
  uint64_t &getFullBarrier() const {
    return reinterpret_cast<uint64_t *>(sharedMemory +
                                        kBarrierOffset)[count % kStageCount];
  }
  uint64_t &getEmptyBarrier() const { return (&getFullBarrier())[kStageCount]; }
};

template <bool ContractsRows, bool IsBKMajor>
void loadTiles(const Parameters &p) {
  RingPosition position;
  forEachTile<ContractsRows>(p, [&](const Tile &tile) {
    int group = ContractsRows ? 0 : p.findGroup(tile.row);
    for (int k = tile.begin; k < tile.end; k += kBoxSize, ++position.count) {
      waitForPhase(position.getEmptyBarrier(), position.getParity() ^ 1);
      uint32_t barrier = getSharedAddress(&position.getFullBarrier()),
               box = position.getStage();
      arriveAndExpectBytes(barrier, kStageBytes);
      auto loadBoxes = [&](const TensorMap &map, bool isKMajor, int first,
                           int size, int matrix) {
#pragma unroll
        for (int offset = 0; offset < size;
             offset += kBoxSize, box += kBoxBytes)
          issueTmaLoad(box, &map, isKMajor ? k : first + offset,
                       isKMajor ? first + offset : k, matrix, 0, barrier);
      };
      loadBoxes(p.a, kIsAKMajor<ContractsRows>, tile.row, kTileRows, 0);
      loadBoxes(p.b, IsBKMajor, tile.column, kTileColumns, group);
    }
  });
}

/// Returns the descriptor of step `step` of 16 contracted elements.
template <bool IsKMajor>
uint32_t describeBoxes(uint32_t boxes, int step) {
  return makeDescriptorLowWord(boxes, IsKMajor ? kDescriptorUnit : kBoxBytes) +
         step * 16 * (IsKMajor ? 2 : kSwizzleRowBytes) / kDescriptorUnit;
}

template <bool IsAKMajor, bool IsBKMajor>
constexpr Assembly formatInstruction(const Assembly &sums) {
  return kIsFp8
             ? formatFp8Wgmma(kTileColumns, A_TYPE, B_TYPE, sums, "a", "b", "1")
             : formatWgmma(kTileColumns, A_TYPE, sums, "a",
                           /*isAInRegisters=*/false, "b", IsBKMajor, "1",
                           IsAKMajor);
}

/// Each warp rounds its 16 rows, and stores them through its own staging boxes.
void storeSums(const float (&sums)[32][4], const Parameters &p,
               const Tile &tile, int warp, float scale) {
  int lane = getThreadIndex() % 32, row = lane % 16;
  uint32_t staging =
      getSharedBase() + kStagingOffset + warp * 2 * kStoreBoxBytes;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    waitForTmaStores();
#pragma unroll
    for (int pair = 0; pair < 8; ++pair) {
      const float *x = sums[16 * half + 2 * pair],
                  *y = sums[16 * half + 2 * pair + 1];
      int chunk = (pair % 4 * 2 + lane / 16) ^ (row % 8);
      storeMatrices(staging + pair / 4 * kStoreBoxBytes +
                        row * kSwizzleRowBytes + chunk * 16,
                    {packHalves<false>(scale * x[0], scale * x[1]),
                     packHalves<false>(scale * x[2], scale * x[3]),
                     packHalves<false>(scale * y[0], scale * y[1]),
                     packHalves<false>(scale * y[2], scale * y[3])});
    }
    fenceProxyAsync();
    synchronizeWarp();
#pragma unroll
    for (int box = 0; box < 2; ++box)
      if (lane == 0)
        issueTmaStore(&p.c, tile.column + (2 * half + box) * kBoxSize,
                      tile.row + warp * kStoreBoxRows, tile.group, 0,
                      staging + box * kStoreBoxBytes);
  }
}

/// While one warpgroup waits for its wgmma, the other keeps the tensor cores
/// busy.
template <bool ContractsRows, bool IsBKMajor>
void multiplyTiles(const Parameters &p, int warp) {
  float scale = kIsFp8 ? p.loadScale() : 1;
  RingPosition position;
  forEachTile<ContractsRows>(p, [&](const Tile &tile) {
    float sums[32][4] = {};
#pragma unroll 1
    for (int k = tile.begin; k < tile.end; k += kBoxSize, ++position.count) {
      uint32_t a = position.getStage() + warp / 4 * kBoxBytes,
               b = position.getStage() + kTileRows / kBoxSize * kBoxBytes;
      waitForPhase(position.getFullBarrier(), position.getParity());
      fenceRegisters(sums);
      fenceWgmma();
#pragma unroll
      for (int step = 0; step < kBoxSize / 16; ++step)
        issueWideWgmma<formatInstruction<kIsAKMajor<ContractsRows>, IsBKMajor>>(
            sums, describeBoxes<kIsAKMajor<ContractsRows>>(a, step),
            describeBoxes<IsBKMajor>(b, step));
      commitWgmma();
      waitForWgmmaGroups<0>();
      fenceRegisters(sums);
      arriveOncePerWarp(position.getEmptyBarrier());
    }
    storeSums(sums, p, tile, warp, scale);
  });
  waitForTmaStores();
}

template <bool ContractsRows, bool IsBKMajor>
void runBlock(const Parameters &p) {
  if (getThreadIndex() == 0) {
    for (RingPosition position; position.count < kStageCount;
         ++position.count) {
      initializeMbarrier(position.getFullBarrier(), 1);
      initializeMbarrier(position.getEmptyBarrier(), kConsumerWarpCount);
    }
    fenceProxyAsync();
  }
  synchronizeBlock();
  auto warp = static_cast<int>(shuffleIndex(getThreadIndex() / 32, 0));
  if (warp < kConsumerWarpCount)
    multiplyTiles<ContractsRows, IsBKMajor>(p, warp);
  else if (electLane())
    loadTiles<ContractsRows, IsBKMajor>(p);
}

} // namespace
#pragma clang force_cuda_host_device end

#define KERNEL(name)                                                           \
  extern "C" __attribute__((global, launch_bounds(kThreadCount, 1))) void      \
  name(const __attribute__((grid_constant)) Parameters p)

// In FP8, the tensor map of b makes it transposed.
KERNEL(multiplyRows) { runBlock<false, kIsFp8>(p); }
KERNEL(multiplyRowsByTransposed) { runBlock<false, true>(p); }
KERNEL(contractRows) { runBlock<true, kIsFp8>(p); }

} // namespace meshwright::grouped::sm90
