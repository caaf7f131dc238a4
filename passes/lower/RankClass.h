// The ranks and micro-batches that share one lowered function.

#ifndef MESHWRIGHT_PASSES_LOWER_RANKCLASS_H
#define MESHWRIGHT_PASSES_LOWER_RANKCLASS_H

#include "dialects/exec/Builder.h"

namespace meshwright {

using exec::Array;

/// All members have the shapes of the first rank and micro-batch. A value that
/// differs among them becomes a `RankDependentInt`, which the runtime resolves.
class RankClass {
public:
  using CoordinateFunction =
      llvm::function_ref<int64_t(const dist::Coordinate &)>;

  RankClass(exec::Builder &builder, ArrayRef<int64_t> ranks,
            int64_t microBatchCount)
      : builder(builder), ranks(ranks), microBatchCount(microBatchCount) {}

  ArrayRef<int64_t> getRanks() const { return ranks; }
  dist::Coordinate getFirstCoordinate(const dist::Mesh &mesh) const {
    return mesh.getCoordinate(ranks.front(), microBatches.begin);
  }
  Shape getLocalShape(const dist::Layout &layout) const {
    return layout.getLocalShape(getFirstCoordinate(*layout.mesh));
  }

  /// Evaluates `getValue` at the coordinate in `mesh` of each member. It must
  /// be the sum of a term for the rank and a term for the micro-batch.
  exec::RankDependentInt tabulateByCoordinate(const dist::Mesh &mesh,
                                              CoordinateFunction getValue);
  exec::RankDependentInt
  tabulateByRank(llvm::function_ref<int64_t(int64_t)> getValue) const;

  /// Returns `x` on the ranks whose coordinates along `axes` are all 0, and
  /// zeros on the others.
  Array keepOnFirstRank(const Array &x, const dist::Mesh &mesh,
                        ArrayRef<dist::Axis> axes);

  /// Describes the rank's shard of `layout`, which is replicated along
  /// `replicaAxes`.
  exec::ShardAttr getShardAttr(const dist::Layout &layout,
                               ArrayRef<dist::Axis> replicaAxes);
  /// Tells the runtime that the rank's shard of `tensor` starts at element
  /// `offset` of `storage`.
  void bindTensor(mlir::Value storage, exec::TensorAttr tensor,
                  const dist::Layout &layout,
                  const exec::RankDependentInt &offset = {});
  exec::TensorAttr getTensorAttr(const llvm::Twine &name, exec::Role role,
                                 ArrayRef<int64_t> shape,
                                 double scale = 1) const;
  /// Creates a buffer of one element, which every rank of `world` has, and
  /// binds it to the tensor `name`.
  mlir::Value declareScalar(llvm::StringRef name, exec::Role role,
                            mlir::Type type, const dist::Mesh &world);

  exec::Builder &builder;
  /// The micro-batches for which code is currently emitted.
  dist::Interval microBatches{0, 1};

private:
  ArrayRef<int64_t> ranks;
  int64_t microBatchCount;
  llvm::DenseMap<const dist::Mesh *, std::vector<dist::Coordinate>>
      coordinatesByMesh;
};

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_LOWER_RANKCLASS_H
