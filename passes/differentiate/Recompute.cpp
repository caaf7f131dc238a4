// The --recompute pass: activation checkpointing. Clones the forward ops of the
// scopes that the strategy's `recompute` patterns match into the backward pass,
// and makes the gradient ops read the clones. Only the operands of a scope then
// stay live between the two passes.
//
//   %y = nn.tanh %x                    %y = nn.tanh %x
//   ...                          =>    ...
//                                      %z = nn.tanh %x {nn.recomputed}
//   nn.tanh_grad %g of %y              nn.tanh_grad %g of %z

#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"
#include "passes/strategy/Settings.h"

using namespace mlir;

namespace meshwright {
#define GEN_PASS_DEF_RECOMPUTEPASS
#include "passes/Passes.h.inc"

namespace {

/// Returns the outermost scope enclosing `op` that matches one of `patterns`,
/// or an empty string.
StringRef findRecomputedScope(Operation *op, ArrayRef<Glob> patterns) {
  StringRef scope = getScopeName(op->getLoc());
  for (size_t length = 1; length <= scope.size(); ++length)
    if ((length == scope.size() || scope[length] == '.') &&
        llvm::any_of(patterns, [&](const Glob &pattern) {
          return pattern.matches(scope.take_front(length));
        }))
      return scope.take_front(length);
  return "";
}

class RecomputeRewriter {
public:
  RecomputeRewriter(Block &step, ArrayRef<Glob> patterns) {
    ValueDependencyAnalysis dependencies(step);
    for (Operation &op : step) {
      bool isEndOfForwardPass =
          op.hasAttr(kGradientSeedAttrName) || op.getNumResults() == 0;
      if (isEndOfForwardPass)
        break;
      // A value received from another mesh is saved, not transferred again.
      if (dependencies.isActivation(op.getResult(0)) &&
          &dist::getDeviceMesh(op.getOperand(0)) ==
              &dist::getDeviceMesh(op.getResult(0)))
        if (StringRef scope = findRecomputedScope(&op, patterns);
            !scope.empty())
          scopes[&op] = scope;
    }
  }

  /// If the forward op of `gradient` is recomputed, makes `gradient` refer to
  /// its clone.
  void rewriteGradientOp(nn::GradientOp gradient) {
    Operation *forwardOp = gradient.getForward();
    if (!scopes.contains(forwardOp))
      return;
    OpBuilder builder(gradient.operator->());
    gradient->getOpOperands().back().set(
        getOrCreateClone(forwardOp, builder)->getResult(0));
  }

private:
  /// Clones `root` after its transitive producers in the same scope. Iterative,
  /// because the depth of a scope is unbounded.
  Operation *getOrCreateClone(Operation *root, OpBuilder &builder) {
    SmallVector<Operation *> worklist{root};
    while (!worklist.empty()) {
      Operation *op = worklist.back();
      size_t previousSize = worklist.size();
      for (Value operand : op->getOperands())
        if (Operation *producer = operand.getDefiningOp();
            scopes.lookup(producer) == scopes.lookup(root) &&
            !clones.contains(producer))
          worklist.push_back(producer);
      if (worklist.size() > previousSize)
        continue;
      worklist.pop_back();
      if (!clones.contains(op))
        clones[op] = cloneOp(op, builder);
    }
    return clones[root];
  }

  /// The producers of `op` in its scope must already have clones.
  Operation *cloneOp(Operation *op, OpBuilder &builder) {
    Operation *clone = builder.clone(*op);
    clone->setAttr(kRecomputedAttrName, builder.getUnitAttr());
    for (OpOperand &operand : clone->getOpOperands()) {
      auto result = cast<OpResult>(operand.get());
      if (scopes.lookup(result.getOwner()) == scopes.lookup(op))
        operand.set(
            clones[result.getOwner()]->getResult(result.getResultNumber()));
    }
    return clone;
  }

  /// The matched scope of each forward op that may be recomputed.
  llvm::DenseMap<Operation *, StringRef> scopes;
  llvm::DenseMap<Operation *, Operation *> clones;
};

struct RecomputePass : impl::RecomputePassBase<RecomputePass> {
  void runOnOperation() override {
    Block *step = getStepBody(getOperation());
    if (!step)
      return signalPassFailure();
    Settings settings = Settings::fromModule(getOperation());
    if (settings.recompute.empty())
      return;
    RecomputeRewriter rewriter(*step, settings.recompute);
    for (Operation &op : *step)
      if (auto gradient = nn::GradientOp::dynCast(&op))
        rewriter.rewriteGradientOp(gradient);
  }
};

} // namespace
} // namespace meshwright
