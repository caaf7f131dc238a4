#include "runtime/cpu/RandomOrder.h"

namespace meshwright::runtime {

std::vector<int32_t> sampleLaunchOrder(std::span<const ResolvedLaunch> launches,
                                       std::mt19937_64 &random) {
  std::vector<std::vector<int32_t>> predecessors = findPredecessors(launches);
  std::vector<std::vector<int32_t>> successors(launches.size());
  std::vector<size_t> pendingPredecessorCounts(launches.size());
  std::vector<int32_t> ready, order;
  for (int32_t index = 0; index < std::ssize(launches); ++index) {
    for (int32_t predecessor : predecessors[index])
      successors[predecessor].push_back(index);
    pendingPredecessorCounts[index] = predecessors[index].size();
    if (pendingPredecessorCounts[index] == 0)
      ready.push_back(index);
  }

  std::array<uint64_t, program::kStreamCount> streamWeights{};
  for (uint64_t &weight : streamWeights)
    weight = uint64_t{1} << (random() % 12);
  auto getWeight = [&](int32_t index) {
    return streamWeights[launches[index].getStreamIndex()];
  };
  while (!ready.empty()) {
    uint64_t totalWeight = 0;
    for (int32_t index : ready)
      totalWeight += getWeight(index);
    auto selected = ready.begin();
    for (uint64_t draw = random() % totalWeight; draw >= getWeight(*selected);
         ++selected)
      draw -= getWeight(*selected);
    order.push_back(*selected);
    ready.erase(selected);
    for (int32_t successor : successors[order.back()])
      if (--pendingPredecessorCounts[successor] == 0)
        ready.push_back(successor);
  }
  return order;
}

} // namespace meshwright::runtime
