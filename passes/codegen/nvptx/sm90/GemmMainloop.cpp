#include "passes/codegen/nvptx/sm90/GemmMainloop.h"

using namespace llvm;

namespace meshwright::sm90 {

constexpr unsigned kBiasPointer = 2;

GemmMainloop::GemmMainloop(Tiling &tiling, mlir::Type type, Value *aMap,
                           Value *bMap)
    : tiling(tiling), aMap(aMap), bMap(bMap), type(type),
      aType(tiling.gemm.getAType() ? tiling.gemm.getAType() : type),
      bType(tiling.gemm.getBType() ? tiling.gemm.getBType() : type),
      blockCountK(
          divideCeilSigned(tiling.gemm.getK() * exec::getByteWidth(aType),
                           ptx::kSwizzleRowBytes)) {}

// `blockK` counts K blocks across all of a thread block's tiles.
Index GemmMainloop::getStage(Index blockK) const {
  return tiling.sharedBase + blockK % kStageCount * kStageBytes;
}
Index GemmMainloop::getFullBarrier(Index blockK) const {
  return tiling.sharedBase + kBarrierOffset + blockK % kStageCount * 8;
}
static Index getParity(Index blockK) { return blockK / kStageCount % 2; }

Index GemmMainloop::getColumnIndex(const Tile &tile, Index columnInTile) const {
  return columnInTile / tiling.tileColumns * tiling.partColumns + tile.column +
         columnInTile % tiling.tileColumns;
}

void GemmMainloop::initializeBarriers() {
  tiling.body.emitIf(tiling.thread < kStageCount, [&] {
    tiling.instructions.initializeMbarrier(getFullBarrier(tiling.thread), 1);
    tiling.instructions.initializeMbarrier(getEmptyBarrier(tiling.thread),
                                           kClusterSize * kMmaWarpgroupCount *
                                               kWarpgroupSize / kWarpSize);
  });
  tiling.instructions.emitClusterSync();
}

/// TMA fills the elements outside A and B with zeros.
void GemmMainloop::loadStage(const Tile &tile, Index blockK, Index offsetK) {
  // Waits for the previous use of the stage. In the first pass over the ring,
  // this is parity 1, which a new mbarrier reports as complete.
  tiling.instructions.waitForPhase(getEmptyBarrier(blockK),
                                   getParity(blockK + kStageCount));
  tiling.instructions.arriveAndExpectBytes(getFullBarrier(blockK), kStageBytes);
  for (int64_t boxInBlock : seq(kBoxesPerTileRow / kClusterSize)) {
    Index box = tiling.blockInCluster + boxInBlock * kClusterSize;
    Value *inner = getColumnIndex(tile, box * kBoxSize), *outer = offsetK;
    if (tiling.gemm.getTransposed())
      std::swap(inner, outer);
    tiling.instructions.issueTmaLoad(
        getStage(blockK) + (box + kMmaWarpgroupCount) * kBoxBytes, bMap, inner,
        outer, getFullBarrier(blockK), /*multicasts=*/true);
  }
  for (int64_t warpgroupTile : seq(kMmaWarpgroupCount))
    tiling.instructions.issueTmaLoad(
        getStage(blockK) + warpgroupTile * kBoxBytes, aMap, offsetK,
        tile.row + warpgroupTile * kBoxSize, getFullBarrier(blockK),
        /*multicasts=*/false);
}

void GemmMainloop::emitProducer() {
  tiling.forEachTile([&](const Tile &tile) {
    tiling.emitLoop(blockCountK, [&](Index index) {
      loadStage(tile, tile.iteration * blockCountK + index, index * kBoxSize);
    });
  });
}

/// Returns the product of the operands' scales, or null if they have none.
Value *GemmMainloop::loadScale() {
  if (!exec::isFp8(aType))
    return nullptr;
  auto loadOperandScale = [&](unsigned operand) {
    Type *f32 = tiling.b.getFloatTy();
    return tiling.b.CreateLoad(
        f32,
        tiling.body.getAddress(kBiasPointer + tiling.gemm.getBias() + operand,
                               f32, tiling.body.getIndex(0)));
  };
  Value *aScale = loadOperandScale(0);
  return tiling.b.CreateFMul(aScale, loadOperandScale(1));
}

/// Returns one word per box, which holds the bias of two columns in each lane.
SmallVector<Value *> GemmMainloop::loadBias(const Tile &tile) {
  SmallVector<Value *> words;
  for (int64_t box : seq(tiling.gemm.getBias() ? kBoxesPerTileRow : 0)) {
    Value *column = tiling.body.createUMin(
        getColumnIndex(tile, tiling.lane * 2 + box * kBoxSize),
        tiling.gemm.getN() - 2);
    words.push_back(tiling.b.CreateLoad(
        tiling.b.getInt32Ty(),
        tiling.body.getAddress(kBiasPointer, tiling.b.getInt16Ty(), column)));
  }
  return words;
}

/// Applies `scale` and `bias`, rounds the accumulators, and writes them to
/// shared memory. In each 16x8 fragment, a lane holds two adjacent columns of
/// rows r and r + 8.
void GemmMainloop::storeAccumulators(Index warpgroupTile, Value *scale,
                                     ArrayRef<Value *> bias) {
  IRBuilder<> &b = tiling.b;
  mlir::Type f32 = mlir::Float32Type::get(type.getContext());
  Index row =
      tiling.thread % kWarpgroupSize / kWarpSize * 16 + tiling.lane % 16;
  Index start = tiling.getResultAddress(warpgroupTile) + row * kResultPitch +
                tiling.lane / 16 * 16;
  SmallVector<Value *> pairs;
  for (int64_t column = 0; column < kBoxesPerTileRow * kBoxSize; column += 8) {
    Value *biasPair = nullptr;
    if (!bias.empty()) {
      Value *word = tiling.instructions.shuffleIndex(
          bias[column / kBoxSize], tiling.lane % 4 + column % kBoxSize / 2);
      biasPair = tiling.body.scalarOps.emitConversion(
          b.CreateBitCast(word, FixedVectorType::get(b.getInt16Ty(), 2)), type,
          f32);
    }
    for (int64_t first : {column / 2, column / 2 + 2}) {
      Value *pair = PoisonValue::get(FixedVectorType::get(b.getFloatTy(), 2));
      for (int64_t element : {0, 1})
        pair = b.CreateInsertElement(
            pair, tiling.instructions.readAccumulator(first + element),
            element);
      if (scale)
        pair = b.CreateFMul(pair, b.CreateVectorSplat(2, scale));
      if (biasPair)
        pair = b.CreateFAdd(pair, biasPair);
      pairs.push_back(
          b.CreateBitCast(tiling.body.scalarOps.emitConversion(pair, f32, type),
                          b.getInt32Ty()));
    }
    if (pairs.size() == 4)
      tiling.instructions.storeMatrices(start + 2 * (column - 8),
                                        std::exchange(pairs, {}));
  }
}

/// The two MMA warpgroups overlap: while one waits for its wgmma, the other
/// keeps the tensor cores busy.
void GemmMainloop::emitConsumer(Index warpgroupTile) {
  tiling.instructions.declareAccumulators();
  Value *scale = loadScale();
  tiling.forEachTile([&](const Tile &tile) {
    SmallVector<Value *> bias = loadBias(tile);
    tiling.emitLoop(blockCountK, [&](Index index) {
      Index blockK = tile.iteration * blockCountK + index;
      tiling.instructions.waitForPhase(getFullBarrier(blockK),
                                       getParity(blockK));
      tiling.instructions.emitWgmma(
          getStage(blockK) + warpgroupTile * kBoxBytes,
          getStage(blockK) + kMmaWarpgroupCount * kBoxBytes,
          tiling.b.CreateIsNotNull(index), aType, bType,
          tiling.gemm.getTransposed());
      // Both blocks multicast into each stage, so each warp releases it in
      // both.
      tiling.body.emitIf(tiling.lane < kClusterSize, [&] {
        tiling.instructions.arriveInBlock(getEmptyBarrier(blockK), tiling.lane);
      });
    });
    tiling.waitForTileEmpty(tile, warpgroupTile);
    storeAccumulators(warpgroupTile, scale, bias);
    tiling.signalTileFull(warpgroupTile);
  });
}

} // namespace meshwright::sm90
