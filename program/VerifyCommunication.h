// The deadlock check: verifies that the collectives, sends and receives of all
// ranks match, and that they can complete in program order.

#ifndef MESHWRIGHT_PROGRAM_VERIFYCOMMUNICATION_H
#define MESHWRIGHT_PROGRAM_VERIFYCOMMUNICATION_H

#include "program/Program.h"

#include <expected>
#include <string>

namespace meshwright::program {

/// Simulates the communication of every rank, with sends that block until the
/// matching receive starts. Matching calls must agree in process group, kind,
/// reduction, element type, size, channel ID and micro-batch. The error
/// describes the first mismatch or the wait-for chain of a deadlock.
std::expected<void, std::string> verifyCommunication(const Program &program);

} // namespace meshwright::program

#endif // MESHWRIGHT_PROGRAM_VERIFYCOMMUNICATION_H
