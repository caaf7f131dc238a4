// Assigns each op of the step function to the mesh that it runs on.

#ifndef MESHWRIGHT_PASSES_COMPLETE_MESHASSIGNMENT_H
#define MESHWRIGHT_PASSES_COMPLETE_MESHASSIGNMENT_H

#include "dialects/dist/Dist.h"

#include "llvm/ADT/DenseMap.h"

namespace meshwright {

using MeshAssignment = llvm::DenseMap<mlir::Operation *, const dist::Mesh *>;

/// Returns the first `dist.shard` user of `value` in block order, or null.
dist::ShardOp findShardOp(mlir::Value value);

/// Assigns each op of `step` the first of these meshes that exists:
///  1. the mesh of a `dist.shard` on one of its results;
///  2. the mesh that `pipeline.stages` selected for it;
///  3. the mesh of a parameter, if the op is the first to combine that
///     parameter with an input;
///  4. the mesh of its last-defined operand, preferring activations to weights
///     and weights to other values;
///  5. the mesh of its first user;
///  6. the first mesh of the module.
///
/// An input or constant without a `dist.shard` is cloned onto each mesh that
/// uses it, so that it needs no transfer.
MeshAssignment assignMeshes(mlir::Block &step);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_COMPLETE_MESHASSIGNMENT_H
