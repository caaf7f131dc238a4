// Emits collectives on flat arrays.

#ifndef MESHWRIGHT_PASSES_LOWER_PROCESSGROUP_H
#define MESHWRIGHT_PASSES_LOWER_PROCESSGROUP_H

#include "passes/lower/RankClass.h"

namespace meshwright {

/// The ranks whose coordinates in `mesh` differ only along `axes`. On a
/// deterministic target, sums are accumulated in member order for every size.
class ProcessGroup {
public:
  ProcessGroup(RankClass &ranks, const dist::Mesh &mesh,
               ArrayRef<dist::Axis> axes, int64_t channelId)
      : ranks(ranks), mesh(mesh), axes(axes), channelId(channelId) {}

  int64_t getMemberCount() const { return mesh.getAxisSize(axes); }
  /// Returns each rank's index in its group.
  exec::RankDependentInt getMemberIndex() const;
  /// Returns the coordinate of `member` in the group of the class's first rank.
  dist::Coordinate getCoordinate(int64_t member) const;

  Array allReduce(const Array &x,
                  ReductionKind kind = ReductionKind::Sum) const;
  /// `x` consists of one equal chunk for each member.
  Array reduceScatter(const Array &x,
                      ReductionKind kind = ReductionKind::Sum) const;
  Array allGather(const Array &x) const;

private:
  Array emitCollective(exec::CollectiveKind kind, ReductionKind reduction,
                       const Array &x, ArrayRef<int64_t> resultShape) const;
  bool needsOrderedSum(const Array &x, ReductionKind kind) const;
  Array reduceScatterInOrder(const Array &x) const;

  RankClass &ranks;
  const dist::Mesh &mesh;
  dist::Axes axes;
  int64_t channelId;
};

/// Returns a mesh of one axis with all ranks of `module`.
const dist::Mesh &getWorldMesh(mlir::ModuleOp module);

/// Returns the group of all ranks. Its channel ID differs from those of `comm`
/// ops, which are not negative, and of buckets, which count down from -1.
inline ProcessGroup getWorldGroup(RankClass &ranks, const dist::Mesh &world) {
  return {ranks, world, 0, INT32_MIN};
}

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_LOWER_PROCESSGROUP_H
