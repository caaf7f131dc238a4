// One program loaded on a GPU: its kernels, library plans and CUDA graphs.

#ifndef MESHWRIGHT_RUNTIME_CUDA_CUDAPROGRAM_H
#define MESHWRIGHT_RUNTIME_CUDA_CUDAPROGRAM_H

#include "runtime/core/HostKernels.h"
#include "runtime/cuda/Communicators.h"
#include "runtime/cuda/GraphBuilder.h"
#include "runtime/cuda/HostFunctions.h"
#include "runtime/cuda/InputQueue.h"
#include "runtime/cuda/Tracer.h"
#include "runtime/cuda/attention/AttentionDispatcher.h"
#include "runtime/cuda/matmul/FusedGemmLauncher.h"
#include "runtime/cuda/matmul/GroupedMatmulLauncher.h"
#include "runtime/cuda/matmul/MatmulLauncher.h"

#include <future>

namespace meshwright::runtime::cuda {

class CudaProgram {
public:
  /// Collective. Autotuning overwrites the arenas, except for `liveState`. All
  /// arguments but `options` must outlive this object.
  CudaProgram(const program::Program &program, const Rank &rank, const Gpu &gpu,
              ArenaBaseAddresses arenas, Bytes liveState,
              const Communicators &communicators, std::optional<Tracer> &tracer,
              const ExecutorOptions &options);

  std::span<const ResolvedLaunch> getLaunches() const {
    return actions.getAllLaunches();
  }
  InputQueue &getInputQueue() { return inputs; }
  /// Returns the device memory of the input queue and the library workspaces.
  int64_t getWorkspaceBytes() const;

  /// Returns null until `captureGraph` has been called for `section`.
  CUgraphExec getGraph(Section section) const {
    return graphs[std::to_underlying(section)].get();
  }
  void captureGraph(Section section);

private:
  void allocateWorkspaces();
  void launch(const ResolvedLaunch &action, CUstream targetStream);
  void runHostKernel(const ResolvedLaunch &action);

  const program::Program &program;
  const Communicators &communicators;
  std::optional<Tracer> &tracer;
  LaunchList actions;
  InputQueue inputs;
  /// cuDNN builds its plans while the driver compiles the generated kernels.
  std::future<AttentionDispatcher> attentionFuture;
  HostKernels hostKernels;
  DeviceKernels deviceKernels;
  MatmulLauncher matmuls;
  FusedGemmLauncher fusedGemms;
  GroupedMatmulLauncher groupedMatmuls;
  AttentionDispatcher attentions;
  std::array<Memory, program::kStreamCount> workspaces;
  HostFunctions hostFunctions;
  GraphBuilder builder;
  std::array<OwnedGraph, program::kSectionCount> graphs;
};

} // namespace meshwright::runtime::cuda

#endif // MESHWRIGHT_RUNTIME_CUDA_CUDAPROGRAM_H
