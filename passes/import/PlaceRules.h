// Turns the `place` rules of a strategy into `dist.shard` annotations.

#ifndef MESHWRIGHT_PASSES_IMPORT_PLACERULES_H
#define MESHWRIGHT_PASSES_IMPORT_PLACERULES_H

#include "passes/import/Inline.h"
#include "passes/strategy/Settings.h"

namespace meshwright {

/// Annotates each named value of `model` with the last rule that matches it. An
/// annotation in the model takes precedence over every rule. The meshes must be
/// declared. Throws `SourceError`.
void applyPlaceRules(mlir::ModuleOp module, const InlinedModel &model,
                     const Settings &settings);

/// Erases the meshes of `module` and the annotations in `step`.
void removePlacements(mlir::ModuleOp module, mlir::Block &step);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_IMPORT_PLACERULES_H
