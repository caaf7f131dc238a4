// Caches the `SendRecvPlan` of each pair of layouts and each micro-batch.

#ifndef MESHWRIGHT_PASSES_RESHARD_SENDRECVPLANCACHE_H
#define MESHWRIGHT_PASSES_RESHARD_SENDRECVPLANCACHE_H

#include "dialects/dist/Dist.h"
#include "passes/reshard/SendRecvPlan.h"

#include <map>
#include <tuple>

namespace meshwright {

class SendRecvPlanCache {
public:
  /// Returns the result of `planSendRecv`. The reference remains valid for the
  /// lifetime of the cache.
  const SendRecvPlan &getPlan(dist::LayoutAttr source, dist::LayoutAttr target,
                              int64_t microBatch) {
    auto [entry, inserted] = plans.try_emplace(
        {source.getAsOpaquePointer(), target.getAsOpaquePointer(), microBatch});
    if (inserted)
      entry->second =
          planSendRecv(source.getValue(), target.getValue(), microBatch);
    return entry->second;
  }

private:
  std::map<std::tuple<const void *, const void *, int64_t>, SendRecvPlan> plans;
};

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_RESHARD_SENDRECVPLANCACHE_H
