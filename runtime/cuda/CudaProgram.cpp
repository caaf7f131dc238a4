#include "runtime/cuda/CudaProgram.h"

#include "support/Overloaded.h"

using namespace meshwright::program;

namespace meshwright::runtime::cuda {

CudaProgram::CudaProgram(const Program &program, const Rank &rank,
                         const Gpu &gpu, ArenaBaseAddresses arenas,
                         Bytes liveState, const Communicators &communicators,
                         std::optional<Tracer> &tracer,
                         const ExecutorOptions &options)
    : program(program), communicators(communicators), tracer(tracer),
      actions(program, rank.getIndex(), arenas),
      inputs(program, rank.getIndex(), arenas),
      attentionFuture(std::async(std::launch::async,
                                 [&] {
                                   gpu.makeCurrent();
                                   return AttentionDispatcher(
                                       actions.getAllLaunches(), gpu, program);
                                 })),
      hostKernels(program, rank.threadCount),
      deviceKernels(program, actions.getAllLaunches(), gpu),
      matmuls(program, actions.getAllLaunches()),
      fusedGemms(program, actions.getAllLaunches(), deviceKernels, matmuls),
      groupedMatmuls(program, actions.getAllLaunches(), gpu),
      attentions(attentionFuture.get()) {
  autotune(matmuls.getTuningProblems(), program, gpu, rank.transport, options,
           liveState);
  autotune(fusedGemms.getTuningProblems(), program, gpu, rank.transport,
           options, liveState);
  allocateWorkspaces();
}

int64_t CudaProgram::getWorkspaceBytes() const {
  int64_t bytes = inputs.getDeviceBytes();
  for (const Memory &workspace : workspaces)
    bytes += workspace.size();
  return bytes;
}

/// Launches on one stream never overlap, so they can share a workspace.
void CudaProgram::allocateWorkspaces() {
  std::array<int64_t, kStreamCount> workspaceSizes{};
  for (const ResolvedLaunch &action : actions.getAllLaunches()) {
    int64_t &workspaceSize = workspaceSizes[action.getStreamIndex()];
    if (action.getCallAs<Matmul>())
      workspaceSize =
          std::max(workspaceSize, matmuls.getWorkspaceBytes(action));
    else if (const auto *call = action.getCallAs<Attention>())
      workspaceSize = std::max(
          workspaceSize, attentions.getKernels(*call).getWorkspaceBytes(*call));
  }
  std::string_view purpose =
      program.deterministic
          ? "library workspaces (under \"deterministic\", cuDNN's attention "
            "takes 2 bytes per attention score)"
          : "library workspaces";
  for (size_t i = 0; i < workspaceSizes.size(); ++i)
    workspaces[i] = Memory(MemorySpace::Device, workspaceSizes[i], purpose);
}

void CudaProgram::captureGraph(Section section) {
  GraphBuilder::Hooks hooks{
      [&](const ResolvedLaunch &action, CUstream targetStream) {
        launch(action, targetStream);
      },
      [&](const ResolvedLaunch &action, const GraphBuilder::Nodes &endNodes) {
        // A trace labels a fused GEMM with its matmul.
        if (tracer && section == Section::Step)
          tracer->recordCapture(
              fusedGemms.absorbsMatmul(action) ? *std::prev(&action) : action,
              endNodes);
      },
      [&](CUgraphNode original, CUgraphNode replacement) {
        if (tracer && section == Section::Step)
          tracer->recordReplacement(original, replacement);
      }};
  graphs[std::to_underlying(section)] =
      builder.build(actions.getSectionLaunches(section), hooks);
}

void CudaProgram::launch(const ResolvedLaunch &action, CUstream targetStream) {
  if (fusedGemms.isFused(action))
    return fusedGemms.launch(action, targetStream);
  LaunchContext context{targetStream, workspaces[action.getStreamIndex()]};
  std::visit(
      Overloaded{[&](const KernelCall &call) {
                   if (program.kernels[call.kernelIndex].device == Device::Cuda)
                     return deviceKernels.launch(action, targetStream);
                   hostFunctions.launch(
                       [this, &action] { CudaProgram::runHostKernel(action); },
                       targetStream);
                 },
                 [&](const Matmul &) { matmuls.launch(action, context); },
                 [&](const GroupedMatmul &) {
                   groupedMatmuls.launch(action, targetStream);
                 },
                 [&](const Attention &call) {
                   attentions.getKernels(call).launch(action, context);
                 },
                 [&](const Collective &) {
                   communicators.launch(program, action, targetStream);
                 },
                 [&](const Exchange &) {
                   communicators.launch(program, action, targetStream);
                 },
                 [&](const Copy &) {
                   copyAsync(action.operandAddresses[1],
                             action.operandAddresses[0],
                             action.getOperandByteCount(0), targetStream);
                 },
                 [&](const ZeroFill &) {
                   fillAsync(action.operandAddresses[0],
                             action.getOperandByteCount(0), {}, targetStream);
                 }},
      action.launch->call);
}

void CudaProgram::runHostKernel(const ResolvedLaunch &action) {
  int64_t startTime = getTraceTimestamp();
  hostKernels.runKernel(action);
  if (tracer)
    tracer->recordHostKernel(action, startTime, getTraceTimestamp());
}

} // namespace meshwright::runtime::cuda
