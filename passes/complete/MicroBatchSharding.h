// Shards the batch along the micro-batch axis and propagates that sharding
// through the step function.
//
// The micro-batch axis behaves like a mesh axis whose coordinates execute
// sequentially. It has no collectives, so a value that is sharded along it can
// never be gathered.

#ifndef MESHWRIGHT_PASSES_COMPLETE_MICROBATCHSHARDING_H
#define MESHWRIGHT_PASSES_COMPLETE_MICROBATCHSHARDING_H

#include "passes/analysis/StepFunction.h"
#include "passes/complete/FactorSharding.h"
#include "passes/complete/ShardingRuleCache.h"

#include "mlir/IR/IRMapping.h"

namespace meshwright {

class MicroBatchSharding {
public:
  MicroBatchSharding(ShardingRuleCache &rules, int64_t microBatchCount,
                     bool averagesProducts)
      : rules(rules), averagesProducts(averagesProducts),
        microBatchMesh("micro_batches", {"x"}, {1}, {0}, microBatchCount) {}

  /// Computes the sharding of each op of `step`. If an op requires the full
  /// batch of an operand that depends on no parameter, clones the ops that
  /// compute the operand, unsharded. If the operand depends on a parameter,
  /// emits an error, unless only outputs depend on the op. Those are removed
  /// with a warning.
  mlir::LogicalResult shardBatch(mlir::Block &step);

  /// Adds the micro-batch sharding of `op` to `sharding`.
  void applyToSharding(FactorSharding &sharding, mlir::Operation *op) const;
  /// Returns `layout` with the micro-batch sharding of `value` added.
  dist::Layout applyToLayout(const dist::Layout &layout,
                             mlir::Value value) const;

private:
  bool multipliesBatchSums(mlir::Operation *op) const;
  /// Makes `op` compute the mean of the products of each micro-batch's
  /// estimates of its two operands.
  void averageProducts(mlir::Operation *op,
                       ValueDependencyAnalysis &dependencies);
  void recordSharding(mlir::Operation *op, const FactorSharding &sharding);
  FactorSharding inferSharding(mlir::Operation *op,
                               const ValueDependencyAnalysis &dependencies);
  /// Returns whether `operand` cannot be given the layout `required`.
  bool needsUnavailableBatch(mlir::OpOperand &operand,
                             const dist::Layout &required,
                             const ValueDependencyAnalysis &dependencies) const;
  mlir::LogicalResult
  legalizeResults(mlir::func::FuncOp step,
                  const llvm::DenseSet<mlir::Operation *> &unavailableOps,
                  const ValueDependencyAnalysis &dependencies);
  /// Redirects `operand` to its full-batch value unless its layout is
  /// `required`.
  mlir::LogicalResult
  legalizeOperand(mlir::OpOperand &operand, const dist::Layout &required,
                  const ValueDependencyAnalysis &dependencies);
  /// Returns the unsharded clone of `value`, creating it if necessary.
  mlir::Value getOrCreateFullBatchValue(mlir::Value value);
  dist::Layout getLayout(mlir::Value value) const;

  ShardingRuleCache &rules;
  /// The strategy's `statistics_per_micro_batch`.
  bool averagesProducts;
  /// A single-rank mesh, so that only its micro-batch axis can be sharded.
  dist::Mesh microBatchMesh;
  /// These two maps contain only ops and values that use the micro-batch axis.
  llvm::DenseMap<mlir::Operation *, FactorSharding> shardings;
  llvm::DenseMap<mlir::Value, dist::Layout> layouts;
  /// Maps a sharded value to its unsharded clone.
  mlir::IRMapping fullBatchValues;
};

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_COMPLETE_MICROBATCHSHARDING_H
