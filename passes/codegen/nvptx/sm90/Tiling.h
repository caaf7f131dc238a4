// The tile schedule and shared memory layout of a fused GEMM.
//
// The kernel is persistent and warp-specialized. One producer thread loads K
// blocks of A and B into a ring of stages with TMA. Two MMA warpgroups each
// compute a 64 x 256 warpgroup tile, and write it to shared memory. Two
// epilogue warpgroups run the kernel's body on those tiles, while the MMA
// warpgroups start the block's next tile.

#ifndef MESHWRIGHT_PASSES_CODEGEN_NVPTX_SM90_TILING_H
#define MESHWRIGHT_PASSES_CODEGEN_NVPTX_SM90_TILING_H

#include "passes/codegen/KernelBodyEmitter.h"
#include "passes/codegen/nvptx/Index.h"
#include "passes/codegen/nvptx/sm90/InstructionEmitter.h"

namespace meshwright::sm90 {

constexpr int64_t kBoxSize = program::FusedGemmKernel::kTmaBoxSize,
                  kBoxBytes = 2 * kBoxSize * kBoxSize;
/// The blocks of a cluster compute vertically adjacent tiles, and so share B.
constexpr int64_t kClusterSize = program::FusedGemmKernel::kBlocksPerCluster;
/// The height and the width of a tile, in TMA boxes.
constexpr int64_t kMmaWarpgroupCount = 2, kBoxesPerTileRow = 4;

constexpr int64_t kStageCount = 3,
                  kStageBytes =
                      (kMmaWarpgroupCount + kBoxesPerTileRow) * kBoxBytes;
/// Result rows are padded by 16 bytes, so that eight consecutive rows are in
/// different banks.
constexpr int64_t kResultPitch = 2 * kBoxesPerTileRow * kBoxSize + 16;
constexpr int64_t kResultOffset = kStageCount * kStageBytes,
                  kBarrierOffset = kResultOffset +
                                   kMmaWarpgroupCount * kBoxSize * kResultPitch,
                  kSharedBytes = kBarrierOffset + 2 * kStageCount * 8;
static_assert(kSharedBytes <= getGpuTarget(program::GpuArchitecture::Sm90)
                                  .maxSharedMemoryBytesPerBlock);

/// A block's output tile. It covers the same columns of each part of the
/// result.
struct Tile {
  /// The number of tiles that this block has already processed.
  Index iteration;
  Index row, column;
};

class Tiling {
public:
  Tiling(exec::FusedGemmAttr gemm, llvm::IRBuilder<> &builder,
         KernelBodyEmitter &body);

  /// Returns the number of cluster tiles, each of which is one tile per block.
  int64_t getClusterTileCount() const { return tileCountM * tileCountN; }
  Index toIndex(Value *x) const { return {b, b.CreateZExt(x, body.indexType)}; }
  void emitLoop(int64_t count, llvm::function_ref<void(Index)> visit);
  void forEachTile(llvm::function_ref<void(const Tile &)> visit);

  /// Returns the shared memory address of the result of `warpgroupTile`.
  Index getResultAddress(Index warpgroupTile) const {
    return sharedBase + kResultOffset +
           warpgroupTile * (kBoxSize * kResultPitch);
  }
  // The handshake between an MMA warpgroup and its epilogue warpgroup. All
  // threads of a warpgroup must execute each call.
  void waitForTileEmpty(const Tile &tile, Index warpgroupTile);
  void signalTileFull(Index warpgroupTile) {
    instructions.emitNamedBarrier(warpgroupTile * 2 + 1, /*blocking=*/false);
  }
  void waitForTileFull(Index warpgroupTile) {
    instructions.emitNamedBarrier(warpgroupTile * 2 + 1, /*blocking=*/true);
  }
  void signalTileEmpty(const Tile &tile, Index warpgroupTile);

  llvm::IRBuilder<> &b;
  KernelBodyEmitter &body;
  InstructionEmitter instructions;
  exec::FusedGemmAttr gemm;
  const int64_t partCount, partColumns, tileColumns;
  /// The number of cluster tiles along M and along N.
  const int64_t tileCountM, tileCountN;
  const Index block, clusterCount, thread, lane, warp, warpgroup,
      blockInCluster;
  /// The number of tiles of this block, and the address of its shared memory.
  const Index iterationCount, sharedBase;

private:
  Tile getTile(Index iteration) const;
};

} // namespace meshwright::sm90

#endif // MESHWRIGHT_PASSES_CODEGEN_NVPTX_SM90_TILING_H
