#include "passes/optimizer/BucketStorage.h"

#include "passes/optimizer/StepRewriter.h"

#include <numeric>

using namespace mlir;

namespace meshwright {

BucketStorage::BucketStorage(exec::BucketOp bucket,
                             ArrayRef<exec::UpdateRuleOp> rules,
                             RankClass &ranks, const Settings &settings)
    : bucket(bucket), rules(rules), ranks(ranks), builder(ranks.builder),
      settings(settings),
      mesh(*bucket.getMember(0).getLayout().getValue().mesh),
      fp8Slot(exec::Fp8Slot::fromWeightOp(bucket)),
      memberGradients(bucket.getMembers().size()) {
  bool isTrained = bucket.isUpdated() || bucket.getTrainedElsewhere();
  const dist::Layout &layout = bucket.getMember(0).getLayout().getValue();
  bool isSharded =
      isTrained ? settings.zero.stage > 0
                : settings.zero.stage == 3 &&
                      settings.isStoredMatrix(bucket.getMember(0).getLabel(),
                                              std::ssize(layout.dims));
  for (dist::Axis axis : layout.getReplicatedAxes()) {
    bool isZeroAxis =
        isSharded && mesh.getDisplayName(axis) == settings.zero.axis;
    (isZeroAxis ? zeroAxes : replicaAxes).push_back(axis);
  }
  constexpr int64_t kAlignment = exec::BucketOp::kAlignment;
  int64_t shardCount = mesh.getAxisSize(zeroAxes);
  shardSize = llvm::divideCeilSigned(exec::getElementCount(bucket),
                                     shardCount * kAlignment) *
              kAlignment;
  paddedSize = shardSize * shardCount;
  isOnHost = isTrained && settings.zero.offload;

  Type masterType = exec::getScalarType(bucket),
       halfType = bucket.getHalfType().value_or(nullptr);
  masterWeights =
      !isTrained && settings.isConstant(bucket.getMember(0).getLabel())
          ? builder.createLocalBuffer(shardSize, masterType)
          : builder.createBuffer(shardSize, masterType, isOnHost);
  // Weights that are gathered, or copied from the host, move in one type only.
  if (halfType &&
      !(bucket.getReadsMasterType() && (isOnHost || !zeroAxes.empty())))
    computeWeights =
        builder.createBuffer(shardSize, fp8Slot ? fp8Slot.type : halfType);
  else if (isOnHost)
    computeWeights = builder.createBuffer(shardSize, masterType);
  for (Value weights : {masterWeights, computeWeights})
    if (auto buffer =
            weights ? weights.getDefiningOp<exec::BufferOp>() : nullptr)
      buffer.setWeights(!buffer.getLocal() &&
                        !exec::isFp8(exec::getScalarType(buffer)));
  bindMembers(masterWeights, exec::Role::Weight);
  if (!bucket.isUpdated())
    return;

  createStates();
  bool accumulates = settings.microBatches > 1 || settings.accumulate;
  reducesEachMicroBatch =
      !accumulates || settings.zero.stage >= 2 || settings.deterministic;
  if (accumulates) {
    accumulator =
        builder.createBuffer(reducesEachMicroBatch ? shardSize : paddedSize,
                             masterType, isOnHost && reducesEachMicroBatch);
    auto buffer = accumulator.getDefiningOp<exec::BufferOp>();
    buffer.setPersistent(settings.accumulate);
    buffer.setAccumulator(settings.accumulate);
  }
  // A half-precision matmul result needs f32 only if it is summed or scaled.
  bool keepsHalfType = halfType && !bucket.getReadsMasterType() &&
                       bucket.getPartialAxes().empty() && !accumulates &&
                       bucket.getGradientScale().isExactlyValue(1);
  gradientType = keepsHalfType ? halfType : masterType;
}

/// States are stored like the weights if every member has the same ones, and
/// they have the member's shape.
void BucketStorage::createStates() {
  ArrayAttr names = rules.front().getStateNames();
  for (auto [index, rule] : llvm::enumerate(rules)) {
    ArrayAttr shapes = rule.getStateShapesAttr();
    Attribute weightShape = builder.getDenseI64ArrayAttr(
        bucket.getMember(index).getLayout().getValue().getGlobalShape());
    if (shapes && (rule.getStateNames() != names ||
                   !llvm::all_of(shapes, [&](Attribute shape) {
                     return shape == weightShape;
                   })))
      return createReplicatedStates();
  }
  for (StringRef name : names.getAsValueRange<StringAttr>()) {
    states.push_back(
        builder.createBuffer(shardSize, exec::getScalarType(bucket), isOnHost));
    bindMembers(states.back(), exec::Role::OptimizerState, (name + "/").str());
  }
}

ProcessGroup BucketStorage::getGroup(ArrayRef<dist::Axis> axes) const {
  return {ranks, mesh, axes, ~exec::BucketOp(bucket).getIndex()};
}

void BucketStorage::bindMembers(Value storage, exec::Role role,
                                StringRef prefix) {
  Location previousLocation = builder.getLoc();
  for (auto member : bucket.getMembers().getAsRange<exec::BucketMemberAttr>()) {
    builder.setLoc(member.getSource() ? Location(member.getSource())
                                      : bucket.getLoc());
    const dist::Layout &layout = member.getLayout().getValue();
    // Clamps `sign * start + addend` to [0, limit], where `start` is the index
    // in the member at which the rank's shard starts.
    auto clampShardStart = [&](int64_t sign, int64_t addend, int64_t limit) {
      return builder.getAttr<exec::RankDependentIntAttr>(
          ranks.tabulateByCoordinate(
              mesh, [&](const dist::Coordinate &coordinate) {
                int64_t start =
                    mesh.getIndexInGroup(coordinate, zeroAxes) * shardSize -
                    member.getOffset();
                return std::clamp<int64_t>(sign * start + addend, 0, limit);
              }));
    };
    exec::BindTensorOp::create(
        builder, storage,
        ranks.getTensorAttr(prefix + member.getLabel().getValue(), role,
                            layout.getGlobalShape(),
                            role == exec::Role::Gradient
                                ? bucket.getGradientScale().convertToDouble()
                                : 1),
        ranks.getShardAttr(layout, replicaAxes),
        /*begin=*/clampShardStart(1, 0, member.getSize()),
        /*end=*/clampShardStart(1, shardSize, member.getSize()),
        /*offset=*/clampShardStart(-1, 0, shardSize));
  }
  builder.setLoc(previousLocation);
}

// Explicit zeros for the gaps avoid a memset of the whole array.
SmallVector<exec::InsertedSlice>
BucketStorage::layOutMembers(ArrayRef<Array> values, Type type) {
  SmallVector<exec::InsertedSlice> slices;
  for (auto [index, value] : llvm::enumerate(values)) {
    exec::BucketMemberAttr member = bucket.getMember(index);
    int64_t end = member.getOffset() + member.getSize();
    int64_t gapSize =
        (index + 1 < values.size() ? bucket.getMember(index + 1).getOffset()
                                   : paddedSize) -
        end;
    slices.push_back({value, exec::StridedIndexMap::getDense(
                                 member.getSize(), member.getOffset())});
    slices.push_back({builder.createConstant(gapSize, type, 0),
                      exec::StridedIndexMap::getDense(gapSize, end)});
  }
  return slices;
}

Array BucketStorage::getLocalShard(const Array &unsharded) const {
  return view(unsharded, exec::StridedIndexMap::getDense(shardSize), shardSize,
              getGroup(zeroAxes).getMemberIndex() * shardSize);
}

Array BucketStorage::moveToStateSpace(const Array &array) const {
  return isOnHost ? copyBetweenSpaces(array, /*toHost=*/true) : array;
}

//===----------------------------------------------------------------------===//
// Weights
//===----------------------------------------------------------------------===//

void BucketStorage::initializeWeights(ValueRange values) {
  Type type = exec::getScalarType(masterWeights);
  SmallVector<exec::InsertedSlice> slices = layOutMembers(
      llvm::map_to_vector(
          values, [&](Value value) { return builder.wrapTensor(value); }),
      type);
  if (isOnHost || !zeroAxes.empty())
    slices = {{moveToStateSpace(
        getLocalShard(builder.insertSlices(paddedSize, type, slices)))}};
  for (const exec::InsertedSlice &slice : slices)
    builder.writeBuffer(slice.array, masterWeights, {slice.indexMap.offset});
  for (Value state : states)
    builder.writeBuffer(builder.createConstant(shardSize, type, 0), state);
  for (ArrayRef<Value> memberStates : replicatedStates)
    for (Value state : memberStates)
      builder.writeBuffer(
          builder.createConstant(exec::getElementCount(state), type, 0), state);
}

void BucketStorage::refreshComputeWeights() {
  if (computeWeights)
    writeComputeWeights(builder.readBuffer(masterWeights), isOnHost,
                        computeWeights, fp8Slot);
}

Array BucketStorage::allGatherWeights() {
  return getGroup(zeroAxes).allGather(
      builder.readBuffer(computeWeights ? computeWeights : masterWeights));
}

Array BucketStorage::readUnshardedMasterWeights() {
  return isOnHost || !zeroAxes.empty() ? Array()
                                       : builder.readBuffer(masterWeights);
}

void BucketStorage::assignWeight(size_t memberIndex, const Array &value,
                                 const Array &condition) {
  int64_t offset = bucket.getMember(memberIndex).getOffset();
  Array newValue = value, isAssigned = condition;
  if (!zeroAxes.empty()) {
    newValue = getLocalShard(pad(value, 0, offset, paddedSize));
    Array indices = getLocalShard(builder.createIota(paddedSize));
    isAssigned = condition & (indices >= static_cast<double>(offset)) &
                 (indices < static_cast<double>(offset + value.size()));
    offset = 0;
  }
  for (Value buffer : {masterWeights, computeWeights}) {
    if (!buffer)
      continue;
    Array old =
        slice(builder.readBuffer(buffer), 0, offset, offset + newValue.size());
    builder.writeBuffer(
        convert(select(isAssigned, newValue, old), exec::getScalarType(buffer)),
        buffer, {offset});
  }
}

//===----------------------------------------------------------------------===//
// Gradients
//===----------------------------------------------------------------------===//

void BucketStorage::zeroGradients() {
  if (accumulator)
    builder.writeBuffer(
        builder.createConstant(exec::getElementCount(accumulator), gradientType,
                               0),
        accumulator);
}

// In deterministic mode, every ZeRO stage reduces the axes in the same order.
// Otherwise ZeRO's axis goes first, which shrinks the other reductions.
Array BucketStorage::reduceGradient(Array localGradient) const {
  dist::Axes partialAxes(exec::BucketOp(bucket).getPartialAxes());
  bool scatters =
      !zeroAxes.empty() && llvm::is_contained(partialAxes, zeroAxes.front());
  Array sum =
      scatters ? std::move(localGradient) : getLocalShard(localGradient);
  if (settings.deterministic) {
    for (dist::Axis axis : partialAxes)
      sum = llvm::is_contained(zeroAxes, axis)
                ? getGroup(axis).reduceScatter(sum)
                : getGroup(axis).allReduce(sum);
    return sum;
  }
  if (scatters) {
    sum = getGroup(zeroAxes).reduceScatter(sum);
    llvm::erase(partialAxes, zeroAxes.front());
  }
  if (!settings.getTarget().isGpu())
    return getGroup(partialAxes).allReduce(sum);
  // On a GPU, atomics and NCCL's reduction order give replicas of a gradient
  // different last bits. One replica contributes, so that all get its bits.
  dist::Axes unreducedAxes = replicaAxes;
  llvm::erase_if(unreducedAxes, [&](dist::Axis axis) {
    return llvm::is_contained(partialAxes, axis);
  });
  return getGroup(replicaAxes)
      .allReduce(ranks.keepOnFirstRank(sum, mesh, unreducedAxes));
}

void BucketStorage::addGradient(size_t memberIndex,
                                const Array &memberGradient) {
  memberGradients[memberIndex] = gradientType.isF32()
                                     ? getF32MatmulResult(memberGradient)
                                     : convert(memberGradient, gradientType);
  if (++addedGradientCount % memberGradients.size() != 0)
    return;
  Array flat = builder.insertSlices(
      paddedSize, gradientType, layOutMembers(memberGradients, gradientType));
  std::ranges::fill(memberGradients, Array());
  if (reducesEachMicroBatch)
    flat = moveToStateSpace(reduceGradient(flat));
  if (accumulator)
    builder.writeBuffer(builder.readBuffer(accumulator) + flat, accumulator);
  else
    setReducedGradient(flat);
}

void BucketStorage::finishGradients() {
  if (!accumulator)
    return;
  Array sum = builder.readBuffer(accumulator);
  setReducedGradient(
      reducesEachMicroBatch ? sum : moveToStateSpace(reduceGradient(sum)));
}

void BucketStorage::setReducedGradient(const Array &reducedGradient) {
  constexpr int64_t kMaxBlockSize = 4096;
  gradient =
      convert(reducedGradient * bucket.getGradientScale().convertToDouble(),
              gradientType);
  bindMembers(gradient.value, exec::Role::Gradient);
  // Blocks of `kAlignment` hold the same elements for every bucket size.
  int64_t blockSize = settings.deterministic
                          ? exec::BucketOp::kAlignment
                          : std::gcd(shardSize, kMaxBlockSize);
  Array blocks = reshape(gradient, {shardSize / blockSize, blockSize});
  blockSquares = ranks.keepOnFirstRank(flatten(sum(blocks * blocks, 1)), mesh,
                                       replicaAxes);
  if (isOnHost)
    blockSquares = copyBetweenSpaces(blockSquares, /*toHost=*/false);
}

void BucketStorage::emitUpdate() {
  if (bucket.getMemberRules())
    return builder.runInCacheScope([&] { emitTensorUpdates(); });
  exec::UpdateOp::create(builder, bucket.getRuleAttr(), gradient.value,
                         masterWeights, states, computeWeights,
                         bucket.getFp8Buffers(), bucket.getFp8IndexAttr());
}

} // namespace meshwright
