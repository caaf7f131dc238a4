// Captures a list of launches as a CUDA graph whose only edges are the
// launches' dependencies.

#ifndef MESHWRIGHT_RUNTIME_CUDA_GRAPHBUILDER_H
#define MESHWRIGHT_RUNTIME_CUDA_GRAPHBUILDER_H

#include "runtime/core/Backend.h"
#include "runtime/cuda/Driver.h"

namespace meshwright::runtime::cuda {

class GraphBuilder {
public:
  using Nodes = std::vector<CUgraphNode>;

  struct Hooks {
    /// Enqueues an action on a stream that is being captured.
    std::function<void(const ResolvedLaunch &, CUstream)> launch;
    /// Receives the last nodes of each action.
    std::function<void(const ResolvedLaunch &, const Nodes &)> onCaptured;
    OnReplaced onReplaced;
  };

  OwnedGraph build(std::span<const ResolvedLaunch> actions,
                   const Hooks &hooks) const;

private:
  void addStreamDependency(CUstream earlier, CUstream later) const;

  // A kernel node inherits the priority of the stream that captured it. The
  // streams do not affect the graph's edges.
  OwnedStream highPriorityStream = makeStream(Priority::High),
              lowPriorityStream = makeStream(Priority::Low);
  OwnedEvent event = makeEvent();
};

} // namespace meshwright::runtime::cuda

#endif // MESHWRIGHT_RUNTIME_CUDA_GRAPHBUILDER_H
