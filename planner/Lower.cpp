#include "planner/Lower.h"

#include "dialects/exec/Exec.h"
#include "passes/Driver.h"
#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"
#include "passes/serialize/WriteProgram.h"

#include "mlir/Pass/PassInstrumentation.h"
#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace meshwright::planner {
namespace {

struct ObserverInstrumentation : PassInstrumentation {
  explicit ObserverInstrumentation(ArrayRef<PassObserver> observers)
      : observers(observers) {}

  void runAfterPass(Pass *pass, Operation *module) override {
    for (const PassObserver &observer : observers)
      if (observer.passName == pass->getArgument())
        observer.callback(cast<ModuleOp>(module));
  }

  ArrayRef<PassObserver> observers;
};

std::vector<ArenaBuffer> collectArenaBuffers(func::FuncOp function) {
  llvm::MapVector<Value, ArenaBuffer> buffers;
  for (auto op : function.getOps<exec::BufferOp>())
    if (!op.getHost())
      buffers[op] = {exec::getSizeInBytes(op), op.getOffsetAttr().getInt(),
                     op.getFrame() ? static_cast<int32_t>(*op.getFrame()) : -1,
                     op.getPersistent()};
  for (auto binding : function.getOps<exec::BindTensorOp>())
    if (auto *entry = buffers.find(binding.getStorage());
        entry != buffers.end())
      entry->second.role = toProgramEnum(binding.getTensor().getRole());
  for (auto [fragmentIndex, fragment] :
       llvm::enumerate(function.getOps<exec::FragmentOp>()))
    for (auto [launchIndex, launch] : llvm::enumerate(fragment.getLaunches()))
      for (Value operand : launch.getOperands())
        if (auto *entry = buffers.find(operand); entry != buffers.end())
          entry->second.uses.push_back({static_cast<int32_t>(fragmentIndex),
                                        static_cast<int32_t>(launchIndex)});
  auto values = llvm::make_second_range(buffers);
  return {values.begin(), values.end()};
}

} // namespace

LoweredProgram lowerModel(MLIRContext &context, const CompileRequest &request,
                          ArrayRef<PassObserver> observers) {
  OwningOpRef<ModuleOp> module =
      runPasses(context, request, [&](PassManager &passes) {
        addParallelizePasses(passes, {});
        addLoweringPasses(passes);
        passes.addInstrumentation(
            std::make_unique<ObserverInstrumentation>(observers));
      });
  LoweredProgram lowered{writeProgram(*module)};
  for (auto function : module->getOps<func::FuncOp>())
    lowered.buffers.push_back(collectArenaBuffers(function));
  return lowered;
}

} // namespace meshwright::planner
