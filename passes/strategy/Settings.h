// Gives passes the strategy and the compile options, which the module holds as
// the attributes `dist.strategy` and `dist.options`.

#ifndef MESHWRIGHT_PASSES_STRATEGY_SETTINGS_H
#define MESHWRIGHT_PASSES_STRATEGY_SETTINGS_H

#include "dialects/exec/Target.h"
#include "passes/strategy/Strategy.h"

#include "mlir/IR/BuiltinOps.h"

namespace meshwright {

/// A copy of the module's strategy, adjusted for the compile options.
struct Settings : Strategy {
  /// Parses `request.strategy`, and sets both attributes on `module`. Throws
  /// `SourceError`.
  static void attachToModule(mlir::ModuleOp module,
                             const CompileRequest &request);
  /// Reads the attributes of `module`. A missing attribute means the defaults.
  static Settings fromModule(mlir::ModuleOp module);

  exec::Target getTarget() const;
  bool usesLossScaling() const {
    return precision == Precision::F16 && !evaluate;
  }
  /// Evaluation computes in bf16, which needs no scales.
  bool usesFp8() const { return precision == Precision::FP8 && !evaluate; }
  /// Whether the parameter `name` is a matrix that programs share. Of the
  /// frozen parameters, only these are rounded, and sharded by ZeRO stage 3.
  bool isStoredMatrix(llvm::StringRef name, int64_t rank) const {
    return rank >= 2 && !isConstant(name);
  }
  /// Returns the 16-bit type of `precision`, or null for f32 and TF32.
  mlir::Type getHalfType(mlir::MLIRContext *context) const;

  /// As in `CompileRequest`.
  program::Device device = program::Device::Cpu;
  bool oneDevice = false, evaluate = false, accumulate = false;
};

/// Runs `body`. If it throws a `SourceError`, emits a diagnostic and fails.
mlir::LogicalResult
runWithDiagnostics(mlir::MLIRContext *context,
                   llvm::function_ref<mlir::LogicalResult()> body);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_STRATEGY_SETTINGS_H
