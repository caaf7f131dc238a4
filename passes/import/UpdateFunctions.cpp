#include "passes/import/UpdateFunctions.h"

#include "dialects/nn/ops/Optimizers.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace meshwright {

LogicalResult isolateUpdateFunctions(ModuleOp module,
                                     const Settings &settings) {
  SmallVector<const Hyperparameters *> optimizers{
      &settings.optimizer.hyperparameters};
  for (const Strategy::ParameterGroup &group : settings.optimizer.groups)
    optimizers.push_back(&group.hyperparameters);
  llvm::SetVector<Operation *> functions;
  for (const Hyperparameters *optimizer : optimizers) {
    if (optimizer->type != dist::OptimizerKind::Custom)
      continue;
    auto function = module.lookupSymbol<func::FuncOp>(optimizer->function);
    if (!function && settings.evaluate)
      continue;
    if (!function || optimizer->function == "model" ||
        !SymbolTable::symbolKnownUseEmpty(function.getOperation(), module))
      settings.throwError("the optimizer's function is \"" +
                          optimizer->function +
                          "\"; expected a function of the model's file that "
                          "the model does not call");
    if (failed(nn::verifyUpdateFunction(function,
                                        optimizer->inputRow.has_value())))
      return failure();
    functions.insert(function);
  }
  if (functions.empty())
    return success();
  if (module.lookupSymbol(kUpdateFunctionsName))
    return emitError(module.getLoc())
           << "the name @" << kUpdateFunctionsName << " is reserved";
  auto nested = ModuleOp::create(module.getLoc(), kUpdateFunctionsName);
  module.push_back(nested);
  for (Operation *function : functions)
    function->moveBefore(nested.getBody(), nested.getBody()->end());
  return success();
}

} // namespace meshwright
