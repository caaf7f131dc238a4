// Tests launcher detection, rendezvous addresses and host topology.

#include "runtime/ranks/Launchers.h"
#include "runtime/ranks/HostTopology.h"

#include <catch2/catch.hpp>
#include <format>

using namespace meshwright::runtime;
using Catch::Contains;

namespace {

/// Variables of `left` take precedence.
Environment operator|(Environment left, const Environment &right) {
  left.insert(right.begin(), right.end());
  return left;
}

Environment createLauncherEnvironment(const char *rankVariable,
                                      const char *sizeVariable, int rank,
                                      int size) {
  return {{rankVariable, std::to_string(rank)},
          {sizeVariable, std::to_string(size)}};
}

Environment createOpenMpiEnvironment(int rank, int size) {
  return createLauncherEnvironment("OMPI_COMM_WORLD_RANK",
                                   "OMPI_COMM_WORLD_SIZE", rank, size);
}

Environment createPmiEnvironment(int rank, int size) {
  return createLauncherEnvironment("PMI_RANK", "PMI_SIZE", rank, size);
}

Environment createScriptEnvironment(int rank, int size) {
  return createLauncherEnvironment("RANK", "WORLD_SIZE", rank, size);
}

Environment createSlurmEnvironment(int rank, int size) {
  return createLauncherEnvironment("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", rank,
                                   size) |
         Environment{{"SLURM_JOB_ID", "7"},
                     {"SLURM_STEP_ID", "0"},
                     {"SLURM_STEP_NODELIST", "gpu[08-09]"}};
}

Environment createTorchrunEnvironment(int rank, int size) {
  return createScriptEnvironment(rank, size) |
         Environment{{"TORCHELASTIC_RUN_ID", "none"},
                     {"TORCHELASTIC_RESTART_COUNT", "0"},
                     {"MASTER_ADDR", "head"},
                     {"MASTER_PORT", "29500"}};
}

std::string describeJob(const Environment &environment) {
  std::optional<LaunchedJob> job = findLaunchedJob(environment);
  return job ? std::format("{} of {} over {}", job->rank, job->size,
                           job->usesMpi ? "MPI" : "TCP")
             : "none";
}

RendezvousAddress getAddress(const Environment &environment) {
  return getRendezvousAddress(environment,
                              findLaunchedJob(environment).value());
}

std::vector<int> getIndices(const std::vector<ProcessLocation> &locations) {
  std::vector<int> indices;
  for (int rank = 0; rank < std::ssize(locations); ++rank)
    indices.push_back(getHostTopology(locations, rank).indexOnHost);
  return indices;
}

} // namespace

TEST_CASE("the innermost of nested launchers defines the job") {
  CHECK(describeJob({}) == "none");
  CHECK(describeJob({{"SLURM_PROCID", "0"}}) == "none");
  CHECK(describeJob(createSlurmEnvironment(1, 2)) == "1 of 2 over TCP");
  // MPI starts one daemon per host with srun.
  CHECK(describeJob(createSlurmEnvironment(0, 1) |
                    createPmiEnvironment(3, 4)) == "3 of 4 over MPI");
  CHECK(describeJob(createSlurmEnvironment(1, 2) |
                    createPmiEnvironment(3, 4)) == "3 of 4 over MPI");
  CHECK(describeJob(createSlurmEnvironment(1, 2) |
                    createOpenMpiEnvironment(3, 4)) == "3 of 4 over MPI");
  // srun --mpi=pmi2.
  CHECK(describeJob(createSlurmEnvironment(3, 4) |
                    createPmiEnvironment(3, 4)) == "3 of 4 over TCP");
  for (const Environment &outer :
       {createOpenMpiEnvironment(0, 1), createOpenMpiEnvironment(0, 2),
        createSlurmEnvironment(1, 2), createSlurmEnvironment(5, 8)})
    CHECK(describeJob(outer | createTorchrunEnvironment(3, 4)) ==
          "3 of 4 over TCP");
  CHECK(describeJob(createOpenMpiEnvironment(0, 1) |
                    createScriptEnvironment(1, 2)) == "1 of 2 over TCP");
  CHECK(describeJob(createSlurmEnvironment(1, 2) |
                    createTorchrunEnvironment(0, 1)) == "none");
  CHECK(describeJob(createSlurmEnvironment(1, 2) |
                    createScriptEnvironment(0, 1)) == "1 of 2 over TCP");
}

TEST_CASE("a malformed launcher variable is named with its value") {
  CHECK_THROWS_WITH(describeJob({{"RANK", "x"}}), Contains("RANK is \"x\""));
  CHECK_THROWS_WITH(describeJob(createScriptEnvironment(2, 2)),
                    Contains("RANK is 2; expected less than WORLD_SIZE (2)"));
  for (const char *port : {"65535", "2147483647"})
    CHECK_THROWS_WITH(getAddress(createSlurmEnvironment(0, 2) |
                                 Environment{{"MASTER_PORT", port}}),
                      Contains("expected a port from 1 to 65535"));
  CHECK_THROWS_WITH(getAddress(createSlurmEnvironment(0, 2) |
                               Environment{{"MESHWRIGHT_PORT", "0"}}),
                    Contains("MESHWRIGHT_PORT is 0"));
}

TEST_CASE("the first host of a Slurm host list is expanded") {
  CHECK(getFirstSlurmHost("login") == "login");
  CHECK(getFirstSlurmHost("a-1,a-2") == "a-1");
  CHECK(getFirstSlurmHost("gpu[007-009,012],cpu1") == "gpu007");
  CHECK(getFirstSlurmHost("gpu[3,5-6]") == "gpu3");
  CHECK(getFirstSlurmHost("cpu1,gpu[3-4]") == "cpu1");
  CHECK(getFirstSlurmHost("rack[2-3]-n[01,04].ib") == "rack2-n01.ib");
  for (const char *list : {"", "gpu[1-2", "gpu[]"})
    CHECK_THROWS_WITH(getFirstSlurmHost(list), Contains("SLURM_STEP_NODELIST"));
}

TEST_CASE("rank 0's host under srun defaults to the step's first node") {
  Environment master{{"MASTER_ADDR", "head"}};
  Environment oneNode{{"SLURM_STEP_NUM_NODES", "1"}};
  CHECK(getAddress(createSlurmEnvironment(1, 2)).host == "gpu08");
  CHECK(getAddress(createSlurmEnvironment(1, 2) | createScriptEnvironment(1, 2))
            .host == "gpu08");
  CHECK(getAddress(createSlurmEnvironment(1, 2) | master).host == "head");
  CHECK(getAddress(createSlurmEnvironment(1, 2) | master | oneNode).host ==
        "127.0.0.1");
  // Each rank is a separate Slurm step.
  CHECK(getAddress(createSlurmEnvironment(0, 1) |
                   createScriptEnvironment(1, 2) | master | oneNode)
            .host == "head");
  CHECK_THROWS_WITH(getAddress(createScriptEnvironment(1, 2)),
                    Contains("set MASTER_ADDR"));
}

TEST_CASE("the job ID is equal within a job and differs between jobs") {
  auto getId = [](const Environment &changes, const Environment &base) {
    return getAddress(changes | base).jobId;
  };
  Environment slurm = createSlurmEnvironment(0, 2),
              torchrun = createTorchrunEnvironment(0, 2);
  CHECK(getId(createSlurmEnvironment(1, 2), {}) == getId({}, slurm));
  CHECK(getId({{"SLURM_JOB_ID", "8"}}, slurm) != getId({}, slurm));
  CHECK(getId({{"SLURM_STEP_ID", "1"}}, slurm) != getId({}, slurm));
  CHECK(getId({{"TORCHELASTIC_RUN_ID", "b"}}, torchrun) != getId({}, torchrun));
  CHECK(getId({{"MASTER_PORT", "29501"}}, torchrun) != getId({}, torchrun));

  // These differ among the hosts of one torchrun job.
  Environment restarted{{"TORCHELASTIC_RESTART_COUNT", "1"}};
  CHECK(getId(restarted | slurm | Environment{{"MASTER_ADDR", "10.0.0.1"}},
              torchrun) == getId({}, torchrun));
  Environment oneHost = torchrun | Environment{{"LOCAL_WORLD_SIZE", "2"}};
  CHECK(getId(restarted, oneHost) != getId({}, oneHost));
}

TEST_CASE(
    "only a job with an ID and no MESHWRIGHT_PORT has an alternate port") {
  RendezvousAddress address = getAddress(createSlurmEnvironment(0, 2));
  CHECK(address.port == 29501);
  CHECK(address.alternatePort.value() >= 20000);
  CHECK(address.alternatePort.value() < 29000);
  CHECK(getAddress(Environment{{"SLURM_JOB_ID", "8"}} |
                   createSlurmEnvironment(0, 2))
            .alternatePort != address.alternatePort);
  CHECK(getAddress(Environment{{"MASTER_PORT", "400"}} |
                   createTorchrunEnvironment(0, 2))
            .port == 401);

  address = getAddress(createSlurmEnvironment(0, 2) |
                       Environment{{"MESHWRIGHT_PORT", "9"}});
  CHECK(address.port == 9);
  CHECK(!address.alternatePort);
  CHECK(!getAddress(createScriptEnvironment(0, 2) |
                    Environment{{"MASTER_ADDR", "head"}})
             .alternatePort);
}

TEST_CASE("ranks share loopback only within one container of one machine") {
  using Locations = std::vector<ProcessLocation>;
  CHECK(getHostTopology(Locations{{1, 5, 0}, {1, 5, 1}}, 0).allOnOneHost);
  // Equal host names and namespace numbers on two machines.
  CHECK(!getHostTopology(Locations{{1, 5, 0}, {2, 5, 0}}, 0).allOnOneHost);
  CHECK(!getHostTopology(Locations{{1, 5, 0}, {1, 6, 0}}, 0).allOnOneHost);
}

TEST_CASE("ranks share cores across containers, but not across machines") {
  std::vector<ProcessLocation> locations{
      {1, 5, 0}, {1, 6, 0}, {1, 5, 9}, {2, 5, 0}};
  CHECK(getHostTopology(locations, 0).ranksSharingCores == 2);
  CHECK(getHostTopology(locations, 2).ranksSharingCores == 1);
  CHECK(getHostTopology(locations, 3).ranksSharingCores == 1);
}

TEST_CASE("the index on a host is LOCAL_RANK unless two ranks have the same") {
  CHECK(getIndices({{1, 5, 0}, {2, 5, 0}, {1, 5, 0}, {2, 5, 0}}) ==
        std::vector{0, 0, 1, 1});
  CHECK(getIndices({{1, 5, 0, 3}, {1, 5, 0, 1}, {2, 5, 0, 3}}) ==
        std::vector{3, 1, 3});
  CHECK(getIndices({{1, 5, 0, 0}, {1, 5, 0, 0}}) == std::vector{0, 1});
  // Consecutive indices select distinct GPUs in a container that has two.
  CHECK(getIndices({{1, 6, 0}, {1, 5, 0}, {1, 6, 0}, {1, 5, 0}}) ==
        std::vector{0, 2, 1, 3});
}
