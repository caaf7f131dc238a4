// Defines the order of the passes, and registers them with MLIR.

#include "passes/Passes.h"

#include "dialects/comm/Comm.h"
#include "dialects/nn/Nn.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Pass/PassManager.h"

using namespace mlir;

namespace meshwright {

bool isIrVerificationEnabled() {
  return std::getenv("MESHWRIGHT_VERIFY_IR") != nullptr;
}

static void addPhaseVerifier(OpPassManager &passes, const std::string &after) {
  if (isIrVerificationEnabled())
    passes.addPass(createVerifyPhasePass({after}));
}

void addParallelizePasses(OpPassManager &passes,
                          const AnnotatePassOptions &options,
                          const CompactTokensPassOptions &compaction) {
  passes.addPass(createAnnotatePass(options));
  passes.addPass(createCompactTokensPass(compaction));
  passes.addPass(createFuseAdaptersPass());
  passes.addPass(createCountExpertTokensPass());
  passes.addPass(createExpandPass());
  passes.addPass(createMixPrecisionPass());
  passes.addPass(createSelectFp8Pass());
  passes.addPass(createCompletePass());
  addPhaseVerifier(passes, "complete");
  passes.addPass(createDifferentiatePass());
  passes.addPass(createRecomputePass());
  passes.addPass(createGradientSyncPass());
  passes.addPass(createReshardPass());
  addPhaseVerifier(passes, "reshard");
}

void addLoweringPasses(OpPassManager &passes) {
  passes.addPass(createSchedulePass());
  passes.addPass(createBucketPass());
  passes.addPass(createShareWeightsPass());
  passes.addPass(createPartitionPass());
  addPhaseVerifier(passes, "partition");
  passes.addPass(createLowerToExecPass());
  addPhaseVerifier(passes, "lower-to-exec");
  passes.addPass(createZeroPass());
  passes.addPass(createScaleLossPass());
  passes.addPass(createClipGradientsPass());
  passes.addPass(createLowerUpdatePass());
  addPhaseVerifier(passes, "lower-update");
  passes.addPass(createChunkLargeMatmulsPass());
  passes.addPass(createRematerializeElementwisePass());
  passes.addPass(createTransposeFp8OperandsPass());
  passes.addPass(createFusePass());
  passes.addPass(createAssignStreamsPass());
  passes.addPass(createFuseGemmEpiloguePass());
  passes.addPass(createPlanMemoryPass());
  addPhaseVerifier(passes, "plan-memory");
}

void registerDialects(DialectRegistry &registry) {
  registry.insert<comm::CommDialect, dist::DistDialect, exec::ExecDialect,
                  func::FuncDialect, nn::NnDialect>();
  // Any pass may create ops of any of these dialects.
  registry.addExtension(+[](MLIRContext *context, func::FuncDialect *) {
    context->loadDialect<comm::CommDialect, nn::NnDialect>();
  });
}

namespace {
#define GEN_PASS_REGISTRATION
#include "passes/Passes.h.inc"

struct PipelineOptions : PassPipelineOptions<PipelineOptions> {
  Option<std::string> strategy{*this, "strategy",
                               llvm::cl::desc("Path of the strategy file")};
  Option<std::string> device{*this, "device", llvm::cl::desc("cpu or cuda")};
  Option<int64_t> rank{*this, "rank", llvm::cl::init(-1),
                       llvm::cl::desc("Create only the function of this rank")};
};
} // namespace

void registerPasses() {
  registerMeshwrightPasses();
  PassPipelineRegistration<PipelineOptions>(
      "parallelize", "Compiles a model to the ops of each rank",
      [](OpPassManager &passes, const PipelineOptions &options) {
        addParallelizePasses(passes, {options.strategy, options.device});
        passes.addPass(createPartitionPass({options.rank}));
      });
  PassPipelineRegistration<PipelineOptions>(
      "lower", "Compiles a model to the launches of each rank",
      [](OpPassManager &passes, const PipelineOptions &options) {
        addParallelizePasses(passes, {options.strategy, options.device});
        addLoweringPasses(passes);
      });
}

} // namespace meshwright
