#include "dialects/nn/LayoutVerifier.h"

using namespace mlir;
using namespace meshwright::dist;

namespace meshwright::nn {
namespace {

/// An operand or a result, with its dimensions' factors in the rule.
struct MappedTensor {
  std::string name;
  const Layout *layout;
  const ShardingRule::Map *map;
};

std::string describeAxis(const Mesh &mesh, Axis axis) {
  return axis == kMicroBatchAxis
             ? "the micro-batch axis"
             : ("axis \"" + mesh.getDisplayName(axis) + "\"").str();
}

SmallVector<Value> getOperandsAndResults(Operation *op) {
  SmallVector<Value> values(op->getOperands());
  llvm::append_range(values, op->getResults());
  return values;
}

/// Returns the mesh of all of `op`'s values, or null if none has a layout.
FailureOr<const Mesh *> getCommonMesh(Operation *op) {
  auto meshes = llvm::map_to_vector(getOperandsAndResults(op), [](Value value) {
    return getLayoutAttr(value) ? &getDeviceMesh(value) : nullptr;
  });
  if (!llvm::all_equal(meshes))
    return op->emitOpError(
        "has operands and results on different meshes, or with and without a "
        "layout; expected all on one mesh");
  return meshes.front();
}

/// Returns the axes that shard a factor of size 1 in one of `tensors`. Such a
/// factor could belong to any neighbor in the rule, so they are not checked.
Axes getDegenerateAxes(ArrayRef<MappedTensor> tensors) {
  Axes axes;
  for (const MappedTensor &tensor : tensors)
    for (const Factor &factor : tensor.layout->getFactors())
      if (factor.size == 1)
        axes.append(factor.axes);
  return axes;
}

Dimension removeUnitFactors(Dimension dimension, const Mesh &mesh) {
  llvm::erase_if(dimension,
                 [](const Factor &factor) { return factor.size == 1; });
  return simplifyDimension(dimension, mesh);
}

/// Returns the sharding of each factor of `rule`, on which all `tensors` must
/// agree.
FailureOr<SmallVector<Dimension>>
getFactorShardings(Operation *op, const ShardingRule &rule, const Mesh &mesh,
                   ArrayRef<MappedTensor> tensors) {
  SmallVector<Dimension> shardings(rule.factors.size());
  SmallVector<const MappedTensor *> firstUsers(rule.factors.size());
  for (const MappedTensor &tensor : tensors) {
    for (const auto &[dim, factors, fullDimension] :
         llvm::enumerate(*tensor.map, tensor.layout->dims)) {
      Dimension dimension = removeUnitFactors(fullDimension, mesh);
      size_t shardedAxisCount = 0;
      for (auto [factor, part] : llvm::zip(
               factors,
               splitDimension(dimension, rule.getFactorSizes(factors), mesh))) {
        Dimension sharding = simplifyDimension(part, mesh);
        if (!rule.factors[factor].requiresReplication)
          shardedAxisCount += getMeshAxes(sharding).size();
        if (firstUsers[factor] && shardings[factor] != sharding)
          return op->emitOpError()
                 << "shards dimension " << dim << " of " << tensor.name
                 << " differently from the corresponding dimension of "
                 << firstUsers[factor]->name;
        shardings[factor] = sharding;
        firstUsers[factor] = &tensor;
      }
      if (shardedAxisCount != getMeshAxes(dimension).size())
        return op->emitOpError()
               << "shards dimension " << dim << " of " << tensor.name
               << " in a way that its sharding rule does not allow";
    }
  }
  return shardings;
}

/// Returns the reduction that the results need along `axis`, given the operands
/// that are partial along it.
FailureOr<std::optional<ReductionKind>>
inferResultReduction(Operation *op, const ShardingRule &rule, const Mesh &mesh,
                     ArrayRef<Dimension> shardings, Axis axis) {
  SmallVector<unsigned, 2> partialOperands;
  SmallVector<ReductionKind, 2> kinds;
  for (OpOperand &operand : op->getOpOperands())
    if (auto kind = getLayout(operand.get()).getPartialKind(axis);
        kind && rule.addend != operand.getOperandNumber()) {
      partialOperands.push_back(operand.getOperandNumber());
      kinds.push_back(*kind);
    }
  SmallVector<std::optional<ReductionKind>, 1> factorReductions;
  for (auto [factor, sharding] : llvm::zip(rule.factors, shardings))
    if (llvm::is_contained(getMeshAxes(sharding), axis))
      factorReductions.push_back(factor.reduction);
  if (factorReductions.size() > 1)
    return op->emitOpError()
           << "shards " << factorReductions.size()
           << " independent dimensions along " << describeAxis(mesh, axis);
  if (partialOperands.empty())
    return factorReductions.empty() ? std::nullopt : factorReductions.front();

  auto matchesPartialOperands =
      [&](const ShardingRule::PartialPropagationRule &propagation) {
        auto operands =
            llvm::filter_to_vector(propagation.operands, [&](unsigned index) {
              return rule.addend != index;
            });
        return propagation.kind == kinds.front() &&
               std::ranges::is_permutation(operands, partialOperands);
      };
  if (!factorReductions.empty() || !llvm::all_equal(kinds) ||
      llvm::none_of(rule.partialPropagationRules, matchesPartialOperands))
    return op->emitOpError()
           << "has operand " << partialOperands.front() << " partial along "
           << describeAxis(mesh, axis)
           << ", which it cannot propagate; expected a reduction before the op";
  return std::optional(kinds.front());
}

LogicalResult verifyReduction(Operation *op, const Twine &name, Value value,
                              Axis axis,
                              std::optional<ReductionKind> expected) {
  auto describeReduction = [](std::optional<ReductionKind> kind) {
    return kind ? ("partial(" + getDisplayName(*kind) + ")").str()
                : "not partial";
  };
  std::optional<ReductionKind> actual = getLayout(value).getPartialKind(axis);
  if (actual == expected)
    return success();
  return op->emitOpError() << name << " is " << describeReduction(actual)
                           << " along "
                           << describeAxis(getDeviceMesh(value), axis)
                           << "; expected " << describeReduction(expected);
}

std::optional<ReductionKind> getSumIf(bool isPartial) {
  return isPartial ? std::optional(ReductionKind::Sum) : std::nullopt;
}

/// Layouts omit axes of size 1.
SmallVector<Axis> getNontrivialAxes(const Mesh &mesh) {
  return llvm::filter_to_vector(
      llvm::seq(kMicroBatchAxis, mesh.getNumAxes()),
      [&](Axis axis) { return mesh.getAxisSize(axis) > 1; });
}

} // namespace

LogicalResult verifyLayouts(Operation *op, const ShardingRule &rule) {
  // An op without operands can produce any layout.
  if (op->getNumOperands() == 0)
    return success();
  FailureOr<const Mesh *> commonMesh = getCommonMesh(op);
  if (failed(commonMesh) || !*commonMesh)
    return commonMesh;
  const Mesh &mesh = **commonMesh;

  SmallVector<MappedTensor> tensors;
  for (auto [index, value, map] :
       llvm::enumerate(op->getOperands(), rule.operands))
    tensors.push_back(
        {"operand " + std::to_string(index), &getLayout(value), &map});
  for (auto [index, value, map] :
       llvm::enumerate(op->getResults(), rule.results))
    tensors.push_back(
        {"result " + std::to_string(index), &getLayout(value), &map});
  auto shardings = getFactorShardings(op, rule, mesh, tensors);
  if (failed(shardings))
    return failure();

  Axes degenerateAxes = getDegenerateAxes(tensors);
  for (Axis axis : getNontrivialAxes(mesh)) {
    if (llvm::is_contained(degenerateAxes, axis))
      continue;
    auto reduction = inferResultReduction(op, rule, mesh, *shardings, axis);
    if (failed(reduction))
      return failure();
    for (OpResult result : op->getResults())
      if (failed(verifyReduction(op,
                                 "result " + Twine(result.getResultNumber()),
                                 result, axis, *reduction)))
        return failure();
    // An addend counts once only if it is a partial sum too.
    if (rule.addend && *rule.addend < op->getNumOperands() &&
        failed(verifyReduction(op, "operand " + Twine(*rule.addend),
                               op->getOperand(*rule.addend), axis,
                               getSumIf(reduction->has_value()))))
      return failure();
  }
  return success();
}

LogicalResult verifyGradientLayouts(GradientOp gradient) {
  Operation *op = gradient.operator->(), *forward = gradient.getForward();
  FailureOr<const Mesh *> mesh = getCommonMesh(op);
  if (failed(mesh) || !*mesh)
    return mesh;
  // Pairs of a gradient and its primal value: first the incoming ones.
  SmallVector<std::pair<Value, Value>> gradientPrimalPairs;
  for (auto [incoming, result] :
       llvm::zip(gradient.getResultGradients(), forward->getResults()))
    gradientPrimalPairs.emplace_back(incoming, result);
  size_t incomingCount = gradientPrimalPairs.size();
  for (auto [outgoing, index] :
       llvm::zip(op->getResults(), gradient.getOperandIndices()))
    gradientPrimalPairs.emplace_back(outgoing, forward->getOperand(index));

  for (auto [index, pair] : llvm::enumerate(gradientPrimalPairs)) {
    auto [value, primal] = pair;
    bool isIncoming = index < incomingCount;
    std::string name = isIncoming
                           ? "operand " + std::to_string(index)
                           : "result " + std::to_string(index - incomingCount);
    if (!getLayoutAttr(primal) ||
        getLayout(value).dims != getLayout(primal).dims)
      return op->emitOpError()
             << name << " is not sharded like the value that it is the "
             << "gradient of";
    for (Axis axis : getNontrivialAxes(**mesh)) {
      bool forwardUsesAxis =
          llvm::any_of(getOperandsAndResults(forward), [&](Value forwardValue) {
            return getLayoutAttr(forwardValue) &&
                   getLayout(forwardValue).usesAxis(axis);
          });
      // Along any other axis, the op is linear and propagates a partial sum.
      bool isPartial = forwardUsesAxis
                           ? !isIncoming && !getLayout(primal).usesAxis(axis)
                           : getLayout(gradientPrimalPairs.front().first)
                                 .getPartialKind(axis)
                                 .has_value();
      if (failed(verifyReduction(op, name, value, axis, getSumIf(isPartial))))
        return failure();
    }
  }
  return success();
}

} // namespace meshwright::nn
