#include "runtime/core/Shard.h"

#include <cstring>
#include <utility>

using namespace meshwright::program;

namespace meshwright::runtime {

ContiguousRun ShardRegion::getRunAt(int64_t localIndex) const {
  int64_t linearIndex = begin + localIndex, globalIndex = 0, stride = 1,
          runLength = 1;
  // A run spans the innermost factors that are not sharded, and one more
  // factor.
  bool areInnerFactorsFull = true;
  for (auto factor = factors.rbegin(); factor != factors.rend(); ++factor) {
    int64_t index = linearIndex % factor->extent;
    linearIndex /= factor->extent;
    globalIndex += (factor->offset + index) * stride;
    if (areInnerFactorsFull)
      runLength += (factor->extent - 1 - index) * stride;
    areInnerFactorsFull = areInnerFactorsFull && factor->extent == factor->size;
    stride *= factor->size;
  }
  return {globalIndex, localIndex,
          std::min(runLength, getElementCount() - localIndex)};
}

int64_t ShardRegion::findLowerBound(int64_t globalIndex) const {
  int64_t low = 0, high = getElementCount();
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (getRunAt(middle).globalIndex < globalIndex)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

void extractRegion(const ShardRegion &region, int64_t elementBytes,
                   const std::byte *globalData, std::byte *localData) {
  region.forEachRun([&](ContiguousRun run) {
    std::memcpy(localData + run.localIndex * elementBytes,
                globalData + run.globalIndex * elementBytes,
                run.count * elementBytes);
  });
}

void insertRegion(const ShardRegion &region, int64_t elementBytes,
                  const std::byte *localData, std::byte *globalData) {
  region.forEachRun([&](ContiguousRun run) {
    std::memcpy(globalData + run.globalIndex * elementBytes,
                localData + run.localIndex * elementBytes,
                run.count * elementBytes);
  });
}

ShardTable getRankShards(const Program &program, int rank) {
  RankProgramView view(program, rank);
  ShardTable table(program.tensors.size());
  for (const TensorShardBinding &piece : view.rankProgram->shardBindings) {
    for (int32_t i = 0; i < piece.microBatchCount; ++i) {
      auto resolveNumber = [&](RankDependentInt number) {
        return view.resolveValue(number, piece.firstMicroBatch + i);
      };
      ShardRegion region{
          {}, resolveNumber(piece.begin), resolveNumber(piece.end)};
      if (region.getElementCount() == 0)
        continue;
      for (const FactorRange &factor : piece.factors)
        region.factors.push_back(
            {factor.size, resolveNumber(factor.offset), factor.extent});
      int64_t bytes =
          region.getElementCount() *
          getElementByteWidth(program.tensors[piece.tensorIndex].type);
      table[piece.tensorIndex].push_back(
          {piece.tensorIndex,
           std::move(region),
           {piece.space, resolveNumber(piece.offset)},
           bytes,
           resolveNumber(piece.replicaIndex) == 0});
    }
  }
  return table;
}

std::optional<int32_t> findTensor(const Program &program, Role role,
                                  std::string_view name) {
  for (int32_t i = 0; i < std::ssize(program.tensors); ++i)
    if (program.tensors[i].role == role && program.tensors[i].name == name)
      return i;
  return std::nullopt;
}

std::string_view getRoleName(Role role) {
  switch (role) {
  case Role::Input:
    return "input";
  case Role::Output:
    return "output";
  case Role::Weight:
    return "weight";
  case Role::OptimizerState:
    return "moment";
  case Role::Counter:
    return "counter";
  case Role::Gradient:
    return "gradient";
  case Role::Statistic:
    return "statistic";
  }
  std::unreachable();
}

} // namespace meshwright::runtime
