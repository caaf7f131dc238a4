// `--count-expert-tokens`: returns a histogram of the routing of each
// `nn.experts`. It follows token compaction, which such a result would prevent.

#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"
#include "passes/strategy/Settings.h"

using namespace mlir;

namespace meshwright {
#define GEN_PASS_DEF_COUNTEXPERTTOKENSPASS
#include "passes/Passes.h.inc"

namespace {

Value createHistogram(nn::ExpertsOp op) {
  ImplicitLocOpBuilder builder(op.getLoc(), op);
  int64_t choiceCount = llvm::product_of(dist::getGlobalShape(op.getExperts())),
          expertCount = dist::getGlobalShape(op.getDown()).front();
  Value indices = nn::createValue<nn::ReshapeOp>(
      builder, {{op.getExperts()}, {}, {}, {choiceCount}});
  Value ones = nn::createValue<nn::ConstantOp>(
      builder, {{},
                {{"value", builder.getF64FloatAttr(1)}},
                builder.getF32Type(),
                {choiceCount, 1}});
  Value counts = nn::createValue<nn::ScatterOp>(
      builder, {{indices, ones}, {}, {}, {expertCount, 1}});
  return nn::createValue<nn::ReshapeOp>(builder,
                                        {{counts}, {}, {}, {expertCount}});
}

struct CountExpertTokensPass
    : impl::CountExpertTokensPassBase<CountExpertTokensPass> {
  void runOnOperation() override {
    Block *step = getStepBody(getOperation(), /*completed=*/false);
    if (!step)
      return signalPassFailure();
    Settings settings = Settings::fromModule(getOperation());
    if (!settings.countExpertTokens || settings.evaluate)
      return;
    auto function = cast<func::FuncOp>(step->getParentOp());
    Operation *terminator = step->getTerminator();
    Builder builder(function);
    for (auto [index, op] : llvm::enumerate(step->getOps<nn::ExpertsOp>())) {
      Value counts = createHistogram(op);
      terminator->insertOperands(terminator->getNumOperands(), counts);
      std::ignore = function.insertResult(
          function.getNumResults(), counts.getType(),
          builder.getDictionaryAttr(
              {{nn::kNameAttrName,
                builder.getStringAttr("tokens_per_expert." + Twine(index))}}));
    }
  }
};

} // namespace
} // namespace meshwright
