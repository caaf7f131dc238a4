#include "passes/codegen/nvptx/sm90/Tiling.h"

#include "llvm/IR/IntrinsicsNVPTX.h"
#include "llvm/IR/Module.h"

using namespace llvm;

namespace meshwright::sm90 {

static Value *declareDynamicSharedMemory(IRBuilder<> &b) {
  auto *memory = new GlobalVariable(
      *b.GetInsertBlock()->getModule(), ArrayType::get(b.getInt8Ty(), 0),
      /*isConstant=*/false, GlobalValue::ExternalLinkage, nullptr, "memory",
      nullptr, GlobalValue::NotThreadLocal, kSharedAddressSpace);
  memory->setAlignment(Align(ptx::kSwizzleAtomBytes));
  return b.CreatePtrToInt(memory, b.getInt32Ty());
}

Tiling::Tiling(exec::FusedGemmAttr gemm, IRBuilder<> &builder,
               KernelBodyEmitter &body)
    : b(builder), body(body), instructions(builder), gemm(gemm),
      partCount(gemm.getParts().size()), partColumns(gemm.getN() / partCount),
      tileColumns(kBoxesPerTileRow * kBoxSize / partCount),
      tileCountM(divideCeilSigned(
          gemm.getM(), kClusterSize * kMmaWarpgroupCount * kBoxSize)),
      tileCountN(divideCeilSigned(partColumns, tileColumns)),
      block(toIndex(
          b.CreateIntrinsic(Intrinsic::nvvm_read_ptx_sreg_ctaid_x, {}))),
      clusterCount(toIndex(b.CreateIntrinsic(
                       Intrinsic::nvvm_read_ptx_sreg_nctaid_x, {})) /
                   kClusterSize),
      thread(
          toIndex(b.CreateIntrinsic(Intrinsic::nvvm_read_ptx_sreg_tid_x, {}))),
      lane(thread % kWarpSize),
      warp(toIndex(instructions.makeWarpUniform(
          b.CreateTrunc(thread / kWarpSize, b.getInt32Ty())))),
      warpgroup(warp / (kWarpgroupSize / kWarpSize)),
      blockInCluster(block % kClusterSize),
      iterationCount(
          (clusterCount + (getClusterTileCount() - 1) - block / kClusterSize) /
          clusterCount),
      sharedBase(toIndex(declareDynamicSharedMemory(b))) {}

void Tiling::emitLoop(int64_t count, function_ref<void(Index)> visit) {
  body.emitLoop(body.getIndex(0), body.getIndex(count), 1,
                [&](Value *index) { visit(toIndex(index)); });
}

/// Tiles are ordered column-major within bands of up to eight rows, so that
/// concurrent tiles share most of their A rows and B columns in L2.
Tile Tiling::getTile(Index iteration) const {
  int64_t bandHeight = 8;
  while (tileCountM % bandHeight != 0)
    --bandHeight;
  Index tileIndex = iteration * clusterCount + block / kClusterSize;
  Index clusterRow = tileIndex / (bandHeight * tileCountN) * bandHeight +
                     tileIndex % bandHeight;
  return {iteration,
          (clusterRow * kClusterSize + blockInCluster) *
              (kMmaWarpgroupCount * kBoxSize),
          tileIndex / bandHeight % tileCountN * tileColumns};
}

void Tiling::forEachTile(function_ref<void(const Tile &)> visit) {
  body.emitLoop(body.getIndex(0), iterationCount, 1,
                [&](Value *iteration) { visit(getTile(toIndex(iteration))); });
}

void Tiling::waitForTileEmpty(const Tile &tile, Index warpgroupTile) {
  body.emitIf(b.CreateIsNotNull(tile.iteration), [&] {
    instructions.emitNamedBarrier(warpgroupTile * 2 + 2, /*blocking=*/true);
  });
}

void Tiling::signalTileEmpty(const Tile &tile, Index warpgroupTile) {
  body.emitIf(tile.iteration + 1 < iterationCount, [&] {
    instructions.emitNamedBarrier(warpgroupTile * 2 + 2, /*blocking=*/false);
  });
}

} // namespace meshwright::sm90
