#include "passes/Driver.h"

#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"
#include "passes/import/ParseModel.h"
#include "passes/optimizer/ShareWeights.h"
#include "passes/strategy/Settings.h"
#include "support/Error.h"

using namespace mlir;

namespace meshwright {

static std::string formatDiagnostic(Diagnostic &diagnostic,
                                    const Source &model) {
  auto fileLocation =
      diagnostic.getLocation()->findInstanceOf<FileLineColLoc>();
  std::string location = !fileLocation ? model.name
                         : fileLocation.getLine() > 0
                             ? formatSourceLocation(fileLocation)
                             : fileLocation.getFilename().str();
  return location + ": error: " + diagnostic.str();
}

std::unique_ptr<MLIRContext> createContext() {
  DialectRegistry registry;
  registerDialects(registry);
  auto context =
      std::make_unique<MLIRContext>(registry, MLIRContext::Threading::DISABLED);
  context->loadAllAvailableDialects();
  return context;
}

OwningOpRef<ModuleOp> runPasses(MLIRContext &context,
                                const CompileRequest &request,
                                function_ref<void(PassManager &)> addPasses) {
  std::string error;
  ScopedDiagnosticHandler handler(&context, [&](Diagnostic &diagnostic) {
    if (error.empty() && diagnostic.getSeverity() == DiagnosticSeverity::Error)
      error = formatDiagnostic(diagnostic, request.model);
  });
  OwningOpRef<ModuleOp> module = parseModel(request.model, context);
  if (!module)
    throw InputError(error);
  Settings::attachToModule(*module, request);
  if (request.trainingProgram)
    requestSharedWeights(*module, *request.trainingProgram);

  PassManager passes(&context);
  passes.enableVerifier(isIrVerificationEnabled());
  addPasses(passes);
  if (failed(passes.run(*module)))
    throw InputError(error);
  return module;
}

} // namespace meshwright
