#include "passes/complete/MicroBatchSharding.h"

#include "passes/import/Metadata.h"
#include "passes/import/StepResults.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;
using namespace meshwright::dist;

namespace meshwright {

Layout MicroBatchSharding::getLayout(Value value) const {
  return layouts.lookup_or(
      value, Layout::getReplicated(microBatchMesh, getGlobalShape(value)));
}

void MicroBatchSharding::applyToSharding(FactorSharding &sharding,
                                         Operation *op) const {
  if (auto found = shardings.find(op); found != shardings.end())
    sharding.addMicroBatchSharding(found->second);
}

Layout MicroBatchSharding::applyToLayout(const Layout &layout,
                                         Value value) const {
  return layouts.contains(value)
             ? addMicroBatchSharding(layout, getLayout(value))
             : layout;
}

Value MicroBatchSharding::getOrCreateFullBatchValue(Value value) {
  llvm::SetVector<Operation *> worklist;
  auto enqueueProducer = [&](Value operand) {
    if (layouts.contains(operand) && !fullBatchValues.contains(operand))
      worklist.insert(operand.getDefiningOp());
  };
  enqueueProducer(value);
  for (size_t index = 0; index < worklist.size(); ++index)
    llvm::for_each(worklist[index]->getOperands(), enqueueProducer);
  SmallVector<Operation *> opsToClone = worklist.takeVector();
  llvm::sort(opsToClone, [](Operation *lhs, Operation *rhs) {
    return lhs->isBeforeInBlock(rhs);
  });
  for (Operation *op : opsToClone)
    op->getBlock()->getOperations().insertAfter(op->getIterator(),
                                                op->clone(fullBatchValues));
  return fullBatchValues.lookup(value);
}

/// Operands that depend on a parameter are merged first, because the others can
/// be replaced by full-batch values if their shardings conflict.
FactorSharding
MicroBatchSharding::inferSharding(Operation *op,
                                  const ValueDependencyAnalysis &dependencies) {
  const nn::ShardingRule &rule = rules.getRule(op);
  FactorSharding sharding(rule, microBatchMesh);
  for (bool dependsOnParameter : {true, false})
    for (auto [operandIndex, operand] : llvm::enumerate(op->getOperands())) {
      if (!layouts.contains(operand) ||
          dependencies.dependsOnParameter(operand) != dependsOnParameter)
        continue;
      Layout layout = getLayout(operand);
      sharding.mergeSharding(rule.operands[operandIndex], layout);
      for (auto [partialRuleIndex, partialRule] :
           llvm::enumerate(rule.partialPropagationRules))
        if (layout.getPartialKind(kMicroBatchAxis) == ReductionKind::Sum &&
            partialRule.kind == ReductionKind::Sum &&
            llvm::is_contained(partialRule.operands, operandIndex))
          sharding.propagatePartial(kMicroBatchAxis, partialRuleIndex);
    }
  return sharding;
}

void MicroBatchSharding::recordSharding(Operation *op,
                                        const FactorSharding &sharding) {
  if (!sharding.usesAxis(kMicroBatchAxis))
    return;
  for (OpResult result : op->getResults())
    layouts[result] = sharding.getResultLayout(result.getResultNumber());
  shardings.try_emplace(op, sharding);
}

bool MicroBatchSharding::multipliesBatchSums(Operation *op) const {
  return isa<nn::MultiplyOp>(op) &&
         llvm::all_of(op->getOperands(), [&](Value operand) {
           return getLayout(operand).getPartialKind(kMicroBatchAxis) ==
                  ReductionKind::Sum;
         });
}

// With n micro-batches, that mean is the sum of (n * a) * (n * b) / n.
void MicroBatchSharding::averageProducts(
    Operation *op, ValueDependencyAnalysis &dependencies) {
  ImplicitLocOpBuilder builder(op->getLoc(), op);
  Value scaled = nn::createValue<nn::MultiplyOp>(
      builder,
      {{op->getOperand(0),
        nn::createScalar(
            builder,
            static_cast<double>(microBatchMesh.getAxisSize(kMicroBatchAxis)),
            getScalarType(op->getResult(0)))}});
  Operation *scaling = scaled.getDefiningOp();
  dependencies.analyzeOp(scaling->getOperand(1).getDefiningOp());
  dependencies.analyzeOp(scaling);
  if (Attribute mesh = op->getAttr(kMeshAttrName))
    scaling->setAttr(kMeshAttrName, mesh);
  recordSharding(scaling, inferSharding(scaling, dependencies));
  op->setOperand(0, scaled);
  op->setAttr(nn::kPerMicroBatchAttrName, builder.getUnitAttr());
}

bool MicroBatchSharding::needsUnavailableBatch(
    OpOperand &operand, const Layout &required,
    const ValueDependencyAnalysis &dependencies) const {
  Value value = operand.get();
  return layouts.contains(value) && getLayout(value) != required &&
         dependencies.dependsOnParameter(value);
}

LogicalResult MicroBatchSharding::legalizeOperand(
    OpOperand &operand, const Layout &required,
    const ValueDependencyAnalysis &dependencies) {
  Value value = operand.get();
  if (!layouts.contains(value) || getLayout(value) == required)
    return success();
  if (needsUnavailableBatch(operand, required, dependencies))
    return emitError(operand.getOwner()->getLoc())
           << "'" << operand.getOwner()->getName()
           << "' requires the full batch of operand "
           << operand.getOperandNumber()
           << ", which depends on a parameter, so the model cannot run in "
           << microBatchMesh.getAxisSize(kMicroBatchAxis)
           << " micro-batches; set micro_batches to 1"
           << (multipliesBatchSums(operand.getOwner())
                   ? ", or set statistics_per_micro_batch to average this "
                     "product of two batch statistics, such as a "
                     "load-balancing loss, over the micro-batches"
                   : "");
  operand.set(getOrCreateFullBatchValue(value));
  return success();
}

/// Returns the ops on which the loss or an assignment depends.
static llvm::DenseSet<Operation *> findRequiredOps(func::FuncOp step) {
  llvm::DenseSet<Operation *> required;
  for (OpOperand &result : step.front().getTerminator()->getOpOperands())
    if (unsigned index = result.getOperandNumber();
        index == 0 || !getOutputName(step, index))
      required.insert(result.get().getDefiningOp());
  for (Operation &op : llvm::reverse(step.front()))
    if (required.contains(&op))
      for (Value operand : op.getOperands())
        required.insert(operand.getDefiningOp());
  return required;
}

LogicalResult MicroBatchSharding::legalizeResults(
    func::FuncOp step, const llvm::DenseSet<Operation *> &unavailableOps,
    const ValueDependencyAnalysis &dependencies) {
  Operation *terminator = step.front().getTerminator();
  auto getSummedLayout = [&](OpOperand &result) {
    return Layout::getReplicated(microBatchMesh, getGlobalShape(result.get()))
        .withPartial(kMicroBatchAxis);
  };
  removeResultsIf(step, [&](unsigned index) {
    OpOperand &result = terminator->getOpOperand(index);
    StringAttr name = getOutputName(step, index);
    if (index == 0 || !name ||
        (!unavailableOps.contains(result.get().getDefiningOp()) &&
         !needsUnavailableBatch(result, getSummedLayout(result), dependencies)))
      return false;
    addWarning(step->getParentOfType<ModuleOp>(),
               "steps do not report the output \"" + name.getValue() +
                   "\", because it is not a sum or a mean over the batch; to "
                   "report it, set micro_batches to 1");
    return true;
  });
  return success(
      llvm::all_of(terminator->getOpOperands(), [&](OpOperand &result) {
        return succeeded(
            legalizeOperand(result, getSummedLayout(result), dependencies));
      }));
}

LogicalResult MicroBatchSharding::shardBatch(Block &step) {
  int64_t microBatchCount = microBatchMesh.getAxisSize(kMicroBatchAxis);
  if (microBatchCount == 1)
    return success();
  ValueDependencyAnalysis dependencies(step);
  auto function = cast<func::FuncOp>(step.getParentOp());
  llvm::DenseSet<Operation *> requiredOps = findRequiredOps(function),
                              unavailableOps;
  int64_t batchSize = 0;
  for (Operation &op : llvm::make_early_inc_range(step.without_terminator())) {
    if (llvm::any_of(op.getOperands(), [&](Value operand) {
          return unavailableOps.contains(operand.getDefiningOp());
        })) {
      unavailableOps.insert(&op);
      continue;
    }
    if (isAnnotation(&op)) {
      if (layouts.contains(op.getOperand(0)))
        layouts.try_emplace(op.getResult(0), getLayout(op.getOperand(0)));
      continue;
    }
    if (averagesProducts && multipliesBatchSums(&op))
      averageProducts(&op, dependencies);
    FactorSharding sharding = inferSharding(&op, dependencies);
    // Dimension 0 of the first non-scalar input defines the batch size. Every
    // input whose dimension 0 has that size is sharded.
    if (Shape shape = getGlobalShape(op.getResult(0));
        isa<nn::InputOp>(op) && !shape.empty() &&
        (!batchSize || shape[0] == batchSize)) {
      batchSize = shape[0];
      sharding.mergeSharding(
          rules.getRule(&op).results[0],
          getLayout(op.getResult(0)).withSharding(0, 0, kMicroBatchAxis));
    }
    if (!requiredOps.contains(&op) &&
        llvm::any_of(op.getOpOperands(), [&](OpOperand &operand) {
          return needsUnavailableBatch(
              operand, sharding.getOperandLayout(operand.getOperandNumber()),
              dependencies);
        })) {
      unavailableOps.insert(&op);
      continue;
    }
    for (OpOperand &operand : op.getOpOperands())
      if (failed(legalizeOperand(
              operand, sharding.getOperandLayout(operand.getOperandNumber()),
              dependencies)))
        return failure();
    recordSharding(&op, sharding);
  }
  if (batchSize < microBatchCount)
    return emitError(step.getParentOp()->getLoc())
           << "a batch of " << batchSize << " cannot be divided into "
           << microBatchCount
           << " micro-batches; micro_batches must not exceed the batch size "
              "(dimension 0 of the first input)";
  return legalizeResults(function, unavailableOps, dependencies);
}

} // namespace meshwright
