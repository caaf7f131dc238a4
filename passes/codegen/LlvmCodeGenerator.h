// Compiles LLVM IR to PTX, or to position-independent x86-64 code.

#ifndef MESHWRIGHT_PASSES_CODEGEN_LLVMCODEGENERATOR_H
#define MESHWRIGHT_PASSES_CODEGEN_LLVMCODEGENERATOR_H

#include "llvm/IR/Module.h"

namespace meshwright {

struct CompiledCode {
  std::string bytes;
  /// The offset of a host function in `bytes`.
  int64_t entry = 0;
};

/// PTX for `Gpu` runs on Ampere and later, for `Fp8Gpu` on Ada and later, and
/// for `Hopper` only on Hopper.
enum class CodegenTarget : uint8_t { Host, Gpu, Fp8Gpu, Hopper };

/// Compiles the one function that `module` defines. Thread-safe for modules of
/// different contexts. Without `optimizes`, it takes a third of the time.
CompiledCode compileModule(llvm::Module &module, CodegenTarget codegenTarget,
                           bool optimizes);

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_CODEGEN_LLVMCODEGENERATOR_H
