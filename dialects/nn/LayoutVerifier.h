// Checks the layouts of an op's operands and results against its sharding rule.

#ifndef MESHWRIGHT_DIALECTS_NN_LAYOUTVERIFIER_H
#define MESHWRIGHT_DIALECTS_NN_LAYOUTVERIFIER_H

#include "dialects/nn/GradientOp.h"

namespace meshwright::nn {

/// Succeeds if running `op` on each rank's shards of its operands gives that
/// rank's shards of its results, or if none of them has a layout yet.
mlir::LogicalResult verifyLayouts(mlir::Operation *op,
                                  const ShardingRule &rule);

/// Checks that each gradient is sharded like its primal value, and is a partial
/// sum along exactly the axes that still have to be reduced.
mlir::LogicalResult verifyGradientLayouts(GradientOp gradient);

} // namespace meshwright::nn

#endif // MESHWRIGHT_DIALECTS_NN_LAYOUTVERIFIER_H
