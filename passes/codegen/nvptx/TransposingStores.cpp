#include "passes/codegen/nvptx/TransposingStores.h"

#include "passes/codegen/nvptx/Index.h"
#include "passes/codegen/nvptx/Nvptx.h"

#include "llvm/IR/IntrinsicsNVPTX.h"

using namespace llvm;
using namespace meshwright::exec;

namespace meshwright {

SmallVector<StoreOp> extractTransposingStores(KernelAnalysis &analysis,
                                              size_t maxCount) {
  SmallVector<StoreOp> stores;
  erase_if(analysis.elementStores, [&](StoreOp op) {
    std::optional<Shape> strides =
        op.getIndexMap().getStrides({analysis.rows, analysis.columns});
    if (stores.size() == maxCount || !isFp8(op.getSource().getType()) ||
        !strides || strides->front() != 1 ||
        (strides->back() | analysis.columns |
         analysis.kernel.getAlignments()[op.getPointer()]) %
                kTransposeBlockSize !=
            0)
      return false;
    stores.push_back(op);
    return true;
  });
  return stores;
}

/// Transposes the 4 x 4 bytes whose rows are the words `rows`.
static std::array<Value *, 4> transposeWords(IRBuilder<> &b,
                                             ArrayRef<Value *> rows) {
  auto permute = [&](Value *low, Value *high, uint32_t selector) {
    return b.CreateIntrinsic(Intrinsic::nvvm_prmt,
                             {low, high, b.getInt32(selector)});
  };
  Value *topLeft = permute(rows[0], rows[1], 0x5140),
        *topRight = permute(rows[0], rows[1], 0x7362),
        *bottomLeft = permute(rows[2], rows[3], 0x5140),
        *bottomRight = permute(rows[2], rows[3], 0x7362);
  return {permute(topLeft, bottomLeft, 0x5410),
          permute(topLeft, bottomLeft, 0x7632),
          permute(topRight, bottomRight, 0x5410),
          permute(topRight, bottomRight, 0x7632)};
}

void storeTransposedBlock(const KernelAnalysis &analysis, IRBuilder<> &b,
                          KernelBodyEmitter &body, StoreOp op,
                          ArrayRef<Value *> rows, Value *firstRow,
                          Value *firstColumn) {
  auto *wordPair = FixedVectorType::get(b.getInt32Ty(), 2);
  SmallVector<Value *> columns(kTransposeBlockSize, PoisonValue::get(wordPair));
  for (uint64_t rowHalf : {0, 1})
    for (uint64_t columnHalf : {0, 1}) {
      auto words = map_to_vector(rows.slice(4 * rowHalf, 4), [&](Value *row) {
        return b.CreateExtractElement(b.CreateBitCast(row, wordPair),
                                      columnHalf);
      });
      for (auto [column, word] :
           zip(drop_begin(columns, 4 * columnHalf), transposeWords(b, words)))
        column = b.CreateInsertElement(column, word, rowHalf);
    }
  int64_t pitch = op.getIndexMap().getInnermostMode().stride,
          tailRowCount = analysis.rows % kTransposeBlockSize;
  Value *start = body.getAddress(
      op.getPointer(), b.getInt8Ty(),
      b.CreateNUWAdd(b.CreateNUWMul(firstColumn, body.getIndex(pitch)),
                     firstRow));
  Value *tailRow = body.getIndex(analysis.rows - tailRowCount);
  auto getAddress = [&](int64_t row, size_t column) {
    return b.CreateConstInBoundsGEP1_64(b.getInt8Ty(), start,
                                        column * pitch + row);
  };
  body.emitIf(b.CreateICmpULT(firstRow, tailRow), [&] {
    for (auto [index, column] : enumerate(columns))
      b.CreateAlignedStore(column, getAddress(0, index),
                           Align(kTransposeBlockSize));
  });
  if (tailRowCount > 0)
    body.emitIf(b.CreateICmpEQ(firstRow, tailRow), [&] {
      for (auto [index, column] : enumerate(columns)) {
        Value *bytes = b.CreateBitCast(column, b.getInt64Ty());
        for (int64_t row : seq(tailRowCount))
          b.CreateStore(
              b.CreateTrunc(b.CreateLShr(bytes, 8 * row), b.getInt8Ty()),
              getAddress(row, index));
      }
    });
}

// A warp covers 4 x 8 blocks, and a thread block 4 x 2 warps.
LaunchDimensions emitTransposingKernel(const KernelAnalysis &analysis,
                                       ArrayRef<StoreOp> transposingStores,
                                       Module &module) {
  constexpr int64_t kBlocksPerSide = 16, kBlocksPerWarpRow = 8,
                    kTileSize = kBlocksPerSide * kTransposeBlockSize;
  int64_t tilesPerRow = divideCeilSigned(analysis.columns, kTileSize);
  LaunchDimensions dimensions{tilesPerRow *
                                  divideCeilSigned(analysis.rows, kTileSize),
                              kBlocksPerSide * kBlocksPerSide};
  IRBuilder<> b(module.getContext());
  llvm::Function *function =
      createGpuFunction(analysis.kernel, module, b, dimensions.threadCount);
  KernelBodyEmitter body(
      analysis, b, /*onGpu=*/true,
      SmallVector<Value *>(make_pointer_range(function->args())),
      kTransposeBlockSize);
  auto readIndex = [&](Intrinsic::ID id) {
    return Index{b, b.CreateZExt(b.CreateIntrinsic(id, {}), body.indexType)};
  };
  Index thread = readIndex(Intrinsic::nvvm_read_ptx_sreg_tid_x);
  // Tiles are processed in reverse, like the rows of other kernels.
  Index tile = thread.getConstant(dimensions.blockCount - 1) -
               readIndex(Intrinsic::nvvm_read_ptx_sreg_ctaid_x);
  Index firstRow = tile / tilesPerRow * kTileSize + thread / kBlocksPerWarpRow %
                                                        kBlocksPerSide *
                                                        kTransposeBlockSize;
  Index firstColumn =
      tile % tilesPerRow * kTileSize +
      (thread / (kBlocksPerWarpRow * kBlocksPerSide) * kBlocksPerWarpRow +
       thread % kBlocksPerWarpRow) *
          kTransposeBlockSize;
  body.emitIf(
      b.CreateAnd(firstRow < analysis.rows, firstColumn < analysis.columns),
      [&] {
        // A store may alias any load, so all loads come first.
        SmallVector<VectorSlice, 0> slices(kTransposeBlockSize,
                                           {firstColumn, kTransposeBlockSize});
        SmallVector<SmallVector<Value *>> blocks(transposingStores.size());
        auto beginRow = [&](size_t index) {
          body.beginRow(body.createUMin(firstRow + static_cast<int64_t>(index),
                                        analysis.rows - 1));
        };
        for (auto [index, slice] : enumerate(slices)) {
          beginRow(index);
          body.emitStoredValues(slice);
          for (auto [op, block] : zip(to_vector(transposingStores), blocks))
            block.push_back(body.emitVector(op.getSource(), slice));
        }
        for (auto [index, slice] : enumerate(slices))
          body.emitIf(analysis.rows % kTransposeBlockSize == 0
                          ? b.getTrue()
                          : firstRow + static_cast<int64_t>(index) <
                                analysis.rows,
                      [&] {
                        beginRow(index);
                        body.storeElements(slice);
                      });
        for (auto [op, block] : zip(transposingStores, blocks))
          storeTransposedBlock(analysis, b, body, op, block, firstRow,
                               firstColumn);
      });
  body.storeMaxima();
  b.CreateRetVoid();
  return dimensions;
}

} // namespace meshwright
