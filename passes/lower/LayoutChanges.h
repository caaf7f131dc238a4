// Lowers the `dist` and `comm` ops that `--reshard` creates.

#ifndef MESHWRIGHT_PASSES_LOWER_LAYOUTCHANGES_H
#define MESHWRIGHT_PASSES_LOWER_LAYOUTCHANGES_H

#include "passes/lower/RankClass.h"
#include "passes/reshard/SendRecvPlanCache.h"

namespace meshwright {

bool isLayoutChange(mlir::Operation *op);

/// Lowers `op`, whose operand is `x`. `x` is null for a `comm.recv`, and the
/// result is null for a `comm.send`.
Array lowerLayoutChange(mlir::Operation *op, const Array &x, RankClass &ranks,
                        SendRecvPlanCache &sendRecvPlans);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_LOWER_LAYOUTCHANGES_H
