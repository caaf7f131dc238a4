#include "passes/import/IndexChecks.h"

#include "passes/analysis/StepFunction.h"
#include "passes/import/Metadata.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace meshwright {
namespace {

/// An integer operand that has a valid range.
struct IndexUse {
  OpOperand *operand;
  nn::IndexRange range;
};

SmallVector<IndexUse> collectIndexUses(Block &step) {
  SmallVector<IndexUse> uses;
  for (auto op : step.getOps<nn::TensorOp>())
    for (OpOperand &operand : op->getOpOperands())
      if (dist::getScalarType(operand.get()).isInteger())
        if (auto range = op.getIndexRange(operand.getOperandNumber()))
          uses.push_back({&operand, *range});
  return uses;
}

bool copiesElements(Operation *op) {
  return isAnnotation(op) || op->hasTrait<OpTrait::DataMovement>();
}

/// Returns the op that defines `value`, and transitively the producers of the
/// ops that `traverse` accepts.
llvm::SetVector<Operation *>
collectProducers(Value value, function_ref<bool(Operation *)> shouldTraverse) {
  llvm::SetVector<Operation *> producers;
  producers.insert(value.getDefiningOp());
  for (size_t index = 0; index < producers.size(); ++index)
    if (Operation *op = producers[index]; shouldTraverse(op))
      for (Value operand : op->getOperands())
        producers.insert(operand.getDefiningOp());
  return producers;
}

void restrictInputRange(nn::InputOp input, nn::IndexRange range) {
  Builder builder(input);
  bool mayIgnore = range.ignored &&
                   (!input.getLimit() || input.getIgnored() == range.ignored);
  input.setIgnoredAttr(mayIgnore ? builder.getI64IntegerAttr(*range.ignored)
                                 : nullptr);
  input.setLimitAttr(builder.getI64IntegerAttr(
      std::min(range.limit, input.getLimit().value_or(range.limit))));
}

/// Whether every result of `op` is known to be within `range`.
bool isAlwaysInRange(Operation *op, nn::IndexRange range) {
  if (auto constant = dyn_cast<nn::ConstantOp>(op)) {
    auto value = static_cast<int64_t>(constant.getValue());
    return (value >= 0 && value < range.limit) || value == range.ignored;
  }
  if (auto iota = dyn_cast<nn::IotaOp>(op))
    return dist::getGlobalShape(
               iota)[nn::normalizeDim(iota.getDim(), iota.getResult())] <=
           range.limit;
  auto check = dyn_cast<nn::CheckIndexOp>(op);
  return check && check.getLimit() <= range.limit &&
         (!check.getIgnoreIndex() || check.getIgnoreIndex() == range.ignored);
}

/// Restricts the inputs that `use` copies. Returns whether that, together with
/// what is known at compile time, checks all of its indices.
bool checkOnHost(IndexUse use) {
  auto producers = collectProducers(use.operand->get(), copiesElements);
  // The other columns of a sliced input may have other ranges. Labels are the
  // exception: a causal model slices them only to shift them.
  bool canRestrictInputs =
      use.range.ignored ||
      llvm::none_of(producers, llvm::IsaPred<nn::SliceOp, nn::SplitOp>);
  bool isChecked = true;
  for (Operation *op : producers) {
    if (auto input = dyn_cast<nn::InputOp>(op); input && canRestrictInputs)
      restrictInputRange(input, use.range);
    else if (!copiesElements(op) && !isAlwaysInRange(op, use.range))
      isChecked = false;
  }
  return isChecked;
}

nn::CheckIndexOp createIndexCheck(IndexUse use) {
  OpBuilder builder(use.operand->getOwner());
  Value indices = use.operand->get();
  auto check = nn::CheckIndexOp::create(
      builder, use.operand->getOwner()->getLoc(), indices.getType(), indices,
      builder.getNamedAttr("limit",
                           builder.getI64IntegerAttr(use.range.limit)));
  if (use.range.ignored)
    check.setIgnoreIndexAttr(builder.getI64IntegerAttr(*use.range.ignored));
  use.operand->set(check);
  return check;
}

/// Whether one of `ops` drops the first element along a dimension other than
/// the batch, as `labels[:, 1:]` does.
bool dropsFirstPosition(const llvm::SetVector<Operation *> &ops) {
  return llvm::any_of(ops, [](Operation *op) {
    auto slice = dyn_cast<nn::SliceOp>(op);
    return slice && slice.getStart() == 1 &&
           (slice.getType().getRank() == 1 ||
            nn::normalizeDim(slice.getDim(), slice.getResult()) > 0);
  });
}

/// Returns the input whose labels `loss` is a mean cross-entropy over, or null.
nn::InputOp findLossMask(Value loss) {
  Operation *op = loss.getDefiningOp();
  while (isAnnotation(op) || isa<nn::CastOp, nn::ReshapeOp, nn::ScaleOp>(op))
    op = op->getOperand(0).getDefiningOp();
  auto crossEntropy = dyn_cast<nn::CrossEntropyOp>(op);
  if (!crossEntropy || !crossEntropy.isMeanReduction())
    return nullptr;
  auto sources = llvm::filter_to_vector(
      collectProducers(crossEntropy.getLabels(), copiesElements),
      [&](Operation *source) {
        auto constant = dyn_cast<nn::ConstantOp>(source);
        return !copiesElements(source) &&
               !(constant && static_cast<int64_t>(constant.getValue()) ==
                                 crossEntropy.getIgnoreIndex());
      });
  return sources.size() == 1 ? dyn_cast<nn::InputOp>(sources.front()) : nullptr;
}

} // namespace

void insertIndexChecks(ModuleOp module, Block &step) {
  Builder builder(module);
  // Layers that repeat one source line share an id, and so their kernel.
  llvm::MapVector<Attribute, int64_t> checkIds;
  for (IndexUse use : collectIndexUses(step)) {
    auto check = dyn_cast<nn::CheckIndexOp>(use.operand->getOwner());
    if (checkOnHost(use)) {
      if (check) {
        check.replaceAllUsesWith(check.getIndices());
        check.erase();
      }
      continue;
    }
    if (!check)
      check = createIndexCheck(use);
    Attribute description = builder.getArrayAttr(
        {builder.getStringAttr(formatSourceLocation(check.getLoc())),
         builder.getI64IntegerAttr(use.range.limit)});
    check.setIdAttr(builder.getI64IntegerAttr(
        checkIds.try_emplace(description, checkIds.size()).first->second));
  }
  if (!checkIds.empty())
    module->setAttr(kIndexChecksAttrName,
                    builder.getArrayAttr(llvm::to_vector(checkIds.keys())));
}

void recordLabelInputs(ModuleOp module, Block &step) {
  Builder builder(module);
  NamedAttrList shifts;
  for (IndexUse use : collectIndexUses(step)) {
    if (!use.range.ignored)
      continue;
    auto producers = collectProducers(use.operand->get(), [](Operation *op) {
      return dist::getScalarType(op->getResult(0)).isInteger();
    });
    auto loss = dyn_cast<nn::CrossEntropyOp>(use.operand->getOwner());
    bool isShifted = dropsFirstPosition(producers) &&
                     !(loss && dropsFirstPosition(collectProducers(
                                   loss.getLogits(), copiesElements)));
    for (Operation *op : producers)
      if (auto input = dyn_cast<nn::InputOp>(op))
        if (isShifted || !shifts.get(input.getLabel()))
          shifts.set(input.getLabel(), builder.getI64IntegerAttr(isShifted));
  }
  if (!shifts.empty())
    module->setAttr(kLabelShiftsAttrName,
                    shifts.getDictionary(module.getContext()));
  if (nn::InputOp input = findLossMask(step.getTerminator()->getOperand(0)))
    module->setAttr(kLossMaskAttrName, input.getLabelAttr());
}

} // namespace meshwright
