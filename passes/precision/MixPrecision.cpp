// `--mix-precision`: runs matmul-like ops in bf16 or f16, like PyTorch's
// autocast.
//
//   %y = nn.linear %x, %w : f32        %y = nn.linear cast(%x), cast(%w) : bf16
//   %t = nn.transpose %y : f32    =>   %t = nn.transpose %y : bf16
//   %z = nn.tanh %t : f32              %z = nn.tanh cast(%t) : f32
//
// The element type of an op depends on those already chosen for its operands,
// so this is one forward walk rather than a set of rewrite patterns.

#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"
#include "passes/import/StepResults.h"
#include "passes/strategy/Settings.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace meshwright {
#define GEN_PASS_DEF_MIXPRECISIONPASS
#include "passes/Passes.h.inc"

namespace {
/// Half precision would round the minimum of f32 in such a mask to -inf.
bool isFiniteMask(OpOperand &operand) {
  auto attention = dyn_cast<nn::AttentionOp>(operand.getOwner());
  return attention && attention.getFiniteMask() && attention.getMask() &&
         operand.getOperandNumber() ==
             attention.getValueMutable().getOperandNumber() + 1;
}

bool keepsPrecision(Operation *op) {
  return llvm::TypeSwitch<Operation *, bool>(op)
      .Case<nn::MatmulOp, nn::LinearOp>(
          [](auto matmul) { return matmul.getKeepPrecision(); })
      .Default(false);
}

/// Retypes ops in program order, and inserts the casts between them.
class AutocastRewriter {
public:
  AutocastRewriter(Block &step, Type halfType)
      : dependencies(step), halfType(halfType),
        f32Type(Float32Type::get(halfType.getContext())) {}

  void rewriteOp(Operation *op) {
    bool isF32Matmul = op->hasTrait<OpTrait::Multiplies>() &&
                       !keepsPrecision(op) &&
                       dist::getScalarType(op->getResult(0)) == f32Type;
    auto embedding = dyn_cast<nn::EmbeddingOp>(op);
    bool readsResidual = llvm::any_of(op->getOperands(), [&](Value operand) {
      return halfResiduals.contains(operand);
    });
    bool propagatesHalf =
        embedding
            ? halfValues.contains(embedding.getTable())
            : (op->hasTrait<OpTrait::DataMovement>() || isAnnotation(op) ||
               (isa<nn::AddOp>(op) && readsResidual)) &&
                  llvm::all_of(op->getOperands(), [&](Value operand) {
                    return halfValues.contains(operand);
                  });
    if (propagatesHalf && (embedding || readsResidual))
      halfResiduals.insert_range(op->getResults());
    for (OpOperand &operand : op->getOpOperands())
      if (isF32Matmul && dist::getScalarType(operand.get()) == f32Type &&
          !isFiniteMask(operand))
        operand.set(getOrCreateCast(halfType, operand.get(), op));
      else if (!isF32Matmul && !propagatesHalf &&
               halfValues.contains(operand.get()))
        operand.set(getOrCreateCast(f32Type, operand.get(), op));
    if (isF32Matmul || propagatesHalf)
      llvm::for_each(op->getResults(),
                     [&](Value result) { setHalfType(result); });
  }

  void setHalfType(Value value) {
    value.setType(cast<RankedTensorType>(value.getType()).clone(halfType));
    halfValues.insert(value);
  }

private:
  Value getOrCreateCast(Type type, Value value, Operation *user) {
    if (Value converted = casts.lookup(value))
      return converted;
    ImplicitLocOpBuilder builder(user->getLoc(), user);
    Operation *op = value.getDefiningOp();
    Value converted;
    // The runtime keeps a half-precision copy of each parameter, so hoist the
    // cast above data movement ops, to the parameter itself.
    if (type == halfType && dependencies.isWeight(value) &&
        op->hasTrait<OpTrait::DataMovement>() && op->getNumOperands() == 1 &&
        op->getNumResults() == 1) {
      Value source = getOrCreateCast(halfType, op->getOperand(0), user);
      converted = builder.clone(*op)->getResult(0);
      converted.getDefiningOp()->setOperand(0, source);
      setHalfType(converted);
    } else {
      converted = nn::createCast(builder, value, type);
    }
    return casts[value] = converted;
  }

  ValueDependencyAnalysis dependencies;
  Type halfType, f32Type;
  /// The values whose type this pass has changed from f32 to `halfType`.
  llvm::DenseSet<Value> halfValues;
  /// The lookups in a half-precision table, and their sums with other half
  /// values. These stay half, as in the module that stores such a table.
  llvm::DenseSet<Value> halfResiduals;
  /// Maps each value to its cast to the other precision.
  llvm::DenseMap<Value, Value> casts;
};

/// Returns the f32 parameters that `memory.round_frozen_weights` applies to.
SmallVector<nn::ParameterOp> findRoundedWeights(Block &step,
                                                const Settings &settings) {
  auto function = cast<func::FuncOp>(step.getParentOp());
  llvm::DenseSet<StringAttr> assignedNames;
  for (unsigned index : llvm::seq(function.getNumResults()))
    assignedNames.insert(getAssignedName(function, index));
  return llvm::filter_to_vector(
      step.getOps<nn::ParameterOp>(), [&](nn::ParameterOp parameter) {
        return settings.memory.roundFrozenWeights && parameter.getFrozen() &&
               dist::getScalarType(parameter).isF32() &&
               settings.isStoredMatrix(parameter.getLabel(),
                                       parameter.getType().getRank()) &&
               !assignedNames.contains(parameter.getLabelAttr());
      });
}

struct MixPrecisionPass : impl::MixPrecisionPassBase<MixPrecisionPass> {
  void runOnOperation() override {
    Block *step = getStepBody(getOperation(), /*completed=*/false);
    if (!step)
      return signalPassFailure();
    Settings settings = Settings::fromModule(getOperation());
    Type halfType = settings.getHalfType(&getContext());
    if (!halfType)
      return;
    AutocastRewriter rewriter(*step, halfType);
    for (nn::ParameterOp parameter : findRoundedWeights(*step, settings))
      rewriter.setHalfType(parameter);
    for (Operation &op : *step)
      rewriter.rewriteOp(&op);
    eraseDeadOps(*step);
  }
};
} // namespace
} // namespace meshwright
