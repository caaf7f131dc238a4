// The TMA pipeline of the sm_90a attention kernels.

#ifndef MESHWRIGHT_KERNELS_ATTENTION_SM90_PIPELINE_H
#define MESHWRIGHT_KERNELS_ATTENTION_SM90_PIPELINE_H

#include "kernels/attention/sm90/SharedTile.h"

namespace meshwright::flash::sm90 {

inline SharedLayout &getSharedLayout() {
  return *static_cast<SharedLayout *>(
      __builtin_assume_aligned(sharedMemory, 1024));
}

inline bool voteAnyInWarpgroup(bool x) {
  uint32_t any = 0;
  // Barrier 0 is reserved for the entire block.
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; "
               "bar.red.or.pred p, %2, %3, p; selp.b32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(int{x}), "r"(getThreadIndex() / kThreadsPerTile + 1),
                 "n"(kThreadsPerTile));
  // The vote tells ptxas that the result is warp-uniform.
  return voteAny(any);
}

/// A position in the ring buffer of pipeline stages. The producer thread fills
/// the stages in order, and every consumer warp acquires and releases each.
class PipelineState {
public:
  /// All threads of the block must call it.
  static void initializeBarriers(BlockShape shape) {
    if (getThreadIndex() < SharedLayout::kStageCount) {
      initializeMbarrier(getSharedLayout().fullBarriers[getThreadIndex()], 1);
      initializeMbarrier(getSharedLayout().emptyBarriers[getThreadIndex()],
                         shape.consumerCount * kThreadsPerTile / 32);
    }
    fenceProxyAsync();
    synchronizeBlock();
  }

  /// Waits until the stage is empty, issues its loads, and advances. Elements
  /// outside a tensor are filled with zeros.
  void fill(TileSource first, TileSource second, TileSource statistics = {}) {
    // A new mbarrier reports parity 1 as complete, so the first pass does not
    // wait.
    waitForPhase(getSharedLayout().emptyBarriers[getStageIndex()],
                 getParity() ^ 1);
    uint32_t barrier =
        getSharedAddress(&getSharedLayout().fullBarriers[getStageIndex()]);
    int bytes = (second.map ? 2 : 1) * kBoxBytes +
                (statistics.map ? int{sizeof(QueryStatistics)} : 0);
    arriveAndExpectBytes(barrier, bytes);
    auto loadTile = [&](SharedTile destination, TileSource source) {
      TileOrigin origin = source.origin;
      issueTmaLoad(destination.start, source.map, 0, origin.head, origin.row,
                   origin.sample, barrier);
    };
    loadTile(getTile(0), first);
    if (second.map)
      loadTile(getTile(1), second);
    if (statistics.map)
      loadTile(
          {getSharedAddress(&getSharedLayout().statistics[getStageIndex()])},
          statistics);
    ++stageCounter;
  }

  /// Waits until this stage is full, returns it, and advances to the next.
  PipelineState acquire() {
    waitForPhase(getSharedLayout().fullBarriers[getStageIndex()], getParity());
    PipelineState acquired = *this;
    ++stageCounter;
    return acquired;
  }
  PipelineState getPrevious(int distance = 1) const {
    PipelineState previous;
    previous.stageCounter = stageCounter - distance;
    return previous;
  }
  /// Signals that this warp has finished reading the stage.
  void release() const {
    arriveOncePerWarp(getSharedLayout().emptyBarriers[getStageIndex()]);
  }

  SharedTile getTile(int tileIndex) const {
    return {
        getSharedAddress(getSharedLayout().tiles[getStageIndex()][tileIndex])};
  }
  const QueryStatistics &getStatistics() const {
    return getSharedLayout().statistics[getStageIndex()];
  }

private:
  uint32_t getStageIndex() const {
    return stageCounter % SharedLayout::kStageCount;
  }
  uint32_t getParity() const {
    return stageCounter / SharedLayout::kStageCount % 2;
  }

  uint32_t stageCounter = 0;
};

} // namespace meshwright::flash::sm90

#endif // MESHWRIGHT_KERNELS_ATTENTION_SM90_PIPELINE_H
