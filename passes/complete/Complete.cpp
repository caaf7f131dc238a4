// The --complete pass: writes a layout into the type of every value, replaces
// the annotations, and inserts a `dist.convert` wherever the layout of a value
// differs from the layout that its user requires.
//
// `MicroBatchSharding` chooses the sharding along the micro-batch axis and
// `ShardingPropagation` along the mesh axes; this file combines the two.

#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"
#include "passes/complete/MicroBatchSharding.h"
#include "passes/complete/ShardingPropagation.h"
#include "passes/import/StepResults.h"
#include "passes/strategy/Settings.h"

using namespace mlir;
using namespace meshwright::dist;

namespace meshwright {
#define GEN_PASS_DEF_COMPLETEPASS
#include "passes/Passes.h.inc"

namespace {

/// Writes the selected layouts into the IR. Ops must be visited in block order.
class LayoutRewriter {
public:
  LayoutRewriter(const ShardingPropagation &propagation,
                 const MicroBatchSharding &microBatchSharding)
      : propagation(propagation), microBatchSharding(microBatchSharding) {}

  /// Sets the result types of `op` and converts its operands. An annotation is
  /// replaced by its converted operand and erased.
  void rewriteOp(Operation *op) {
    op->removeAttr(kMeshAttrName);
    if (isAnnotation(op)) {
      Value result = op->getResult(0);
      convertOperand(op->getOpOperand(0),
                     microBatchSharding.applyToLayout(
                         propagation.getLayout(result), result));
      result.replaceAllUsesWith(op->getOperand(0));
      return op->erase();
    }
    FactorSharding sharding = propagation.getSharding(op);
    microBatchSharding.applyToSharding(sharding, op);
    for (OpOperand &operand : op->getOpOperands())
      convertOperand(operand,
                     sharding.getOperandLayout(operand.getOperandNumber()));
    for (OpResult result : op->getResults())
      result.setType(
          getTensorType(sharding.getResultLayout(result.getResultNumber()),
                        getScalarType(result)));
  }

  /// Reduces the partial results of `function` and updates its type. The loss
  /// (result 0) may remain a partial sum, because the runtime all-reduces it
  /// once per step together with the gradient norm. An assigned value takes the
  /// layout of its parameter.
  void rewriteReturn(func::FuncOp function) {
    Operation *terminator = function.front().getTerminator();
    llvm::DenseMap<StringAttr, Value> parameters;
    for (auto parameter : function.getOps<nn::ParameterOp>())
      parameters[parameter.getLabelAttr()] = parameter;
    for (OpOperand &operand : terminator->getOpOperands()) {
      Layout layout = getLayout(parameters.lookup_or(
          getAssignedName(function, operand.getOperandNumber()),
          operand.get()));
      bool isLoss = operand.getOperandNumber() == 0;
      llvm::erase_if(layout.partials, [&](Partial partial) {
        return !isLoss || partial.kind != ReductionKind::Sum;
      });
      convertOperand(operand, layout.withPartial(kMicroBatchAxis));
    }
    function.setType(FunctionType::get(function.getContext(), {},
                                       terminator->getOperandTypes()));
  }

private:
  /// Makes `operand` have `layout`, reusing an earlier conversion if possible.
  void convertOperand(OpOperand &operand, const Layout &layout) {
    Value value = operand.get();
    if (getLayout(value) == layout)
      return;
    Value &converted =
        conversions[{value, getTensorType(layout, getScalarType(value))}];
    OpBuilder builder(operand.getOwner());
    if (!converted)
      converted =
          convertLayout(builder, operand.getOwner()->getLoc(), value, layout);
    operand.set(converted);
  }

  const ShardingPropagation &propagation;
  const MicroBatchSharding &microBatchSharding;
  /// The result of each `dist.convert`, keyed by its operand and result type.
  llvm::DenseMap<std::pair<Value, Type>, Value> conversions;
};

struct CompletePass : impl::CompletePassBase<CompletePass> {
  void runOnOperation() override {
    Block *step = getStepBody(getOperation(), /*completed=*/false);
    if (!step)
      return signalPassFailure();
    if (getOperation().getOps<MeshOp>().empty()) {
      emitError(getOperation().getLoc(),
                "the module has no 'dist.mesh'; --complete requires at least "
                "one, so declare a mesh or run --annotate first");
      return signalPassFailure();
    }
    ShardingRuleCache rules;
    Settings settings = Settings::fromModule(getOperation());
    MicroBatchSharding microBatchSharding(rules, settings.microBatches,
                                          settings.statisticsPerMicroBatch);
    if (failed(microBatchSharding.shardBatch(*step)))
      return signalPassFailure();
    ShardingPropagation propagation(*step, rules);
    LayoutRewriter rewriter(propagation, microBatchSharding);
    for (Operation &op : llvm::make_early_inc_range(step->without_terminator()))
      rewriter.rewriteOp(&op);
    rewriter.rewriteReturn(cast<func::FuncOp>(step->getParentOp()));
    eraseDeadOps(*step);
  }
};

} // namespace
} // namespace meshwright
