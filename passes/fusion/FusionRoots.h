// Selects the fusion roots: the values that are computed once. Every other
// inlinable op is duplicated into the kernel of each of its users.
//
// A backward walk counts the users of each value and marks those that must be
// in memory, such as the operands of library calls. A forward walk then
// estimates the instructions and loaded bytes of each inlined expression, and
// makes a root of each `exec.map` whose duplication would cost more than
// storing its result.

#ifndef MESHWRIGHT_PASSES_FUSION_FUSIONROOTS_H
#define MESHWRIGHT_PASSES_FUSION_FUSIONROOTS_H

#include "dialects/exec/Exec.h"

namespace meshwright {

/// Returns the results of the inlinable ops of `block` that must not be
/// inlined. A root is stored to memory only if a launch other than its producer
/// uses it.
llvm::DenseSet<mlir::Value> findFusionRoots(mlir::Block &block);

/// Returns whether each result element of `op` depends on a fixed number of
/// operand elements, so that a user can compute it on demand.
bool isInlinable(mlir::Operation *op);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_FUSION_FUSIONROOTS_H
