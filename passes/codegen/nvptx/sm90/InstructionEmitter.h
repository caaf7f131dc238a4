// Emits the sm_90a instructions of a fused GEMM, as NVVM intrinsics or from the
// assembly templates that the attention kernels share. Shared memory addresses
// are integers.

#ifndef MESHWRIGHT_PASSES_CODEGEN_NVPTX_SM90_INSTRUCTIONEMITTER_H
#define MESHWRIGHT_PASSES_CODEGEN_NVPTX_SM90_INSTRUCTIONEMITTER_H

#include "kernels/ptx/Sm90Assembly.h"
#include "passes/codegen/nvptx/Nvptx.h"

namespace meshwright::sm90 {

using llvm::Value;

constexpr int64_t kWarpgroupSize = 4 * kWarpSize;
/// The f32 accumulators per thread for a warpgroup tile of 64 x 256.
constexpr int64_t kAccumulatorCount = 128;

class InstructionEmitter {
public:
  explicit InstructionEmitter(llvm::IRBuilder<> &builder) : b(builder) {}

  /// Returns lane 0's `x`, which ptxas then knows to be warp-uniform.
  Value *makeWarpUniform(Value *x) { return shuffleIndex(x, b.getInt32(0)); }
  /// Returns true in exactly one lane.
  Value *electLane();
  Value *shuffleIndex(Value *x, Value *lane);
  Value *shuffleXor(Value *x, int64_t distance);

  /// All threads of the warpgroup must execute it.
  void setMaxRegisters(int64_t registerCount, bool increases);
  /// Emits `bar.sync` on named barrier `barrierId` for two warpgroups, or the
  /// non-blocking `bar.arrive` if `blocking` is false.
  void emitNamedBarrier(Value *barrierId, bool blocking);
  void emitClusterSync();

  void initializeMbarrier(Value *barrier, int64_t arrivalCount);
  void arriveAndExpectBytes(Value *barrier, int64_t bytes);
  /// Arrives at `barrier` in block `block` of the cluster.
  void arriveInBlock(Value *barrier, Value *block);
  void waitForPhase(Value *barrier, Value *parity);

  /// Loads the box of `map` at (`inner`, `outer`). If `multicasts`, both blocks
  /// of the cluster receive the box and the update of `barrier`.
  void issueTmaLoad(Value *destination, Value *map, Value *inner, Value *outer,
                    Value *barrier, bool multicasts);

  /// Declares the accumulators as named PTX registers. They cannot be LLVM
  /// values, because wgmma writes them asynchronously.
  void declareAccumulators();
  /// Multiplies a 64 x 64 box of A by four boxes (256 columns) of B, and waits
  /// for the result. Overwrites the accumulators if `accumulates` is false.
  /// A box of an FP8 type has 128 columns.
  void emitWgmma(Value *aBox, Value *bBoxes, Value *accumulates,
                 mlir::Type aType, mlir::Type bType, bool isTransposed);
  Value *readAccumulator(int64_t index);
  /// Stores four 8x8 matrices; each lane supplies the address of one `row`.
  void storeMatrices(Value *row, llvm::ArrayRef<Value *> pairs);
  Value *loadShared(llvm::Type *type, Value *address);
  void storeShared(Value *value, Value *address);

private:
  /// `%0` in `text` is the result, if there is a `result` type.
  Value *emitAssembly(const ptx::Assembly &text,
                      llvm::ArrayRef<Value *> inputs = {},
                      llvm::Type *result = nullptr);
  Value *emitShuffle(llvm::Intrinsic::ID mode, Value *x, Value *lane);
  Value *truncateToI32(Value *x) { return b.CreateTrunc(x, b.getInt32Ty()); }
  Value *makeSharedMemoryDescriptor(Value *address, int64_t offset,
                                    int64_t boxStride);

  llvm::IRBuilder<> &b;
};

} // namespace meshwright::sm90

#endif // MESHWRIGHT_PASSES_CODEGEN_NVPTX_SM90_INSTRUCTIONEMITTER_H
