#include "passes/lower/OpLowering.h"

#include "dialects/comm/Comm.h"
#include "dialects/nn/ops/Matmul.h"
#include "passes/analysis/StepFunction.h"
#include "passes/schedule/FragmentId.h"
#include "passes/strategy/SourceError.h"

#include "llvm/Support/SaveAndRestore.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;
using namespace meshwright::dist;
using meshwright::exec::Function;
using meshwright::exec::RankDependentInt;
using meshwright::exec::StridedIndexMap;

namespace meshwright {

nn::ParameterOp getSourceParameter(Value value) {
  if (!isRematerializableSource(value))
    return nullptr;
  Operation *op = value.getDefiningOp();
  while (op->getNumOperands() > 0)
    op = op->getOperand(0).getDefiningOp();
  return dyn_cast<nn::ParameterOp>(op);
}

//===----------------------------------------------------------------------===//
// Values
//===----------------------------------------------------------------------===//

void OpLowering::setArray(Value value, const Array &array) {
  undoLog.emplace_back(value, std::exchange(arrays[value], array));
}

void OpLowering::runInScope(llvm::function_ref<void()> body) {
  size_t undoLogSize = undoLog.size();
  Array outerStep = step;
  builder.runInCacheScope(body);
  step = outerStep;
  for (; undoLog.size() > undoLogSize; undoLog.pop_back())
    arrays[undoLog.back().first] = undoLog.back().second;
}

void OpLowering::invalidateWeights() {
  for (Value weight : std::exchange(weights, {}))
    arrays.erase(weight);
}

Array OpLowering::getLocalArray(Value value) {
  if (readsSavedArrays && savedArrays.contains(value))
    return savedArrays.at(value);
  if (!arrays.lookup(value)) {
    assert(isRematerializableSource(value) &&
           "the schedule orders a use before its definition");
    Location userLocation = builder.getLoc();
    lower({value.getDefiningOp()});
    builder.setLoc(userLocation);
    if (getSourceParameter(value))
      llvm::append_range(weights, value.getDefiningOp()->getResults());
  }
  return arrays.lookup(value);
}

void OpLowering::lower(const HorizontalFusionGroup &group) {
  Operation *op = group.back();
  builder.setLoc(NameLoc::get(op->getName().getIdentifier(), op->getLoc()));
  if (op->hasAttr(kRecomputedAttrName))
    aliasForwardOperands(op);
  SmallVector<nn::Arrays> results = group.size() > 1
                                        ? lowerFusedLinears(group, *this)
                                        : SmallVector<nn::Arrays>{lowerOp(op)};
  for (auto [member, memberResults] : llvm::zip(group, results))
    for (auto [result, array] : llvm::zip(member->getResults(), memberResults))
      setArray(result, exec::isFp8(array.getElementType())
                           ? array
                           : convert(array, dist::getScalarType(result)));
  for (Operation *member : group)
    saveInFp8(member);
}

/// Sets the `savedArrays` of the results of `op`, if it has any. Those that no
/// gradient reads are removed as dead code.
void OpLowering::saveInFp8(Operation *op) {
  if (ArrayRef slots = nn::getFp8Slots(op); slots.size() > nn::Fp8Result) {
    exec::Fp8Slot slot = getFp8Slot(slots[nn::Fp8Result]);
    savedArrays[op->getResult(0)] = exec::dequantize(
        {quantize(getLocalArray(op->getResult(0)), slot), slot});
    return;
  }
  auto isSaved = [&](Value operand) { return savedArrays.contains(operand); };
  if (!isActivationOp(op) || llvm::none_of(op->getOperands(), isSaved) ||
      !llvm::all_of(op->getOperands(), [&](Value operand) {
        return isSaved(operand) || operand.getDefiningOp<nn::ConstantOp>();
      }))
    return;
  llvm::SaveAndRestore readsSaved(readsSavedArrays, true);
  for (auto [result, array] : llvm::zip(op->getResults(), lowerOp(op)))
    savedArrays[result] = convert(array, dist::getScalarType(result));
}

/// Aliases the operands of `recomputed`, so that the builder does not
/// deduplicate it with its original in the forward pass.
void OpLowering::aliasForwardOperands(Operation *recomputed) {
  for (Value operand : recomputed->getOperands())
    if (!operand.getDefiningOp()->hasAttr(kRecomputedAttrName) &&
        !isRematerializableSource(operand))
      setArray(operand, createAlias(getLocalArray(operand)));
}

/// An all-gather moves FP8 if its users need nothing else.
Array OpLowering::getLayoutChangeOperand(Operation *op) {
  if (op->getNumOperands() == 0)
    return {};
  Array operand = getLocalArray(op->getOperand(0));
  std::optional<int64_t> slot = fp8Scales && isa<comm::AllGatherOp>(op)
                                    ? findFp8Slot(op->getResult(0))
                                    : std::nullopt;
  return slot ? quantize(operand, getFp8Slot(*slot)) : operand;
}

nn::Arrays OpLowering::lowerOp(Operation *op) {
  if (isLayoutChange(op))
    return {lowerLayoutChange(op, getLayoutChangeOperand(op), ranks,
                              sendRecvPlans)};
  if (auto gradient = nn::GradientOp::dynCast(op))
    return lowerGradient(gradient);
  if (auto input = dyn_cast<nn::InputOp>(op))
    return {lowerInput(input)};
  if (nn::ParameterOp parameter = getParameter(op->getResult(0)))
    return {buckets.at(parameter)->getWeight(parameter, op->getResult(0))};
  if (isa<nn::CastOp>(op))
    if (Array input = getLocalArray(op->getOperand(0));
        exec::isFp8(input.getElementType()))
      return {input};
  nn::Arrays results = cast<nn::TensorOp>(op).lower(*this);
  if (results.empty())
    throw SourceError(formatSourceLocation(op->getLoc()),
                      "this pass needs the output of --expand");
  if (op->hasAttr(kGradientSeedAttrName) && settings.usesLossScaling())
    results.front() =
        results.front() *
        builder.createUniqueArray<exec::LossScaleOp>({}, builder.getF32Type());
  if (op->hasAttr(kGradientSeedAttrName) && settings.accumulate)
    results.front() = results.front() * statistics.readLossWeight();
  return results;
}

nn::Arrays OpLowering::lowerGradient(nn::GradientOp gradient) {
  nn::TensorOp forward = gradient.getForward();
  nn::Arrays resultGradients;
  for (Value value : gradient.getResultGradients())
    resultGradients.push_back(getLocalArray(value));
  llvm::SaveAndRestore readsSaved(readsSavedArrays, isActivationOp(forward));
  requestedOperands = gradient.getOperandIndices();
  nn::Arrays operandGradients = forward.lowerGradient(*this, resultGradients),
             requestedGradients;
  for (int32_t index : gradient.getOperandIndices())
    requestedGradients.push_back(sumTo(
        operandGradients[index], getLocalShape(forward->getOperand(index))));
  return requestedGradients;
}

/// The input's buffer holds its micro-batches consecutively.
Array OpLowering::lowerInput(nn::InputOp input) {
  const Layout &layout = getLayout(input);
  Shape shape = getLocalShape(input);
  int64_t size = llvm::product_of(shape);
  int64_t stride = llvm::divideCeilSigned(size, exec::BucketOp::kAlignment) *
                   exec::BucketOp::kAlignment;
  RankDependentInt offset = ranks.tabulateByCoordinate(
      *layout.mesh, [&](const Coordinate &coordinate) {
        return layout.isShardedAlong(kMicroBatchAxis)
                   ? (coordinate.microBatch - ranks.microBatches.begin) * stride
                   : 0;
      });
  Value buffer = builder.createLocalBuffer(offset.getMaxValue() + size,
                                           dist::getScalarType(input));
  ranks.bindTensor(buffer,
                   exec::TensorAttr::get(
                       input.getContext(), input.getLabelAttr(),
                       exec::Role::Input,
                       builder.getDenseI64ArrayAttr(layout.getGlobalShape()),
                       nullptr, input.getLimit(), input.getIgnoredAttr()),
                   layout, offset);
  return view(builder.readBuffer(buffer), StridedIndexMap::getDense(size),
              shape, offset);
}

Array OpLowering::emitInitialValue(nn::ParameterOp parameter) {
  builder.setLoc(parameter.getLoc());
  step = builder.createConstant({}, builder.getI64Type(), -1);
  Array value = parameter.lower(*this).front();
  step = {};
  return value;
}

//===----------------------------------------------------------------------===//
// Positions
//===----------------------------------------------------------------------===//

RankDependentInt OpLowering::getStartOffset(const Factor &factor,
                                            const Mesh &mesh) {
  return ranks.tabulateByCoordinate(mesh, [&](const Coordinate &coordinate) {
    return factor.getShard(mesh, coordinate).begin;
  });
}

Array OpLowering::emitGlobalIndices(ArrayRef<nn::TensorDim> dims, Type type) {
  if (dims.empty())
    return builder.createConstant({}, type, 0);
  const Mesh &mesh = getDeviceMesh(dims.front().tensor);
  Dimension factors;
  Shape shape, sizes, extents;
  for (auto [tensor, dim] : dims) {
    factors.append(getLayout(tensor).dims[dim]);
    shape.push_back(getLocalShape(tensor)[dim]);
  }
  for (const Factor &factor : factors) {
    sizes.push_back(factor.size);
    extents.push_back(
        factor.getShard(mesh, ranks.getFirstCoordinate(mesh)).size());
  }
  Shape strides = exec::getRowMajorStrides(sizes);
  RankDependentInt start =
      ranks.tabulateByCoordinate(mesh, [&](const Coordinate &coordinate) {
        int64_t index = 0;
        for (auto [factor, stride] : llvm::zip(factors, strides))
          index += factor.getShard(mesh, coordinate).begin * stride;
        return index;
      });
  return builder.createIndices(
      shape, type, StridedIndexMap::getStrided(extents, strides), start);
}

Array OpLowering::emitLocalIndices(nn::TensorDim dim, const Array &indices) {
  const Mesh &mesh = getDeviceMesh(dim.tensor);
  const Dimension &factors = getLayout(dim.tensor).dims[dim.dim];
  int64_t stride = getElementCount(factors);
  Array local, isLocal = indices >= 0;
  for (const Factor &factor : factors) {
    stride /= factor.size;
    Array digit = stride > 1 ? indices / static_cast<double>(stride) : indices;
    if (local)
      digit =
          map(Function::Remainder, {digit, static_cast<double>(factor.size)});
    if (!factor.axes.empty())
      digit =
          digit - builder.createScalarArgument(getStartOffset(factor, mesh));
    auto extent = static_cast<double>(
        factor.getShard(mesh, ranks.getFirstCoordinate(mesh)).size());
    isLocal = isLocal & (digit >= 0) & (digit < extent);
    local = local ? local * extent + digit : digit;
  }
  return select(isLocal, local, -1);
}

/// The Philox key is a kernel argument, so that all layers share one kernel.
Array OpLowering::emitRandomBits(Function bits, const Array &positions,
                                 uint64_t stream) {
  std::array<uint64_t, 2> words{static_cast<uint64_t>(settings.seed), stream};
  auto key = static_cast<int64_t>(llvm::xxh3_64bits(ArrayRef(
      reinterpret_cast<const uint8_t *>(words.data()), sizeof(words))));
  if (!step)
    step = statistics.readRandomCounter();
  return map(bits, {positions, step, builder.createScalarArgument({key})});
}

} // namespace meshwright
