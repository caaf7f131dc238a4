// Inlines the calls of a model into one straight-line function, and collects
// the names that a strategy can refer to.

#ifndef MESHWRIGHT_PASSES_IMPORT_INLINE_H
#define MESHWRIGHT_PASSES_IMPORT_INLINE_H

#include "passes/analysis/StepFunction.h"

namespace meshwright {

struct InlinedModel {
  mlir::func::FuncOp function;
  /// The qualified names of inputs, parameters, scope results, and values that
  /// have an `nn.name`.
  std::vector<std::pair<std::string, mlir::Value>> names;
  /// The qualified names of all parameters and all scopes.
  std::vector<std::string> parameters, scopes;
  /// Whether the model has `kTrainingOnlyAttrName`.
  bool isTrainingOnly = false;
};

/// Replaces the functions of `module` with one that has no arguments and no
/// calls. The location of an op within a scope is a `NameLoc` with that scope.
mlir::FailureOr<InlinedModel> inlineModel(mlir::ModuleOp module);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_IMPORT_INLINE_H
