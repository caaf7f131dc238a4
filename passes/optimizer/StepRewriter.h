// What the optimizer passes share while they rewrite one rank class's function.

#ifndef MESHWRIGHT_PASSES_OPTIMIZER_STEPREWRITER_H
#define MESHWRIGHT_PASSES_OPTIMIZER_STEPREWRITER_H

#include "dialects/exec/Fp8.h"
#include "passes/lower/RankClass.h"
#include "passes/strategy/Settings.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace meshwright {

constexpr double kMaxFloat = std::numeric_limits<float>::max();

class StepRewriter {
public:
  /// Positions `builder` before `step`.
  StepRewriter(exec::OptimizerStepOp step, const Settings &settings,
               const dist::Mesh &world);

  /// Returns the one-element tensor `value` as an array of rank 0.
  Array wrapScalar(mlir::Value value) { return {&builder, value, {}}; }

  /// Creates a persistent scalar, binds it to the tensor `name`, and sets it to
  /// `initialValue` in the first fragment.
  mlir::Value declareScalar(llvm::StringRef name, exec::Role role,
                            mlir::Type type, double initialValue = 0);
  /// Fills `buffer` with `value` in the first fragment.
  void initializeBuffer(mlir::Value buffer, double value);

  /// Emits an error if the precision needs `--scale-loss`, and it has not run.
  mlir::LogicalResult verifyLossScaled();

  exec::OptimizerStepOp step;
  mlir::func::FuncOp function;
  const Settings &settings;
  const dist::Mesh &world;
  exec::Builder builder;
  RankClass ranks;
};

/// Calls `rewrite` for each function of `module`. Emits an error if a function
/// does not have exactly one `exec.optimizer_step`, or if `rewrite` fails.
mlir::LogicalResult
rewriteSteps(mlir::ModuleOp module,
             llvm::function_ref<mlir::LogicalResult(StepRewriter &)> rewrite);

/// Converts `weights` to the element type of the device buffer `computeWeights`
/// and writes them there. `weights` are in host memory if `isOnHost`.
void writeComputeWeights(const Array &weights, bool isOnHost,
                         mlir::Value computeWeights,
                         const exec::Fp8Slot &fp8Slot);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_OPTIMIZER_STEPREWRITER_H
