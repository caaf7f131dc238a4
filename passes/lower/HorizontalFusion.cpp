#include "passes/lower/HorizontalFusion.h"

#include "dialects/nn/ops/Matmul.h"

#include "llvm/ADT/SetOperations.h"

using namespace mlir;
using meshwright::exec::Array;

namespace meshwright {

/// Returns `op` or, for a gradient op, its forward op.
static Operation *getForwardOp(Operation *op) {
  auto gradient = nn::GradientOp::dynCast(op);
  return gradient ? gradient.getForward() : op;
}

// Both kinds of layer start with these operands.
static Value getInput(Operation *op) { return getForwardOp(op)->getOperand(0); }
static Value getWeight(Operation *op) {
  return getForwardOp(op)->getOperand(1);
}

nn::ParameterOp getParameter(Value value) {
  if (auto cast = value.getDefiningOp<nn::CastOp>())
    value = cast->getOperand(0);
  return value.getDefiningOp<nn::ParameterOp>();
}

/// Returns the bucket of the weight, if `layer` is a fusible layer, or else
/// null. The bias of an `nn.linear` must be in the same bucket.
static BucketLowering *getBucket(Operation *layer, const BucketMap &buckets) {
  if (!isa<nn::LinearOp, nn::AdaptedLinearOp>(layer))
    return nullptr;
  auto operandBuckets = llvm::map_to_vector<4>(
      layer->getOperands().drop_front(),
      [&](Value operand) { return buckets.lookup(getParameter(operand)); });
  bool isFusible = isa<nn::LinearOp>(layer)
                       ? llvm::all_equal(operandBuckets)
                       : !llvm::is_contained(operandBuckets, nullptr);
  return isFusible ? operandBuckets.front() : nullptr;
}

/// Whether `a` and `b`, which have the same op name, can be fused.
static bool canFuse(Operation *a, Operation *b) {
  if (getForwardOp(a)->getNumOperands() != getForwardOp(b)->getNumOperands() ||
      nn::getFp8Slots(getForwardOp(a)) != nn::getFp8Slots(getForwardOp(b)))
    return false;
  if (auto first = dyn_cast<nn::AdaptedLinearOp>(getForwardOp(a)))
    if (auto second = cast<nn::AdaptedLinearOp>(getForwardOp(b));
        first.getScale() != second.getScale() ||
        first.getDown().getType() != second.getDown().getType())
      return false;
  auto gradient = nn::GradientOp::dynCast(a);
  // One op returns the fused input gradient for all, so their layouts must
  // match.
  return !gradient ||
         (gradient.getOperandIndices() ==
              nn::GradientOp::dynCast(b).getOperandIndices() &&
          (gradient.getOperandIndices().front() != 0 ||
           a->getResult(0).getType() == b->getResult(0).getType()));
}

static std::vector<HorizontalFusionGroup>
findFusibleLinears(ArrayRef<Operation *> ops, const BucketMap &buckets) {
  using FusionKey = std::tuple<Value, BucketLowering *, OperationName>;
  llvm::MapVector<FusionKey, HorizontalFusionGroup> candidatesByKey;
  for (Operation *op : ops)
    if (BucketLowering *bucket = getBucket(getForwardOp(op), buckets))
      candidatesByKey[{getInput(op), bucket, op->getName()}].push_back(op);

  std::vector<HorizontalFusionGroup> groups;
  for (auto &[key, candidates] : candidatesByKey) {
    auto getWeightIndex = [&, bucket = std::get<1>(key)](Operation *op) {
      return bucket->getMemberIndex(getParameter(getWeight(op)));
    };
    std::ranges::stable_sort(candidates, {}, getWeightIndex);
    Operation *previous = nullptr;
    for (Operation *op : candidates) {
      if (!previous || getWeightIndex(previous) + 1 != getWeightIndex(op) ||
          !canFuse(previous, op))
        groups.emplace_back();
      groups.back().push_back(previous = op);
    }
  }
  return groups;
}

// A group of layers is emitted at its first member, because weights are
// available anywhere. A group of gradient ops, and the users of their results,
// are delayed to its last member. No group can depend on itself, because no
// result of a layer depends on the gradient of its input.
std::vector<HorizontalFusionGroup>
groupForHorizontalFusion(ArrayRef<Operation *> ops, const BucketMap &buckets) {
  std::vector<HorizontalFusionGroup> groups = findFusibleLinears(ops, buckets),
                                     order;
  llvm::DenseMap<Operation *, const HorizontalFusionGroup *> groupByOp;
  for (const HorizontalFusionGroup &group : groups)
    for (Operation *op : group)
      groupByOp[op] = &group;

  llvm::DenseSet<Operation *> unscheduled(ops.begin(), ops.end());
  auto isReady = [&](Operation *op) {
    bool isFusedLinear = !nn::GradientOp::dynCast(op) && groupByOp.contains(op);
    return llvm::none_of(
        op->getOperands().take_front(isFusedLinear ? 1 : op->getNumOperands()),
        [&](Value operand) {
          return unscheduled.contains(operand.getDefiningOp());
        });
  };
  auto trySchedule = [&](Operation *op) {
    const HorizontalFusionGroup *found = groupByOp.lookup(op);
    HorizontalFusionGroup group = found ? *found : HorizontalFusionGroup{op};
    if (unscheduled.contains(op) && llvm::all_of(group, isReady)) {
      llvm::set_subtract(unscheduled, group);
      order.push_back(group);
    }
    return !unscheduled.contains(op);
  };
  std::vector<Operation *> pendingOps;
  for (Operation *op : ops) {
    pendingOps.push_back(op);
    while (std::erase_if(pendingOps, trySchedule) > 0) {
    }
  }
  assert(pendingOps.empty() && "a fusion group depends on itself");
  return order;
}

/// Returns the concatenated weights and biases of `nn.linear` ops.
static std::pair<Array, Array> concatOperands(const HorizontalFusionGroup &ops,
                                              nn::Emitter &emitter) {
  nn::Arrays weights, biases;
  for (Operation *op : ops) {
    weights.push_back(emitter.getLocalArray(getWeight(op)));
    if (Value bias = cast<nn::LinearOp>(getForwardOp(op)).getBias())
      biases.push_back(emitter.getLocalArray(bias));
  }
  return {concat(weights, 0), biases.empty() ? Array() : concat(biases, 0)};
}

/// Returns the part of dimension `dim` of `fused` that belongs to each op.
static nn::Arrays splitByLayer(const Array &fused, int64_t dim,
                               const HorizontalFusionGroup &ops,
                               nn::Emitter &emitter) {
  nn::Arrays parts;
  int64_t end = 0;
  for (Operation *op : ops) {
    int64_t begin =
        std::exchange(end, end + emitter.getLocalShape(getWeight(op))[0]);
    parts.push_back(slice(fused, dim, begin, end));
  }
  return parts;
}

/// Returns nothing for `nn.linear` ops.
static SmallVector<nn::AdaptedLinearOp>
getAdaptedLayers(const HorizontalFusionGroup &ops) {
  SmallVector<nn::AdaptedLinearOp> layers;
  for (Operation *op : ops)
    if (auto layer = dyn_cast<nn::AdaptedLinearOp>(getForwardOp(op)))
      layers.push_back(layer);
  return layers;
}

static Array emitFusedLayers(const HorizontalFusionGroup &ops,
                             nn::Emitter &emitter) {
  if (auto layers = getAdaptedLayers(ops); !layers.empty())
    return nn::emitAdaptedLinears(layers, emitter);
  auto [weight, bias] = concatOperands(ops, emitter);
  return nn::LinearLowering(ops.front(), emitter)
      .emitResult(emitter.getLocalArray(getInput(ops.front())), weight, bias);
}

/// Returns the gradients of all operands of each layer. Each has the sum of the
/// input gradients.
static SmallVector<nn::Arrays>
emitFusedGradients(const HorizontalFusionGroup &ops, nn::Emitter &emitter) {
  auto gradients = llvm::map_to_vector(ops, [&](Operation *op) {
    return emitter.getLocalArray(op->getOperand(0));
  });
  if (auto layers = getAdaptedLayers(ops); !layers.empty())
    return nn::emitAdaptedLinearGradients(layers, emitter, gradients);
  Array weight = concatOperands(ops, emitter).first,
        x = emitter.getLocalArray(getInput(ops.front()));
  nn::Arrays fused = nn::LinearLowering(getForwardOp(ops.front()), emitter)
                         .emitGradients(x, weight, gradients);
  SmallVector<nn::Arrays> results;
  for (auto [dWeight, dBias] :
       llvm::zip(splitByLayer(fused[1], 0, ops, emitter),
                 splitByLayer(fused[2], 0, ops, emitter)))
    results.push_back({fused[0], dWeight, dBias});
  return results;
}

SmallVector<nn::Arrays> lowerFusedLinears(const HorizontalFusionGroup &ops,
                                          nn::Emitter &emitter) {
  SmallVector<nn::Arrays> results;
  if (!nn::GradientOp::dynCast(ops.front())) {
    for (const Array &part :
         splitByLayer(emitFusedLayers(ops, emitter), -1, ops, emitter))
      results.push_back({part});
    return results;
  }
  SmallVector<nn::Arrays> gradients = emitFusedGradients(ops, emitter);
  for (auto [op, all] : llvm::zip(ops, gradients)) {
    if (Array &dx = all.front(); op != ops.front())
      dx = dx.builder->createConstant(dx.shape, dx.getElementType(), 0);
    results.push_back(
        llvm::map_to_vector<3>(nn::GradientOp::dynCast(op).getOperandIndices(),
                               [&](int32_t index) { return all[index]; }));
  }
  return results;
}

} // namespace meshwright
