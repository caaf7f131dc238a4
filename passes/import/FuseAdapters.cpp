// `--fuse-adapters`: recognizes the ops of a LoRA layer.

#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"

#include "mlir/IR/PatternMatch.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

using namespace mlir;

namespace meshwright {
#define GEN_PASS_DEF_FUSEADAPTERSPASS
#include "passes/Passes.h.inc"

namespace {

/// Returns the `Op` that defines `value`, if only `user` uses it and both are
/// on one pipeline stage.
template <typename Op>
Op getExclusiveProducer(Value value, Operation *user) {
  auto op = value.getDefiningOp<Op>();
  return op && value.hasOneUse() &&
                 op->getAttr(kMeshAttrName) == user->getAttr(kMeshAttrName)
             ? op
             : nullptr;
}

nn::ParameterOp getAnnotatedParameter(Value value) {
  return stripAnnotations(value).getDefiningOp<nn::ParameterOp>();
}

struct FuseAdapter : OpRewritePattern<nn::AddOp> {
  using OpRewritePattern::OpRewritePattern;

  LogicalResult matchAndRewrite(nn::AddOp add,
                                PatternRewriter &rewriter) const override {
    return success(tryRewrite(add, 0, rewriter) ||
                   tryRewrite(add, 1, rewriter));
  }

  static bool tryRewrite(nn::AddOp add, unsigned baseIndex,
                         PatternRewriter &rewriter) {
    Value term = add->getOperand(1 - baseIndex);
    auto scale = getExclusiveProducer<nn::ScaleOp>(term, add);
    auto base =
        getExclusiveProducer<nn::LinearOp>(add->getOperand(baseIndex), add);
    auto up = getExclusiveProducer<nn::LinearOp>(
        scale ? scale.getInput() : term, add);
    auto down =
        up ? getExclusiveProducer<nn::LinearOp>(up.getInput(), add) : nullptr;
    if (!base || !down || base.getKeepPrecision() || down.getKeepPrecision() ||
        up.getKeepPrecision() || up.getBias() || down.getBias() ||
        down.getInput() != base.getInput() || up.getType() != base.getType() ||
        !getAnnotatedParameter(down.getWeight()) ||
        !getAnnotatedParameter(up.getWeight()))
      return false;
    SmallVector<Value> operands{base.getInput(), base.getWeight(),
                                down.getWeight(), up.getWeight()};
    if (base.getBias())
      operands.push_back(base.getBias());
    NamedAttrList attributes(add->getAttrs());
    attributes.set("scale",
                   rewriter.getF64FloatAttr(scale ? scale.getBy() : 1));
    rewriter.replaceOpWithNewOp<nn::AdaptedLinearOp>(
        add, add.getType(), operands, attributes.getAttrs());
    return true;
  }
};

/// The order of the parameters is their order in a bucket. Horizontal fusion
/// concatenates adjacent ones without a copy.
void groupAdapterParameters(Block &step) {
  llvm::DenseMap<Value, nn::AdaptedLinearOp> previousByInput;
  for (auto op : llvm::to_vector(step.getOps<nn::AdaptedLinearOp>()))
    if (auto previous = std::exchange(previousByInput[op.getInput()], op))
      for (auto [value, previousValue] :
           {std::pair(op.getDown(), previous.getDown()),
            {op.getUp(), previous.getUp()}})
        if (nn::ParameterOp parameter = getAnnotatedParameter(value),
            anchor = getAnnotatedParameter(previousValue);
            parameter && anchor && anchor->isBeforeInBlock(parameter))
          parameter->moveAfter(anchor);
}

struct FuseAdaptersPass : impl::FuseAdaptersPassBase<FuseAdaptersPass> {
  void runOnOperation() override {
    Block *step = getStepBody(getOperation(), /*completed=*/false);
    if (!step)
      return signalPassFailure();
    RewritePatternSet patterns(&getContext());
    patterns.add<FuseAdapter>(&getContext());
    walkAndApplyPatterns(step->getParentOp(), std::move(patterns));
    eraseDeadOps(*step);
    groupAdapterParameters(*step);
  }
};

} // namespace
} // namespace meshwright
