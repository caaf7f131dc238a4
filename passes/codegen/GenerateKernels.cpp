// --generate-kernels: compiles each `exec.kernel` to PTX or x86-64 code, in
// parallel, and stores the code and its launch dimensions on the op.

#include "passes/Passes.h"
#include "passes/codegen/KernelEmitters.h"
#include "passes/codegen/LlvmCodeGenerator.h"
#include "passes/strategy/Settings.h"

#include "mlir/IR/Builders.h"
#include "llvm/Support/ThreadPool.h"

namespace meshwright {
#define GEN_PASS_DEF_GENERATEKERNELSPASS
#include "passes/Passes.h.inc"

namespace {

/// A host kernel with at most this many elements is not optimized, since
/// calling it takes about as long as running it.
constexpr uint64_t kMaxUnoptimizedElementCount = 512;

struct CompileJob {
  exec::KernelOp kernel;
  CodegenTarget codegenTarget;
  LaunchDimensions dimensions;
  std::array<int32_t, 3> fusedLaunch;
  CompiledCode code;
};

/// Checks that the operand type of `map` has an implementation of its function.
llvm::LogicalResult verifyMapOperandType(exec::MapOp map) {
  using enum exec::Function;
  bool isFloat = map.getOperand(0).getType().isFloat();
  bool isUnsupported =
      isFloat ? llvm::is_contained({Remainder, And, Or, Not}, map.getFunction())
              : llvm::is_contained({Fma, Sqrt, Exp, Log, Sin, Cos, Tanh,
                                    Sigmoid, Erf, FloorPowerOfTwo},
                                   map.getFunction());
  if (!isUnsupported)
    return mlir::success();
  return map.emitOpError() << "applies " << stringifyFunction(map.getFunction())
                           << " to " << map.getOperand(0).getType()
                           << "; expected "
                           << (isFloat ? "an integer type" : "f32");
}

/// Checks the preconditions of the emitters that the op verifiers do not.
llvm::LogicalResult verifyEmitterPreconditions(exec::KernelOp kernel,
                                               bool onGpu) {
  for (auto map : kernel.getOps<exec::MapOp>())
    if (failed(verifyMapOperandType(map)))
      return mlir::failure();
  exec::FusedGemmAttr gemm = kernel.getFusedGemmAttr();
  if (!gemm)
    return mlir::success();
  if (!onGpu)
    return kernel.emitOpError(
        "has a fused GEMM, but runs on the CPU; expected a CUDA kernel");
  auto readsResult = [&](exec::LoadOp load) {
    return llvm::is_contained(gemm.getParts().asArrayRef(),
                              static_cast<int32_t>(load.getPointer()));
  };
  if (llvm::none_of(kernel.getOps<exec::LoadOp>(), readsResult))
    return kernel.emitOpError()
           << "has a fused GEMM with the result pointers " << gemm.getParts()
           << "; expected a load from one of them";
  return mlir::success();
}

void compileKernel(CompileJob &job, bool deterministic) {
  llvm::LLVMContext context;
  context.setDiscardValueNames(true);
  llvm::Module module("", context);
  bool onGpu = job.codegenTarget != CodegenTarget::Host;
  if (job.codegenTarget == CodegenTarget::Hopper)
    job.fusedLaunch = emitFusedGemmKernel(job.kernel, module);
  else
    job.dimensions = onGpu ? emitGpuKernel(job.kernel, module, deterministic)
                           : emitHostKernel(job.kernel, module);
  bool isSmall = job.kernel.getRows() * job.kernel.getColumns() <=
                 kMaxUnoptimizedElementCount;
  job.code =
      compileModule(module, job.codegenTarget, /*optimizes=*/onGpu || !isSmall);
}

struct GenerateKernelsPass
    : impl::GenerateKernelsPassBase<GenerateKernelsPass> {
  void runOnOperation() override {
    exec::Target target = Settings::fromModule(getOperation()).getTarget();
    std::vector<CompileJob> jobs;
    for (auto kernel : getOperation().getOps<exec::KernelOp>()) {
      bool onGpu = target.isGpu() && !kernel.getHost();
      if (failed(verifyEmitterPreconditions(kernel, onGpu)))
        return signalPassFailure();
      bool convertsFp8 =
          llvm::any_of(kernel.getOps<exec::MapOp>(), [](exec::MapOp map) {
            return exec::isFp8(map.getType()) ||
                   exec::isFp8(map.getOperand(0).getType());
          });
      jobs.push_back({kernel, !onGpu        ? CodegenTarget::Host
                              : convertsFp8 ? CodegenTarget::Fp8Gpu
                                            : CodegenTarget::Gpu});
      // Fused GEMMs take the longest to compile, so they start first.
      if (kernel.getFusedGemm())
        jobs.insert(jobs.begin(), {kernel, CodegenTarget::Hopper});
    }
    // A local pool, whose threads exit with the pass. `llvm::parallelFor` keeps
    // a global pool, which would have no threads in a forked process.
    llvm::DefaultThreadPool pool;
    for (CompileJob &job : jobs)
      pool.async([&] { compileKernel(job, target.deterministic); });
    pool.wait();
    for (CompileJob &job : jobs) {
      mlir::Builder builder(job.kernel);
      mlir::StringAttr bytes = builder.getStringAttr(job.code.bytes);
      if (job.codegenTarget == CodegenTarget::Hopper) {
        auto [maxClusterCount, threadCount, sharedBytes] = job.fusedLaunch;
        job.kernel.setFusedCodeAttr(builder.getAttr<exec::FusedGemmCodeAttr>(
            maxClusterCount, threadCount, sharedBytes, bytes));
      } else {
        job.kernel.setCodeAttr(builder.getAttr<exec::KernelCodeAttr>(
            job.code.entry, job.dimensions.blockCount,
            static_cast<int32_t>(job.dimensions.threadCount), bytes));
      }
    }
  }
};

} // namespace
} // namespace meshwright
