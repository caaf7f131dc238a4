#include "passes/lower/ProcessGroup.h"

#include "passes/analysis/StepFunction.h"

using namespace mlir;
using namespace meshwright::dist;
using namespace meshwright::exec;

namespace meshwright {

const Mesh &getWorldMesh(ModuleOp module) {
  return buildMeshAttr(module.getContext(), "all", {"rank"},
                       {countRanks(module)}, {})
      .getValue();
}

RankDependentInt ProcessGroup::getMemberIndex() const {
  return ranks.tabulateByCoordinate(mesh, [&](const Coordinate &coordinate) {
    return mesh.getIndexInGroup(coordinate, axes);
  });
}

static Coordinate getMemberCoordinate(Coordinate coordinate, const Mesh &mesh,
                                      ArrayRef<Axis> axes, int64_t member) {
  mesh.setIndexInGroup(coordinate, axes, member);
  return coordinate;
}

Coordinate ProcessGroup::getCoordinate(int64_t member) const {
  return getMemberCoordinate(ranks.getFirstCoordinate(mesh), mesh, axes,
                             member);
}

Array ProcessGroup::emitCollective(CollectiveKind kind, ReductionKind reduction,
                                   const Array &x,
                                   ArrayRef<int64_t> resultShape) const {
  exec::Builder &builder = ranks.builder;
  if (getMemberCount() == 1 || x.size() == 0)
    return reshape(x, resultShape);
  return builder.createUniqueArray<CollectiveOp>(
      resultShape, x.getElementType(), kind, toCombiner(reduction), x.value,
      MeshAttr::get(builder.getContext(), mesh), axes, channelId);
}

/// Floating-point addition is commutative, so a group of two needs no fixed
/// order.
bool ProcessGroup::needsOrderedSum(const Array &x, ReductionKind kind) const {
  return ranks.builder.getTarget().deterministic &&
         kind == ReductionKind::Sum && x.isFloat() && getMemberCount() > 2 &&
         x.size() > 0;
}

Array ProcessGroup::allReduce(const Array &x, ReductionKind kind) const {
  if (!needsOrderedSum(x, kind))
    return emitCollective(CollectiveKind::AllReduce, kind, x, x.shape);
  int64_t paddedSize =
      llvm::divideCeilSigned(x.size(), getMemberCount()) * getMemberCount();
  Array sums =
      allGather(reduceScatterInOrder(pad(flatten(x), 0, 0, paddedSize)));
  return reshape(slice(sums, 0, 0, x.size()), x.shape);
}

Array ProcessGroup::reduceScatter(const Array &x, ReductionKind kind) const {
  return needsOrderedSum(x, kind)
             ? reduceScatterInOrder(x)
             : emitCollective(CollectiveKind::ReduceScatter, kind, x,
                              x.size() / getMemberCount());
}

Array ProcessGroup::allGather(const Array &x) const {
  return emitCollective(CollectiveKind::AllGather, ReductionKind::Sum, x,
                        x.size() * getMemberCount());
}

/// A reduce-scatter as an all-to-all, after which each rank adds its chunks in
/// member order.
Array ProcessGroup::reduceScatterInOrder(const Array &x) const {
  exec::Builder &builder = ranks.builder;
  int64_t chunkSize = x.size() / getMemberCount();
  StridedIndexMap chunk = StridedIndexMap::getDense(chunkSize);
  SmallVector<Value> sent;
  SmallVector<Attribute> peers;
  SmallVector<InsertedSlice> chunks;
  for (int64_t distance : llvm::seq(getMemberCount())) {
    auto getPeerIndex = [&](const Coordinate &coordinate) {
      return (mesh.getIndexInGroup(coordinate, axes) + distance) %
             getMemberCount();
    };
    RankDependentInt start =
        ranks.tabulateByCoordinate(mesh, getPeerIndex) * chunkSize;
    chunks.push_back({view(x, chunk, chunkSize, start), chunk, start});
    if (distance == 0)
      continue;
    sent.push_back(chunks.back().array.value);
    peers.push_back(RankDependentIntAttr::get(
        builder.getContext(),
        ranks.tabulateByCoordinate(mesh, [&](const Coordinate &coordinate) {
          return mesh.getRank(getMemberCoordinate(coordinate, mesh, axes,
                                                  getPeerIndex(coordinate)));
        })));
  }
  peers.append(SmallVector<Attribute>(peers));
  auto exchange = ExchangeOp::create(builder, ValueRange(sent).getTypes(), sent,
                                     builder.getArrayAttr(peers), channelId);
  for (auto [slice, received] :
       llvm::zip(llvm::drop_begin(chunks), exchange.getReceived()))
    slice.array = builder.wrapTensor(received);

  Array stacked = builder.insertSlices({getMemberCount(), chunkSize},
                                       x.getElementType(), chunks);
  Array sum = slice(stacked, 0, 0, 1);
  for (int64_t member : llvm::seq<int64_t>(1, getMemberCount()))
    sum = sum + slice(stacked, 0, member, member + 1);
  return flatten(convert(sum, x.getElementType()));
}

} // namespace meshwright
