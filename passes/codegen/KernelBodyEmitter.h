// Emits the body of an `exec.kernel` for one vector of consecutive columns. The
// CPU and GPU emitters share it, and add only their loops and their cross-lane
// and cross-thread reductions.

#ifndef MESHWRIGHT_PASSES_CODEGEN_KERNELBODYEMITTER_H
#define MESHWRIGHT_PASSES_CODEGEN_KERNELBODYEMITTER_H

#include "passes/codegen/KernelAnalysis.h"
#include "passes/codegen/ScalarOpEmitter.h"

namespace meshwright {

/// `laneCount` consecutive elements of a row, starting at `column`, and the
/// values already emitted for them.
struct VectorSlice {
  VectorSlice(llvm::Value *column, unsigned laneCount)
      : column(column), laneCount(laneCount) {}
  llvm::Value *column;
  unsigned laneCount;
  llvm::DenseMap<mlir::Value, llvm::Value *> values;
};

class KernelBodyEmitter {
public:
  /// Slices start at columns that are multiples of `vectorWidth`.
  KernelBodyEmitter(const KernelAnalysis &analysis, llvm::IRBuilder<> &builder,
                    bool onGpu, SmallVector<llvm::Value *> arguments,
                    unsigned vectorWidth);

  llvm::Value *getIndex(int64_t value) const {
    return llvm::ConstantInt::get(indexType, value);
  }
  llvm::Value *createUMin(llvm::Value *x, int64_t bound);
  /// Emits `for (i = begin; i < end; i += stride) body(i)`.
  void emitLoop(llvm::Value *begin, llvm::Value *end, int64_t stride,
                llvm::function_ref<void(llvm::Value *)> body);
  void emitIf(llvm::Value *condition, llvm::function_ref<void()> body);
  /// Returns a stack slot that is initialized to the identity of `combiner`.
  llvm::AllocaInst *createAccumulator(exec::Combiner combiner, llvm::Type *type,
                                      unsigned laneCount);
  llvm::AllocaInst *createAccumulator(exec::Combiner combiner,
                                      mlir::Value prototype,
                                      unsigned laneCount) {
    return createAccumulator(
        combiner, scalarOps.getValueType(prototype.getType()), laneCount);
  }
  void accumulate(llvm::AllocaInst *accumulator, exec::Combiner combiner,
                  llvm::Value *term);
  llvm::Value *loadVariable(llvm::AllocaInst *variable);

  void beginRow(llvm::Value *row);
  /// Emits the row-invariant values that become available after `phase` passes.
  void emitRowInvariants(size_t phase);
  void setRowReduction(exec::RowReduceOp op, llvm::Value *accumulator) {
    rowValues[op] = accumulator;
  }
  llvm::Value *getRowValue(mlir::Value value) const {
    return rowValues.at(value);
  }

  /// Returns `value` as a vector, or as a scalar if `slice` has one lane.
  llvm::Value *emitVector(mlir::Value value, VectorSlice &slice);
  /// Emits all loads that need no reduction, so that their latencies overlap.
  void emitLoads(VectorSlice &slice);
  /// Emits L2 prefetches for `loads` at `slice` of row `prefetchRow`. GPU only.
  void emitPrefetch(llvm::Value *prefetchRow, const VectorSlice &slice,
                    ArrayRef<exec::LoadOp> loads);
  /// Emits the values to be stored. Must precede any store, since an output may
  /// alias an input.
  void emitStoredValues(VectorSlice &slice);
  /// Also adds `slice` to the thread's maxima.
  void storeElements(VectorSlice &slice);
  void storeRowValues();
  /// Emits the atomics of `exec.atomic_max`, after a thread's last element. On
  /// a GPU, all threads of a warp must execute them.
  void storeMaxima();
  /// Marks the load or store `access` as `!nontemporal` if `isStreaming`.
  void applyCacheHint(llvm::Instruction *access) const;

  /// Returns the address of `element` in operand `pointer`.
  llvm::Value *getAddress(unsigned pointer, llvm::Type *type,
                          llvm::Value *element);
  /// Returns the address of (`row`, `column`) in operand `pointer`, a row-major
  /// table with the kernel's column count.
  llvm::Value *getTableAddress(unsigned pointer, llvm::Type *type,
                               llvm::Value *row, llvm::Value *column);

  /// Whether vector loads and stores are marked `!nontemporal`, because their
  /// data is not reused and should be evicted from the GPU's cache first.
  bool isStreaming = false;
  ScalarOpEmitter scalarOps;
  llvm::IntegerType *indexType;

private:
  /// The element offsets of a slice's lanes. `offset` is that of the first
  /// lane if all are `stride` apart, else a vector.
  struct LaneOffsets {
    llvm::Value *offset;
    int64_t stride;
    /// A power of two that divides `offset`.
    int64_t alignment;
  };

  bool isRowInvariant(mlir::Operation *op) const;
  llvm::Value *emitIndexMap(const exec::StridedIndexMap &access,
                            llvm::Value *index);
  LaneOffsets getLaneOffsets(const exec::StridedIndexMap &access,
                             const VectorSlice &slice);
  llvm::Value *getOffsetVector(const LaneOffsets &offsets, unsigned count);
  llvm::Value *emitOp(mlir::Operation *op, VectorSlice &slice);
  /// Returns a scalar if `value` is uniform across the lanes of `slice`.
  llvm::Value *emitValue(mlir::Value value, VectorSlice &slice);
  llvm::Value *emitLoad(exec::LoadOp op, VectorSlice &slice);
  llvm::Value *emitGlobalIndex(exec::GlobalIndexOp op, VectorSlice &slice);
  llvm::Value *emitVectorRandomBits(exec::MapOp op, VectorSlice &slice);
  void emitStore(exec::StoreOp op, VectorSlice &slice);
  llvm::Align getAlignment(unsigned pointer, const LaneOffsets &offsets,
                           llvm::Type *type) const;

  const KernelAnalysis &analysis;
  llvm::IRBuilder<> &b;
  /// The pointer arguments, followed by the scalar arguments.
  SmallVector<llvm::Value *> arguments;
  ArrayRef<int32_t> alignments;
  size_t firstScalarIndex;
  unsigned vectorWidth;
  bool onGpu;
  /// For each `exec.atomic_max`: the operand's value when the thread started,
  /// and the thread's maximum.
  SmallVector<std::pair<llvm::Value *, llvm::AllocaInst *>> maxima;
  llvm::SetVector<mlir::Value> rowInvariantValues;
  llvm::Value *row = nullptr;
  llvm::DenseMap<mlir::Value, llvm::Value *> rowValues;
};

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_CODEGEN_KERNELBODYEMITTER_H
