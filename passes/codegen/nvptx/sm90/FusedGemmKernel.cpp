// Emits a GEMM for Hopper whose epilogue is the body of an `exec.kernel`.
// Tiling.h describes the roles of the warpgroups.

#include "passes/codegen/KernelEmitters.h"
#include "passes/codegen/nvptx/TransposingStores.h"
#include "passes/codegen/nvptx/sm90/GemmMainloop.h"

#include "llvm/IR/Module.h"

using namespace llvm;
using namespace meshwright::exec;

namespace meshwright {
namespace sm90 {
namespace {

constexpr unsigned kLaneCount = 8;
/// A half-precision result has room for two FP8 values.
constexpr int64_t kStagedStoresPerPart = 2;

/// Emits the epilogue of one warpgroup tile. Each warp covers a quarter of the
/// columns, and `rowsPerStep` rows in each step. The values of
/// `transposingStores` wait in the shared memory of the results that the thread
/// has consumed.
class EpilogueEmitter {
public:
  EpilogueEmitter(const KernelAnalysis &analysis,
                  ArrayRef<StoreOp> transposingStores, Tiling &tiling,
                  const Tile &tile, Index warpgroupTile)
      : analysis(analysis), transposingStores(transposingStores),
        tiling(tiling), b(tiling.b), body(tiling.body), tile(tile),
        warpgroupTile(warpgroupTile),
        threadsPerRow(tiling.tileColumns / (kWarpgroupSize / kWarpSize) /
                      kLaneCount),
        rowsPerStep(kWarpSize / threadsPerRow),
        stepCount(kBoxSize / rowsPerStep),
        firstRow(tile.row + warpgroupTile * kBoxSize),
        threadRow(tiling.lane / threadsPerRow),
        threadColumn(
            (tiling.thread % kWarpgroupSize / kWarpSize * threadsPerRow +
             tiling.lane % threadsPerRow) *
            kLaneCount),
        isColumnValid(isInBounds(tile.column + threadColumn, analysis.columns,
                                 tiling.tileColumns)),
        column(body.createUMin(tile.column + threadColumn,
                               analysis.columns - kLaneCount)) {}

  void emitEpilogue() {
    // Streaming accesses leave L2 to A and B.
    body.isStreaming = true;
    VectorSlice rowInvariantSlice = classifyLoads();
    for (StoreColumnReductionOp op : analysis.columnReductions)
      accumulators.push_back(
          body.createAccumulator(op.getCombiner(), op.getSource(), kLaneCount));
    // There are too few warps to hide memory latency, so each prefetches its
    // entire tile to L2, and loads one or two steps ahead.
    int64_t lookahead = perElementLoads.size() > 1 ? 1 : 2;
    SmallVector<SmallVector<AllocaInst *>> loadBuffers(lookahead);
    for (auto [step, variables] : enumerate(loadBuffers)) {
      for (LoadOp load : perElementLoads)
        variables.push_back(
            body.createAccumulator(Combiner::Sum, load, kLaneCount));
      loadAhead(threadRow.getConstant(static_cast<int64_t>(step)), variables);
    }
    tiling.emitLoop(stepCount - lookahead, [&](Index step) {
      body.emitPrefetch(getRowIndex(step + lookahead), {column, kLaneCount},
                        perElementLoads);
    });
    tiling.waitForTileFull(warpgroupTile);
    tiling.emitLoop(stepCount / lookahead, [&](Index iteration) {
      for (auto [index, variables] : enumerate(loadBuffers)) {
        Index step = iteration * lookahead + static_cast<int64_t>(index);
        VectorSlice slice = rowInvariantSlice;
        for (auto [load, variable] : zip(perElementLoads, variables))
          slice.values[load] = body.loadVariable(variable);
        if (!perElementLoads.empty())
          body.emitIf(step + lookahead < stepCount,
                      [&] { loadAhead(step + lookahead, variables); });
        emitStep(step, slice);
      }
    });
    if (!transposingStores.empty())
      body.emitIf(isColumnValid, [&] { storeTransposedBlocks(); });
    tiling.signalTileEmpty(tile, warpgroupTile);
    for (auto [op, accumulator] : zip(analysis.columnReductions, accumulators))
      storeColumnReduction(op, body.loadVariable(accumulator));
  }

private:
  /// Collects `perElementLoads`, and emits the loads that are equal in all
  /// rows.
  VectorSlice classifyLoads() {
    VectorSlice rowInvariantSlice{column, kLaneCount};
    body.beginRow(getRowIndex(threadRow.getConstant(0)));
    KernelOp kernel = analysis.kernel;
    for (auto load : kernel.getOps<LoadOp>()) {
      auto rowAndColumnMaps = load.getIndexMap().splitAt(analysis.columns);
      if (rowAndColumnMaps && rowAndColumnMaps->first.getSpan() == 1)
        body.emitVector(load, rowInvariantSlice);
      else if (getPartIndex(load) == tiling.partCount &&
               !(rowAndColumnMaps && rowAndColumnMaps->second.getSpan() == 1))
        perElementLoads.push_back(load);
    }
    return rowInvariantSlice;
  }

  /// Returns the part of the GEMM result that `load` reads, or `partCount` if
  /// it reads another operand.
  int64_t getPartIndex(LoadOp load) const {
    ArrayRef<int32_t> pointers = tiling.gemm.getParts();
    return find(pointers, static_cast<int32_t>(load.getPointer())) -
           pointers.begin();
  }

  Value *isInBounds(Index x, int64_t extent, int64_t tileExtent) const {
    return extent % tileExtent == 0 ? b.getTrue() : x < extent;
  }
  Index getRowInTile(Index step) const {
    if (transposingStores.empty())
      return step * rowsPerStep + threadRow;
    return (step / kTransposeBlockSize * rowsPerStep + threadRow) *
               kTransposeBlockSize +
           step % kTransposeBlockSize;
  }
  Index getResultAddress(Index rowInTile, int64_t part) const {
    return tiling.getResultAddress(warpgroupTile) + rowInTile * kResultPitch +
           (threadColumn + part * tiling.tileColumns) * 2;
  }
  Index getStagingAddress(Index rowInTile, size_t storeIndex) const {
    auto [part, half] =
        std::div(static_cast<int64_t>(storeIndex), kStagedStoresPerPart);
    return getResultAddress(rowInTile, part) + half * kLaneCount;
  }
  /// Out-of-range threads are clamped to the last row, and store nothing.
  Value *getRowIndex(Index step) const {
    return body.createUMin(firstRow + getRowInTile(step), analysis.rows - 1);
  }

  void loadAhead(Index step, ArrayRef<AllocaInst *> variables) {
    VectorSlice slice{column, kLaneCount};
    body.beginRow(getRowIndex(step));
    for (auto [load, variable] : zip(perElementLoads, variables))
      b.CreateStore(body.emitVector(load, slice), variable);
  }

  void emitStep(Index step, VectorSlice &slice) {
    Value *row = getRowIndex(step);
    Value *isRowValid =
        isInBounds(firstRow + getRowInTile(step), analysis.rows,
                   kClusterSize * kMmaWarpgroupCount * kBoxSize);
    body.beginRow(row);
    SmallVector<Value *> results;
    for (int64_t part : seq(tiling.partCount))
      results.push_back(tiling.instructions.loadShared(
          FixedVectorType::get(b.getInt16Ty(), kLaneCount),
          getResultAddress(getRowInTile(step), part)));
    KernelOp kernel = analysis.kernel;
    for (auto load : kernel.getOps<LoadOp>())
      if (int64_t part = getPartIndex(load); part < tiling.partCount)
        slice.values[load] = results[part];
    body.emitStoredValues(slice);
    for (auto [index, op] : enumerate(transposingStores))
      tiling.instructions.storeShared(
          body.emitVector(op.getSource(), slice),
          getStagingAddress(getRowInTile(step), index));
    for (auto [reduction, accumulator] :
         zip(analysis.columnReductions, accumulators)) {
      StoreColumnReductionOp op = reduction;
      Value *term = body.emitVector(op.getSource(), slice);
      body.accumulate(accumulator, op.getCombiner(),
                      b.CreateSelect(isRowValid, term,
                                     ScalarOpEmitter::getIdentity(
                                         op.getCombiner(), term->getType())));
    }
    body.emitIf(b.CreateAnd(isRowValid, isColumnValid), [&] {
      body.storeElements(slice);
      if (tiling.gemm.getStoresOutput())
        for (auto [pointer, result] :
             zip(tiling.gemm.getParts().asArrayRef(), results))
          body.applyCacheHint(b.CreateAlignedStore(
              result,
              body.getAddress(pointer, b.getInt16Ty(),
                              tiling.toIndex(row) * tiling.gemm.getN() +
                                  tiling.toIndex(column)),
              Align(sizeof(uint16_t) * kLaneCount)));
    });
  }

  void storeTransposedBlocks() {
    tiling.emitLoop(stepCount / kTransposeBlockSize, [&](Index block) {
      Index rowInTile = getRowInTile(block * kTransposeBlockSize);
      for (auto [index, op] : enumerate(transposingStores)) {
        auto rows = map_to_vector(seq(kTransposeBlockSize), [&](int64_t row) {
          return tiling.instructions.loadShared(
              FixedVectorType::get(b.getInt32Ty(), 2),
              getStagingAddress(rowInTile + row, index));
        });
        storeTransposedBlock(analysis, b, body, op, rows, firstRow + rowInTile,
                             column);
      }
    });
  }

  /// A warpgroup tile is one row group of the column reduction. It also fills
  /// its share of the unused groups with the identity.
  void storeColumnReduction(StoreColumnReductionOp op, Value *accumulator) {
    for (int64_t distance = threadsPerRow; distance < kWarpSize;
         distance *= 2) {
      Value *other = accumulator;
      for (unsigned lane : seq(kLaneCount)) {
        Value *element = b.CreateExtractElement(accumulator, lane);
        other = b.CreateInsertElement(
            other, tiling.instructions.shuffleXor(element, distance), lane);
      }
      accumulator =
          body.scalarOps.emitCombine(op.getCombiner(), accumulator, other);
    }
    int32_t alignment =
        KernelOp(analysis.kernel).getAlignments()[op.getPointer()];
    Index tileGroup = firstRow / kBoxSize;
    auto storeGroup = [&](Value *group) {
      Value *identityValue = ScalarOpEmitter::getIdentity(
          op.getCombiner(), accumulator->getType());
      b.CreateAlignedStore(
          b.CreateSelect(b.CreateICmpEQ(group, tileGroup), accumulator,
                         identityValue),
          body.getTableAddress(op.getPointer(), b.getFloatTy(), group, column),
          Align(sizeof(float) * alignment));
    };
    int64_t usedGroupCount = divideCeilSigned(analysis.rows, kBoxSize);
    body.emitIf(b.CreateAnd(tileGroup < usedGroupCount, isColumnValid), [&] {
      body.emitLoop(tileGroup + threadRow * usedGroupCount,
                    body.getIndex(analysis.groupCount),
                    rowsPerStep * usedGroupCount, storeGroup);
    });
  }

  const KernelAnalysis &analysis;
  SmallVector<StoreOp> transposingStores;
  Tiling &tiling;
  IRBuilder<> &b;
  KernelBodyEmitter &body;
  const Tile &tile;
  Index warpgroupTile;
  const int64_t threadsPerRow, rowsPerStep, stepCount;
  Index firstRow, threadRow, threadColumn;
  Value *isColumnValid, *column;
  /// The loads that differ in every element, and so are likely to miss the
  /// cache.
  SmallVector<LoadOp> perElementLoads;
  SmallVector<AllocaInst *> accumulators;
};

Argument *markAsTensorMap(Argument *argument) {
  LLVMContext &context = argument->getContext();
  AttrBuilder attributes(context);
  attributes.addByValAttr(ArrayType::get(Type::getInt8Ty(context), 128))
      .addAlignmentAttr(128)
      .addAttribute("nvvm.grid_constant");
  argument->addAttrs(attributes);
  return argument;
}

mlir::Type inferResultType(KernelOp kernel) {
  auto readsResult = [&](LoadOp load) {
    return is_contained(kernel.getFusedGemmAttr().getParts().asArrayRef(),
                        static_cast<int32_t>(load.getPointer()));
  };
  return (*find_if(kernel.getOps<LoadOp>(), readsResult)).getType();
}

} // namespace
} // namespace sm90

std::array<int32_t, 3> emitFusedGemmKernel(KernelOp kernel, Module &module) {
  using namespace sm90;
  constexpr int64_t kThreadCount =
      (2 * kMmaWarpgroupCount + 1) * kWarpgroupSize;
  FusedGemmAttr gemm = kernel.getFusedGemmAttr();
  KernelAnalysis analysis(kernel, gemm.getN() / gemm.getParts().size());
  SmallVector<StoreOp> transposingStores = extractTransposingStores(
      analysis, kStagedStoresPerPart * gemm.getParts().size());
  IRBuilder<> b(module.getContext());
  llvm::Function *function = createGpuFunction(kernel, module, b, kThreadCount,
                                               /*extraPointerCount=*/2);
  function->addFnAttr("nvvm.cluster_dim", std::to_string(kClusterSize));
  function->addFnAttr("nvvm.minctasm", "1");
  SmallVector<Value *> arguments(make_pointer_range(function->args()));
  Value *bMap = markAsTensorMap(cast<Argument>(arguments.pop_back_val()));
  Value *aMap = markAsTensorMap(cast<Argument>(arguments.pop_back_val()));
  KernelBodyEmitter body(analysis, b, /*onGpu=*/true, arguments, kLaneCount);
  Tiling tiling(gemm, b, body);
  GemmMainloop mainloop(tiling, inferResultType(kernel), aMap, bMap);

  mainloop.initializeBarriers();
  // A warpgroup takes the first role whose `endWarpgroup` exceeds its index.
  auto emitRole = [&](int64_t endWarpgroup, int64_t registerCount,
                      bool increases, auto emitBody) {
    body.emitIf(tiling.warpgroup < endWarpgroup, [&] {
      tiling.instructions.setMaxRegisters(registerCount, increases);
      emitBody();
      // A block must not exit while the other can still access its mbarriers.
      tiling.instructions.emitClusterSync();
      b.CreateRetVoid();
      b.SetInsertPoint(BasicBlock::Create(b.getContext(), "", function));
    });
  };
  // Each warpgroup starts with 96 registers per thread.
  emitRole(kMmaWarpgroupCount, 160, /*increases=*/true,
           [&] { mainloop.emitConsumer(tiling.warpgroup); });
  emitRole(2 * kMmaWarpgroupCount, 64, /*increases=*/false, [&] {
    tiling.forEachTile([&](const Tile &tile) {
      EpilogueEmitter(analysis, transposingStores, tiling, tile,
                      tiling.warpgroup - kMmaWarpgroupCount)
          .emitEpilogue();
    });
    body.storeMaxima();
  });
  emitRole(2 * kMmaWarpgroupCount + 1, 32, /*increases=*/false, [&] {
    body.emitIf(b.CreateIsNull(tiling.warp % (kWarpgroupSize / kWarpSize)),
                [&] {
                  body.emitIf(tiling.instructions.electLane(),
                              [&] { mainloop.emitProducer(); });
                });
  });
  b.CreateRetVoid();
  return {static_cast<int32_t>(
              std::min<int64_t>(tiling.getClusterTileCount(), INT32_MAX)),
          kThreadCount, kSharedBytes};
}

} // namespace meshwright
