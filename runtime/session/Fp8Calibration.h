// Finds the FP8 scales of a first step. Later steps derive theirs on the
// device, from the magnitudes that earlier steps recorded.

#ifndef MESHWRIGHT_RUNTIME_SESSION_FP8CALIBRATION_H
#define MESHWRIGHT_RUNTIME_SESSION_FP8CALIBRATION_H

#include "runtime/Executor.h"

namespace meshwright::runtime {

/// Collective. If the last gradient computation found a scale out of range,
/// derives all scales from the magnitudes that it recorded, and returns true.
/// The gradients must then be computed again.
bool calibrateFp8Scales(Executor &executor);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_SESSION_FP8CALIBRATION_H
