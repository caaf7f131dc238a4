// Helpers for the step function, the single straight-line function that
// `--annotate` produces: the attributes that passes attach to its ops, and an
// analysis of what each value depends on.

#ifndef MESHWRIGHT_PASSES_ANALYSIS_STEPFUNCTION_H
#define MESHWRIGHT_PASSES_ANALYSIS_STEPFUNCTION_H

#include "dialects/nn/Nn.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace meshwright {

/// On the module: the names of the model's arguments, in order.
constexpr llvm::StringLiteral kInputsAttrName = "nn.inputs";
/// On the constant that starts the backward pass.
constexpr llvm::StringLiteral kGradientSeedAttrName = "nn.seed";
/// On a forward op that is recomputed in the backward pass.
constexpr llvm::StringLiteral kRecomputedAttrName = "nn.recomputed";
/// On an op: the mesh of the pipeline stage that it is assigned to.
constexpr llvm::StringLiteral kMeshAttrName = "dist.mesh";
/// On a function after partitioning: the ranks that run it.
constexpr llvm::StringLiteral kRanksAttrName = "dist.ranks";
/// On a `comm` op: a unique channel id, which is the same on every rank.
constexpr llvm::StringLiteral kChannelIdAttrName = "comm.id";
/// On a parameter: the index of its bucket.
constexpr llvm::StringLiteral kBucketAttrName = "nn.bucket";
/// On an update: the factor that is applied to the gradient after its
/// reduction.
constexpr llvm::StringLiteral kGradientScaleAttrName = "nn.gradient_scale";
/// On an update: its `program::Tensor::updateOffset`, unless that is 0.
constexpr llvm::StringLiteral kUpdateOffsetAttrName = "nn.update_offset";

/// Returns the body of the step function. Emits an error and returns null if
/// `module` is not the output of `--annotate`, or if `completed` is true and a
/// value has no layout.
mlir::Block *getStepBody(mlir::ModuleOp module, bool completed = true);

/// Returns the world size: one more than the highest rank of any mesh.
int64_t countRanks(mlir::ModuleOp module);

/// Erases unused pure ops, except parameters and their `dist.shard` ops.
void eraseDeadOps(mlir::Block &block);

/// Whether `op` is a `dist.shard` or a `dist.reshard`.
bool isAnnotation(mlir::Operation *op);
/// Returns the input of the chain of annotations that defines `value`.
mlir::Value stripAnnotations(mlir::Value value);

/// Returns the scope in `location`, as in "h.3.mlp", or "".
llvm::StringRef getScopeName(mlir::Location location);
/// Returns the file position in `location`, as in "model.mlir:14:8", or "".
std::string formatSourceLocation(mlir::Location location);

/// Computes whether each value depends on inputs, on parameters, and
/// differentiably on trained parameters.
class ValueDependencyAnalysis {
public:
  explicit ValueDependencyAnalysis(mlir::Block &block);

  /// Analyzes a new `op`. Its operands must have been analyzed.
  void analyzeOp(mlir::Operation *op);

  bool dependsOnInput(mlir::Value value) const {
    return getDependencies(value) & kDependsOnInput;
  }
  bool dependsOnParameter(mlir::Value value) const {
    return getDependencies(value) & kDependsOnParameter;
  }
  bool needsGradient(mlir::Value value) const {
    return getDependencies(value) & kNeedsGradient;
  }
  /// Whether `value` depends on parameters but on no input.
  bool isWeight(mlir::Value value) const {
    return dependsOnParameter(value) && !dependsOnInput(value);
  }
  bool isActivation(mlir::Value value) const {
    return dependsOnParameter(value) && dependsOnInput(value);
  }
  /// Whether a gradient flows from the owner of `operand` back to its value.
  bool propagatesGradient(mlir::OpOperand &operand) const;

private:
  static constexpr unsigned kDependsOnInput = 1, kDependsOnParameter = 2,
                            kNeedsGradient = 4;
  unsigned getDependencies(mlir::Value value) const {
    return dependencyMasks.lookup(value);
  }

  llvm::DenseMap<mlir::Value, unsigned> dependencyMasks;
};

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_ANALYSIS_STEPFUNCTION_H
