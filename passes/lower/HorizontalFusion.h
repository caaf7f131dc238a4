// Horizontal fusion of linear layers that share an input, such as the query,
// key and value projections. If their weights are adjacent in a bucket, they
// become one matmul.

#ifndef MESHWRIGHT_PASSES_LOWER_HORIZONTALFUSION_H
#define MESHWRIGHT_PASSES_LOWER_HORIZONTALFUSION_H

#include "passes/lower/BucketLowering.h"

namespace meshwright {

/// Returns the parameter that `value` is, or is a cast of, or else null.
nn::ParameterOp getParameter(mlir::Value value);

/// Either one op, or fused linear layers or their gradient ops in the order of
/// their weights.
using HorizontalFusionGroup = SmallVector<mlir::Operation *, 1>;

/// Returns all of `ops` as groups, in a valid order. The order does not depend
/// on the rank, so neither does the order of communication.
std::vector<HorizontalFusionGroup>
groupForHorizontalFusion(ArrayRef<mlir::Operation *> ops,
                         const BucketMap &buckets);

/// Lowers a group of two or more `ops`, and returns the results of each.
SmallVector<nn::Arrays> lowerFusedLinears(const HorizontalFusionGroup &ops,
                                          nn::Emitter &emitter);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_LOWER_HORIZONTALFUSION_H
