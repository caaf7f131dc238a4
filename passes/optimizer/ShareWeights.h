// Lets an evaluation program read the weights of a training program in place.
//
// The weights are first in the arena, in bucket order. Two programs with the
// same buckets therefore have them at the same offsets.

#ifndef MESHWRIGHT_PASSES_OPTIMIZER_SHAREWEIGHTS_H
#define MESHWRIGHT_PASSES_OPTIMIZER_SHAREWEIGHTS_H

#include "program/Program.h"

#include "mlir/IR/BuiltinOps.h"

namespace meshwright {

/// On the module: the `Program::weightLayout`.
constexpr llvm::StringLiteral kWeightLayoutAttrName = "nn.weight_layout";
/// On the module of an evaluation that shares weights: for each rank, the size
/// of the training program's state, which it must not overwrite.
constexpr llvm::StringLiteral kReservedBytesAttrName = "exec.reserved_bytes";

/// Asks `--share-weights` to adopt the weight layout of `trainingProgram`.
void requestSharedWeights(mlir::ModuleOp module,
                          const program::Program &trainingProgram);

inline bool sharesWeights(mlir::ModuleOp module) {
  return module->hasAttr(kReservedBytesAttrName);
}

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_OPTIMIZER_SHAREWEIGHTS_H
