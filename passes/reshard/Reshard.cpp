// The --reshard pass: replaces each `dist.convert` with the local ops and
// collectives of its cheapest `ReshardPlan`.

#include "dialects/comm/Comm.h"
#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"
#include "passes/reshard/ReshardPlanCache.h"

using namespace mlir;

namespace meshwright {
#define GEN_PASS_DEF_RESHARDPASS
#include "passes/Passes.h.inc"

namespace {

/// Creates the op that applies `step` to `input`, and returns its result.
Value createReshardOp(OpBuilder &builder, Location location, Value input,
                      const ReshardStep &step) {
  using enum ReshardStep::Kind;
  Type type =
      dist::getTensorType(step.resultLayout, dist::getScalarType(input));
  auto createCollectiveOp = [&]<typename Op>() -> Value {
    return comm::createCollective<Op>(builder, location, input,
                                      step.resultLayout, step.axes);
  };
  switch (step.kind) {
  case Slice:
    return dist::SliceOp::create(builder, location, type, input);
  case MakePartial:
    return dist::MakePartialOp::create(builder, location, type, input);
  case AllReduce:
    return createCollectiveOp.operator()<comm::AllReduceOp>();
  case ReduceScatter:
    return createCollectiveOp.operator()<comm::ReduceScatterOp>();
  case AllGather:
    return createCollectiveOp.operator()<comm::AllGatherOp>();
  case AllToAll:
    return createCollectiveOp.operator()<comm::AllToAllOp>();
  case Permute:
    return createCollectiveOp.operator()<comm::PermuteOp>();
  case Transfer:
    return comm::TransferOp::create(builder, location, type, input);
  }
  llvm_unreachable("invalid ReshardStep::Kind");
}

struct ReshardPass : impl::ReshardPassBase<ReshardPass> {
  void runOnOperation() override {
    Block *body = getStepBody(getOperation());
    if (!body)
      return signalPassFailure();
    ReshardPlanCache plans;
    for (auto op :
         llvm::make_early_inc_range(body->getOps<dist::ConvertOp>())) {
      OpBuilder builder(op);
      Value value = op.getInput();
      const ReshardPlan &plan =
          plans.getPlan(dist::getLayout(value), dist::getLayout(op),
                        dist::getScalarType(value));
      for (const ReshardStep &step : plan.steps) {
        value = createReshardOp(builder, op.getLoc(), value, step);
        value.getDefiningOp()->setDiscardableAttrs(
            op->getDiscardableAttrDictionary());
      }
      op.replaceAllUsesWith(value);
      op.erase();
    }
  }
};

} // namespace
} // namespace meshwright
