// Groups the micro-batches that have equal shapes and can therefore share code.

#ifndef MESHWRIGHT_PASSES_PARTITION_MICROBATCHGROUPS_H
#define MESHWRIGHT_PASSES_PARTITION_MICROBATCHGROUPS_H

#include "dialects/dist/Layout.h"

#include "mlir/IR/Block.h"

namespace meshwright {

/// Returns the maximal intervals of micro-batch indices in which every value of
/// `step` has one shape. A batch of 10 in 4 micro-batches has the sizes 3, 3, 3
/// and 1, which gives [0, 3) and [3, 4).
SmallVector<dist::Interval, 1>
groupMicroBatchesByShape(mlir::Block &step, int64_t microBatchCount);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_PARTITION_MICROBATCHGROUPS_H
