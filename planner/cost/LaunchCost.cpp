#include "planner/cost/LaunchCost.h"

#include "planner/cost/Arithmetic.h"
#include "planner/cost/CommunicationCost.h"
#include "program/AttentionMethod.h"
#include "support/Overloaded.h"

#include <algorithm>

using namespace meshwright::program;

namespace meshwright::planner {

double countFlops(const Launch &launch) {
  if (const auto *call = std::get_if<Matmul>(&launch.call))
    return multiplyAsDouble({2, call->batchSize, call->m, call->n, call->k});
  if (const auto *call = std::get_if<GroupedMatmul>(&launch.call))
    return multiplyAsDouble({2, call->meanRowCount, call->n, call->k});
  if (const auto *call = std::get_if<Attention>(&launch.call))
    return multiplyAsDouble(
        {call->isBackward ? 4 : 2, call->isCausal ? 1 : 2, call->batchSize,
         call->headCount, call->queryLength,
         call->hasKeyRanges ? call->meanKeyCount : call->keyLength,
         call->headDim});
  return 0;
}

int64_t getTransferredBytes(const Launch &launch) {
  int64_t readBytes = 0, writtenBytes = 0;
  for (const Operand &operand : launch.operands) {
    readBytes += operand.isRead ? operand.byteCount : 0;
    writtenBytes += operand.isWritten ? operand.byteCount : 0;
  }
  return launch.stream == Stream::Communication || launch.stream == Stream::Copy
             ? std::max(readBytes, writtenBytes)
             : readBytes + writtenBytes;
}

/// The time that a GEMM or attention kernel takes to fill its pipeline, as a
/// multiple of `Cluster::launchLatency`.
static constexpr double kLibraryLatencyFactor = 4;

/// Models a memory-bound kernel. The smaller `bytes` is, the larger the
/// fraction that the previous kernel left in the L2 cache.
static double estimateKernelSeconds(double bytes, const Cluster &cluster) {
  double cacheHitRate = std::max(0.0, 1 - bytes / (2 * cluster.cacheBytes + 1));
  return cluster.launchLatency +
         bytes / cluster.memoryBandwidth * (1 - cacheHitRate / 2);
}

/// Returns the memory traffic that the epilogue `launch` adds to its GEMM,
/// which is the preceding launch. The fused kernel never reads the GEMM output,
/// and stores it only if other launches use it.
static double getEpilogueBytes(const Launch &launch,
                               const FusedGemmKernel &fusedKernel,
                               const Cluster &cluster) {
  const Launch &gemm = *std::prev(&launch);
  int64_t outputBytes = gemm.operands[2].byteCount;
  int64_t inputBytes = getTransferredBytes(gemm) - outputBytes;
  int savedAccessCount = cluster.isHopper() ? 2 : fusedKernel.storesGemmOutput;
  return toDouble(std::max<int64_t>(getTransferredBytes(launch) - inputBytes -
                                        savedAccessCount * outputBytes,
                                    0));
}

static double getFlopsPerSecond(ElementType type, bool allowTf32,
                                const Cluster &cluster) {
  return isFp8(type)                ? cluster.getFp8FlopsPerSecond()
         : type != ElementType::F32 ? cluster.halfFlopsPerSecond
         : allowTf32                ? cluster.tf32FlopsPerSecond
                                    : cluster.f32FlopsPerSecond;
}

/// A GEMM reaches peak throughput only with many tiles per SM; split-K adds
/// tiles if K is large. Half of the output store overlaps with the math.
static double estimateMatmulSeconds(const Launch &launch,
                                    const Cluster &cluster) {
  constexpr int64_t kTileSize = 64, kSplitKSize = 2048;
  const auto &call = std::get<Matmul>(launch.call);
  double flopsPerSecond =
      getFlopsPerSecond(call.aType, call.allowTf32, cluster);
  double tileCount =
      toDouble(call.batchSize) * getTileCount(call.m, kTileSize) *
      getTileCount(call.n, kTileSize) * getTileCount(call.k, kSplitKSize);
  double outputBytes = multiplyAsDouble({call.batchSize, call.m, call.n,
                                         getElementByteWidth(call.resultType),
                                         call.accumulate ? 2 : 1});
  double computeSeconds =
      countFlops(launch) / flopsPerSecond * (1 + cluster.smCount / tileCount) +
      outputBytes / 2 / cluster.memoryBandwidth;
  return kLibraryLatencyFactor * cluster.launchLatency +
         std::max(computeSeconds, toDouble(getTransferredBytes(launch)) /
                                      cluster.memoryBandwidth);
}

/// Assumes a balanced routing, in which half of a group's last tile is padding.
static double estimateGroupedMatmulSeconds(const GroupedMatmul &call,
                                           const Cluster &cluster) {
  double rowCount = toDouble(
      call.meanRowCount + call.groupCount * GroupedMatmul::kRowAlignment / 2);
  double flops = rowCount * multiplyAsDouble({2, call.k, call.n});
  double bytes = toDouble(getElementByteWidth(call.aType)) *
                 (rowCount * toDouble(call.k + call.n) +
                  multiplyAsDouble({call.groupCount, call.k, call.n}));
  return kLibraryLatencyFactor * cluster.launchLatency +
         std::max(flops / getFlopsPerSecond(call.aType, /*allowTf32=*/false,
                                            cluster),
                  bytes / cluster.memoryBandwidth);
}

/// Each attention score costs its GEMM FLOPs plus an exponential, which is
/// modeled as extra head dimension. A causal mask skips no part of the tiles on
/// the diagonal. The backward pass has five GEMMs, and the forward pass two.
static double estimateAttentionSeconds(const Launch &launch,
                                       const Program &program,
                                       const Cluster &cluster) {
  constexpr int64_t kTileSize = 128, kSoftmaxExtraHeadDim = 32;
  const auto &call = std::get<Attention>(launch.call);
  double meanKeyLength = toDouble(
      call.isCausal ? std::min(call.keyLength, (call.keyLength + kTileSize) / 2)
                    : call.keyLength);
  if (call.hasKeyRanges)
    meanKeyLength =
        toDouble(std::min(call.keyLength, call.meanKeyCount + kTileSize / 2));
  double tileCount = multiplyAsDouble({call.batchSize, call.headCount}) *
                     getTileCount(call.queryLength, kTileSize);
  double flops =
      tileCount * meanKeyLength *
      multiplyAsDouble({4, kTileSize, call.headDim + kSoftmaxExtraHeadDim});
  bool usesHopperKernel =
      selectAttentionMethod(call,
                            usesHopperKernels(program, cluster.isHopper())) ==
      program::AttentionMethod::HopperFlash;
  // The dropout and backward factors were measured on Hopper GPUs.
  if (call.dropoutProbability > 0)
    flops *= usesHopperKernel ? 1.25 : 1.6;
  double seconds =
      flops / cluster.attentionFlopsPerSecond *
          (1 + cluster.smCount / 2 / tileCount) +
      toDouble(
          launch
              .operands[call.getOperandIndex(program::AttentionOperand::Query)]
              .byteCount) /
          cluster.memoryBandwidth;
  seconds += kLibraryLatencyFactor * cluster.launchLatency;
  if (!call.isBackward)
    return seconds;
  if (usesHopperKernel)
    return 2.3 * seconds;
  // cuDNN accumulates dQ in an f32 workspace.
  return 2.5 * seconds +
         multiplyAsDouble({call.batchSize, call.headCount, call.queryLength,
                           call.headDim, 3 * sizeof(float)}) /
             cluster.memoryBandwidth;
}

/// An all-reduce is a reduce-scatter followed by an all-gather.
static double getRingPassCount(const Collective &call) {
  return call.kind == CollectiveKind::AllReduce ? 2 : 1;
}

double estimateLaunchLatency(const Launch &launch, const Cluster &cluster) {
  if (const auto *call = std::get_if<Collective>(&launch.call))
    return getRingPassCount(*call) * cluster.linkLatency;
  if (std::holds_alternative<Exchange>(launch.call))
    return cluster.linkLatency;
  return countFlops(launch) > 0 ? kLibraryLatencyFactor * cluster.launchLatency
                                : 0;
}

double estimateLaunchSeconds(const Launch &launch, int32_t microBatch,
                             const RankProgram &rankProgram,
                             const Program &program, const Cluster &cluster) {
  double bytes = toDouble(getTransferredBytes(launch));
  return std::visit(
      Overloaded{
          [&](const Matmul &) {
            return estimateMatmulSeconds(launch, cluster);
          },
          [&](const GroupedMatmul &call) {
            return estimateGroupedMatmulSeconds(call, cluster);
          },
          [&](const Attention &) {
            return estimateAttentionSeconds(launch, program, cluster);
          },
          [&](const Collective &call) {
            GroupTopology topology = GroupTopology::fromRanks(
                program.processGroups[rankProgram.resolveValue(call.groupIndex,
                                                               0, microBatch)],
                cluster);
            return getRingPassCount(call) *
                   estimateRingSeconds(bytes, topology, cluster);
          },
          [&](const Exchange &) {
            return estimateExchangeSeconds(launch, microBatch, rankProgram,
                                           cluster);
          },
          [&](const KernelCall &call) {
            if (launch.stream == Stream::Host)
              return bytes / cluster.hostMemoryBandwidth;
            const auto &fusedKernel =
                program.kernels[call.kernelIndex].fusedGemm;
            return estimateKernelSeconds(
                fusedKernel ? getEpilogueBytes(launch, *fusedKernel, cluster)
                            : bytes,
                cluster);
          },
          [&](const Copy &) { return bytes / cluster.hostCopyBandwidth; },
          [&](const auto &) {
            return launch.stream == Stream::Host
                       ? bytes / cluster.hostMemoryBandwidth
                       : estimateKernelSeconds(bytes, cluster);
          }},
      launch.call);
}

} // namespace meshwright::planner
