// Checks the invariants that hold between the phases of the pipeline.

#include "passes/Passes.h"
#include "passes/analysis/StepFunction.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace meshwright {
#define GEN_PASS_DEF_VERIFYPHASEPASS
#include "passes/Passes.h.inc"

namespace {

/// Calls `verify` on the ops of every function, up to the first failure.
LogicalResult verifyEachOp(ModuleOp module,
                           function_ref<LogicalResult(Operation *)> verify) {
  for (auto function : module.getOps<func::FuncOp>())
    for (Operation &op : function.getOps())
      if (!isa<func::ReturnOp>(op) && failed(verify(&op)))
        return failure();
  return success();
}

LogicalResult verifyCompleted(ModuleOp module) {
  return verifyEachOp(module, [](Operation *op) -> LogicalResult {
    if (isAnnotation(op))
      return op->emitOpError("must not remain after --complete");
    if (!llvm::all_of(op->getResults(), dist::getLayoutAttr))
      return op->emitOpError("has a result without a layout after --complete");
    return success();
  });
}

LogicalResult verifyResharded(ModuleOp module) {
  if (failed(verifyCompleted(module)))
    return failure();
  return verifyEachOp(module, [](Operation *op) -> LogicalResult {
    if (isa<dist::ConvertOp>(op))
      return op->emitOpError("must not remain after --reshard");
    return success();
  });
}

LogicalResult verifyRanks(ModuleOp module) {
  llvm::DenseSet<int64_t> seenRanks;
  for (auto function : module.getOps<func::FuncOp>()) {
    auto ranks = function->getAttrOfType<DenseI64ArrayAttr>(kRanksAttrName);
    if (!ranks)
      return function.emitOpError()
             << "has no " << kRanksAttrName << " after --partition";
    for (int64_t rank : ranks.asArrayRef())
      if (!seenRanks.insert(rank).second)
        return function.emitOpError()
               << "has rank " << rank << ", which an earlier function has too";
  }
  return success();
}

LogicalResult verifyPartitioned(ModuleOp module) {
  return failed(verifyResharded(module)) ? failure() : verifyRanks(module);
}

LogicalResult verifyLowered(ModuleOp module) {
  if (failed(verifyRanks(module)) ||
      failed(verifyEachOp(module, [](Operation *op) -> LogicalResult {
        if (!isa_and_present<exec::ExecDialect>(op->getDialect()))
          return op->emitOpError("must not remain after --lower-to-exec");
        return success();
      })))
    return failure();
  for (auto function : module.getOps<func::FuncOp>())
    if (!llvm::hasSingleElement(function.getOps<exec::ScheduleOp>()))
      return function.emitOpError("must have exactly one 'exec.schedule'");
  return success();
}

LogicalResult verifyUpdateLowered(ModuleOp module) {
  if (failed(verifyLowered(module)))
    return failure();
  // Every other op of Training.td uses a bucket.
  return verifyEachOp(module, [](Operation *op) -> LogicalResult {
    if (isa<exec::BucketOp, exec::LossScaleOp, exec::OptimizerStepOp>(op))
      return op->emitOpError("must not remain after --lower-update");
    return success();
  });
}

LogicalResult verifyLaunch(exec::LaunchOp launch, const SymbolTable &symbols) {
  for (Value operand : launch.getOperands())
    if (auto buffer = operand.getDefiningOp<exec::BufferOp>();
        !buffer || !buffer.getOffset())
      return launch.emitOpError("uses a buffer that has no offset after "
                                "--plan-memory");
  auto name = launch.getKernelAttr();
  if (!name)
    return success();
  auto kernel = symbols.lookup<exec::KernelOp>(name.getAttr());
  if (!kernel)
    return launch.emitOpError()
           << "launches " << name << ", which is not an 'exec.kernel'";
  if (kernel.getFusedGemm().has_value() !=
      isa<exec::FusedGemmOp>(launch->getParentOp()))
    return launch.emitOpError()
           << "must be inside an 'exec.fused_gemm' if and only if " << name
           << " is a GEMM epilogue";
  size_t scalarCount = kernel.getAlignments().size() - kernel.getOperandCount();
  if (launch.getNumOperands() != kernel.getOperandCount() ||
      launch.getScalars().size() != scalarCount)
    return launch.emitOpError()
           << "has " << launch.getNumOperands() << " operands and "
           << launch.getScalars().size() << " scalars; expected "
           << kernel.getOperandCount() << " and " << scalarCount;
  return success();
}

LogicalResult verifyPlanned(ModuleOp module) {
  if (failed(verifyLowered(module)))
    return failure();
  SymbolTable symbols(module);
  return verifyEachOp(module, [&](Operation *op) -> LogicalResult {
    if (auto fragment = dyn_cast<exec::FragmentOp>(op))
      return success(
          llvm::all_of(fragment.getLaunches(), [&](exec::LaunchOp launch) {
            return succeeded(verifyLaunch(launch, symbols));
          }));
    if (!isa<exec::BufferOp, exec::BindTensorOp, exec::MetricsBufferOp,
             exec::ScheduleOp>(op))
      return op->emitOpError("must not remain after --fuse");
    return success();
  });
}

struct VerifyPhasePass : impl::VerifyPhasePassBase<VerifyPhasePass> {
  using Base::Base;

  void runOnOperation() override {
    static const std::map<std::string, LogicalResult (*)(ModuleOp)> verifiers{
        {"complete", verifyCompleted},         {"reshard", verifyResharded},
        {"partition", verifyPartitioned},      {"lower-to-exec", verifyLowered},
        {"lower-update", verifyUpdateLowered}, {"plan-memory", verifyPlanned}};
    auto verifier = verifiers.find(after);
    if (verifier == verifiers.end()) {
      emitError(getOperation().getLoc())
          << "after is \"" << after << "\"; expected one of "
          << llvm::join(llvm::make_first_range(verifiers), ", ");
      return signalPassFailure();
    }
    if (failed(verifier->second(getOperation())))
      return signalPassFailure();
    markAllAnalysesPreserved();
  }
};

} // namespace
} // namespace meshwright
