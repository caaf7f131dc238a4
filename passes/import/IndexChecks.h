// Traces the indices and labels of lookups back to their sources, so that every
// index is range-checked and token files supply the labels that a model
// expects.

#ifndef MESHWRIGHT_PASSES_IMPORT_INDEXCHECKS_H
#define MESHWRIGHT_PASSES_IMPORT_INDEXCHECKS_H

#include "mlir/IR/BuiltinOps.h"

namespace meshwright {

/// Makes sure that every index is checked. Indices that are copies of an input
/// give that input a `limit`, which the host checks. Computed indices get an
/// `nn.check_index`, which the device checks.
void insertIndexChecks(mlir::ModuleOp module, mlir::Block &step);

/// Sets `kLabelShiftsAttrName` and `kLossMaskAttrName`.
void recordLabelInputs(mlir::ModuleOp module, mlir::Block &step);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_IMPORT_INDEXCHECKS_H
