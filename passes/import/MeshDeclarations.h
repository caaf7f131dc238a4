// Declares the meshes of a strategy, and checks how their axes are used.

#ifndef MESHWRIGHT_PASSES_IMPORT_MESHDECLARATIONS_H
#define MESHWRIGHT_PASSES_IMPORT_MESHDECLARATIONS_H

#include "passes/strategy/Settings.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace meshwright {

/// Replaces the `meshes` of the module's strategy with `dist.mesh` ops before
/// `step`, or declares a mesh of one rank if there is no mesh at all. Sets the
/// micro-batch count of every mesh. Throws `SourceError`.
void declareMeshes(mlir::ModuleOp module, mlir::func::FuncOp step,
                   const Settings &settings);

/// Throws `SourceError` if ZeRO is enabled, but no mesh has `zero.axis`.
void verifyZeroAxis(mlir::ModuleOp module, const Settings &settings);

/// Warns about each mesh axis that neither the pipeline nor an annotation in
/// `step` uses, because all ranks along it compute the same values.
void warnAboutUnusedAxes(mlir::ModuleOp module, mlir::Block &step,
                         const Settings &settings);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_IMPORT_MESHDECLARATIONS_H
