// Checks that every index and memory range in a program is in bounds, so that
// the runtime can use them without further checks.

#ifndef MESHWRIGHT_PROGRAM_VALIDATE_H
#define MESHWRIGHT_PROGRAM_VALIDATE_H

#include "program/Limits.h"
#include "program/Program.h"

#include <string_view>

namespace meshwright::program {

/// Throws an `InputError` at `location` if `program` is invalid. The machine
/// code and PTX of kernels are not checked.
void validateProgram(const Program &program, std::string_view location);

/// Like `validateProgram`, for `Program::packing`.
void validateTokenPacking(const TokenPacking &packing,
                          std::string_view location);

} // namespace meshwright::program

#endif // MESHWRIGHT_PROGRAM_VALIDATE_H
