// Caches the sharding rule of each op.

#ifndef MESHWRIGHT_PASSES_COMPLETE_SHARDINGRULECACHE_H
#define MESHWRIGHT_PASSES_COMPLETE_SHARDINGRULECACHE_H

#include "dialects/nn/TensorOp.h"

#include <unordered_map>

namespace meshwright {

class ShardingRuleCache {
public:
  /// Returns the rule of `op`, which must be an `nn::TensorOp`. The reference
  /// remains valid for the lifetime of the cache.
  const nn::ShardingRule &getRule(mlir::Operation *op) {
    auto found = rules.find(op);
    if (found == rules.end())
      found = rules.emplace(op, mlir::cast<nn::TensorOp>(op).getRule()).first;
    return found->second;
  }

private:
  std::unordered_map<mlir::Operation *, nn::ShardingRule> rules;
};

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_COMPLETE_SHARDINGRULECACHE_H
