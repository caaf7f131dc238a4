#include "passes/lower/RankClass.h"

using namespace mlir;
using namespace meshwright::dist;
using meshwright::exec::RankDependentInt;

namespace meshwright {

static void clearIfAllZero(std::vector<int64_t> &terms) {
  if (llvm::all_of(terms, [](int64_t term) { return term == 0; }))
    terms.clear();
}

RankDependentInt
RankClass::tabulateByRank(llvm::function_ref<int64_t(int64_t)> getValue) const {
  RankDependentInt number{getValue(ranks.front())};
  for (int64_t rank : ranks)
    number.byRank.push_back(getValue(rank) - number.constant);
  clearIfAllZero(number.byRank);
  return number;
}

RankDependentInt RankClass::tabulateByCoordinate(const Mesh &mesh,
                                                 CoordinateFunction getValue) {
  std::vector<Coordinate> &rankCoordinates = coordinatesByMesh[&mesh];
  if (rankCoordinates.empty())
    for (int64_t rank : ranks)
      rankCoordinates.push_back(mesh.getCoordinate(rank));
  Coordinate microBatchCoordinate = getFirstCoordinate(mesh);
  RankDependentInt number{getValue(microBatchCoordinate)};
  for (Coordinate &coordinate : rankCoordinates) {
    coordinate.microBatch = microBatches.begin;
    number.byRank.push_back(getValue(coordinate) - number.constant);
  }
  number.byMicroBatch.resize(microBatchCount);
  while (++microBatchCoordinate.microBatch < microBatches.end)
    number.byMicroBatch[microBatchCoordinate.microBatch] =
        getValue(microBatchCoordinate) - number.constant;
  clearIfAllZero(number.byRank);
  clearIfAllZero(number.byMicroBatch);
  return number;
}

Array RankClass::keepOnFirstRank(const Array &x, const Mesh &mesh,
                                 ArrayRef<Axis> axes) {
  RankDependentInt index =
      tabulateByCoordinate(mesh, [&](const Coordinate &coordinate) {
        return mesh.getIndexInGroup(coordinate, axes);
      });
  if (index.isConstant())
    return index.constant == 0
               ? x
               : builder.createConstant(x.shape, x.getElementType(), 0);
  return convert(select(equal(builder.createScalarArgument(index), 0), x, 0),
                 x.getElementType());
}

exec::ShardAttr RankClass::getShardAttr(const Layout &layout,
                                        ArrayRef<Axis> replicaAxes) {
  const Mesh &mesh = *layout.mesh;
  MLIRContext *context = builder.getContext();
  auto toAttribute = [&](CoordinateFunction getValue) {
    return exec::RankDependentIntAttr::get(
        context, tabulateByCoordinate(mesh, getValue));
  };
  Shape sizes, extents;
  SmallVector<Attribute> offsets;
  for (const Factor &factor : layout.getFactors()) {
    sizes.push_back(factor.size);
    extents.push_back(factor.getShard(mesh, getFirstCoordinate(mesh)).size());
    offsets.push_back(toAttribute([&](const Coordinate &coordinate) {
      return factor.getShard(mesh, coordinate).begin;
    }));
  }
  Interval shardMicroBatches =
      layout.isShardedAlong(kMicroBatchAxis) ? microBatches : Interval{0, 1};
  return exec::ShardAttr::get(
      context, builder.getDenseI64ArrayAttr(sizes),
      builder.getDenseI64ArrayAttr(extents), builder.getArrayAttr(offsets),
      toAttribute([&](const Coordinate &coordinate) {
        return mesh.getIndexInGroup(coordinate, replicaAxes);
      }),
      shardMicroBatches.begin, shardMicroBatches.size());
}

void RankClass::bindTensor(Value storage, exec::TensorAttr tensor,
                           const Layout &layout,
                           const RankDependentInt &offset) {
  auto toAttribute = [&](const RankDependentInt &number) {
    return exec::RankDependentIntAttr::get(builder.getContext(), number);
  };
  exec::BindTensorOp::create(
      builder, storage, tensor,
      getShardAttr(layout, layout.getReplicatedAxes()), toAttribute({}),
      toAttribute({llvm::product_of(getLocalShape(layout))}),
      toAttribute(offset));
}

exec::TensorAttr RankClass::getTensorAttr(const Twine &name, exec::Role role,
                                          ArrayRef<int64_t> shape,
                                          double scale) const {
  return exec::TensorAttr::get(
      builder.getContext(), builder.getStringAttr(name), role,
      builder.getDenseI64ArrayAttr(shape),
      scale == 1 ? nullptr : builder.getF64FloatAttr(scale), std::nullopt,
      nullptr);
}

Value RankClass::declareScalar(StringRef name, exec::Role role, Type type,
                               const Mesh &world) {
  Value buffer = builder.createBuffer(1, type);
  bindTensor(buffer, getTensorAttr(name, role, {}),
             Layout::getReplicated(world, {}));
  return buffer;
}

} // namespace meshwright
