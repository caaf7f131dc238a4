#include "passes/compact/BatchOperands.h"

#include "passes/analysis/StepFunction.h"

using namespace mlir;

namespace meshwright {

/// Returns whether `op` returns the integers of its operand in the same order.
static bool preservesIntegers(Operation *op) {
  auto isInteger = [](Value value) {
    Type type = dist::getScalarType(value);
    return type.isInteger(32) || type.isInteger(64);
  };
  return isAnnotation(op) || isa<nn::ReshapeOp, nn::CheckIndexOp>(op) ||
         (isa<nn::CastOp>(op) && isInteger(op->getOperand(0)) &&
          isInteger(op->getResult(0)));
}

static Value stripIntegerCopies(Value value) {
  while (preservesIntegers(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

static std::optional<int64_t> matchInteger(Value value) {
  auto constant = stripAnnotations(value).getDefiningOp<nn::ConstantOp>();
  if (!constant || constant.getValue() != std::trunc(constant.getValue()) ||
      std::abs(constant.getValue()) > dist::kMaxStrategyInteger)
    return std::nullopt;
  return static_cast<int64_t>(constant.getValue());
}

std::optional<ShiftedLabels> matchLabels(nn::CrossEntropyOp loss) {
  ShiftedLabels labels{loss.getLabels()};
  // Once a slice is found, no op below it may change the shape.
  bool isMatrix = false;
  while (!stripAnnotations(labels.input).getDefiningOp<nn::InputOp>()) {
    Operation *op = labels.input.getDefiningOp();
    Shape shape = dist::getGlobalShape(labels.input);
    auto isAlongTokens = [&](int64_t dim) {
      isMatrix = true;
      return shape.size() == 2 && nn::normalizeDim(dim, labels.input) == 1;
    };
    if (auto slice = dyn_cast<nn::SliceOp>(op)) {
      if (!isAlongTokens(slice.getDim()) ||
          slice.getEnd() != dist::getGlobalShape(slice.getInput())[1])
        return std::nullopt;
      labels.shift += slice.getStart();
    } else if (auto concat = dyn_cast<nn::ConcatOp>(op)) {
      if (!isAlongTokens(concat.getDim()) || op->getNumOperands() != 2 ||
          matchInteger(op->getOperand(1)) != loss.getIgnoreIndex())
        return std::nullopt;
    } else if (!preservesIntegers(op) || (isMatrix && isa<nn::ReshapeOp>(op))) {
      return std::nullopt;
    }
    labels.input = op->getOperand(0);
  }
  return labels;
}

/// Sets the key input of `inputs`, if `mask` compares an input with an integer.
static bool matchKeyMask(Value mask, MaskInputs &inputs) {
  Shape shape = dist::getGlobalShape(mask);
  if (inputs.keyInput || shape.size() != 4 || shape[1] * shape[2] != 1)
    return false;
  Value value = stripIntegerCopies(mask);
  std::optional<int64_t> maskedValue = 0;
  if (auto compare = value.getDefiningOp<nn::CompareOp>()) {
    maskedValue = compare.getIs() == "ne" ? matchInteger(compare->getOperand(1))
                                          : std::nullopt;
    value = compare->getOperand(0);
  } else if (auto cast = value.getDefiningOp<nn::CastOp>()) {
    value = cast->getOperand(0);
  }
  inputs.keyInput = stripIntegerCopies(value).getDefiningOp<nn::InputOp>();
  inputs.maskedValue = maskedValue.value_or(0);
  return maskedValue && inputs.keyInput &&
         dist::getGlobalShape(inputs.keyInput) == Shape{shape[0], shape[3]};
}

std::optional<MaskInputs> matchMask(nn::AttentionOp attention) {
  MaskInputs inputs;
  SmallVector<Value> terms;
  if (Value mask = attention.getMask())
    terms.push_back(mask);
  while (!terms.empty()) {
    Value term = stripAnnotations(terms.pop_back_val());
    Operation *op = term.getDefiningOp();
    if (!dist::getScalarType(term).isInteger(1))
      return std::nullopt;
    if (isa<nn::AndOp, nn::BroadcastOp>(op)) {
      llvm::append_range(terms, op->getOperands());
    } else if (isa<nn::SequenceMaskOp>(op) && !inputs.positionInput) {
      inputs.positionInput =
          stripIntegerCopies(op->getOperand(0)).getDefiningOp<nn::InputOp>();
      if (!inputs.positionInput || dist::getGlobalShape(inputs.positionInput) !=
                                       dist::getGlobalShape(op->getOperand(0)))
        return std::nullopt;
    } else if (!matchKeyMask(term, inputs)) {
      return std::nullopt;
    }
  }
  return inputs;
}

} // namespace meshwright
