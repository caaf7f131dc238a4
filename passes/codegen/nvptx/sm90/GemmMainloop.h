// Emits the main loop of a fused GEMM: the TMA producer and the wgmma
// consumers.

#ifndef MESHWRIGHT_PASSES_CODEGEN_NVPTX_SM90_GEMMMAINLOOP_H
#define MESHWRIGHT_PASSES_CODEGEN_NVPTX_SM90_GEMMMAINLOOP_H

#include "passes/codegen/nvptx/sm90/Tiling.h"

namespace meshwright::sm90 {

class GemmMainloop {
public:
  GemmMainloop(Tiling &tiling, mlir::Type type, Value *aMap, Value *bMap);

  /// All threads of the cluster must execute it.
  void initializeBarriers();
  /// Emits the code of the producer thread.
  void emitProducer();
  /// Emits the code of one MMA warpgroup.
  void emitConsumer(Index warpgroupTile);

private:
  Index getStage(Index blockK) const;
  Index getFullBarrier(Index blockK) const;
  Index getEmptyBarrier(Index blockK) const {
    return getFullBarrier(blockK) + kStageCount * 8;
  }
  Index getColumnIndex(const Tile &tile, Index columnInTile) const;
  void loadStage(const Tile &tile, Index blockK, Index offsetK);
  Value *loadScale();
  SmallVector<Value *> loadBias(const Tile &tile);
  void storeAccumulators(Index warpgroupTile, Value *scale,
                         ArrayRef<Value *> bias);

  Tiling &tiling;
  Value *aMap, *bMap;
  /// The types of the result and of the operands.
  mlir::Type type, aType, bType;
  int64_t blockCountK;
};

} // namespace meshwright::sm90

#endif // MESHWRIGHT_PASSES_CODEGEN_NVPTX_SM90_GEMMMAINLOOP_H
