// The --differentiate pass: reverse-mode automatic differentiation of the loss.
// Appends a gradient op for each forward op between a trainable parameter and
// the loss, and an optimizer update for each such parameter.
//
// Along each mesh axis, the layout of a gradient follows from its value's:
//
//   value                                   gradient
//   sharded                                 sharded identically
//   partial                                 replicated
//   replicated; its user uses the axis      partial sum
//   replicated; its user does not           replicated

#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"
#include "passes/differentiate/UpdateOps.h"
#include "passes/strategy/Settings.h"

using namespace mlir;
using namespace meshwright::dist;

namespace meshwright {
#define GEN_PASS_DEF_DIFFERENTIATEPASS
#include "passes/Passes.h.inc"

namespace {

/// Whether an operand or result of `op` is sharded or partial along `axis`.
bool usesAxis(Operation *op, Axis axis) {
  auto valueUsesAxis = [&](Value value) {
    return getLayout(value).usesAxis(axis);
  };
  return llvm::any_of(op->getOperands(), valueUsesAxis) ||
         llvm::any_of(op->getResults(), valueUsesAxis);
}

/// Returns the layout of `value` with exactly `partialAxes` as partial sums.
Layout getGradientLayout(Value value, ArrayRef<Axis> partialAxes) {
  Layout layout = getLayout(value);
  layout.partials.clear();
  for (Axis axis : partialAxes)
    layout = layout.withPartial(axis);
  return layout;
}

class BackwardPassBuilder {
public:
  BackwardPassBuilder(Block &step, const Strategy::Optimizer &optimizer)
      : step(step), optimizer(optimizer), dependencies(step),
        builder(step.getTerminator()->getLoc(), step.getTerminator()) {}

  void run() {
    SmallVector<Operation *> forwardOps(
        llvm::make_pointer_range(step.without_terminator()));
    Value loss = step.getTerminator()->getOperand(0);
    if (!dependencies.needsGradient(loss))
      return;
    Value seed =
        createConstant(getGradientLayout(loss, {}), getScalarType(loss), 1);
    seed.getDefiningOp()->setAttr(kGradientSeedAttrName, builder.getUnitAttr());
    accumulateGradient(loss, seed);
    for (Operation *op : llvm::reverse(forwardOps))
      if (op->getNumOperands() > 0 && !isa<ConvertOp>(op))
        differentiateOp(cast<nn::TensorOp>(op));

    for (auto [index, op] : llvm::enumerate(step))
      opIndices[&op] = index;
    for (Operation *op : forwardOps)
      if (isa<nn::ParameterOp>(op) && gradientTerms.contains(op->getResult(0)))
        createUpdate(cast<nn::ParameterOp>(op));
  }

private:
  Value createConstant(const Layout &layout, Type elementType, double value) {
    return nn::ConstantOp::create(
        builder, getTensorType(layout, elementType), ValueRange(),
        builder.getNamedAttr("value", builder.getF64FloatAttr(value)));
  }

  /// Returns `sum + term`, or `term` if `sum` is null.
  Value addTerm(Value sum, Value term) {
    return sum ? nn::AddOp::create(builder, sum.getType(),
                                   ValueRange{sum, term})
               : term;
  }

  /// Adds `term` to the gradient of `value`. A `dist.convert` preserves the
  /// global value, so its gradient is accumulated directly on its operand.
  /// Terms with equal layouts are summed here, before any is converted.
  void accumulateGradient(Value value, Value term) {
    while (auto conversion = value.getDefiningOp<ConvertOp>())
      value = conversion.getInput();
    SmallVector<Value, 1> &terms = gradientTerms[value];
    auto *sameLayoutTerm = llvm::find_if(
        terms, [&](Value other) { return other.getType() == term.getType(); });
    if (sameLayoutTerm == terms.end())
      terms.push_back(term);
    else
      *sameLayoutTerm = addTerm(*sameLayoutTerm, term);
  }

  /// Returns the axes along which the result gradients of `op` stay partial
  /// sums. Gradient ops are linear in those gradients, so a reduction along an
  /// axis that `op` does not use can be deferred. It is deferred for a weight,
  /// whose bucket performs it, and always along the micro-batch axis.
  Axes getDeferredPartialAxes(Operation *op) {
    const Mesh &mesh = getDeviceMesh(op->getResult(0));
    Axes axes;
    for (Value result : op->getResults())
      for (Value term : gradientTerms.lookup(result)) {
        const Layout &layout = getLayout(term);
        if (layout.usesAxis(kMicroBatchAxis))
          axes.push_back(kMicroBatchAxis);
        if (dependencies.isWeight(result) &&
            layout.mesh->getShape() == mesh.getShape())
          axes.append(layout.getPartialAxes());
      }
    if (isa<nn::ParameterOp>(op))
      axes.push_back(kMicroBatchAxis);
    llvm::erase_if(axes, [&](Axis axis) { return usesAxis(op, axis); });
    return axes;
  }

  /// Converts the gradient terms of `value` to one layout and returns their
  /// sum, or zero if there are none.
  Value materializeGradient(Value value, ArrayRef<Axis> partialAxes) {
    Layout layout = getGradientLayout(value, partialAxes);
    Value sum;
    for (Value term : gradientTerms.lookup(value))
      sum =
          addTerm(sum, convertLayout(builder, builder.getLoc(), term, layout));
    return sum ? sum : createConstant(layout, getScalarType(value), 0);
  }

  void differentiateOp(nn::TensorOp op) {
    if (llvm::none_of(op->getResults(), [&](Value result) {
          return gradientTerms.contains(result);
        }))
      return;
    builder.setLoc(op.getLoc());
    Axes deferredAxes = getDeferredPartialAxes(op);
    SmallVector<Value> resultGradients;
    for (Value result : op->getResults())
      resultGradients.push_back(materializeGradient(result, deferredAxes));

    SmallVector<int32_t> operandIndices;
    SmallVector<Type> gradientTypes;
    for (OpOperand &operand : op->getOpOperands()) {
      if (!dependencies.propagatesGradient(operand))
        continue;
      const Layout &layout = getLayout(operand.get());
      Axes partialAxes = deferredAxes;
      for (Axis axis : llvm::seq(kMicroBatchAxis, layout.mesh->getNumAxes()))
        if (!layout.usesAxis(axis) && usesAxis(op, axis))
          partialAxes.push_back(axis);
      operandIndices.push_back(
          static_cast<int32_t>(operand.getOperandNumber()));
      gradientTypes.push_back(
          getTensorType(getGradientLayout(operand.get(), partialAxes),
                        getScalarType(operand.get())));
    }
    auto gradientOp = nn::GradientOp::create(builder, op, resultGradients,
                                             operandIndices, gradientTypes);
    for (auto [index, term] :
         llvm::zip(operandIndices, gradientOp->getResults()))
      accumulateGradient(op->getOperand(index), term);
  }

  /// Materializes the gradient of `parameter` directly after its last term, so
  /// that its reduction can overlap the rest of the backward pass.
  Value materializeParameterGradient(nn::ParameterOp parameter) {
    OpBuilder::InsertionGuard guard(builder);
    builder.setInsertionPointAfterValue(*std::ranges::max_element(
        gradientTerms[parameter], {},
        [&](Value term) { return opIndices.at(term.getDefiningOp()); }));
    return materializeGradient(parameter, getDeferredPartialAxes(parameter));
  }

  void createUpdate(nn::ParameterOp parameter) {
    builder.setLoc(parameter.getLoc());
    Value gradient = materializeParameterGradient(parameter);
    createUpdateOp(builder, parameter, gradient, optimizer);
  }

  Block &step;
  const Strategy::Optimizer &optimizer;
  ValueDependencyAnalysis dependencies;
  ImplicitLocOpBuilder builder;
  /// The terms whose sum is the gradient of each value, one term per layout.
  llvm::DenseMap<Value, SmallVector<Value, 1>> gradientTerms;
  /// The index of each op in `step` before the updates are created. Unlike
  /// `isBeforeInBlock`, a lookup stays O(1) while ops are being inserted.
  llvm::DenseMap<Operation *, size_t> opIndices;
};

struct DifferentiatePass : impl::DifferentiatePassBase<DifferentiatePass> {
  void runOnOperation() override {
    Block *step = getStepBody(getOperation());
    if (!step)
      return signalPassFailure();
    Settings settings = Settings::fromModule(getOperation());
    if (!settings.evaluate && failed(runWithDiagnostics(&getContext(), [&] {
          BackwardPassBuilder(*step, settings.optimizer).run();
          return success();
        })))
      signalPassFailure();
  }
};

} // namespace
} // namespace meshwright
