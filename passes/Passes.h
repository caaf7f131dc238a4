// Declares all passes, and the pipelines that order them.

#ifndef MESHWRIGHT_PASSES_PASSES_H
#define MESHWRIGHT_PASSES_PASSES_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace meshwright {

#define GEN_PASS_DECL
#include "passes/Passes.h.inc"

void registerDialects(mlir::DialectRegistry &registry);
void registerPasses();

/// Whether the environment has MESHWRIGHT_VERIFY_IR. The compiler then verifies
/// the IR after every pass, and the pipelines verify each phase.
bool isIrVerificationEnabled();

/// Adds the passes from a model to the full training step, with its
/// communication, for all ranks.
void addParallelizePasses(mlir::OpPassManager &passes,
                          const AnnotatePassOptions &options,
                          const CompactTokensPassOptions &compaction = {});
/// Adds the passes from that step to each rank's launches and memory plan. They
/// do not generate kernel code.
void addLoweringPasses(mlir::OpPassManager &passes);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_PASSES_H
