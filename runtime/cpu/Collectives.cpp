#include "runtime/cpu/Collectives.h"

#include "runtime/core/Elements.h"

#include <algorithm>
#include <cmath>

using namespace meshwright::program;

namespace meshwright::runtime {
namespace {

/// A reduction receives chunks of this size from each peer, so that a chunk is
/// still in cache when it is reduced.
constexpr size_t kChunkBytes = 256 << 10;
/// An all-reduce whose size times the group size is at most this limit takes
/// one round of messages instead of a reduce-scatter and an all-gather.
constexpr size_t kMaxOneRoundBytes = 128 << 10;

/// Reduces `inputs` element-wise with `combine`. `result` may alias an input.
template <typename T, typename Accumulator>
void reduceElements(std::span<const std::byte *const> inputs, std::byte *result,
                    size_t count, auto combine) {
  constexpr size_t kBlockSize = 1024;
  std::array<Accumulator, kBlockSize> accumulators;
  for (size_t start = 0; start < count; start += kBlockSize) {
    size_t length = std::min(kBlockSize, count - start);
    auto getBlock = [&](const std::byte *input) {
      return reinterpret_cast<const T *>(input) + start;
    };
    std::copy_n(getBlock(inputs[0]), length, accumulators.data());
    for (const std::byte *input : inputs.subspan(1))
      for (size_t i = 0; i < length; ++i)
        accumulators[i] = combine(accumulators[i],
                                  static_cast<Accumulator>(getBlock(input)[i]));
    std::transform(
        accumulators.data(), accumulators.data() + length,
        reinterpret_cast<T *>(result) + start,
        [](Accumulator accumulator) { return static_cast<T>(accumulator); });
  }
}

void reduceBuffers(const Collective &call,
                   std::span<const std::byte *const> inputs, std::byte *result,
                   size_t bytes) {
  dispatchElementType(call.type, [&]<typename T>(T) {
    using Accumulator = std::conditional_t<std::is_integral_v<T>, T, float>;
    auto reduceWith = [&](auto combine) {
      reduceElements<T, Accumulator>(inputs, result, bytes / sizeof(T),
                                     combine);
    };
    // Max and min propagate NaN: if `a` is NaN, `b` is selected only if it is
    // NaN too.
    switch (call.reduction) {
    case ReductionKind::Sum:
      return reduceWith(
          [](Accumulator a, Accumulator b) -> Accumulator { return a + b; });
    case ReductionKind::Max:
      return reduceWith([](Accumulator a, Accumulator b) {
        return b > a || std::isnan(b) ? b : a;
      });
    case ReductionKind::Min:
      return reduceWith([](Accumulator a, Accumulator b) {
        return b < a || std::isnan(b) ? b : a;
      });
    }
  });
}

/// Returns the intersection of `bytes` with [offset, offset + size).
template <typename Span>
Span getClampedSubspan(Span bytes, size_t offset, size_t size) {
  offset = std::min(offset, bytes.size());
  return bytes.subspan(offset, std::min(size, bytes.size() - offset));
}

} // namespace

struct Collectives::Call {
  const Collective &collective;
  const std::vector<int32_t> &group;
  size_t selfIndex;
  std::string_view label;

  /// Returns the subrange of `bytes` that group member `member` reduces or
  /// contributes.
  template <typename Span>
  Span getPartition(Span bytes, size_t member) const {
    size_t elementBytes = getElementByteWidth(collective.type);
    size_t partitionBytes = (bytes.size() / elementBytes + group.size() - 1) /
                            group.size() * elementBytes;
    return getClampedSubspan(bytes, member * partitionBytes, partitionBytes);
  }
};

Collectives::Collectives(const Program &program, Transport &transport,
                         std::span<const ResolvedLaunch> launches)
    : program(program), transport(transport) {
  size_t scratchSize = 0;
  for (const ResolvedLaunch &resolvedLaunch : launches)
    if (const auto *call = resolvedLaunch.getCallAs<Collective>();
        call && call->kind != CollectiveKind::AllGather)
      scratchSize = std::max(
          scratchSize,
          program.processGroups[resolvedLaunch.integerArguments[0]].size() *
              std::min<size_t>(resolvedLaunch.getOperandByteCount(0),
                               kChunkBytes));
  scratch = MemoryMapping::allocate(scratchSize);
  sends.reserve(program.rankCount);
  receives.reserve(program.rankCount);
  inputs.reserve(program.rankCount);
}

void Collectives::exchangeMessages(std::string_view operation) {
  transport.exchange(sends, receives, operation);
  sends.clear();
  receives.clear();
}

/// If `isPartitioned`, each member reduces its own partition of `source`;
/// otherwise each member reduces all of `source`.
void Collectives::reducePartitions(const Call &call, Bytes source,
                                   bool isPartitioned, std::byte *result) {
  auto getSourceRange = [&](size_t member) {
    return isPartitioned ? call.getPartition(source, member) : source;
  };
  for (size_t offset = 0; offset < getSourceRange(0).size();
       offset += kChunkBytes) {
    Bytes localChunk =
        getClampedSubspan(getSourceRange(call.selfIndex), offset, kChunkBytes);
    inputs.clear();
    for (size_t member = 0; member < call.group.size(); ++member) {
      std::byte *receiveBuffer = scratch.data() + member * localChunk.size();
      inputs.push_back(member == call.selfIndex ? localChunk.data()
                                                : receiveBuffer);
      if (member == call.selfIndex)
        continue;
      sends.push_back(
          {call.group[member],
           getClampedSubspan(getSourceRange(member), offset, kChunkBytes)});
      receives.push_back(
          {call.group[member], {receiveBuffer, localChunk.size()}});
    }
    exchangeMessages(call.label);
    if (!localChunk.empty())
      reduceBuffers(call.collective, inputs, result + offset,
                    localChunk.size());
  }
}

void Collectives::gatherPartitions(const Call &call, MutableBytes result) {
  for (size_t member = 0; member < call.group.size(); ++member) {
    if (member == call.selfIndex)
      continue;
    sends.push_back(
        {call.group[member], call.getPartition(result, call.selfIndex)});
    receives.push_back({call.group[member], call.getPartition(result, member)});
  }
  exchangeMessages(call.label);
}

void Collectives::runCollective(const ResolvedLaunch &resolvedLaunch) {
  const std::vector<int32_t> &group =
      program.processGroups[resolvedLaunch.integerArguments[0]];
  size_t selfIndex =
      std::ranges::find(group, transport.getRank()) - group.begin();
  Call call{*resolvedLaunch.getCallAs<Collective>(), group, selfIndex,
            program.launchLabels[resolvedLaunch.launch->labelIndex]};
  Bytes source = resolvedLaunch.getOperandMemory(0);
  MutableBytes result = resolvedLaunch.getOperandMemory(1);
  switch (call.collective.kind) {
  case CollectiveKind::ReduceScatter:
    return reducePartitions(call, source, /*isPartitioned=*/true,
                            result.data());
  case CollectiveKind::AllGather:
    std::memmove(call.getPartition(result, selfIndex).data(), source.data(),
                 source.size());
    return gatherPartitions(call, result);
  case CollectiveKind::AllReduce:
    if (source.size() * group.size() <= kMaxOneRoundBytes)
      return reducePartitions(call, source, /*isPartitioned=*/false,
                              result.data());
    reducePartitions(call, source, /*isPartitioned=*/true,
                     call.getPartition(result, selfIndex).data());
    return gatherPartitions(call, result);
  }
}

void Collectives::runExchange(const ResolvedLaunch &resolvedLaunch) {
  for (size_t i = 0; i < resolvedLaunch.operandAddresses.size(); ++i) {
    auto peer = static_cast<int>(resolvedLaunch.integerArguments[i]);
    if (resolvedLaunch.launch->operands[i].isRead)
      sends.push_back({peer, resolvedLaunch.getOperandMemory(i)});
    else
      receives.push_back({peer, resolvedLaunch.getOperandMemory(i)});
  }
  exchangeMessages(program.launchLabels[resolvedLaunch.launch->labelIndex]);
}

} // namespace meshwright::runtime
