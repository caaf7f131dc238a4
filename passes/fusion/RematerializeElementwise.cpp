// `--rematerialize-elementwise` shortens the live range of a large element-wise
// result that only matmuls read, such as an activation that is saved for a
// weight gradient. It recomputes the value in the backward pass if the operands
// of its expression are live there anyway:
//
//   %a = gelu %h                     %a = gelu %h
//   %y = matmul %a, %w               %y = matmul %a, %w
//   ...                          ->  ...
//   %dw = matmul %dy^T, %a           %da = matmul %dy, %w
//   %da = matmul %dy, %w             %dh = gelu_gradient %da, %h
//   %dh = gelu_gradient %da, %h      %a2 = gelu %h
//                                    %dw = matmul %dy^T, %a2
//
// The matmul sinks below the other users of `%h`, so that `--fuse` computes
// `%dh` and `%a2` in one kernel and the recomputation costs only one more
// store.

#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"
#include "passes/fusion/FusionRoots.h"
#include "passes/fusion/OpWindow.h"
#include "passes/strategy/Settings.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace meshwright::exec;

namespace meshwright {
#define GEN_PASS_DEF_REMATERIALIZEELEMENTWISEPASS
#include "passes/Passes.h.inc"

namespace {

/// The number of library calls in the window within which a matmul can sink.
constexpr int kMaxRematerializationWindowCalls = 8;
constexpr size_t kMaxRecomputedOps = 32;
/// An operand that is this many times smaller than the recomputed value may
/// have its live range extended.
constexpr int64_t kNegligibleOperandRatio = 16;

Value stripViews(Value value) {
  while (auto view = value.getDefiningOp<ViewOp>())
    value = view.getSource();
  return value;
}

/// Adds the matmuls that read all of `value`, directly or through views, to
/// `readers`. Returns false if `value` has any other user.
bool collectMatmulReaders(Value value, OpSet &readers) {
  return llvm::all_of(value.getUsers(), [&](Operation *user) {
    if (auto view = dyn_cast<ViewOp>(user))
      return getElementCount(view) == getElementCount(value) &&
             collectMatmulReaders(view, readers);
    readers.insert(user);
    return isa<MatmulOp>(user);
  });
}

/// The ops that recompute `target` from values that are already live in
/// `window`.
class RecomputedExpression {
public:
  RecomputedExpression(Value target, const OpWindow &window)
      : target(target), window(window) {}

  /// Adds the ops that compute `value`. Returns false if that would extend the
  /// live range of a large value, or exceed `kMaxRecomputedOps`.
  bool addValue(Value value) {
    Operation *op = value.getDefiningOp();
    if (isa<ConstantOp, IndexOp>(op) || ops.contains(op))
      return true;
    if (Operation *user = findFirstUser(value)) {
      inputUsers.insert(user);
      return true;
    }
    if (auto read = dyn_cast<ReadOp>(op))
      return read.getBuffer().getDefiningOp<BufferOp>().getPersistent();
    if (!isInlinable(op))
      return getSizeInBytes(value) * kNegligibleOperandRatio <=
             getSizeInBytes(target);
    return ++visitedOpCount <= kMaxRecomputedOps &&
           llvm::all_of(op->getOperands(),
                        [&](Value operand) { return addValue(operand); }) &&
           ops.insert(op);
  }

  /// In topological order.
  OpSet ops;
  /// For each input of `ops` that the window uses, its first user there.
  OpSet inputUsers;

private:
  /// Returns the first user of `value` in the window. Returns null if there is
  /// none, or if `value` is `target` or a view of it.
  Operation *findFirstUser(Value value) const {
    Operation *first = nullptr;
    if (stripViews(value) == target)
      return first;
    for (Operation *user : value.getUsers())
      if (window.contains(user) &&
          (!first || window.getLaterOp(user, first) == first))
        first = user;
    return first;
  }

  Value target;
  const OpWindow &window;
  size_t visitedOpCount = 0;
};

/// Makes `readers` use a recomputed copy of `value`, if possible. The copy and
/// `readers` are placed after the expression's `inputUsers`, so that the copy
/// fuses with those.
void rematerializeValue(Value value, const OpSet &readers,
                        const OpWindow &window) {
  RecomputedExpression expression(value, window);
  for (Operation *reader : readers)
    for (Value operand : reader->getOperands())
      if (stripViews(operand) == value && !expression.addValue(operand))
        return;
  Operation *lastOp = nullptr;
  for (Operation *op :
       llvm::concat<Operation *const>(expression.inputUsers, readers))
    lastOp = window.getLaterOp(lastOp, op);
  Operation *insertionPoint = window.findNextCall(lastOp);
  std::optional<OpSet> opsToSink =
      window.findOpsToSink(readers, insertionPoint);
  if (!opsToSink || expression.inputUsers.empty() ||
      llvm::any_of(expression.inputUsers,
                   [&](Operation *op) { return opsToSink->contains(op); }))
    return;

  OpBuilder builder(insertionPoint);
  IRMapping clones;
  for (Operation *op : expression.ops)
    builder.clone(*op, clones);
  for (Operation *reader : readers)
    for (OpOperand &operand : reader->getOpOperands())
      if (stripViews(operand.get()) == value)
        operand.set(clones.lookup(operand.get()));
  for (Operation *op : *opsToSink)
    op->moveBefore(insertionPoint);
}

struct RematerializeElementwisePass
    : impl::RematerializeElementwisePassBase<RematerializeElementwisePass> {
  void runOnOperation() override {
    int64_t thresholdBytes =
        Settings::fromModule(getOperation()).memory.recomputeBytes;
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (!function.isDeclaration())
        rematerializeInBlock(function.front(), thresholdBytes);
  }

  static void rematerializeInBlock(Block &block, int64_t thresholdBytes) {
    llvm::DenseSet<Operation *> visitedCalls;
    llvm::DenseSet<Value> attemptedValues;
    auto isVisited = [&](Operation *op) { return visitedCalls.contains(op); };
    for (LibraryCallOp call : llvm::to_vector(block.getOps<LibraryCallOp>())) {
      for (Value operand : call->getOperands()) {
        Value value = stripViews(operand);
        OpSet readers;
        // An FP8 value is small, and its recomputation would need transposing.
        if (!value.getDefiningOp<MapOp>() || isFp8(getScalarType(value)) ||
            getSizeInBytes(value) <= thresholdBytes ||
            !collectMatmulReaders(value, readers) ||
            !readers.remove_if(isVisited))
          continue;
        // All remaining readers must be in one window. If `value` stays live
        // for one of them, recomputing it for the others saves no memory.
        OpWindow window(call, kMaxRematerializationWindowCalls);
        if (llvm::all_of(readers,
                         [&](Operation *op) { return window.contains(op); }) &&
            attemptedValues.insert(value).second)
          rematerializeValue(value, readers, window);
      }
      visitedCalls.insert(call);
    }
    eraseDeadOps(block);
  }
};

} // namespace
} // namespace meshwright
