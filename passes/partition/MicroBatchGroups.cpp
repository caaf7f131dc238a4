#include "passes/partition/MicroBatchGroups.h"

#include "dialects/dist/Dist.h"

#include <set>

using namespace mlir;

namespace meshwright {

SmallVector<dist::Interval, 1>
groupMicroBatchesByShape(Block &step, int64_t microBatchCount) {
  std::set<int64_t> batchFactorSizes;
  for (Operation &op : step)
    for (Value result : op.getResults())
      if (dist::getLayout(result).isShardedAlong(dist::kMicroBatchAxis))
        for (const dist::Factor &factor : dist::getLayout(result).getFactors())
          if (llvm::is_contained(factor.axes, dist::kMicroBatchAxis))
            batchFactorSizes.insert(factor.size);
  SmallVector<dist::Interval, 1> groups{{0, 1}};
  for (int64_t index : llvm::seq<int64_t>(1, microBatchCount)) {
    if (llvm::any_of(batchFactorSizes, [&](int64_t size) {
          return dist::getShardInterval(size, index, microBatchCount).size() !=
                 dist::getShardInterval(size, index - 1, microBatchCount)
                     .size();
        }))
      groups.push_back({index, index});
    ++groups.back().end;
  }
  return groups;
}

} // namespace meshwright
