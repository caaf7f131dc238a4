// Caches the result of `planReshard`. The number of distinct layout conversions
// in a model is small and independent of its number of layers.

#ifndef MESHWRIGHT_PASSES_RESHARD_RESHARDPLANCACHE_H
#define MESHWRIGHT_PASSES_RESHARD_RESHARDPLANCACHE_H

#include "dialects/exec/Exec.h"
#include "passes/reshard/ReshardPlan.h"

#include <tuple>
#include <unordered_map>

namespace meshwright {

class ReshardPlanCache {
public:
  /// The reference remains valid for the lifetime of the cache.
  const ReshardPlan &getPlan(const dist::Layout &source,
                             const dist::Layout &target,
                             mlir::Type elementType) {
    int64_t elementBytes = exec::getByteWidth(elementType);
    Key key{source, target, elementBytes};
    auto found = plans.find(key);
    if (found == plans.end())
      found =
          plans.emplace(key, planReshard(source, target, elementBytes)).first;
    return found->second;
  }

private:
  using Key = std::tuple<dist::Layout, dist::Layout, int64_t>;
  struct KeyHash {
    size_t operator()(const Key &key) const { return llvm::hash_value(key); }
  };

  std::unordered_map<Key, ReshardPlan, KeyHash> plans;
};

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_RESHARD_RESHARDPLANCACHE_H
