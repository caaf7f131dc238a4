#include "passes/codegen/nvptx/sm90/InstructionEmitter.h"

#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/IntrinsicsNVPTX.h"

using namespace llvm;

namespace meshwright::sm90 {

static StringRef getConstraint(Type *type) {
  if (type->isFloatTy())
    return "f";
  return type->isIntegerTy(1) ? "b" : type->isIntegerTy(32) ? "r" : "l";
}

Value *InstructionEmitter::emitAssembly(const ptx::Assembly &text,
                                        ArrayRef<Value *> inputs,
                                        Type *result) {
  std::string constraints =
      result ? ("=" + getConstraint(result) + ",").str() : "";
  SmallVector<Type *> types;
  for (Value *input : inputs)
    constraints +=
        getConstraint(types.emplace_back(input->getType())).str() + ",";
  // LLVM's operand prefix is '$'.
  std::string llvmText = text.data();
  std::ranges::replace(llvmText, '%', '$');
  CallInst *call = b.CreateCall(
      InlineAsm::get(FunctionType::get(result ? result : b.getVoidTy(), types,
                                       /*isVarArg=*/false),
                     llvmText, constraints + "~{memory}",
                     /*hasSideEffects=*/true),
      inputs);
  call->setConvergent();
  return call;
}

//===----------------------------------------------------------------------===//
// Warps and barriers
//===----------------------------------------------------------------------===//

Value *InstructionEmitter::emitShuffle(Intrinsic::ID mode, Value *x,
                                       Value *lane) {
  return b.CreateBitCast(
      b.CreateIntrinsic(mode, {b.getInt32(UINT32_MAX),
                               b.CreateBitCast(x, b.getInt32Ty()),
                               truncateToI32(lane), b.getInt32(kWarpSize - 1)}),
      x->getType());
}

Value *InstructionEmitter::shuffleIndex(Value *x, Value *lane) {
  return emitShuffle(Intrinsic::nvvm_shfl_sync_idx_i32, x, lane);
}

Value *InstructionEmitter::shuffleXor(Value *x, int64_t distance) {
  return emitShuffle(Intrinsic::nvvm_shfl_sync_bfly_i32, x,
                     b.getInt32(distance));
}

Value *InstructionEmitter::electLane() {
  return emitAssembly(ptx::formatElect("%0"), {}, b.getInt1Ty());
}

void InstructionEmitter::setMaxRegisters(int64_t registerCount,
                                         bool increases) {
  emitAssembly(
      ptx::formatSetMaxRegisters(static_cast<int>(registerCount), increases));
}

void InstructionEmitter::emitNamedBarrier(Value *barrierId, bool blocking) {
  b.CreateIntrinsic(blocking ? Intrinsic::nvvm_barrier_cta_sync_aligned_count
                             : Intrinsic::nvvm_barrier_cta_arrive_aligned_count,
                    {truncateToI32(barrierId), b.getInt32(2 * kWarpgroupSize)});
}

void InstructionEmitter::emitClusterSync() {
  b.CreateIntrinsic(Intrinsic::nvvm_barrier_cluster_arrive_relaxed, {});
  b.CreateIntrinsic(Intrinsic::nvvm_barrier_cluster_wait, {});
}

void InstructionEmitter::initializeMbarrier(Value *barrier,
                                            int64_t arrivalCount) {
  emitAssembly(ptx::kMbarrierInit,
               {truncateToI32(barrier), b.getInt32(arrivalCount)});
  b.CreateIntrinsic(Intrinsic::nvvm_fence_mbarrier_init_release_cluster, {});
}

void InstructionEmitter::arriveAndExpectBytes(Value *barrier, int64_t bytes) {
  emitAssembly(ptx::kMbarrierArriveExpectTx,
               {truncateToI32(barrier), b.getInt32(bytes)});
}

void InstructionEmitter::arriveInBlock(Value *barrier, Value *block) {
  Value *remote = emitAssembly(ptx::kMapToClusterBlock,
                               {truncateToI32(barrier), truncateToI32(block)},
                               b.getInt32Ty());
  emitAssembly(ptx::kMbarrierArriveCluster, remote);
}

void InstructionEmitter::waitForPhase(Value *barrier, Value *parity) {
  emitAssembly(ptx::kMbarrierWait,
               {truncateToI32(barrier), truncateToI32(parity)});
}

//===----------------------------------------------------------------------===//
// Copies
//===----------------------------------------------------------------------===//

void InstructionEmitter::issueTmaLoad(Value *destination, Value *map,
                                      Value *inner, Value *outer,
                                      Value *barrier, bool multicasts) {
  constexpr int kAllBlocksMask =
      (1 << program::FusedGemmKernel::kBlocksPerCluster) - 1;
  emitAssembly(ptx::formatTmaLoad(2, "%3, %4", multicasts ? kAllBlocksMask : 0),
               {truncateToI32(destination), map, truncateToI32(barrier),
                truncateToI32(inner), truncateToI32(outer)});
}

void InstructionEmitter::storeMatrices(Value *row, ArrayRef<Value *> pairs) {
  emitAssembly(ptx::kStoreMatrices,
               {truncateToI32(row), pairs[0], pairs[1], pairs[2], pairs[3]});
}

Value *InstructionEmitter::loadShared(Type *type, Value *address) {
  return b.CreateLoad(
      type, b.CreateIntToPtr(address, b.getPtrTy(kSharedAddressSpace)));
}

void InstructionEmitter::storeShared(Value *value, Value *address) {
  b.CreateStore(value,
                b.CreateIntToPtr(address, b.getPtrTy(kSharedAddressSpace)));
}

//===----------------------------------------------------------------------===//
// wgmma
//===----------------------------------------------------------------------===//

void InstructionEmitter::declareAccumulators() {
  emitAssembly(ptx::Assembly(".reg .f32 sum<") + kAccumulatorCount + ">;");
  // ptxas may serialize the wgmma instructions if the accumulators are
  // undefined.
  for (int index : seq<int>(kAccumulatorCount))
    emitAssembly(ptx::Assembly("mov.b32 sum") + index + ", 0;");
}

/// Returns the descriptor of the matrix at `address + offset`.
Value *InstructionEmitter::makeSharedMemoryDescriptor(Value *address,
                                                      int64_t offset,
                                                      int64_t boxStride) {
  Value *start = b.CreateLShr(
      b.CreateAnd(truncateToI32(address), ptx::kDescriptorAddressMask),
      Log2_32(ptx::kDescriptorUnit));
  Value *lowWord =
      b.CreateAdd(start, b.getInt32(offset / ptx::kDescriptorUnit +
                                    ptx::encodeLeadingByteOffset(boxStride)));
  return emitAssembly("mov.b64 %0, {%1, %2};",
                      {lowWord, b.getInt32(ptx::kDescriptorHighWord)},
                      b.getInt64Ty());
}

static const char *getPtxType(mlir::Type type) {
  if (exec::isFp8(type))
    return isa<mlir::Float8E5M2Type>(type) ? "e5m2" : "e4m3";
  return type.isBF16() ? "bf16" : "f16";
}

/// Each instruction is m64n128, with 32 bytes of K. An n of 256 would need more
/// registers than ptxas allows for a block of this size.
void InstructionEmitter::emitWgmma(Value *aBox, Value *bBoxes,
                                   Value *accumulates, mlir::Type aType,
                                   mlir::Type bType, bool isTransposed) {
  // The bytes to advance for one instruction, in each layout of a box.
  constexpr int64_t kKMajorStep = 16 * 2,
                    kMnMajorStep = 16 * ptx::kSwizzleRowBytes,
                    kBoxStride = 4 * kMnMajorStep;
  constexpr int kRegisterCount = kAccumulatorCount / 2;
  emitAssembly(ptx::kWgmmaFence);
  for (int64_t step : seq(4))
    for (int half : seq(2)) {
      int64_t bOffset = step * (isTransposed ? kKMajorStep : kMnMajorStep) +
                        2 * kBoxStride * half;
      ptx::Assembly sums =
          ptx::formatRegisters("sum", half * kRegisterCount, kRegisterCount);
      emitAssembly(
          exec::isFp8(aType)
              ? ptx::formatFp8Wgmma(128, getPtxType(aType), getPtxType(bType),
                                    sums, "%0", "%1", "%2")
              : ptx::formatWgmma(128, getPtxType(aType), sums, "%0",
                                 /*isAInRegisters=*/false, "%1",
                                 /*isBKMajor=*/isTransposed, "%2"),
          {makeSharedMemoryDescriptor(aBox, step * kKMajorStep,
                                      ptx::kDescriptorUnit),
           makeSharedMemoryDescriptor(bBoxes, bOffset,
                                      isTransposed ? ptx::kDescriptorUnit
                                                   : kBoxStride),
           step == 0 ? accumulates : b.getTrue()});
    }
  emitAssembly(ptx::kWgmmaCommit + " " + ptx::formatWgmmaWait(0));
}

Value *InstructionEmitter::readAccumulator(int64_t index) {
  return emitAssembly(ptx::Assembly("mov.f32 %0, sum") +
                          static_cast<int>(index) + ";",
                      {}, b.getFloatTy());
}

} // namespace meshwright::sm90
