// Tests the logic of the CUDA back end that needs no GPU.

#include "runtime/cuda/LibraryRequirements.h"
#include "runtime/ranks/TuningAgreement.h"
#include "test/unit/runtime/Programs.h"

#include <catch2/catch.hpp>

using namespace meshwright;
using namespace meshwright::test;
using namespace meshwright::runtime::cuda;
using Catch::Contains;

TEST_CASE("unsupported NCCL and cuDNN versions are rejected") {
  CHECK_THROWS_WITH(checkNcclVersion(22105),
                    Contains("NCCL is version 2.21.5; expected 2.27.7"));
  CHECK_NOTHROW(checkNcclVersion(22707));
  for (int version : {90900, 91000, 91001})
    CHECK_THROWS_WITH(checkCudnnVersion(version, 9, false),
                      Contains("expected 9.10.2"));
  CHECK_NOTHROW(checkCudnnVersion(91002, 9, true));
  CHECK_NOTHROW(checkCudnnVersion(91701, 10, false));
  CHECK_THROWS_WITH(checkCudnnVersion(91701, 10, true),
                    Contains("9.17.1; expected 9.18.0") &&
                        Contains("deterministic"));
  CHECK_NOTHROW(checkCudnnVersion(91800, 10, true));
}

TEST_CASE("NCCL is restricted to loopback only if all ranks are on one host") {
  using Variables = std::map<std::string, std::string>;
  CHECK(getNcclDefaults(true, {}) == Variables{{"NCCL_SOCKET_IFNAME", "lo"}});
  CHECK(getNcclDefaults(true, {.byAnyRank = true}) ==
        Variables{{"NCCL_SOCKET_IFNAME", "lo"}, {"NCCL_IB_DISABLE", "1"}});
  CHECK(getNcclDefaults(false, {}).empty());
  CHECK(getNcclDefaults(false, {true, true}).empty());
}

TEST_CASE("NCCL's error for a peer's hidden GPU names Slurm's cgroups") {
  CHECK_THAT(std::string(
                 getNcclErrorHint("Cuda failure 101 'invalid device ordinal'")),
             Contains("cgroups") && Contains("--gpus-per-node"));
  CHECK(getNcclErrorHint("Cuda failure 2 'out of memory'").empty());
}

TEST_CASE("ranks adopt the tuning result of the lowest rank with the problem") {
  // Rank 2 has no tuning problem. Rank 3 has a different candidate list for key
  // 20.
  std::vector<std::vector<TuningResult>> results{
      {{10, 4, 3}},
      {{30, 8, 5}, {20, 8, 7}, {10, 4, 0}},
      {},
      {{10, 4, 1}, {20, 2, 0}, {30, 8, 2}, {40, 3, 2}}};
  runOnThreads(4, kTimeout, [&](const Rank &rank) {
    agreeOnTuningResults(results[rank.getIndex()], rank.transport);
  });
  std::vector<std::vector<uint64_t>> selected(results.size());
  for (size_t rank = 0; rank < results.size(); ++rank)
    for (const TuningResult &result : results[rank])
      selected[rank].push_back(result.selectedIndex);
  CHECK(selected ==
        std::vector<std::vector<uint64_t>>{{3}, {5, 7, 3}, {}, {3, 0, 5, 2}});
}
