// Decides whether two programs can run on the same state in memory.

#ifndef MESHWRIGHT_RUNTIME_SESSION_STATELAYOUT_H
#define MESHWRIGHT_RUNTIME_SESSION_STATELAYOUT_H

#include "program/Program.h"

namespace meshwright::runtime {

/// Returns whether `tensor` is kept when a session switches programs.
bool isSharedState(const program::Tensor &tensor);

/// Returns a checksum of the address and the extent of every shard of shared
/// state on every rank. Programs with equal checksums can share an arena.
uint64_t computeStateLayoutChecksum(const program::Program &program);

/// Throws an `InputError` for `location` unless `program` and `reference` have
/// the same shared state tensors, in whatever layout.
void checkSameState(const program::Program &program,
                    const program::Program &reference,
                    std::string_view location);

/// Throws an `InputError` at `location` unless `evaluator`, which
/// `sharesWeights`, finds them in the arena of `reference` and leaves its state
/// unchanged.
void checkSharedWeights(const program::Program &evaluator,
                        const program::Program &reference,
                        std::string_view location);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_SESSION_STATELAYOUT_H
