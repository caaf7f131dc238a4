// Implements the cost model that FusionRoots.h describes.

#include "passes/fusion/FusionRoots.h"

#include "passes/fusion/LibraryCallLayouts.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;
using namespace meshwright::exec;

namespace meshwright {

bool isInlinable(Operation *op) {
  return isa<ConstantOp, MapOp, RecordMaxOp, ViewOp, IndexOp, GatherOp>(op);
}

namespace {

/// Returns the approximate instruction count of `function` per element.
int64_t estimateInstructionCount(Function function) {
  switch (function) {
  case Function::Random16:
  case Function::Random24:
  case Function::Log:
  case Function::Sin:
  case Function::Cos:
  case Function::Tanh:
  case Function::Erf:
    return 20;
  case Function::Divide:
  case Function::Remainder:
  case Function::Sqrt:
  case Function::Exp:
  case Function::Sigmoid:
    return 8;
  case Function::Add:
  case Function::Subtract:
  case Function::Multiply:
  case Function::Fma:
  case Function::Negate:
  case Function::Abs:
  case Function::FloorPowerOfTwo:
  case Function::Max:
  case Function::Min:
  case Function::Equal:
  case Function::Less:
  case Function::LessEqual:
  case Function::And:
  case Function::Or:
  case Function::Not:
  case Function::Select:
  case Function::Convert:
    return 1;
  }
  llvm_unreachable("invalid exec::Function");
}

/// Limits on the instruction count of an inlined expression: if it is
/// broadcast, if it has several users, and in any case.
constexpr int64_t kMaxBroadcastInstructions = 8,
                  kMaxDuplicatedInstructions = 80,
                  kMaxInlinedInstructions = 400;
/// The maximum number of roots that an inlined expression reads.
constexpr size_t kMaxExpressionInputs = 16;

/// The cost of computing a value from the nearest roots.
struct ExpressionCost {
  /// Keyed by op, so that a common subexpression counts once.
  llvm::SmallMapVector<Operation *, int64_t, 4> instructionsByOp;
  SmallVector<std::pair<Value, int64_t>, 4> bytesByInput;

  /// Adds the cost of an operand, of which at most `elementCount` elements are
  /// read.
  void addOperandCost(const ExpressionCost &operandCost, int64_t elementCount) {
    for (auto entry : operandCost.instructionsByOp)
      instructionsByOp.insert(entry);
    for (auto [input, bytes] : operandCost.bytesByInput)
      if (!llvm::is_contained(llvm::make_first_range(bytesByInput), input))
        bytesByInput.emplace_back(
            input,
            std::min(bytes, elementCount * getByteWidth(getScalarType(input))));
  }
  int64_t getInstructionCount() const {
    return llvm::sum_of(llvm::make_second_range(instructionsByOp), int64_t{0});
  }
  int64_t getLoadedBytes() const {
    return llvm::sum_of(llvm::make_second_range(bytesByInput), int64_t{0});
  }
};

/// Returns the operand of `map` if `map` only widens it, which makes the
/// operand cheaper to store. Otherwise returns the result.
Value skipWidening(MapOp map) {
  Value operand = map.getOperand(0);
  bool widens = map.getFunction() == Function::Convert &&
                operand.getDefiningOp<MapOp>() &&
                getSizeInBytes(operand) < getSizeInBytes(map);
  return widens ? operand : map;
}

class RootFinder {
public:
  llvm::DenseSet<Value> findRootsInBlock(Block &block) {
    for (Operation &op : llvm::reverse(block))
      recordOperandUses(&op);
    for (Operation &op : block)
      if (isInlinable(&op) && !isa<ConstantOp>(op))
        evaluateInliningCost(&op);
    return std::move(roots);
  }

private:
  /// The users of a value, including those of its inlined views.
  struct UseSummary {
    int userCount = 0;
    bool isBroadcast = false;
  };

  /// Makes `value` a root if it would otherwise be inlined.
  void requireRoot(Value value) {
    Operation *op = value.getDefiningOp();
    if (isInlinable(op) && !isa<ConstantOp>(op))
      roots.insert(value);
  }

  /// Marks the operands of `op` that must be roots, and updates their
  /// `useSummaries`. All users of `op` must have been visited.
  void recordOperandUses(Operation *op) {
    auto view = dyn_cast<ViewOp>(op);
    if (auto call = dyn_cast<LibraryCallOp>(op))
      for (OpOperand &operand : op->getOpOperands())
        if (&operand != getOverwrittenOperand(op) ||
            operand.get().getDefiningOp<MapOp>())
          requireRoot(
              resolveOperandViews(call, operand.getOperandNumber()).base);
    if (isa<GatherOp, BindTensorOp>(op) ||
        (view && view.getBufferAccess().getShift()))
      requireRoot(op->getOperand(0));
    // A value is quantized in order to be stored.
    if (isa<MapOp>(op) && isFp8(getScalarType(op->getResult(0))))
      requireRoot(op->getResult(0));
    // As roots, these operands are computed directly into their destination,
    // and before any write can change the buffers that they read.
    if (isa<InsertSlicesOp, WriteOp>(op))
      for (Value operand : op->getOperands())
        if (operand.getDefiningOp<MapOp>())
          requireRoot(operand);

    UseSummary propagatedUses{1, false};
    if (view && !roots.contains(view)) {
      propagatedUses = useSummaries.lookup(view);
      propagatedUses.isBroadcast |=
          getIndexMap(view.getBufferAccess()).isBroadcast();
    }
    for (auto [index, operand] : llvm::enumerate(op->getOperands()))
      if (!llvm::is_contained(op->getOperands().take_front(index), operand)) {
        useSummaries[operand].userCount += propagatedUses.userCount;
        useSummaries[operand].isBroadcast |= propagatedUses.isBroadcast;
      }
  }

  ExpressionCost getExpressionCost(Value value) const {
    if (roots.contains(value) || !isInlinable(value.getDefiningOp()))
      return {{}, {{value, getSizeInBytes(value)}}};
    return expressionCosts.lookup(value);
  }

  /// Computes the cost of the result of `op`, and makes it a root if that cost
  /// exceeds a limit.
  void evaluateInliningCost(Operation *op) {
    Value value = op->getResult(0);
    ExpressionCost expressionCost;
    for (Value operand : op->getOperands())
      expressionCost.addOperandCost(getExpressionCost(operand),
                                    getElementCount(value));
    if (auto map = dyn_cast<MapOp>(op)) {
      expressionCost.instructionsByOp[op] =
          estimateInstructionCount(map.getFunction());
      int64_t instructionCount = expressionCost.getInstructionCount();
      UseSummary useSummary = useSummaries.lookup(value);
      // The 25% margin excludes small operands, such as a bias.
      bool increasesMemoryTraffic =
          expressionCost.getLoadedBytes() * 4 > getSizeInBytes(value) * 5;
      if ((useSummary.userCount > 1 &&
           (increasesMemoryTraffic ||
            instructionCount > kMaxDuplicatedInstructions)) ||
          (useSummary.isBroadcast &&
           instructionCount >= kMaxBroadcastInstructions) ||
          instructionCount > kMaxInlinedInstructions ||
          expressionCost.bytesByInput.size() > kMaxExpressionInputs) {
        Value root = roots.contains(value) ? value : skipWidening(map);
        roots.insert(root);
        expressionCost = getExpressionCost(root);
      }
    } else {
      // The source of `op` is evaluated at other indices, so it shares no
      // subexpression with other operands of a user.
      int64_t instructionCount = expressionCost.getInstructionCount();
      expressionCost.instructionsByOp.clear();
      expressionCost.instructionsByOp[op] = instructionCount;
    }
    expressionCosts[value] = std::move(expressionCost);
  }

  llvm::DenseSet<Value> roots;
  llvm::DenseMap<Value, UseSummary> useSummaries;
  llvm::DenseMap<Value, ExpressionCost> expressionCosts;
};

} // namespace

llvm::DenseSet<Value> findFusionRoots(Block &block) {
  return RootFinder().findRootsInBlock(block);
}

} // namespace meshwright
