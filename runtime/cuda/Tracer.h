// Times the launches inside a graph, from CUPTI's activity records.

#ifndef MESHWRIGHT_RUNTIME_CUDA_TRACER_H
#define MESHWRIGHT_RUNTIME_CUDA_TRACER_H

#include "runtime/core/Backend.h"
#include "runtime/cuda/Driver.h"

#include <map>

namespace meshwright::runtime::cuda {

/// At most one `Tracer` may exist in a process.
class Tracer {
public:
  /// Throws an `InputError` if CUPTI is not installed.
  Tracer();
  Tracer(const Tracer &) = delete;
  Tracer &operator=(const Tracer &) = delete;
  ~Tracer();

  /// Associates `endNodes` with `action`. Call it for each action, in capture
  /// order.
  void recordCapture(const ResolvedLaunch &action,
                     std::span<const CUgraphNode> endNodes);
  /// Associates `replacement` with the action of `original`.
  void recordReplacement(CUgraphNode original, CUgraphNode replacement);
  /// Records a host kernel, which CUPTI does not trace. Thread-safe.
  void recordHostKernel(const ResolvedLaunch &action, int64_t start,
                        int64_t end);

  /// The GPU must be idle during both calls.
  void beginTrace();
  std::vector<TraceEvent> endTrace();

private:
  /// A launch may create several nodes, and node indices increase in creation
  /// order. A node therefore belongs to the first action whose last node has an
  /// equal or greater index.
  std::map<uint32_t, const ResolvedLaunch *> actionByLastNode;
  std::vector<TraceEvent> hostEvents;
};

} // namespace meshwright::runtime::cuda

#endif // MESHWRIGHT_RUNTIME_CUDA_TRACER_H
