// Emits the loops of a CPU kernel. A block, the unit of parallel work, is a
// group of rows, one row, or a tile of a row.

#include "passes/codegen/KernelBodyEmitter.h"
#include "passes/codegen/KernelEmitters.h"

using namespace llvm;
using namespace meshwright::exec;

namespace meshwright {
namespace {

constexpr unsigned kLaneCount = 16;
constexpr int64_t kTileSize = 4096, kMaxF32SumLength = 1024;
/// Block b of a scatter updates the table rows with `row % kScatterBlockCount
/// == b`, so it needs no atomics.
constexpr int64_t kScatterBlockCount = 8;

class HostKernelEmitter {
public:
  HostKernelEmitter(const KernelAnalysis &analysis, IRBuilder<> &builder,
                    KernelBodyEmitter &body)
      : analysis(analysis), b(builder), body(body),
        tailLaneCount(static_cast<unsigned>(analysis.columns % kLaneCount)),
        vectorizedColumnCount(analysis.columns - tailLaneCount),
        tileCount(analysis.isElementwise()
                      ? divideCeilSigned(analysis.columns, kTileSize)
                      : 1) {}

  int64_t getBlockCount() const {
    if (analysis.scatter)
      return kScatterBlockCount;
    return analysis.groupCount > 0 ? analysis.groupCount
                                   : analysis.rows * tileCount;
  }

  void emitBlock(Value *block) {
    if (analysis.scatter)
      return emitScatter(block);
    if (analysis.groupCount > 0)
      return emitGroup(block);
    body.beginRow(b.CreateUDiv(block, body.getIndex(tileCount)));
    if (tileCount > 1)
      tile = b.CreateURem(block, body.getIndex(tileCount));
    emitRow(nullptr);
  }

private:
  void forEachSlice(function_ref<void(VectorSlice &)> visit) {
    auto visitSlice = [&](Value *column, unsigned laneCount) {
      VectorSlice slice{column, laneCount};
      visit(slice);
    };
    Value *begin = tile ? b.CreateNUWMul(tile, body.getIndex(kTileSize))
                        : body.getIndex(0);
    Value *end =
        tile ? body.createUMin(b.CreateNUWAdd(begin, body.getIndex(kTileSize)),
                               vectorizedColumnCount)
             : body.getIndex(vectorizedColumnCount);
    body.emitLoop(begin, end, kLaneCount,
                  [&](Value *column) { visitSlice(column, kLaneCount); });
    if (tailLaneCount > 0)
      body.emitIf(tile ? b.CreateICmpEQ(tile, body.getIndex(tileCount - 1))
                       : b.getTrue(),
                  [&] {
                    visitSlice(body.getIndex(vectorizedColumnCount),
                               tailLaneCount);
                  });
  }

  /// Long rows, such as a vocabulary's logits, accumulate in f64, because a
  /// running f32 sum would lose the small terms.
  Type *getAccumulatorType(RowReduceOp op) const {
    bool needsF64 = op.getCombiner() == Combiner::Sum && op.getType().isF32() &&
                    analysis.columns > kMaxF32SumLength;
    return needsF64 ? b.getDoubleTy()
                    : body.scalarOps.getValueType(op.getType());
  }

  Value *castFloat(Value *x, Type *element) {
    return element->isFloatingPointTy()
               ? b.CreateFPCast(x, x->getType()->getWithNewType(element))
               : x;
  }

  void emitRowReductions(ArrayRef<RowReduceOp> phase) {
    SmallVector<std::pair<AllocaInst *, AllocaInst *>> accumulators;
    for (RowReduceOp op : phase)
      accumulators.emplace_back(
          body.createAccumulator(op.getCombiner(), getAccumulatorType(op),
                                 kLaneCount),
          body.createAccumulator(op.getCombiner(), getAccumulatorType(op),
                                 tailLaneCount));
    forEachSlice([&](VectorSlice &slice) {
      for (auto [index, accumulator] : enumerate(accumulators)) {
        RowReduceOp op = phase[index];
        body.accumulate(slice.laneCount == kLaneCount ? accumulator.first
                                                      : accumulator.second,
                        op.getCombiner(),
                        castFloat(body.emitVector(op.getSource(), slice),
                                  getAccumulatorType(op)));
      }
    });
    for (auto [index, accumulator] : enumerate(accumulators)) {
      RowReduceOp op = phase[index];
      Value *vectorResult = body.scalarOps.reduceLanes(
          op.getCombiner(), body.loadVariable(accumulator.first));
      Value *tailResult = body.scalarOps.reduceLanes(
          op.getCombiner(), body.loadVariable(accumulator.second));
      body.setRowReduction(
          op, castFloat(body.scalarOps.emitCombine(op.getCombiner(),
                                                   vectorResult, tailResult),
                        body.scalarOps.getValueType(op.getType())));
    }
  }

  /// Reduces `term` into `row` of the table in operand `pointer`.
  void accumulateIntoTable(unsigned pointer, Value *row,
                           const VectorSlice &slice, Combiner combiner,
                           Value *term) {
    Type *element = term->getType()->getScalarType();
    Value *address = body.getTableAddress(pointer, element, row, slice.column);
    Value *previous = b.CreateAlignedLoad(term->getType(), address, Align(4));
    b.CreateAlignedStore(body.scalarOps.emitCombine(combiner, previous, term),
                         address, Align(4));
  }

  void emitRow(Value *group) {
    for (auto [index, phase] : enumerate(analysis.phases)) {
      emitRowReductions(phase);
      body.emitRowInvariants(index + 1);
    }
    if (analysis.hasElementOutputs())
      forEachSlice([&](VectorSlice &slice) {
        body.emitStoredValues(slice);
        body.storeElements(slice);
        for (StoreColumnReductionOp op : analysis.columnReductions)
          accumulateIntoTable(op.getPointer(), group, slice, op.getCombiner(),
                              body.emitVector(op.getSource(), slice));
      });
    body.storeRowValues();
  }

  void emitGroup(Value *group) {
    forEachSlice([&](VectorSlice &slice) {
      for (StoreColumnReductionOp op : analysis.columnReductions) {
        Type *type = body.scalarOps.getValueType(op.getSource().getType());
        b.CreateAlignedStore(
            body.scalarOps.createSplat(
                ScalarOpEmitter::getIdentity(op.getCombiner(), type),
                slice.laneCount),
            body.getTableAddress(op.getPointer(), type, group, slice.column),
            Align(4));
      }
    });
    Value *length =
        body.getIndex(divideCeilSigned(analysis.rows, analysis.groupCount));
    Value *begin = b.CreateNUWMul(group, length);
    body.emitLoop(begin,
                  body.createUMin(b.CreateNUWAdd(begin, length), analysis.rows),
                  1, [&](Value *row) {
                    body.beginRow(row);
                    emitRow(group);
                  });
  }

  void emitScatter(Value *block) {
    ScatterAddOp op = analysis.scatter;
    body.emitLoop(body.getIndex(0), body.getIndex(analysis.rows), 1,
                  [&](Value *row) {
                    body.beginRow(row);
                    Value *tableRow = body.getRowValue(op.getRow());
                    Value *isValid = b.CreateICmpSGE(tableRow, b.getInt64(0));
                    Value *isOwned = b.CreateICmpEQ(
                        b.CreateAnd(tableRow, kScatterBlockCount - 1), block);
                    body.emitIf(b.CreateAnd(isValid, isOwned), [&] {
                      forEachSlice([&](VectorSlice &slice) {
                        accumulateIntoTable(
                            op.getPointer(), tableRow, slice,
                            op.getMaximum() ? Combiner::Max : Combiner::Sum,
                            body.emitVector(op.getSource(), slice));
                      });
                    });
                  });
  }

  const KernelAnalysis &analysis;
  IRBuilder<> &b;
  KernelBodyEmitter &body;
  unsigned tailLaneCount;
  int64_t vectorizedColumnCount, tileCount;
  Value *tile = nullptr;
};

} // namespace

LaunchDimensions emitHostKernel(KernelOp kernel, Module &module) {
  KernelAnalysis analysis(kernel);
  // With rows of `constantStrideLength` elements, the inner loop needs no
  // integer division.
  if (analysis.isElementwise() &&
      (analysis.constantStrideLength >= kLaneCount / 2 ||
       analysis.columns < kLaneCount))
    analysis.rows =
        std::exchange(analysis.columns, analysis.constantStrideLength) /
        analysis.constantStrideLength;

  IRBuilder<> b(module.getContext());
  auto *function = llvm::Function::Create(
      FunctionType::get(
          b.getVoidTy(),
          {b.getPtrTy(), b.getPtrTy(), b.getInt64Ty(), b.getInt64Ty()},
          /*isVarArg=*/false),
      GlobalValue::ExternalLinkage, kernel.getSymName(), module);
  function->setDoesNotThrow();
  function->addFnAttr("prefer-vector-width", "512");
  b.SetInsertPoint(BasicBlock::Create(b.getContext(), "", function));
  SmallVector<Value *> arguments;
  for (size_t index : seq(kernel.getAlignments().size())) {
    bool isScalar = index >= kernel.getOperandCount();
    Type *type = isScalar ? static_cast<Type *>(b.getInt64Ty()) : b.getPtrTy();
    arguments.push_back(b.CreateLoad(
        type, b.CreateConstGEP1_64(type, function->getArg(isScalar),
                                   isScalar ? index - kernel.getOperandCount()
                                            : index)));
  }
  KernelBodyEmitter body(analysis, b, /*onGpu=*/false, arguments, kLaneCount);
  HostKernelEmitter emitter(analysis, b, body);
  body.emitLoop(function->getArg(2), function->getArg(3), 1,
                [&](Value *block) { emitter.emitBlock(block); });
  body.storeMaxima();
  b.CreateRetVoid();
  return {emitter.getBlockCount(), 1};
}

} // namespace meshwright
