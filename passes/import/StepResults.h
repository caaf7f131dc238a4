// The results of the step function. After the loss come outputs, which have an
// `nn.name`, and new values of frozen parameters, which have an `nn.assign`.

#ifndef MESHWRIGHT_PASSES_IMPORT_STEPRESULTS_H
#define MESHWRIGHT_PASSES_IMPORT_STEPRESULTS_H

#include "passes/strategy/Settings.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace meshwright {

/// Return null unless result `index` is an output, or an assignment.
mlir::StringAttr getOutputName(mlir::func::FuncOp step, unsigned index);
mlir::StringAttr getAssignedName(mlir::func::FuncOp step, unsigned index);

/// Verifies the assignments, and removes the results that the mode does not
/// use. An evaluation keeps the outputs. Training keeps the scalar outputs and
/// the assignments.
mlir::LogicalResult selectResults(mlir::func::FuncOp step,
                                  const Settings &settings);

/// Removes the results for whose index `predicate` is true.
void removeResultsIf(mlir::func::FuncOp step,
                     llvm::function_ref<bool(unsigned)> predicate);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_IMPORT_STEPRESULTS_H
