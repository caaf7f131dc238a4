#include "runtime/cuda/GraphBuilder.h"

#include <algorithm>
#include <map>

namespace meshwright::runtime::cuda {
namespace {

using Nodes = GraphBuilder::Nodes;

constexpr std::string_view kOperation = "capturing a graph";

/// Returns the nodes that the next launch on `stream` would depend on.
Nodes getCaptureDependencies(CUstream stream) {
  CUstreamCaptureStatus status{};
  const CUgraphNode *nodes = nullptr;
  // The query fails unless it may return the kinds of the edges too.
  const CUgraphEdgeData *edges = nullptr;
  size_t count = 0;
  check(cuStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes,
                               &edges, &count),
        kOperation);
  return {nodes, nodes + count};
}

void setCaptureDependencies(CUstream stream,
                            const std::vector<int32_t> &actions,
                            const std::vector<Nodes> &endNodesByLaunch) {
  Nodes nodes;
  for (int32_t action : actions)
    for (CUgraphNode node : endNodesByLaunch[action])
      if (!std::ranges::contains(nodes, node))
        nodes.push_back(node);
  check(cuStreamUpdateCaptureDependencies(stream, nodes.data(), nullptr,
                                          nodes.size(),
                                          CU_STREAM_SET_CAPTURE_DEPENDENCIES),
        kOperation);
}

} // namespace

void GraphBuilder::addStreamDependency(CUstream earlier, CUstream later) const {
  check(cuEventRecord(event.get(), earlier), kOperation);
  check(cuStreamWaitEvent(later, event.get(), 0), kOperation);
}

OwnedGraph GraphBuilder::build(std::span<const ResolvedLaunch> actions,
                               const Hooks &hooks) const {
  std::vector<std::vector<int32_t>> predecessors = findPredecessors(actions);
  auto lastMatmulEnd =
      std::find_if(actions.rbegin(), actions.rend(),
                   [](const ResolvedLaunch &action) {
                     return action.getCallAs<program::Matmul>() ||
                            action.getCallAs<program::GroupedMatmul>();
                   })
          .base() -
      actions.begin();
  auto record = [&] {
    addStreamDependency(highPriorityStream.get(), lowPriorityStream.get());
    std::vector<Nodes> endNodesByLaunch(actions.size());
    std::map<size_t, int32_t> lastLaunchByStream;
    for (int32_t index = 0; index < std::ssize(actions); ++index) {
      const ResolvedLaunch &action = actions[index];
      // Small kernels have low priority only before the last matmul. After it,
      // a delayed chain of them would lengthen the step.
      bool isLowPriority =
          action.launch->stream == program::Stream::AuxiliaryCompute ||
          (action.launch->stream == program::Stream::SmallKernels &&
           index < lastMatmulEnd);
      CUstream stream =
          isLowPriority ? lowPriorityStream.get() : highPriorityStream.get();
      setCaptureDependencies(stream, predecessors[index], endNodesByLaunch);
      hooks.launch(action, stream);
      endNodesByLaunch[index] = getCaptureDependencies(stream);
      hooks.onCaptured(action, endNodesByLaunch[index]);
      lastLaunchByStream[action.getStreamIndex()] = index;
    }
    // A capture must end with all its work joined to the stream that began it.
    std::vector<int32_t> finalLaunches;
    for (auto [stream, index] : lastLaunchByStream)
      finalLaunches.push_back(index);
    setCaptureDependencies(highPriorityStream.get(), finalLaunches,
                           endNodesByLaunch);
    addStreamDependency(lowPriorityStream.get(), highPriorityStream.get());
  };
  return captureGraph(highPriorityStream.get(), record, hooks.onReplaced);
}

} // namespace meshwright::runtime::cuda
