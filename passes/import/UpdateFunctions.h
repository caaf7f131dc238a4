// Keeps the functions of custom optimizers apart from the step function.

#ifndef MESHWRIGHT_PASSES_IMPORT_UPDATEFUNCTIONS_H
#define MESHWRIGHT_PASSES_IMPORT_UPDATEFUNCTIONS_H

#include "passes/strategy/Settings.h"

namespace meshwright {

/// The nested module that holds those functions until `--lower-to-exec`.
constexpr llvm::StringLiteral kUpdateFunctionsName = "optimizer.functions";

/// Verifies the functions that the optimizers of `settings` name, and moves
/// them to the nested module. Throws `SourceError` if one does not exist.
mlir::LogicalResult isolateUpdateFunctions(mlir::ModuleOp module,
                                           const Settings &settings);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_IMPORT_UPDATEFUNCTIONS_H
