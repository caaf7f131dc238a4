// Converts the final IR to the program format that the runtime reads.

#ifndef MESHWRIGHT_PASSES_SERIALIZE_WRITEPROGRAM_H
#define MESHWRIGHT_PASSES_SERIALIZE_WRITEPROGRAM_H

#include "program/Program.h"

#include "mlir/IR/BuiltinOps.h"

namespace meshwright {

/// `module` must have passed `--plan-memory`. Without `--generate-kernels`, the
/// kernels have no code.
program::Program writeProgram(mlir::ModuleOp module);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_SERIALIZE_WRITEPROGRAM_H
