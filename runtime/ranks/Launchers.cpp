#include "runtime/ranks/Launchers.h"

#include "support/Checksum.h"
#include "support/Format.h"

#include <charconv>
#include <format>
#include <unistd.h>

namespace meshwright::runtime {
namespace {

constexpr const char *kTorchrunIdVariable = "TORCHELASTIC_RUN_ID";

std::optional<std::string> getString(const Environment &environment,
                                     const char *variable) {
  auto entry = environment.find(variable);
  if (entry == environment.end())
    return std::nullopt;
  return entry->second;
}

std::optional<int> getInteger(const Environment &environment,
                              const char *variable) {
  std::optional<std::string> value = getString(environment, variable);
  if (!value)
    return std::nullopt;
  const char *end = value->data() + value->size();
  int number = 0;
  auto [parsedEnd, error] = std::from_chars(value->data(), end, number);
  if (error != std::errc() || parsedEnd != end || number < 0)
    throwInputError(kNoLocation,
                    "{} is \"{}\"; expected a non-negative integer", variable,
                    *value);
  return number;
}

std::optional<LaunchedJob> readJob(const Environment &environment,
                                   const char *rankVariable,
                                   const char *sizeVariable, bool usesMpi) {
  std::optional<int> rank = getInteger(environment, rankVariable);
  std::optional<int> size = getInteger(environment, sizeVariable);
  if (!rank || !size)
    return std::nullopt;
  if (*rank >= *size)
    throwInputError(kNoLocation, "{} is {}; expected less than {} ({})",
                    rankVariable, *rank, sizeVariable, *size);
  return LaunchedJob{*rank, *size, sizeVariable, usesMpi};
}

/// A batch script has `SLURM_PROCID` too, but only srun sets a step's size.
std::optional<LaunchedJob> readSlurmStep(const Environment &environment) {
  return readJob(environment, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS",
                 /*usesMpi=*/false);
}

/// Returns whether srun started the ranks, directly or through a script that
/// sets `RANK`.
bool isSlurmStep(const Environment &environment, const LaunchedJob &job) {
  std::optional<LaunchedJob> step = readSlurmStep(environment);
  return step && step->size == job.size &&
         !environment.contains(kTorchrunIdVariable);
}

bool isSingleHost(const Environment &environment, const LaunchedJob &job) {
  if (std::optional<int> size = getInteger(environment, "LOCAL_WORLD_SIZE"))
    return size == job.size;
  // A job may consist of several one-node steps.
  return getInteger(environment, "SLURM_STEP_NUM_NODES") == 1 &&
         (isSlurmStep(environment, job) ||
          !environment.contains("MASTER_ADDR"));
}

std::string getRankZeroHost(const Environment &environment,
                            const LaunchedJob &job) {
  if (isSingleHost(environment, job))
    return "127.0.0.1";
  if (std::optional<std::string> host = getString(environment, "MASTER_ADDR"))
    return *host;
  std::optional<std::string> hostList =
      getString(environment, "SLURM_STEP_NODELIST");
  if (!hostList || !isSlurmStep(environment, job))
    throwInputError(kNoLocation, "the address of rank 0 is unknown; set "
                                 "MASTER_ADDR to the host of rank 0");
  return getFirstSlurmHost(*hostList);
}

/// Returns an ID that is equal on all ranks of `job`, or an empty string if the
/// launcher assigns none.
std::string getJobId(const Environment &environment, const LaunchedJob &job) {
  auto getOrEmpty = [&](const char *variable) {
    return getString(environment, variable).value_or("");
  };
  if (isSlurmStep(environment, job) && environment.contains("SLURM_JOB_ID"))
    return std::format("slurm {}.{}", getOrEmpty("SLURM_JOB_ID"),
                       getOrEmpty("SLURM_STEP_ID"));
  if (!environment.contains(kTorchrunIdVariable))
    return "";
  // A static rendezvous has the run ID "none", but its store's port is unique
  // on rank 0's host. Each host's agent counts only the restarts that its own
  // workers caused, so the counts of several hosts can differ.
  return std::format("torchrun {} port {} restart {}",
                     getOrEmpty(kTorchrunIdVariable), getOrEmpty("MASTER_PORT"),
                     isSingleHost(environment, job)
                         ? getOrEmpty("TORCHELASTIC_RESTART_COUNT")
                         : "");
}

/// Derives a port from `jobId`, below Linux's ephemeral range and torchrun's
/// default of 29500.
int getAlternatePort(std::string_view jobId) {
  constexpr int kFirstPort = 20000, kPortCount = 9000;
  return kFirstPort + static_cast<int>(computeChecksum(jobId) % kPortCount);
}

} // namespace

Environment readEnvironment() {
  Environment environment;
  for (char **entry = environ; entry && *entry; ++entry) {
    std::string_view assignment = *entry;
    if (size_t separator = assignment.find('='); separator != assignment.npos)
      environment.emplace(assignment.substr(0, separator),
                          assignment.substr(separator + 1));
  }
  return environment;
}

// A process inherits the variables of every launcher above it. The result does
// not depend on the program, so that `isLeadProcess` agrees with `joinJob`.
std::optional<LaunchedJob> findLaunchedJob(const Environment &environment) {
  auto openMpiJob = readJob(environment, "OMPI_COMM_WORLD_RANK",
                            "OMPI_COMM_WORLD_SIZE", /*usesMpi=*/true);
  auto torchJob = readJob(environment, "RANK", "WORLD_SIZE", /*usesMpi=*/false);
  auto pmiJob = readJob(environment, "PMI_RANK", "PMI_SIZE", /*usesMpi=*/true);
  auto slurmJob = readSlurmStep(environment);

  // torchrun's workers are never launchers themselves. Without torchrun's run
  // ID, WORLD_SIZE=1 is only the default of a container or a script.
  bool isTorchrun = environment.contains(kTorchrunIdVariable);
  if (torchJob && torchJob->size > 1 && isTorchrun)
    return torchJob;
  if (torchJob && torchJob->size == 1 && !isTorchrun)
    torchJob.reset();
  // srun can set PMI's variables for its own tasks, which need no MPI.
  if (pmiJob && slurmJob && pmiJob->size == slurmJob->size)
    pmiJob.reset();

  // An outer launcher starts one inner launcher per host, so the largest job is
  // the innermost. srun is always outermost: MPI starts its daemons with it.
  std::optional<LaunchedJob> innermost;
  for (const std::optional<LaunchedJob> &job : {openMpiJob, torchJob, pmiJob})
    if (job && (!innermost || job->size > innermost->size))
      innermost = job;
  if (!innermost)
    innermost = slurmJob;
  return innermost && innermost->size > 1 ? innermost : std::nullopt;
}

RendezvousAddress getRendezvousAddress(const Environment &environment,
                                       const LaunchedJob &job) {
  RendezvousAddress address{.host = getRankZeroHost(environment, job),
                            .jobId = getJobId(environment, job)};
  std::optional<int> requestedPort = getInteger(environment, "MESHWRIGHT_PORT");
  // torchrun's own store listens on MASTER_PORT.
  int64_t port =
      requestedPort
          ? *requestedPort
          : int64_t{getInteger(environment, "MASTER_PORT").value_or(29500)} + 1;
  if (port < 1 || port > UINT16_MAX)
    throwInputError(kNoLocation, "{} is {}; expected a port from 1 to 65535",
                    requestedPort ? "MESHWRIGHT_PORT" : "MASTER_PORT + 1",
                    port);
  address.port = static_cast<int>(port);
  if (!requestedPort && !address.jobId.empty())
    address.alternatePort = getAlternatePort(address.jobId);
  return address;
}

std::optional<int> getLocalRank(const Environment &environment) {
  // PyTorch scripts use -1 for "not distributed".
  if (getString(environment, "LOCAL_RANK") == "-1")
    return std::nullopt;
  return getInteger(environment, "LOCAL_RANK");
}

std::string getFirstSlurmHost(std::string_view hostList) {
  std::string host;
  std::string_view remaining = hostList;
  while (!remaining.empty() && remaining.front() != ',') {
    size_t length = 1;
    if (remaining.front() == '[') {
      size_t digitsEnd = remaining.find_first_not_of("0123456789", 1);
      size_t closing = remaining.find(']');
      if (closing == remaining.npos || digitsEnd == 1) {
        host.clear();
        break;
      }
      host += remaining.substr(1, digitsEnd - 1);
      length = closing + 1;
    } else {
      host += remaining.front();
    }
    remaining.remove_prefix(length);
  }
  if (host.empty())
    throwInputError(kNoLocation,
                    "SLURM_STEP_NODELIST is \"{}\"; expected a host list such "
                    "as \"gpu[07-09]\", or set MASTER_ADDR",
                    hostList);
  return host;
}

} // namespace meshwright::runtime
