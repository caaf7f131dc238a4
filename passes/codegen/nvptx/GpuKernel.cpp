// Emits the loops of a GPU kernel. A thread group of `threadsPerRow` threads
// processes one row, or one column tile of a row. A block has `rowsPerBlock`
// thread groups, and rows are distributed cyclically over the blocks.

#include "passes/codegen/KernelBodyEmitter.h"
#include "passes/codegen/KernelEmitters.h"
#include "passes/codegen/nvptx/LaunchConfig.h"
#include "passes/codegen/nvptx/TransposingStores.h"

#include "llvm/IR/IntrinsicsNVPTX.h"
#include "llvm/IR/Module.h"

using namespace llvm;
using namespace meshwright::exec;

namespace meshwright {
namespace {

/// Out-of-range threads clamp their row and column to the last valid index, and
/// discard their results. All threads therefore reach every shuffle and
/// barrier.
class GpuKernelEmitter {
public:
  GpuKernelEmitter(const KernelAnalysis &analysis, const LaunchConfig &config,
                   IRBuilder<> &builder, KernelBodyEmitter &body)
      : analysis(analysis), config(config), b(builder), body(body) {}

  void emitKernel() {
    thread = readSpecialRegister(Intrinsic::nvvm_read_ptx_sreg_tid_x);
    // Rows are processed in reverse: the preceding GEMM leaves its last rows in
    // L2, and the following GEMM reads the first rows first.
    Value *block = b.CreateNUWSub(
        body.getIndex(config.groupCount * config.tileCount - 1),
        readSpecialRegister(Intrinsic::nvvm_read_ptx_sreg_ctaid_x));
    threadInRow = b.CreateURem(thread, body.getIndex(config.threadsPerRow));
    rowInBlock = b.CreateUDiv(thread, body.getIndex(config.threadsPerRow));
    tileStart =
        createScale(b.CreateURem(block, body.getIndex(config.tileCount)),
                    config.threadsPerRow * config.laneCount);
    group = b.CreateUDiv(block, body.getIndex(config.tileCount));
    if (analysis.groupCount > 0)
      for (int64_t vectorIndex = 0; vectorIndex < config.vectorsPerThread;
           ++vectorIndex)
        for (StoreColumnReductionOp op : analysis.columnReductions)
          columnAccumulators.push_back(body.createAccumulator(
              op.getCombiner(), op.getSource(), config.laneCount));

    body.emitLoop(body.getIndex(0), body.getIndex(config.rowsPerThreadGroup), 1,
                  [&](Value *iteration) {
                    Value *row = config.partitionsTableRows
                                     ? iteration
                                     : getRowIndex(iteration);
                    isRowValid = b.getTrue();
                    if (!config.partitionsTableRows &&
                        config.rowsPerThreadGroup * config.groupCount *
                                config.rowsPerBlock !=
                            analysis.rows) {
                      isRowValid = isLessThan(row, analysis.rows);
                      row = body.createUMin(row, analysis.rows - 1);
                    }
                    parity = b.CreateAnd(iteration, 1);
                    body.beginRow(row);
                    analysis.scatter ? emitScatter() : emitRow();
                  });
    storeColumnReductions();
    body.storeMaxima();
  }

private:
  struct GuardedSlice {
    VectorSlice slice;
    Value *isColumnValid;
  };

  Value *readSpecialRegister(Intrinsic::ID id) {
    return b.CreateZExt(b.CreateIntrinsic(id, {}), body.indexType);
  }
  Value *createScale(Value *x, int64_t factor) {
    return b.CreateNUWMul(x, body.getIndex(factor));
  }
  Value *isLessThan(Value *x, int64_t bound) {
    return b.CreateICmpULT(x, body.getIndex(bound));
  }
  Value *createConjunction(Value *x, Value *y) {
    return x == b.getTrue() ? y : y == b.getTrue() ? x : b.CreateAnd(x, y);
  }
  Value *selectOrIdentity(Value *isValid, Combiner combiner, Value *term) {
    return isValid == b.getTrue()
               ? term
               : b.CreateSelect(
                     isValid, term,
                     ScalarOpEmitter::getIdentity(combiner, term->getType()));
  }

  /// Iterations, like blocks, process the rows in reverse.
  Value *getRowIndex(Value *iteration) {
    Value *reversedIteration =
        b.CreateNUWSub(body.getIndex(config.rowsPerThreadGroup - 1), iteration);
    return b.CreateNUWAdd(
        createScale(
            b.CreateNUWAdd(createScale(reversedIteration, config.groupCount),
                           group),
            config.rowsPerBlock),
        rowInBlock);
  }

  GuardedSlice getSlice(Value *vectorIndex) {
    Value *vector = b.CreateNUWAdd(
        createScale(vectorIndex, config.threadsPerRow), threadInRow);
    Value *column =
        b.CreateNUWAdd(tileStart, createScale(vector, config.laneCount));
    auto *constantIndex = dyn_cast<ConstantInt>(vectorIndex);
    int64_t vectorLimit = constantIndex && config.tileCount == 1
                              ? constantIndex->getSExtValue() + 1
                              : config.tileCount * config.vectorsPerThread;
    if (vectorLimit * config.threadsPerRow * config.laneCount <=
        getVectorizedColumnCount())
      return {{column, config.laneCount}, b.getTrue()};
    Value *isColumnValid = isLessThan(column, getVectorizedColumnCount());
    return {
        {body.createUMin(column, getVectorizedColumnCount() - config.laneCount),
         config.laneCount},
        isColumnValid};
  }

  int64_t getVectorizedColumnCount() const {
    return analysis.columns / config.laneCount * config.laneCount;
  }

  void forEachSlice(function_ref<void(GuardedSlice &, size_t)> visit) {
    for (auto [index, guarded] : enumerate(registerSlices))
      visit(guarded, index);
    int64_t unrollFactor =
        std::exchange(isRowCached, true) ? 1 : config.unrollFactor;
    if (registerSlices.empty())
      body.emitLoop(body.getIndex(0), body.getIndex(config.vectorsPerThread),
                    unrollFactor, [&](Value *first) {
                      for (int64_t index : seq(unrollFactor)) {
                        GuardedSlice guarded = getSlice(
                            b.CreateNUWAdd(first, body.getIndex(index)));
                        visit(guarded, 0);
                      }
                    });
    if (getVectorizedColumnCount() == analysis.columns)
      return;
    Value *column =
        b.CreateNUWAdd(threadInRow, body.getIndex(getVectorizedColumnCount()));
    Value *isColumnValid = isLessThan(column, analysis.columns);
    GuardedSlice remainder{{body.createUMin(column, analysis.columns - 1), 1},
                           isColumnValid};
    visit(remainder, 0);
  }

  void emitRow() {
    body.isStreaming = config.isSmallUpdate;
    if (config.keepsRowInRegisters)
      for (int64_t vectorIndex = 0; vectorIndex < config.vectorsPerThread;
           ++vectorIndex)
        body.emitLoads(
            registerSlices.emplace_back(getSlice(body.getIndex(vectorIndex)))
                .slice);

    for (auto [index, phase] : enumerate(analysis.phases)) {
      emitRowReductions(phase);
      body.emitRowInvariants(index + 1);
    }
    body.isStreaming |= config.unrollFactor > 1;
    if (analysis.hasElementOutputs())
      forEachSlice([&](GuardedSlice &guarded, size_t index) {
        body.emitStoredValues(guarded.slice);
        for (auto [reductionIndex, reduction] :
             enumerate(analysis.columnReductions)) {
          StoreColumnReductionOp op = reduction;
          body.accumulate(
              columnAccumulators[index * analysis.columnReductions.size() +
                                 reductionIndex],
              op.getCombiner(),
              selectOrIdentity(isRowValid, op.getCombiner(),
                               body.emitVector(op.getSource(), guarded.slice)));
        }
        body.emitIf(createConjunction(isRowValid, guarded.isColumnValid),
                    [&] { body.storeElements(guarded.slice); });
      });
    if (!analysis.rowStores.empty())
      body.emitIf(createConjunction(isRowValid, b.CreateIsNull(threadInRow)),
                  [&] { body.storeRowValues(); });
  }

  //===--------------------------------------------------------------------===//
  // Row reductions
  //===--------------------------------------------------------------------===//

  Value *shuffleXor(Value *x, int64_t distance) {
    auto shuffleWord = [&](Value *word) {
      return b.CreateIntrinsic(Intrinsic::nvvm_shfl_sync_bfly_i32,
                               {b.getInt32(UINT32_MAX), word,
                                b.getInt32(distance),
                                b.getInt32(kWarpSize - 1)});
    };
    if (!x->getType()->isIntegerTy(64))
      return b.CreateBitCast(shuffleWord(b.CreateBitCast(x, b.getInt32Ty())),
                             x->getType());
    Value *words = b.CreateBitCast(x, FixedVectorType::get(b.getInt32Ty(), 2));
    for (uint64_t half : {0, 1})
      words = b.CreateInsertElement(
          words, shuffleWord(b.CreateExtractElement(words, half)), half);
    return b.CreateBitCast(words, x->getType());
  }

  Value *reduceInWarp(Combiner combiner, Value *x) {
    for (int64_t distance = std::min(config.threadsPerRow, kWarpSize) / 2;
         distance > 0; distance /= 2)
      x = body.scalarOps.emitCombine(combiner, x, shuffleXor(x, distance));
    return x;
  }

  Value *createSharedArray(Type *type, int64_t size) {
    auto *array = ArrayType::get(type, size);
    auto *variable = new GlobalVariable(
        *b.GetInsertBlock()->getModule(), array, /*isConstant=*/false,
        GlobalValue::InternalLinkage, PoisonValue::get(array), "shared",
        nullptr, GlobalValue::NotThreadLocal, kSharedAddressSpace);
    variable->setAlignment(Align(64));
    return variable;
  }

  void emitRowReductions(ArrayRef<RowReduceOp> phase) {
    SmallVector<RowReduceOp> ops(phase);
    SmallVector<AllocaInst *> accumulators;
    for (RowReduceOp op : ops)
      accumulators.push_back(body.createAccumulator(op.getCombiner(), op, 1));
    forEachSlice([&](GuardedSlice &guarded, size_t) {
      for (auto [op, accumulator] : zip(ops, accumulators)) {
        Value *term = body.scalarOps.reduceLanes(
            op.getCombiner(), body.emitVector(op.getSource(), guarded.slice));
        body.accumulate(
            accumulator, op.getCombiner(),
            selectOrIdentity(guarded.isColumnValid, op.getCombiner(), term));
      }
    });
    SmallVector<Value *> results;
    for (auto [op, accumulator] : zip(ops, accumulators))
      results.push_back(
          reduceInWarp(op.getCombiner(), body.loadVariable(accumulator)));
    if (config.threadsPerRow > kWarpSize)
      reduceAcrossWarps(ops, results);
    for (auto [op, result] : zip(ops, results))
      body.setRowReduction(op, result);
  }

  /// Reduces across the warps of a thread group. The shared memory slots are
  /// double-buffered by iteration, so one barrier is enough.
  void reduceAcrossWarps(MutableArrayRef<RowReduceOp> ops,
                         MutableArrayRef<Value *> results) {
    constexpr int64_t kMaxSerialWarpCount = 4;
    int64_t warpCount = config.threadsPerRow / kWarpSize;
    Value *first = createScale(
        b.CreateNUWAdd(createScale(parity, config.rowsPerBlock), rowInBlock),
        warpCount);
    Value *warp = b.CreateUDiv(threadInRow, body.getIndex(kWarpSize));
    Value *lane = b.CreateURem(threadInRow, body.getIndex(kWarpSize));
    SmallVector<Value *> slots;
    for (Value *result : results)
      slots.push_back(
          b.CreateGEP(result->getType(),
                      createSharedArray(result->getType(),
                                        2 * config.rowsPerBlock * warpCount),
                      first));
    body.emitIf(b.CreateIsNull(lane), [&] {
      for (auto [result, slot] : zip(results, slots))
        b.CreateStore(result, b.CreateGEP(result->getType(), slot, warp));
    });
    // Barrier 0 is reserved for the entire block.
    Value *barrier =
        config.rowsPerBlock > 1
            ? b.CreateAdd(b.CreateTrunc(rowInBlock, b.getInt32Ty()),
                          b.getInt32(1))
            : b.getInt32(0);
    b.CreateIntrinsic(Intrinsic::nvvm_barrier_cta_sync_aligned_count,
                      {barrier, b.getInt32(config.threadsPerRow)});
    for (auto [op, result, slot] : zip(ops, results, slots)) {
      Type *type = result->getType();
      auto loadPartial = [&](Value *index) {
        return b.CreateLoad(type, b.CreateGEP(type, slot, index));
      };
      if (warpCount > kMaxSerialWarpCount) {
        Value *partial = loadPartial(body.createUMin(lane, warpCount - 1));
        result = reduceInWarp(op.getCombiner(),
                              selectOrIdentity(isLessThan(lane, warpCount),
                                               op.getCombiner(), partial));
        continue;
      }
      result = loadPartial(body.getIndex(0));
      for (int64_t other = 1; other < warpCount; ++other)
        result = body.scalarOps.emitCombine(op.getCombiner(), result,
                                            loadPartial(body.getIndex(other)));
    }
  }

  //===--------------------------------------------------------------------===//
  // Column reductions and scatters
  //===--------------------------------------------------------------------===//

  void storeColumnReductions() {
    for (auto [index, variable] : enumerate(columnAccumulators)) {
      StoreColumnReductionOp op =
          analysis.columnReductions[index % analysis.columnReductions.size()];
      auto vectorIndex =
          static_cast<int64_t>(index / analysis.columnReductions.size());
      Value *result = body.loadVariable(variable);
      Type *type = result->getType()->getScalarType();
      if (config.rowsPerBlock > 1) {
        reduceAcrossRows(op, result, vectorIndex);
        continue;
      }
      GuardedSlice guarded = getSlice(body.getIndex(vectorIndex));
      body.emitIf(guarded.isColumnValid, [&] {
        b.CreateAlignedStore(result,
                             body.getTableAddress(op.getPointer(), type, group,
                                                  guarded.slice.column),
                             Align(4));
      });
    }
  }

  void reduceAcrossRows(StoreColumnReductionOp op, Value *result,
                        int64_t vectorIndex) {
    int64_t width = config.threadsPerRow * config.laneCount;
    Type *type = result->getType()->getScalarType();
    if (!stagingBuffer)
      stagingBuffer =
          createSharedArray(b.getInt64Ty(), config.rowsPerBlock * width);
    auto emitBlockBarrier = [&] {
      b.CreateIntrinsic(Intrinsic::nvvm_barrier_cta_sync_aligned_all,
                        {b.getInt32(0)});
    };
    emitBlockBarrier();
    b.CreateStore(result,
                  b.CreateGEP(result->getType(), stagingBuffer, thread));
    emitBlockBarrier();
    body.emitLoop(
        thread, body.getIndex(width),
        config.threadsPerRow * config.rowsPerBlock, [&](Value *columnInTile) {
          AllocaInst *accumulator =
              body.createAccumulator(op.getCombiner(), op.getSource(), 1);
          body.emitLoop(
              columnInTile, body.getIndex(config.rowsPerBlock * width), width,
              [&](Value *slot) {
                body.accumulate(
                    accumulator, op.getCombiner(),
                    b.CreateLoad(type, b.CreateGEP(type, stagingBuffer, slot)));
              });
          Value *column = b.CreateNUWAdd(
              b.CreateNUWAdd(tileStart, body.getIndex(vectorIndex * width)),
              columnInTile);
          body.emitIf(isLessThan(column, analysis.columns), [&] {
            Value *address =
                body.getTableAddress(op.getPointer(), type, group, column);
            b.CreateStore(body.loadVariable(accumulator), address);
          });
        });
  }

  void emitScatter() {
    ScatterAddOp op = analysis.scatter;
    Value *tableRow = body.getRowValue(op.getRow());
    GuardedSlice guarded = getSlice(body.getIndex(0));
    Value *isActive =
        createConjunction(b.CreateICmpSGE(tableRow, b.getInt64(0)),
                          createConjunction(isRowValid, guarded.isColumnValid));
    if (config.partitionsTableRows) {
      Value *owner =
          b.CreateTrunc(b.CreateURem(tableRow, b.getInt64(config.groupCount)),
                        body.indexType);
      isActive = createConjunction(isActive, b.CreateICmpEQ(owner, group));
    }
    body.emitIf(isActive, [&] {
      Value *term = body.emitVector(op.getSource(), guarded.slice);
      Type *type = term->getType();
      Value *start = body.getTableAddress(op.getPointer(), type, tableRow,
                                          guarded.slice.column);
      AtomicRMWInst::BinOp atomic = op.getMaximum()     ? AtomicRMWInst::Max
                                    : type->isFloatTy() ? AtomicRMWInst::FAdd
                                                        : AtomicRMWInst::Add;
      if (config.partitionsTableRows)
        b.CreateStore(body.scalarOps.emitCombine(
                          op.getMaximum() ? Combiner::Max : Combiner::Sum,
                          b.CreateLoad(type, start), term),
                      start);
      else
        b.CreateAtomicRMW(atomic, start, term,
                          Align(type->getPrimitiveSizeInBits() / 8),
                          AtomicOrdering::Monotonic,
                          b.getContext().getOrInsertSyncScopeID("device"));
    });
  }

  const KernelAnalysis &analysis;
  const LaunchConfig &config;
  IRBuilder<> &b;
  KernelBodyEmitter &body;
  Value *thread = nullptr, *threadInRow = nullptr, *rowInBlock = nullptr,
        *group = nullptr;
  Value *tileStart = nullptr, *isRowValid = nullptr, *parity = nullptr,
        *stagingBuffer = nullptr;
  SmallVector<GuardedSlice, 1> registerSlices;
  bool isRowCached = false;
  /// Indexed by `vectorIndex * columnReductions.size() + reductionIndex`.
  SmallVector<AllocaInst *> columnAccumulators;
};

} // namespace

LaunchDimensions emitGpuKernel(KernelOp kernel, Module &module,
                               bool deterministic) {
  KernelAnalysis analysis(kernel);
  if (analysis.isElementwise())
    if (auto stores = extractTransposingStores(analysis); !stores.empty())
      return emitTransposingKernel(analysis, stores, module);
  LaunchConfig config = chooseLaunchConfig(analysis, deterministic);
  LaunchDimensions dimensions{config.groupCount * config.tileCount,
                              config.threadsPerRow * config.rowsPerBlock};

  IRBuilder<> b(module.getContext());
  llvm::Function *function =
      createGpuFunction(kernel, module, b, dimensions.threadCount);
  if (config.unrollFactor > 1)
    function->addFnAttr("nvvm.minctasm", "2");
  KernelBodyEmitter body(
      analysis, b, /*onGpu=*/true,
      SmallVector<Value *>(make_pointer_range(function->args())),
      config.laneCount);
  GpuKernelEmitter(analysis, config, b, body).emitKernel();
  b.CreateRetVoid();
  return dimensions;
}

} // namespace meshwright
