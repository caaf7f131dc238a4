// Checks the limit on the number of launches of one rank.

#ifndef MESHWRIGHT_PASSES_VERIFY_LAUNCHLIMIT_H
#define MESHWRIGHT_PASSES_VERIFY_LAUNCHLIMIT_H

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace meshwright {

/// Emits an error if the `exec.schedule` of `function` runs more launches than
/// `program::kMaxLaunchesPerRank`. The count is exact once fusion is complete.
mlir::LogicalResult verifyLaunchCount(mlir::func::FuncOp function);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_VERIFY_LAUNCHLIMIT_H
