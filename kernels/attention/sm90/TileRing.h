// Streams tiles of BOX_COUNT boxes through a ring of slots in shared memory,
// for a block of one warpgroup. Its first thread issues the loads.

#ifndef MESHWRIGHT_KERNELS_ATTENTION_SM90_TILERING_H
#define MESHWRIGHT_KERNELS_ATTENTION_SM90_TILERING_H

#include "kernels/attention/sm90/RangeParameters.h"
#include "kernels/attention/sm90/SharedTile.h"

namespace meshwright::flash::sm90 {

constexpr int kBoxCount = BOX_COUNT;

/// 64 rows of a head in shared memory.
struct WideTile {
  uint32_t start;

  SharedTile getBox(int index) const { return {start + index * kBoxBytes}; }

  void issueLoad(TileSource source, uint32_t barrier) const {
    unrollLoop<kBoxCount>([&](int box) {
      issueTmaLoad(getBox(box).start, source.map, box * kBoxColumns,
                   source.origin.head, source.origin.row, source.origin.sample,
                   barrier);
    });
  }

  /// Issues `result = this * transpose(right)` as one wgmma group.
  void issueMultiplyTransposed(ScoreTile &result, WideTile right) const {
    result.forEach([](float &x, int, int) { asm volatile("" : "=f"(x)); });
    uint32_t a = makeDescriptorLowWord(start),
             b = makeDescriptorLowWord(right.start);
    fenceWgmma();
    unrollLoop<4 * kBoxCount>([&](int blockK) {
      uint32_t offset =
          (blockK / 4 * kBoxBytes + blockK % 4 * 32) / kDescriptorUnit;
      issueSharedWgmma(result.registers, a + offset, b + offset, blockK > 0);
    });
    commitWgmma();
  }
};

/// A warp's 16 rows of `BoxCount` boxes.
template <int BoxCount>
struct WideAccumulator {
  Accumulator<kBoxColumns> boxes[BoxCount];

  /// Issues `this += left * right`, with a wgmma group for each box.
  void issueAccumulate(const OperandFragment<kTileRows> &left, WideTile right,
                       int firstBox = 0) {
    fence();
    unrollLoop<BoxCount>([&](int box) {
      right.getBox(firstBox + box).issueMultiplyAccumulate(boxes[box], left);
    });
  }
  void fence() {
    unrollLoop<BoxCount>([&](int box) { fenceAccumulator(boxes[box]); });
  }
  void store(WideTile staging, float factor, const TensorMap &map,
             TileOrigin origin, int firstBox = 0) {
    unrollLoop<BoxCount>([&](int box) {
      staging.getBox(box).store(boxes[box], factor, map, origin,
                                (firstBox + box) * kBoxColumns);
    });
  }
};

/// `loadTile(index, tile, barrier)` issues the loads of each streamed tile, and
/// of `loadTile.getExtraBytes(index)` other bytes. Tiles must be released in
/// order.
template <RingShape Shape, typename Loader>
class TileRing {
public:
  static constexpr int kTileBytes = kBoxCount * kBoxBytes;

  /// Starts to load the resident tiles, and the first of `tileCount` others.
  TileRing(const TileSource (&residents)[Shape.residentCount], int tileCount,
           Loader loadTile)
      : tileCount(tileCount), loadTile(loadTile) {
    if (getThreadIndex() == 0) {
      unrollLoop<Shape.slotCount + 1>(
          [&](int index) { initializeMbarrier(getBarrier(index), 1); });
      fenceProxyAsync();
      uint32_t barrier = getSharedAddress(&getBarrier(Shape.slotCount));
      arriveAndExpectBytes(barrier, Shape.residentCount * kTileBytes);
      unrollLoop<Shape.residentCount>([&](int index) {
        getResident(index).issueLoad(residents[index], barrier);
      });
      unrollLoop<Shape.slotCount>([&](int index) { fillSlot(index); });
    }
    synchronizeBlock();
  }

  static WideTile getResident(int index) {
    return {getSharedBase() + index * kTileBytes};
  }
  void waitForResidents() const {
    waitForPhase(getBarrier(Shape.slotCount), 0);
  }

  WideTile acquire(unsigned index) const {
    waitForPhase(getBarrier(index % Shape.slotCount),
                 index / Shape.slotCount % 2);
    return getSlot(index);
  }
  /// Refills the slots of `Count` tiles from `index`. All threads must call it.
  template <int Count = 1>
  void release(int index) {
    synchronizeBlock();
    if (getThreadIndex() == 0)
      unrollLoop<Count>([&](int i) { fillSlot(index + i + Shape.slotCount); });
    synchronizeWarp();
  }

private:
  static uint64_t &getBarrier(unsigned index) {
    return reinterpret_cast<uint64_t *>(
        sharedMemory + Shape.getBarrierOffset(kBoxCount))[index];
  }
  static WideTile getSlot(unsigned index) {
    return getResident(Shape.residentCount +
                       static_cast<int>(index % Shape.slotCount));
  }
  void fillSlot(unsigned index) {
    if (static_cast<int>(index) >= tileCount)
      return;
    uint32_t barrier = getSharedAddress(&getBarrier(index % Shape.slotCount));
    arriveAndExpectBytes(barrier, kTileBytes + loadTile.getExtraBytes(index));
    loadTile(index, getSlot(index), barrier);
  }

  int tileCount;
  Loader loadTile;
};

} // namespace meshwright::flash::sm90

#endif // MESHWRIGHT_KERNELS_ATTENTION_SM90_TILERING_H
