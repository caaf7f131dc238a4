// Runs passes on a model's source, for callers that need the IR.

#ifndef MESHWRIGHT_PASSES_DRIVER_H
#define MESHWRIGHT_PASSES_DRIVER_H

#include "passes/Compiler.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/PassManager.h"

namespace meshwright {

/// Returns a single-threaded context with all dialects loaded.
std::unique_ptr<mlir::MLIRContext> createContext();

/// Parses the model, attaches the strategy and options of `request`, and runs
/// the passes that `addPasses` adds. Throws `InputError`.
mlir::OwningOpRef<mlir::ModuleOp>
runPasses(mlir::MLIRContext &context, const CompileRequest &request,
          llvm::function_ref<void(mlir::PassManager &)> addPasses);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_DRIVER_H
