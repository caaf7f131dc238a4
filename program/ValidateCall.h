// Checks a launch's operands against the requirements of its call: their count,
// element types, strides and sizes. Internal to this directory.

#ifndef MESHWRIGHT_PROGRAM_VALIDATECALL_H
#define MESHWRIGHT_PROGRAM_VALIDATECALL_H

#include "program/Program.h"
#include "program/ValidationContext.h"

namespace meshwright::program {

/// Throws through `context` if `launch` is not a valid call in a program for
/// `device`. Every operand's `byteCount` must already be in [0, kMaxSize].
void validateCall(const ValidationContext &context, const Launch &launch,
                  Device device);

} // namespace meshwright::program

#endif // MESHWRIGHT_PROGRAM_VALIDATECALL_H
