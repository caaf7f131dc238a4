// A bounded range of consecutive ops of one fragment. Passes that sink ops to a
// later position search only such a window, which bounds both their compile
// time and the growth of live ranges.

#ifndef MESHWRIGHT_PASSES_FUSION_OPWINDOW_H
#define MESHWRIGHT_PASSES_FUSION_OPWINDOW_H

#include "dialects/exec/Exec.h"

#include "llvm/ADT/SetVector.h"

#include <optional>
#include <vector>

namespace meshwright {

using OpSet = llvm::SmallSetVector<mlir::Operation *, 8>;

class OpWindow {
public:
  /// The window starts at `first` and contains at most `maxCallCount` library
  /// calls. It ends before the next call, or at the end of the fragment.
  OpWindow(mlir::Operation *first, int maxCallCount);

  ArrayRef<mlir::Operation *> getOps() const { return ops; }
  bool contains(mlir::Operation *op) const { return positions.contains(op); }
  /// Returns whichever of `lhs` and `rhs` is later in the window. If one is
  /// null, returns the other.
  mlir::Operation *getLaterOp(mlir::Operation *lhs, mlir::Operation *rhs) const;
  /// Returns the first op after `op` that is a library call or is outside the
  /// window.
  mlir::Operation *findNextCall(mlir::Operation *op) const;

  /// Returns `sunkOps` and their transitive users before `insertionPoint`, in
  /// program order: the ops that must move if `sunkOps` move to
  /// `insertionPoint`. Returns `nullopt` if the move would reorder two
  /// communication ops, whose order must match on all ranks.
  std::optional<OpSet> findOpsToSink(const OpSet &sunkOps,
                                     mlir::Operation *insertionPoint) const;

private:
  std::vector<mlir::Operation *> ops;
  llvm::DenseMap<mlir::Operation *, size_t> positions;
};

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_FUSION_OPWINDOW_H
