#include "passes/codegen/KernelBodyEmitter.h"

#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/IntrinsicsNVPTX.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace llvm;
using namespace meshwright::exec;

namespace meshwright {

KernelBodyEmitter::KernelBodyEmitter(const KernelAnalysis &analysis,
                                     IRBuilder<> &builder, bool onGpu,
                                     SmallVector<Value *> arguments,
                                     unsigned vectorWidth)
    : scalarOps(builder, onGpu),
      indexType(
          builder.getIntNTy(onGpu && !analysis.needs64BitIndices ? 32 : 64)),
      analysis(analysis), b(builder), arguments(std::move(arguments)),
      vectorWidth(vectorWidth), onGpu(onGpu) {
  KernelOp kernel = analysis.kernel;
  alignments = kernel.getAlignments();
  firstScalarIndex = kernel.getOperandCount();
  for (mlir::Operation &op : kernel.getRegion().front())
    if (op.getNumResults() > 0 && isRowInvariant(&op))
      rowInvariantValues.insert(op.getResult(0));
  for (AtomicMaxOp op : analysis.atomicMaxima) {
    Value *initialBits =
        b.CreateLoad(b.getInt32Ty(), this->arguments[op.getPointer()]);
    AllocaInst *maximum = createAccumulator(Combiner::Sum, b.getFloatTy(), 1);
    maxima.emplace_back(initialBits, maximum);
  }
}

bool KernelBodyEmitter::isRowInvariant(mlir::Operation *op) const {
  if (const StridedIndexMap *access = findAccess(*op)) {
    auto rowAndColumnMaps = access->splitAt(analysis.columns);
    if (!rowAndColumnMaps || rowAndColumnMaps->second.getSpan() > 1)
      return false;
  }
  return isa<RowReduceOp>(op) ||
         all_of(op->getOperands(), [&](mlir::Value operand) {
           return rowInvariantValues.contains(operand);
         });
}

//===----------------------------------------------------------------------===//
// Control flow
//===----------------------------------------------------------------------===//

Value *KernelBodyEmitter::createUMin(Value *x, int64_t bound) {
  return b.CreateBinaryIntrinsic(Intrinsic::umin, x, getIndex(bound));
}

void KernelBodyEmitter::emitIf(Value *condition, function_ref<void()> body) {
  if (auto *existing = dyn_cast<ConstantInt>(condition))
    return existing->isOne() ? body() : void();
  llvm::Function *function = b.GetInsertBlock()->getParent();
  auto *thenBlock = BasicBlock::Create(b.getContext(), "", function);
  auto *exitBlock = BasicBlock::Create(b.getContext(), "", function);
  b.CreateCondBr(condition, thenBlock, exitBlock);
  b.SetInsertPoint(thenBlock);
  body();
  b.CreateBr(exitBlock);
  b.SetInsertPoint(exitBlock);
}

void KernelBodyEmitter::emitLoop(Value *begin, Value *end, int64_t stride,
                                 function_ref<void(Value *)> body) {
  if (isa<Constant>(begin) && end == b.CreateAdd(begin, getIndex(stride)))
    return body(begin);
  emitIf(b.CreateICmpULT(begin, end), [&] {
    BasicBlock *preheader = b.GetInsertBlock();
    auto *header =
        BasicBlock::Create(b.getContext(), "", preheader->getParent());
    auto *exitBlock =
        BasicBlock::Create(b.getContext(), "", preheader->getParent());
    b.CreateBr(header);
    b.SetInsertPoint(header);
    PHINode *inductionVariable = b.CreatePHI(indexType, 2);
    inductionVariable->addIncoming(begin, preheader);
    body(inductionVariable);
    Value *next = b.CreateNUWAdd(inductionVariable, getIndex(stride));
    inductionVariable->addIncoming(next, b.GetInsertBlock());
    b.CreateCondBr(b.CreateICmpULT(next, end), header, exitBlock);
    b.SetInsertPoint(exitBlock);
  });
}

AllocaInst *KernelBodyEmitter::createAccumulator(Combiner combiner, Type *type,
                                                 unsigned laneCount) {
  if (laneCount > 1)
    type = FixedVectorType::get(type, laneCount);
  BasicBlock &entry = b.GetInsertBlock()->getParent()->getEntryBlock();
  AllocaInst *accumulator =
      IRBuilder<>(&entry, entry.begin()).CreateAlloca(type);
  b.CreateStore(ScalarOpEmitter::getIdentity(combiner, type), accumulator);
  return accumulator;
}

Value *KernelBodyEmitter::loadVariable(AllocaInst *variable) {
  return b.CreateLoad(variable->getAllocatedType(), variable);
}

void KernelBodyEmitter::accumulate(AllocaInst *accumulator, Combiner combiner,
                                   Value *term) {
  b.CreateStore(
      scalarOps.emitCombine(combiner, loadVariable(accumulator), term),
      accumulator);
}

//===----------------------------------------------------------------------===//
// Addresses
//===----------------------------------------------------------------------===//

Value *KernelBodyEmitter::emitIndexMap(const StridedIndexMap &access,
                                       Value *flatIndex) {
  auto getConstant = [&](int64_t value) {
    return ConstantInt::get(flatIndex->getType(), value);
  };
  Value *offset = getConstant(access.offset);
  int64_t innerSize = access.size();
  for (auto [position, mode] : enumerate(access.modes)) {
    innerSize /= mode.size;
    if (mode.stride == 0)
      continue;
    Value *coordinate = innerSize > 1
                            ? b.CreateUDiv(flatIndex, getConstant(innerSize))
                            : flatIndex;
    if (position > 0)
      coordinate = b.CreateURem(coordinate, getConstant(mode.size));
    offset = b.CreateNUWAdd(
        b.CreateNUWMul(coordinate, getConstant(mode.stride)), offset);
  }
  return offset;
}

KernelBodyEmitter::LaneOffsets
KernelBodyEmitter::getLaneOffsets(const StridedIndexMap &access,
                                  const VectorSlice &slice) {
  auto rowAndColumnMaps = access.splitAt(analysis.columns);
  const StridedIndexMap &inner =
      rowAndColumnMaps ? rowAndColumnMaps->second : access;
  Value *base = rowAndColumnMaps ? emitIndexMap(rowAndColumnMaps->first, row)
                                 : getIndex(0);
  Value *innerIndex =
      rowAndColumnMaps
          ? slice.column
          : b.CreateNUWAdd(b.CreateNUWMul(row, getIndex(analysis.columns)),
                           slice.column);
  bool isStrided = slice.laneCount == 1 ||
                   (rowAndColumnMaps && inner.modes.size() <= 1) ||
                   (inner.getInnermostMode().size % vectorWidth == 0 &&
                    analysis.columns % vectorWidth == 0);
  if (!isStrided) {
    Value *laneOffsets = emitIndexMap(
        inner, getOffsetVector({innerIndex, 1, 1}, slice.laneCount));
    return {b.CreateNUWAdd(laneOffsets,
                           scalarOps.createSplat(base, slice.laneCount)),
            1, 1};
  }
  int64_t alignment = std::gcd<int64_t>(vectorWidth, access.offset);
  for (StridedIndexMap::Mode mode :
       ArrayRef(inner.modes).drop_back(!inner.modes.empty()))
    alignment = std::gcd(alignment, mode.stride);
  if (rowAndColumnMaps)
    for (StridedIndexMap::Mode mode : rowAndColumnMaps->first.modes)
      alignment = std::gcd(alignment, mode.stride);
  return {b.CreateNUWAdd(base, emitIndexMap(inner, innerIndex)),
          inner.modes.empty() ? 0 : inner.getInnermostMode().stride, alignment};
}

Value *KernelBodyEmitter::getOffsetVector(const LaneOffsets &offsets,
                                          unsigned count) {
  if (ScalarOpEmitter::getLaneCount(offsets.offset) == count)
    return offsets.offset;
  SmallVector<Constant *> laneDeltas;
  for (int64_t lane = 0; lane < count; ++lane)
    laneDeltas.push_back(
        ConstantInt::get(offsets.offset->getType(), lane * offsets.stride));
  return b.CreateAdd(scalarOps.createSplat(offsets.offset, count),
                     ConstantVector::get(laneDeltas));
}

Value *KernelBodyEmitter::getAddress(unsigned pointer, Type *type,
                                     Value *element) {
  return b.CreateInBoundsGEP(type, arguments[pointer],
                             b.CreateZExt(element, b.getInt64Ty()));
}

Value *KernelBodyEmitter::getTableAddress(unsigned pointer, Type *type,
                                          Value *tableRow, Value *column) {
  Value *rowOffset = b.CreateMul(b.CreateZExt(tableRow, b.getInt64Ty()),
                                 b.getInt64(analysis.columns));
  return getAddress(
      pointer, type,
      b.CreateAdd(rowOffset, b.CreateZExt(column, b.getInt64Ty())));
}

void KernelBodyEmitter::applyCacheHint(Instruction *access) const {
  if (isStreaming)
    access->setMetadata(
        LLVMContext::MD_nontemporal,
        MDNode::get(b.getContext(), ConstantAsMetadata::get(b.getInt32(1))));
}

Align KernelBodyEmitter::getAlignment(unsigned pointer,
                                      const LaneOffsets &offsets,
                                      Type *type) const {
  return Align(std::gcd<int64_t>(offsets.alignment, alignments[pointer]) *
               (type->getScalarSizeInBits() / 8));
}

//===----------------------------------------------------------------------===//
// Values
//===----------------------------------------------------------------------===//

Value *KernelBodyEmitter::emitLoad(LoadOp op, VectorSlice &slice) {
  bool isBool = op.getType().isInteger(1);
  Type *type = isBool ? b.getInt8Ty() : scalarOps.getValueType(op.getType());
  LaneOffsets offsets = getLaneOffsets(op.getIndexMap(), slice);
  if (op.getRow()) {
    Value *rowOffset = emitValue(op.getRow(), slice);
    rowOffset = b.CreateMul(
        rowOffset, ConstantInt::get(rowOffset->getType(), op.getWidth()));
    Value *offsetInRow = ScalarOpEmitter::getLaneCount(rowOffset) > 1
                             ? getOffsetVector(offsets, slice.laneCount)
                             : offsets.offset;
    offsetInRow = b.CreateZExt(
        offsetInRow, offsetInRow->getType()->getWithNewType(b.getInt64Ty()));
    offsets.offset =
        scalarOps.emitFunction(exec::Function::Add, {rowOffset, offsetInRow});
    offsets.alignment = std::gcd<int64_t>(offsets.alignment, op.getWidth());
  }
  auto getLaneAddress = [&](Value *offset) {
    return getAddress(op.getPointer(), type, offset);
  };
  bool isStrided = ScalarOpEmitter::getLaneCount(offsets.offset) == 1;
  Value *result = nullptr;
  if (isStrided && (slice.laneCount == 1 || offsets.stride == 0)) {
    result = b.CreateLoad(type, getLaneAddress(offsets.offset));
  } else if (isStrided && offsets.stride == 1) {
    LoadInst *load =
        b.CreateAlignedLoad(FixedVectorType::get(type, slice.laneCount),
                            getLaneAddress(offsets.offset),
                            getAlignment(op.getPointer(), offsets, type));
    if (!op.getIndexMap().isBroadcast())
      applyCacheHint(load);
    result = load;
  } else {
    Value *offsetVector = getOffsetVector(offsets, slice.laneCount);
    result = PoisonValue::get(FixedVectorType::get(type, slice.laneCount));
    for (uint64_t lane = 0; lane < slice.laneCount; ++lane)
      result = b.CreateInsertElement(
          result,
          b.CreateLoad(
              type, getLaneAddress(b.CreateExtractElement(offsetVector, lane))),
          lane);
  }
  return isBool ? b.CreateIsNotNull(result) : result;
}

Value *KernelBodyEmitter::emitGlobalIndex(GlobalIndexOp op,
                                          VectorSlice &slice) {
  LaneOffsets offsets = getLaneOffsets(op.getIndexMap(), slice);
  Type *type = scalarOps.getValueType(op.getType());
  Value *offset = offsets.stride == 0
                      ? offsets.offset
                      : getOffsetVector(offsets, slice.laneCount);
  offset = b.CreateZExtOrTrunc(offset, offset->getType()->getWithNewType(type));
  return scalarOps.emitFunction(
      exec::Function::Add,
      {offset,
       b.CreateTrunc(arguments[firstScalarIndex + op.getScalar()], type)});
}

static MapOp matchMap(mlir::Value value, exec::Function function) {
  auto op = value.getDefiningOp<MapOp>();
  return op && op.getFunction() == function ? op : nullptr;
}

/// Emits one Philox call per counter instead of one per lane. Returns null
/// unless `slice` covers complete aligned groups of eight consecutive indices.
Value *KernelBodyEmitter::emitVectorRandomBits(MapOp op, VectorSlice &slice) {
  constexpr int64_t kGroupSize = 8;
  // For packed tokens, the index is `row * rowLength + column`.
  mlir::Value index = op.getOperand(0);
  Value *rowStart = b.getInt64(0);
  if (MapOp sum = matchMap(index, exec::Function::Add)) {
    MapOp product = matchMap(sum.getOperand(0), exec::Function::Multiply);
    auto rowLength =
        product ? product.getOperand(1).getDefiningOp<ConstantOp>() : nullptr;
    if (!rowLength ||
        cast<mlir::IntegerAttr>(rowLength.getValue()).getInt() % kGroupSize !=
            0)
      return nullptr;
    rowStart = emitValue(product, slice);
    index = sum.getOperand(1);
  }
  auto position = index.getDefiningOp<GlobalIndexOp>();
  if (!position || slice.laneCount % kGroupSize != 0 ||
      ScalarOpEmitter::getLaneCount(rowStart) != 1 ||
      alignments[firstScalarIndex + position.getScalar()] % kGroupSize != 0)
    return nullptr;
  LaneOffsets offsets = getLaneOffsets(position.getIndexMap(), slice);
  if (offsets.stride != 1 || offsets.alignment % kGroupSize != 0)
    return nullptr;
  Value *first = b.CreateAdd(
      b.CreateAdd(rowStart, b.CreateZExt(offsets.offset, b.getInt64Ty())),
      arguments[firstScalarIndex + position.getScalar()]);
  Value *stepCounter = emitValue(op.getOperand(1), slice);
  return scalarOps.emitVectorRandomBits(op.getFunction(), first,
                                        slice.laneCount, stepCounter,
                                        emitValue(op.getOperand(2), slice));
}

Value *KernelBodyEmitter::emitOp(mlir::Operation *op, VectorSlice &slice) {
  if (auto constant = dyn_cast<ConstantOp>(op))
    return scalarOps.getConstant(constant.getType(), constant.getValue());
  if (auto load = dyn_cast<LoadOp>(op))
    return emitLoad(load, slice);
  if (auto position = dyn_cast<GlobalIndexOp>(op))
    return emitGlobalIndex(position, slice);
  auto map = cast<MapOp>(op);
  if (is_contained({exec::Function::Random16, exec::Function::Random24},
                   map.getFunction()))
    if (Value *bits = emitVectorRandomBits(map, slice))
      return bits;
  auto operands = map_to_vector(map.getInputs(), [&](mlir::Value operand) {
    return emitValue(operand, slice);
  });
  if (map.getFunction() == exec::Function::Convert)
    return scalarOps.emitConversion(operands[0], map.getOperand(0).getType(),
                                    map.getType());
  return scalarOps.emitFunction(map.getFunction(), operands);
}

Value *KernelBodyEmitter::emitValue(mlir::Value value, VectorSlice &slice) {
  if (Value *existing = rowValues.lookup(value))
    return existing;
  if (Value *existing = slice.values.lookup(value))
    return existing;
  Value *emitted = emitOp(value.getDefiningOp(), slice);
  return slice.values[value] = emitted;
}

Value *KernelBodyEmitter::emitVector(mlir::Value value, VectorSlice &slice) {
  return scalarOps.createSplat(emitValue(value, slice), slice.laneCount);
}

void KernelBodyEmitter::beginRow(Value *newRow) {
  row = newRow;
  rowValues.clear();
  emitRowInvariants(0);
}

void KernelBodyEmitter::emitRowInvariants(size_t phase) {
  VectorSlice firstColumn{getIndex(0), 1};
  for (mlir::Value value : rowInvariantValues)
    if (analysis.depths.at(value) == phase) {
      Value *emitted = emitValue(value, firstColumn);
      rowValues[value] = emitted;
    }
}

void KernelBodyEmitter::emitLoads(VectorSlice &slice) {
  KernelOp kernel = analysis.kernel;
  for (auto load : kernel.getOps<LoadOp>())
    if (analysis.depths.at(load) == 0)
      emitValue(load, slice);
}

void KernelBodyEmitter::emitPrefetch(Value *prefetchRow,
                                     const VectorSlice &slice,
                                     ArrayRef<LoadOp> loads) {
  SaveAndRestore savedRow(row, prefetchRow);
  // LLVM's prefetch intrinsic requires sm_90.
  auto *prefetchAsm = InlineAsm::get(
      FunctionType::get(b.getVoidTy(), arguments.front()->getType(),
                        /*isVarArg=*/false),
      "prefetch.global.L2 [$0];", "l", /*hasSideEffects=*/true);
  for (LoadOp load : loads) {
    LaneOffsets offsets = getLaneOffsets(load.getIndexMap(), slice);
    if (ScalarOpEmitter::getLaneCount(offsets.offset) == 1)
      b.CreateCall(prefetchAsm,
                   getAddress(load.getPointer(),
                              b.getIntNTy(8 * getByteWidth(load.getType())),
                              offsets.offset));
  }
}

//===----------------------------------------------------------------------===//
// Stores
//===----------------------------------------------------------------------===//

void KernelBodyEmitter::emitStore(StoreOp op, VectorSlice &slice) {
  Value *value = emitVector(op.getSource(), slice);
  if (op.getSource().getType().isInteger(1))
    value =
        b.CreateZExt(value, value->getType()->getWithNewType(b.getInt8Ty()));
  Type *type = value->getType()->getScalarType();
  LaneOffsets offsets = getLaneOffsets(op.getIndexMap(), slice);
  auto getLaneAddress = [&](Value *offset) {
    return getAddress(op.getPointer(), type, offset);
  };
  if (slice.laneCount == 1) {
    b.CreateStore(value, getLaneAddress(offsets.offset));
  } else if (ScalarOpEmitter::getLaneCount(offsets.offset) == 1 &&
             offsets.stride == 1) {
    applyCacheHint(
        b.CreateAlignedStore(value, getLaneAddress(offsets.offset),
                             getAlignment(op.getPointer(), offsets, type)));
  } else {
    Value *offsetVector = getOffsetVector(offsets, slice.laneCount);
    for (uint64_t lane = 0; lane < slice.laneCount; ++lane) {
      Value *target =
          getLaneAddress(b.CreateExtractElement(offsetVector, lane));
      b.CreateStore(b.CreateExtractElement(value, lane), target);
    }
  }
}

void KernelBodyEmitter::emitStoredValues(VectorSlice &slice) {
  for (StoreOp op : analysis.elementStores)
    emitValue(op.getSource(), slice);
  for (StoreColumnReductionOp op : analysis.columnReductions)
    emitValue(op.getSource(), slice);
  for (AtomicMaxOp op : analysis.atomicMaxima)
    emitValue(op.getSource(), slice);
}

void KernelBodyEmitter::storeElements(VectorSlice &slice) {
  for (StoreOp op : analysis.elementStores)
    emitStore(op, slice);
  for (auto [op, maximum] :
       zip(to_vector(analysis.atomicMaxima), make_second_range(maxima))) {
    Value *magnitudes = scalarOps.emitFunction(
        exec::Function::Abs, emitValue(op.getSource(), slice));
    accumulate(maximum, Combiner::Max,
               scalarOps.reduceLanes(Combiner::Max, magnitudes));
  }
}

// Magnitudes are ordered like their bits, with NaN last. Most warps find no new
// maximum, and skip the atomic.
void KernelBodyEmitter::storeMaxima() {
  for (auto [op, maximum] : zip(to_vector(analysis.atomicMaxima), maxima)) {
    Value *bits = b.CreateBitCast(loadVariable(maximum.second), b.getInt32Ty()),
          *isLeader = b.getTrue();
    if (onGpu) {
      bits = b.CreateIntrinsic(Intrinsic::nvvm_redux_sync_umax,
                               {bits, b.getInt32(UINT32_MAX)});
      isLeader = b.CreateIsNull(
          b.CreateIntrinsic(Intrinsic::nvvm_read_ptx_sreg_laneid, {}));
    }
    emitIf(b.CreateAnd(b.CreateICmpUGT(bits, maximum.first), isLeader), [&] {
      b.CreateAtomicRMW(
          AtomicRMWInst::UMax, arguments[op.getPointer()], bits, Align(4),
          AtomicOrdering::Monotonic,
          b.getContext().getOrInsertSyncScopeID(onGpu ? "device" : ""));
    });
  }
}

void KernelBodyEmitter::storeRowValues() {
  VectorSlice firstColumn{getIndex(0), 1};
  for (StoreOp op : analysis.rowStores)
    emitStore(op, firstColumn);
}

} // namespace meshwright
