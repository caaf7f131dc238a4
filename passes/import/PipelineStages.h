// Partitions a model into pipeline stages of similar cost, at boundaries that
// few values cross.

#ifndef MESHWRIGHT_PASSES_IMPORT_PIPELINESTAGES_H
#define MESHWRIGHT_PASSES_IMPORT_PIPELINESTAGES_H

#include "passes/strategy/Strategy.h"

#include "mlir/IR/BuiltinOps.h"

namespace meshwright {

/// Divides `costs` into `partCount` contiguous ranges that minimize the maximum
/// total cost, and returns the start index of each range. Requires
/// `costs.size() >= partCount`.
std::vector<size_t> partitionByCost(ArrayRef<double> costs, size_t partCount);

/// Estimates the run time of `op`, in units of matmul flops.
double estimateFlops(mlir::Operation *op);

/// The values that are live at a point in a sequence of ops, each with its
/// number of remaining uses. A stage boundary at that point would transfer
/// them.
using LiveValueMap = llvm::DenseMap<mlir::Value, size_t>;
/// Advances `liveValues` from the point before `op` to the point after it.
void updateLiveValues(mlir::Operation *op, LiveValueMap &liveValues);

/// Replaces the module's only mesh with a mesh for each stage, and assigns each
/// op of `step` to one of them. Throws `SourceError`.
void partitionPipelineStages(mlir::ModuleOp module, mlir::Block &step,
                             const Strategy &strategy);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_IMPORT_PIPELINESTAGES_H
