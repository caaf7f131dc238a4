// `--expand`: decomposes each op that may need communication between its steps,
// such as a cross-entropy over sharded classes, through `TensorOp::expand`.

#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"

#include "mlir/IR/PatternMatch.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

using namespace mlir;

namespace meshwright {
#define GEN_PASS_DEF_EXPANDPASS
#include "passes/Passes.h.inc"

namespace {

/// Replaces an op with its expansion, which inherits the op's pipeline stage.
class ExpandTensorOp : public OpInterfaceRewritePattern<nn::TensorOp> {
public:
  ExpandTensorOp(MLIRContext *context, ValueDependencyAnalysis &dependencies)
      : OpInterfaceRewritePattern(context), dependencies(dependencies) {}

  LogicalResult matchAndRewrite(nn::TensorOp op,
                                PatternRewriter &rewriter) const override {
    ImplicitLocOpBuilder builder(op.getLoc(), rewriter);
    Operation *previousOp = op->getPrevNode();
    Value expansion =
        op.expand(builder, dependencies.needsGradient(op->getResult(0)));
    if (!expansion)
      return failure();
    Attribute mesh = op->getAttr(kMeshAttrName);
    for (Operation *newOp = previousOp ? previousOp->getNextNode()
                                       : &op->getBlock()->front();
         newOp != op; newOp = newOp->getNextNode()) {
      if (mesh)
        rewriter.modifyOpInPlace(newOp,
                                 [&] { newOp->setAttr(kMeshAttrName, mesh); });
      dependencies.analyzeOp(newOp);
    }
    rewriter.replaceOp(op, expansion);
    return success();
  }

private:
  ValueDependencyAnalysis &dependencies;
};

struct ExpandPass : impl::ExpandPassBase<ExpandPass> {
  void runOnOperation() override {
    Block *step = getStepBody(getOperation(), /*completed=*/false);
    if (!step)
      return signalPassFailure();
    ValueDependencyAnalysis dependencies(*step);
    RewritePatternSet patterns(&getContext());
    patterns.add<ExpandTensorOp>(&getContext(), dependencies);
    // This driver visits ops in program order, and does not revisit new ops.
    walkAndApplyPatterns(step->getParentOp(), std::move(patterns));
    eraseDeadOps(*step);
  }
};

} // namespace
} // namespace meshwright
