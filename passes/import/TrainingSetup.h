// Prepares the step function for training or evaluation: frozen parameters,
// dropout streams and the loss.

#ifndef MESHWRIGHT_PASSES_IMPORT_TRAININGSETUP_H
#define MESHWRIGHT_PASSES_IMPORT_TRAININGSETUP_H

#include "passes/import/Inline.h"
#include "passes/strategy/Settings.h"

namespace meshwright {

/// Throws `SourceError` if a pattern in `optimizer.groups`, `recompute` or
/// `frozen` matches no name in `model`.
void verifyTrainingPatterns(const InlinedModel &model,
                            const Settings &settings);

/// Marks the parameters in `step` that match `settings.frozen`.
void freezeParameters(mlir::Block &step, const Settings &settings);

/// Gives each op that has dropout a distinct random stream. If `evaluate` is
/// true, also sets its dropout probability to 0.
void assignDropoutStreams(mlir::Block &step, bool evaluate);

/// Throws `SourceError` if `gradient_sync.average` is set, but the loss of
/// `step` is already a mean.
void verifyGradientAveraging(mlir::Block &step, const Settings &settings);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_IMPORT_TRAININGSETUP_H
