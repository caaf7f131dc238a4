// Tests the cost model and the step simulator on hand-built programs.

#include "planner/cost/CommunicationCost.h"
#include "planner/cost/MemoryOverhead.h"
#include "planner/cost/Simulate.h"
#include "support/Error.h"

#include <catch2/catch.hpp>

using namespace meshwright;
using namespace meshwright::planner;
using namespace meshwright::program;

namespace {

/// All bandwidths are one byte per second, and all latencies are zero.
Cluster createUnitCluster() { return {.hostCount = 2, .gpusPerHost = 2}; }

Cluster createUnitHopperCluster() {
  Cluster cluster = createUnitCluster();
  cluster.computeCapability = 9;
  return cluster;
}

Operand createRead(int64_t offset, int64_t bytes) {
  return {.offset = {offset},
          .byteCount = bytes,
          .isRead = true,
          .isWritten = false};
}

Operand createWrite(int64_t offset, int64_t bytes) {
  return {.offset = {offset},
          .byteCount = bytes,
          .isRead = false,
          .isWritten = true};
}

Launch createKernelLaunch(Operand operand, Stream stream = Stream::Compute) {
  return {KernelCall{}, {operand}, stream};
}

/// On two ranks of the unit cluster, the launch takes `bytes` seconds.
Launch createAllReduce(int64_t offset, int64_t bytes) {
  return {Collective{},
          {createRead(offset, bytes), createWrite(offset, bytes)},
          Stream::Communication};
}

/// Returns the step time on two ranks. If `launchesByRank` has one element,
/// both ranks run it.
double simulateLaunches(const std::vector<std::vector<Launch>> &launchesByRank,
                        const Cluster &cluster = createUnitCluster()) {
  Program program{
      .rankCount = 2, .processGroups = {{0, 1}}, .launchLabels = {""}};
  program.kernels = {{"unfused"},
                     {.name = "fusable", .fusedGemm = FusedGemmKernel{}}};
  for (const std::vector<Launch> &launches : launchesByRank) {
    RankProgram &rankProgram = program.rankPrograms.emplace_back();
    rankProgram.ranks = {static_cast<int32_t>(program.rankPrograms.size() - 1)};
    rankProgram.fragments = {{"forward 0", launches}};
    rankProgram.gradients = {Task{}};
  }
  if (launchesByRank.size() == 1)
    program.rankPrograms[0].ranks = {0, 1};
  return simulateStep(program, cluster).stepSeconds;
}

} // namespace

TEST_CASE("a collective overlaps only with independent kernels") {
  CHECK(simulateLaunches({{createAllReduce(0, 6),
                           createKernelLaunch(createWrite(100, 10))}}) == 10);
  CHECK(simulateLaunches({{createAllReduce(0, 6),
                           createKernelLaunch(createRead(0, 10))}}) == 16);
}

TEST_CASE("kernels on different streams are serialized on the GPU") {
  CHECK(simulateLaunches(
            {{createKernelLaunch(createWrite(0, 4), Stream::AuxiliaryCompute),
              createKernelLaunch(createWrite(100, 10))}}) == 14);
}

TEST_CASE("a blocked kernel does not delay kernels on another stream") {
  CHECK(simulateLaunches(
            {{createAllReduce(0, 10),
              createKernelLaunch(createRead(0, 2), Stream::AuxiliaryCompute),
              createKernelLaunch(createWrite(100, 10))}}) == 12);
}

TEST_CASE("a fused epilogue saves the write and the read of the GEMM output") {
  Operand a = createRead(0, 2), b = createRead(10, 2);
  Launch gemm{Matmul{}, {a, b, createWrite(20, 7)}};
  Launch unfused{KernelCall{0}, {createRead(20, 7), createWrite(30, 20)}};
  Launch fusable{KernelCall{1},
                 {a, b, unfused.operands[0], unfused.operands[1]}};
  double unfusedSeconds = simulateLaunches({{gemm, unfused}});
  CHECK(simulateLaunches({{gemm, fusable}}) == unfusedSeconds);
  CHECK(simulateLaunches({{gemm, fusable}}, createUnitHopperCluster()) ==
        unfusedSeconds - 2 * 7);
}

TEST_CASE("a collective starts when its last rank arrives") {
  CHECK(simulateLaunches(
            {{createAllReduce(0, 2), createKernelLaunch(createRead(0, 5))},
             {createKernelLaunch(createWrite(0, 20)),
              createAllReduce(0, 2)}}) == 27);
}

TEST_CASE("ring collective inter-host bandwidth scales with ranks per host") {
  Cluster cluster{.hostCount = 2,
                  .gpusPerHost = 4,
                  .linkBandwidth = 100,
                  .networkBandwidth = 10};
  CHECK(estimateRingSeconds(800, GroupTopology::fromStride(4, 1, cluster),
                            cluster) == 600.0 / 100);
  CHECK(estimateRingSeconds(800, GroupTopology::fromStride(8, 1, cluster),
                            cluster) == 700.0 / 40);
  CHECK(estimateRingSeconds(800, GroupTopology::fromStride(2, 4, cluster),
                            cluster) == 400.0 / 10);
  CHECK(GroupTopology::fromRanks(std::vector{1, 3, 5, 7}, cluster).hostCount ==
        2);
}

TEST_CASE("keys that a cluster file omits keep their default values") {
  Cluster cluster =
      Cluster::parse({"c.json", R"({"hosts": 4, "memory_gib": 40})"});
  CHECK(cluster.getGpuCount() == 32);
  CHECK(cluster.memoryBytes == 40 * kGiB);
  CHECK(cluster.linkBandwidth == Cluster::getDefault().linkBandwidth);
  CHECK_FALSE(cluster.provenance.contains("memory_gib"));
  CHECK(Cluster::parse({"c.json", cluster.toJson()}).memoryBytes ==
        cluster.memoryBytes);
  CHECK_THROWS_AS(Cluster::parse({"c.json", R"({"link_gb_s": 0})"}),
                  InputError);
}

TEST_CASE("deterministic cuDNN attention adds a quadratic workspace") {
  auto getExtraBytes = [](int64_t sequenceLength, int64_t headDim,
                          bool isBackward) {
    Cluster cluster = createUnitHopperCluster();
    Attention call{
        1, 32, 32, sequenceLength, sequenceLength, headDim, ElementType::BF16};
    call.isBackward = isBackward;
    RankProgram rankProgram;
    rankProgram.fragments = {{"backward 0", {Launch{call}}}};
    return estimateOverheadBytes(
               rankProgram, {.device = Device::Cuda, .deterministic = true},
               cluster) -
           estimateOverheadBytes(rankProgram, {.device = Device::Cuda},
                                 cluster);
  };
  CHECK(getExtraBytes(8192, 128, true) == int64_t{4} << 30);
  CHECK(getExtraBytes(130, 128, true) == 32 * 256 * 256 * 2);
  CHECK(getExtraBytes(8192, 128, false) == 0);
  // Head dimension 64 uses Meshwright's kernels, which are always
  // deterministic.
  CHECK(getExtraBytes(8192, 64, true) == 0);
}
