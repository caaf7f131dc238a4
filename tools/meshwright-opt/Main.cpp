// meshwright-opt: runs passes on a .mlir file, and prints the result.

#include "passes/Passes.h"
#include "passes/import/ParseModel.h"

#include "mlir/Bytecode/BytecodeReader.h"
#include "mlir/Support/FileUtilities.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/ToolOutputFile.h"

using namespace meshwright;

static constexpr int kInputErrorStatus = 2;

static int reportInputError(llvm::StringRef file, llvm::StringRef message) {
  llvm::errs() << file << ": error: " << message << "\n";
  return kInputErrorStatus;
}

int main(int argc, char **argv) {
  llvm::InitLLVM initLlvm(argc, argv);
  mlir::DialectRegistry registry;
  registerDialects(registry);
  registerPasses();
  mlir::registerCanonicalizerPass();
  auto [inputName, outputName] = mlir::registerAndParseCLIOptions(
      argc, argv, "Meshwright's passes\n", registry);
  auto config = mlir::MlirOptMainConfig::createFromCLOptions();

  std::string errorMessage;
  auto input = config.shouldShowDialects() || config.shouldListPasses()
                   ? llvm::MemoryBuffer::getMemBuffer("")
                   : mlir::openInputFile(inputName, &errorMessage);
  if (input && !mlir::isBytecode(*input)) {
    input = llvm::MemoryBuffer::getMemBufferCopy(
        stripByteOrderMark(input->getBuffer()), input->getBufferIdentifier());
    if (std::optional<NestingError> nesting =
            findNestingError(input->getBuffer()))
      errorMessage = nesting->message;
  }
  if (!errorMessage.empty())
    return reportInputError(inputName, errorMessage);
  auto output = mlir::openOutputFile(outputName, &errorMessage);
  if (!output)
    return reportInputError(outputName, errorMessage);
  if (failed(
          mlir::MlirOptMain(output->os(), std::move(input), registry, config)))
    return kInputErrorStatus;
  output->keep();
  return 0;
}
