#include "planner/cost/MemoryOverhead.h"

#include "planner/cost/Arithmetic.h"
#include "program/AttentionMethod.h"
#include "program/Validate.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

using namespace meshwright::program;

namespace meshwright::planner {

/// cuDNN's deterministic backward pass stores the gradient of every attention
/// score in 16 bits, padded to a multiple of the tile size.
static int64_t getScoreGradientBytes(const Attention &call) {
  constexpr int64_t kTileSize = 128;
  double bytes = multiplyAsDouble({call.batchSize, call.headCount, kTileSize,
                                   kTileSize, 2}) *
                 getTileCount(call.queryLength, kTileSize) *
                 getTileCount(call.keyLength, kTileSize);
  return static_cast<int64_t>(std::min(bytes, toDouble(kMaxSize)));
}

/// Returns the runtime's workspace limit for a GEMM, cuDNN's workspace size for
/// an attention backward pass, and 0 for other launches.
static int64_t getWorkspaceBytes(const Launch &launch, const Program &program,
                                 const Cluster &cluster) {
  if (std::holds_alternative<Matmul>(launch.call))
    return 32 << 20;
  const auto *call = std::get_if<Attention>(&launch.call);
  if (!call || !call->isBackward || call->dropoutProbability > 0 ||
      call->hasKeyRanges)
    return 0;
  int64_t f32GradientBytes = call->batchSize * call->headCount *
                             call->queryLength * 4 * (2 * call->headDim + 1);
  bool storesScoreGradients =
      program.deterministic &&
      selectAttentionMethod(*call,
                            usesHopperKernels(program, cluster.isHopper())) ==
          program::AttentionMethod::Cudnn;
  return f32GradientBytes +
         (storesScoreGradients ? getScoreGradientBytes(*call) : 0);
}

/// Returns the size of one rank's shards of one input batch.
static int64_t getInputBytes(const RankProgram &rankProgram,
                             const Program &program) {
  int64_t bytes = 0;
  for (const TensorShardBinding &shard : rankProgram.shardBindings)
    if (const Tensor &tensor = program.tensors[shard.tensorIndex];
        tensor.role == Role::Input)
      bytes += (rankProgram.resolveValue(shard.end, 0) -
                rankProgram.resolveValue(shard.begin, 0)) *
               shard.microBatchCount * getElementByteWidth(tensor.type);
  return bytes;
}

int64_t estimateOverheadBytes(const RankProgram &rankProgram,
                              const Program &program, const Cluster &cluster) {
  constexpr int64_t kInputQueueDepth = 2;
  // Stands for the group of all ranks, which exchanges use.
  constexpr int64_t kWorldGroup = -1;
  if (program.device == Device::Cpu)
    return 0;
  std::array<int64_t, kStreamCount> workspaceBytesByStream{};
  std::set<int64_t> groups;
  for (const Fragment &fragment : rankProgram.fragments)
    for (const Launch &launch : fragment.launches) {
      int64_t &workspaceBytes =
          workspaceBytesByStream[std::to_underlying(launch.stream)];
      workspaceBytes =
          std::max(workspaceBytes, getWorkspaceBytes(launch, program, cluster));
      if (const auto *call = std::get_if<Collective>(&launch.call))
        groups.insert(rankProgram.resolveValue(call->groupIndex, 0));
      else if (std::holds_alternative<Exchange>(launch.call))
        groups.insert(kWorldGroup);
    }
  auto bytes =
      static_cast<int64_t>(cluster.driverBytes) +
      static_cast<int64_t>(cluster.communicatorBytes) * std::ssize(groups);
  for (int64_t workspaceBytes : workspaceBytesByStream)
    bytes += workspaceBytes;
  return bytes + kInputQueueDepth * getInputBytes(rankProgram, program);
}

} // namespace meshwright::planner
