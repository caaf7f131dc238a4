// Groups the ranks into equivalence classes that can share one program.

#ifndef MESHWRIGHT_PASSES_PARTITION_RANKCLASSES_H
#define MESHWRIGHT_PASSES_PARTITION_RANKCLASSES_H

#include "dialects/comm/Comm.h"
#include "passes/reshard/SendRecvPlanCache.h"

#include <vector>

namespace meshwright {

/// Returns the ranks of each class in ascending order. The ranks of a class
/// belong to the same meshes, and their shards and messages have equal shapes;
/// they differ only in offsets, peers and process groups.
std::vector<std::vector<int64_t>>
classifyRanks(mlir::Block &step, int64_t rankCount, int64_t microBatchCount,
              SendRecvPlanCache &sendRecvPlans);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_PARTITION_RANKCLASSES_H
