// Applies per-tensor update rules to a bucket. Each rank gathers the members,
// updates them whole, and keeps its shard. Without sharding, no data moves.

#include "passes/optimizer/BucketStorage.h"
#include "passes/optimizer/StepRewriter.h"

using namespace mlir;

namespace meshwright {

/// Returns the position of the rank's shard in the unsharded tensor. The result
/// has no array.
static exec::InsertedSlice locateShard(RankClass &ranks,
                                       const dist::Layout &layout) {
  const dist::Mesh &mesh = *layout.mesh;
  SmallVector<dist::Factor, 4> factors = layout.getFactors();
  Shape sizes, extents;
  for (const dist::Factor &factor : factors) {
    sizes.push_back(factor.size);
    extents.push_back(
        factor.getShard(mesh, ranks.getFirstCoordinate(mesh)).size());
  }
  Shape strides = exec::getRowMajorStrides(sizes);
  return {
      {},
      exec::StridedIndexMap::getStrided(extents, strides),
      ranks.tabulateByCoordinate(mesh, [&](const dist::Coordinate &coordinate) {
        int64_t index = 0;
        for (auto [factor, stride] : llvm::zip(factors, strides))
          index += factor.getShard(mesh, coordinate).begin * stride;
        return index;
      })};
}

void BucketStorage::createReplicatedStates() {
  for (auto [index, rule] : llvm::enumerate(rules)) {
    auto &buffers = replicatedStates.emplace_back();
    for (auto [name, shapeAttr] :
         llvm::zip(rule.getStateNames().getAsValueRange<StringAttr>(),
                   rule.getStateShapesAttr().getAsRange<DenseI64ArrayAttr>())) {
      ArrayRef<int64_t> shape = shapeAttr;
      buffers.push_back(builder.createBuffer(llvm::product_of(shape),
                                             exec::getScalarType(bucket)));
      ranks.bindTensor(
          buffers.back(),
          ranks.getTensorAttr(name + "/" +
                                  bucket.getMember(index).getLabel().getValue(),
                              exec::Role::OptimizerState, shape),
          dist::Layout::getReplicated(mesh, shape));
    }
  }
}

SmallVector<Array> BucketStorage::gatherMembers(const Array &shard) {
  Array flat = getGroup(zeroAxes).allGather(
      isOnHost ? copyBetweenSpaces(shard, /*toHost=*/false) : shard);
  SmallVector<Array> values;
  for (auto member : bucket.getMembers().getAsRange<exec::BucketMemberAttr>()) {
    const dist::Layout &layout = member.getLayout().getValue();
    exec::InsertedSlice local = locateShard(ranks, layout);
    local.array = slice(flat, 0, member.getOffset(),
                        member.getOffset() + member.getSize());
    // A sum with zeros is exact, and accepts uneven and strided shards.
    values.push_back(
        layout.getShardedAxes().empty()
            ? local.array
            : getGroup(layout.getShardedAxes())
                  .allReduce(builder.insertSlices(
                      layout.getGlobalShape(), builder.getF32Type(), local)));
  }
  return values;
}

Array BucketStorage::shardMembers(ArrayRef<Array> values) {
  SmallVector<Array> localValues;
  for (auto [index, value] : llvm::enumerate(values)) {
    exec::BucketMemberAttr member = bucket.getMember(index);
    exec::InsertedSlice local =
        locateShard(ranks, member.getLayout().getValue());
    localValues.push_back(
        view(value, local.indexMap, member.getSize(), local.shift));
  }
  Type type = builder.getF32Type();
  return synchronizeReplicas(
      getLocalShard(builder.insertSlices(paddedSize, type,
                                         layOutMembers(localValues, type))),
      replicaAxes);
}

// A GPU's matmuls and reductions may accumulate with atomics.
Array BucketStorage::synchronizeReplicas(const Array &value,
                                         ArrayRef<dist::Axis> axes) {
  if (!settings.getTarget().isGpu() || settings.deterministic)
    return value;
  return getGroup(axes).allReduce(ranks.keepOnFirstRank(value, mesh, axes));
}

void BucketStorage::emitTensorUpdates() {
  SmallVector<Value> flatBuffers{masterWeights};
  flatBuffers.append(states);
  // Indexed by the flat buffer, and then by the member.
  auto values = llvm::map_to_vector(flatBuffers, [&](Value buffer) {
    return gatherMembers(builder.readBuffer(buffer));
  });
  SmallVector<Array> gradients = gatherMembers(gradient);
  dist::Axes allAxes =
      dist::Layout::getReplicated(mesh, {}).getReplicatedAxes();
  for (auto [member, rule] : llvm::enumerate(rules)) {
    ArrayRef<Value> ownBuffers;
    if (!replicatedStates.empty())
      ownBuffers = replicatedStates[member];
    SmallVector<Value> operands;
    for (ArrayRef<Array> memberValues : values)
      operands.push_back(memberValues[member].value);
    for (Value buffer : ownBuffers)
      operands.push_back(builder.readBuffer(buffer).value);
    auto update = exec::UpdateTensorOp::create(
        builder, ValueRange(operands).getTypes(), rule.getSymName(),
        gradients[member].value, operands);
    for (auto [memberValues, result] : llvm::zip(values, update.getResults()))
      memberValues[member] = builder.wrapTensor(result);
    for (auto [buffer, result] :
         llvm::zip(ownBuffers, update.getResults().drop_front(values.size())))
      builder.writeBuffer(
          synchronizeReplicas(builder.wrapTensor(result), allAxes), buffer);
  }
  // All values are computed before any flat buffer changes.
  auto shards = llvm::map_to_vector(
      values, [&](ArrayRef<Array> members) { return shardMembers(members); });
  for (auto [shard, buffer] : llvm::zip(shards, flatBuffers))
    builder.writeBuffer(moveToStateSpace(shard), buffer);
  if (computeWeights)
    writeComputeWeights(shards.front(), /*isOnHost=*/false, computeWeights,
                        fp8Slot);
}

} // namespace meshwright
