// Emits inline approximations of transcendental f32 functions, so that kernels
// need no math library at run time.

#ifndef MESHWRIGHT_PASSES_CODEGEN_TRANSCENDENTALS_H
#define MESHWRIGHT_PASSES_CODEGEN_TRANSCENDENTALS_H

#include "dialects/exec/Exec.h"

#include "llvm/IR/IRBuilder.h"

namespace meshwright {

/// Emits `function(x)` for Exp, Log, Sin, Cos, Tanh, Sigmoid or Erf, with an
/// error of a few ULPs.
llvm::Value *emitTranscendental(llvm::IRBuilder<> &builder, bool onGpu,
                                exec::Function function, llvm::Value *x);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_CODEGEN_TRANSCENDENTALS_H
