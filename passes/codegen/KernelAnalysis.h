// Classifies the ops of an `exec.kernel`, to determine which loops it needs.

#ifndef MESHWRIGHT_PASSES_CODEGEN_KERNELANALYSIS_H
#define MESHWRIGHT_PASSES_CODEGEN_KERNELANALYSIS_H

#include "dialects/exec/Exec.h"

namespace meshwright {

/// Returns the `access` attribute of `op`, or null if it has none.
const exec::StridedIndexMap *findAccess(mlir::Operation &op);

/// The iteration space and the reductions and stores of a kernel.
struct KernelAnalysis {
  explicit KernelAnalysis(exec::KernelOp kernel)
      : KernelAnalysis(kernel, static_cast<int64_t>(kernel.getColumns())) {}
  /// Uses rows of `columns` elements. Any divisor of the element count is valid
  /// for a kernel without reductions.
  KernelAnalysis(exec::KernelOp kernel, int64_t columns);

  bool isElementwise() const {
    return phases.empty() && columnReductions.empty() && !scatter;
  }
  /// Whether a last pass over each row follows those of the `phases`.
  bool hasElementOutputs() const {
    return !elementStores.empty() || !atomicMaxima.empty() || groupCount > 0;
  }

  exec::KernelOp kernel;
  int64_t rows, columns;
  /// For each value, the number of passes over the row that must complete
  /// before it can be computed. In softmax: 1 for the maximum, 2 for the sum.
  llvm::DenseMap<mlir::Value, size_t> depths;
  /// The row reductions that each pass computes.
  SmallVector<SmallVector<exec::RowReduceOp, 2>> phases;
  SmallVector<exec::StoreColumnReductionOp> columnReductions;
  SmallVector<exec::StoreOp> elementStores, rowStores;
  SmallVector<exec::AtomicMaxOp> atomicMaxima;
  exec::ScatterAddOp scatter;
  /// The number of row groups of the column reductions, or 0 without any.
  int64_t groupCount = 0;
  /// The largest aligned index range in which every access has a constant
  /// stride.
  int64_t constantStrideLength;
  bool needs64BitIndices;
};

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_CODEGEN_KERNELANALYSIS_H
