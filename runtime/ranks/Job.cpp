#include "runtime/ranks/Job.h"

#include "program/Encoding.h"
#include "runtime/ranks/HostTopology.h"
#include "runtime/ranks/Launchers.h"
#include "runtime/ranks/Mpi.h"
#include "runtime/ranks/Sockets.h"
#include "support/Checksum.h"
#include "support/Format.h"
#include "support/Parallel.h"

#include <algorithm>
#include <cstdio>
#include <format>

namespace meshwright::runtime {
namespace {

std::unique_ptr<Transport> createMpiTransport(const LaunchedJob &job,
                                              Seconds timeout) {
  SharedLibrary module = SharedLibrary::loadModule(
      "mpi", "cannot load the MPI transport, which needs "
             "MPI both to build and to run");
  std::unique_ptr<Transport> transport(
      module.findSymbol<decltype(meshwrightCreateMpiTransport)>(
          "meshwrightCreateMpiTransport")(timeout.count(), FailureFlag()));
  // Under the launcher of another MPI implementation, each process initializes
  // as a separate job of size 1.
  if (transport->size() != job.size)
    throwInputError(kNoLocation,
                    "{} is {}, but MPI_COMM_WORLD has size {}; use the mpirun "
                    "of the MPI that Meshwright was built with",
                    job.sizeVariable, job.size, transport->size());
  return transport;
}

std::unique_ptr<Transport> createTransport(const Environment &environment,
                                           const LaunchedJob &job,
                                           Seconds timeout) {
  if (job.usesMpi)
    return createMpiTransport(job, timeout);
  return std::make_unique<SocketTransport>(
      job.rank,
      connectPeers(job.rank, job.size, getRendezvousAddress(environment, job),
                   timeout),
      timeout);
}

/// Collective. Checks that all ranks hold `program`, and divides each machine's
/// cores among its ranks.
Rank createRank(Transport &transport, const program::Program &program,
                const ProcessLocation &location) {
  std::vector<uint64_t> checksums = transport.allGather(
      computeChecksum(program::encodeProgram(program)), "start-up");
  for (int peer = 1; peer < transport.size(); ++peer)
    if (checksums[peer] != checksums[0])
      throwInputError(kNoLocation,
                      "rank {} loaded a different program than rank 0; pass "
                      "every rank the same model, strategy and options",
                      peer);

  HostTopology topology = getHostTopology(
      transport.allGather(location, "start-up"), transport.getRank());
  // OMP_NUM_THREADS is per process, so it is not divided again.
  int divisor = getRequestedThreadCount() ? 1 : topology.ranksSharingCores;
  return {.transport = transport,
          .threadCount = std::max(1, getAvailableCoreCount() / divisor),
          .indexOnHost = topology.indexOnHost,
          .allOnOneHost = topology.allOnOneHost,
          .returnsResult = true};
}

} // namespace

std::optional<JoinedRank> joinJob(const program::Program &program,
                                  Seconds timeout) {
  Environment environment = readEnvironment();
  std::optional<LaunchedJob> job = findLaunchedJob(environment);
  if (!job)
    return std::nullopt;
  if (job->size != program.rankCount)
    throwInputError(kNoLocation,
                    "the launcher started {} processes, but the program needs "
                    "{} (the count is from {})",
                    job->size, program.rankCount, job->sizeVariable);
  ProcessLocation location = getProcessLocation(getLocalRank(environment));
  std::unique_ptr<Transport> transport =
      createTransport(environment, *job, timeout);
  Rank rank = createRank(*transport, program, location);
  return JoinedRank{std::move(transport), rank};
}

std::vector<std::string> allGatherInJob(std::string_view message,
                                        Seconds timeout) {
  Environment environment = readEnvironment();
  std::optional<LaunchedJob> job = findLaunchedJob(environment);
  if (!job)
    return {std::string(message)};
  std::unique_ptr<Transport> transport =
      createTransport(environment, *job, timeout);
  std::vector<std::string> messages =
      transport->allGatherMessages(message, "exchanging the examples");
  transport->barrier("exchanging the examples");
  return messages;
}

void runOnRanks(const program::Program &program, Seconds timeout,
                const RankFunction &function) {
  std::optional<JoinedRank> joined = joinJob(program, timeout);
  if (!joined)
    return program.device == program::Device::Cpu
               ? runOnThreads(program.rankCount, timeout, function)
               : runOnProcesses(program.rankCount, timeout, function);
  function(joined->rank);
  joined->transport->barrier("finishing");
}

bool isLeadProcess() {
  std::optional<LaunchedJob> job = findLaunchedJob(readEnvironment());
  return !job || job->rank == 0;
}

void exitImmediately(std::string_view error) {
  std::fputs(std::format("meshwright: error: {}\n", error).c_str(), stderr);
  std::fflush(nullptr);
  std::_Exit(1);
}

} // namespace meshwright::runtime
