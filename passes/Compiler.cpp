#include "passes/Compiler.h"

#include "passes/Driver.h"
#include "passes/Passes.h"
#include "passes/import/Metadata.h"
#include "passes/serialize/WriteProgram.h"
#include "program/VerifyCommunication.h"
#include "support/Error.h"

namespace meshwright {

program::Program compile(const CompileRequest &request) {
  std::unique_ptr<mlir::MLIRContext> context = createContext();
  CompactTokensPassOptions compaction;
  if (const auto &size = request.packingSize)
    compaction = {{size->rowCount, size->rowLength, size->labelCount},
                  size->isDense};
  auto module = runPasses(*context, request, [&](mlir::OpPassManager &passes) {
    addParallelizePasses(passes, {}, compaction);
    addLoweringPasses(passes);
    passes.addPass(createGenerateKernelsPass());
  });
  program::Program program = writeProgram(*module);
  if (auto verified = verifyCommunication(program); !verified)
    throw RunError("internal error: the compiled plan could deadlock:\n  " +
                   verified.error());
  return program;
}

program::TokenPacking describeTokenPacking(const CompileRequest &request) {
  std::unique_ptr<mlir::MLIRContext> context = createContext();
  auto module = runPasses(*context, request, [](mlir::OpPassManager &passes) {
    passes.addPass(createAnnotatePass());
    passes.addPass(createCompactTokensPass({.size = {1, 1, 1}}));
  });
  return readTokenPacking(*module).value();
}

} // namespace meshwright
