// Propagates the shardings of the annotated values to every op.
//
// A forward sweep selects for each op the sharding with the lowest
// communication cost, given the layouts of its operands. A backward sweep then
// shards each op further along the axes that all its users shard.

#ifndef MESHWRIGHT_PASSES_COMPLETE_SHARDINGPROPAGATION_H
#define MESHWRIGHT_PASSES_COMPLETE_SHARDINGPROPAGATION_H

#include "passes/analysis/StepFunction.h"
#include "passes/complete/FactorSharding.h"
#include "passes/complete/MeshAssignment.h"
#include "passes/complete/ShardingRuleCache.h"
#include "passes/reshard/ReshardPlanCache.h"

#include "llvm/ADT/DenseSet.h"

namespace meshwright {

/// Considers only the mesh axes; `MicroBatchSharding` handles the micro-batch
/// axis. Costs are in the unit of `ReshardPlan::cost`.
class ShardingPropagation {
public:
  /// Runs the propagation. May clone inputs and constants; see `assignMeshes`.
  ShardingPropagation(mlir::Block &step, ShardingRuleCache &rules);

  const FactorSharding &getSharding(mlir::Operation *op) const {
    return shardings.at(op);
  }
  const dist::Layout &getLayout(mlir::Value value) const {
    return layouts.at(value);
  }

private:
  void readAnnotations(mlir::Block &step);
  void setSharding(mlir::Operation *op, const FactorSharding &sharding);

  FactorSharding selectSharding(mlir::Operation *op);
  void propagatePartials(mlir::Operation *op, FactorSharding &sharding);
  void propagateFromUsers(mlir::Operation *op);
  std::optional<dist::Layout> getRequiredLayout(mlir::OpOperand &use) const;

  double computeReshardCost(mlir::Value value, const dist::Layout &source,
                            const dist::Layout &target);
  double computeOperandCost(mlir::Operation *op,
                            const FactorSharding &sharding);
  double computeTotalCost(mlir::Operation *op, const FactorSharding &sharding);

  ShardingRuleCache &rules;
  MeshAssignment meshes;
  ValueDependencyAnalysis dependencies;
  ReshardPlanCache reshardPlans;
  /// The names of the axes along which an annotation shards dimension 0 of a
  /// value that depends on an input and on no parameter.
  llvm::DenseSet<llvm::StringRef> dataParallelAxes;
  llvm::DenseMap<mlir::Operation *, FactorSharding> shardings;
  llvm::DenseMap<mlir::Value, dist::Layout> layouts;
  /// During the forward sweep, the layouts that earlier ops convert each value
  /// to. Later ops reuse those conversions at no cost.
  llvm::DenseMap<mlir::Value, SmallVector<dist::Layout, 0>> convertedLayouts;
};

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_COMPLETE_SHARDINGPROPAGATION_H
