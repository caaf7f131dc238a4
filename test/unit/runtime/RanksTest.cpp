// Tests transports, launchers and rank failures.

#include "runtime/ranks/Job.h"
#include "runtime/ranks/Launchers.h"
#include "runtime/ranks/Sockets.h"
#include "support/Parallel.h"
#include "test/unit/runtime/Conformance.h"

#include <arpa/inet.h>
#include <catch2/catch.hpp>
#include <csignal>
#include <sys/wait.h>
#include <thread>

using namespace meshwright;
using namespace meshwright::test;
using Catch::Contains;

namespace {

int findFreePort() {
  FileDescriptor probe(socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in address{.sin_family = AF_INET,
                      .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto *genericAddress = reinterpret_cast<sockaddr *>(&address);
  socklen_t length = sizeof address;
  REQUIRE(bind(probe.get(), genericAddress, length) == 0);
  getsockname(probe.get(), genericAddress, &length);
  return ntohs(address.sin_port);
}

/// Starts processes with the variables that torchrun or srun would give them.
void runUnderFakeLauncher(int rankCount, bool emulatesSlurm,
                          const std::function<void(int)> &runProcess) {
  int port = findFreePort();
  runOnProcesses(rankCount, kTimeout, [&](const Rank &rank) {
    auto setVariable = [](const char *name, int value) {
      setenv(name, std::to_string(value).c_str(), 1);
    };
    setVariable(emulatesSlurm ? "SLURM_PROCID" : "RANK", rank.getIndex());
    setVariable(emulatesSlurm ? "SLURM_STEP_NUM_TASKS" : "WORLD_SIZE",
                rankCount);
    setVariable(emulatesSlurm ? "SLURM_STEP_NUM_NODES" : "LOCAL_WORLD_SIZE",
                emulatesSlurm ? 1 : rankCount);
    setVariable("MASTER_PORT", port - 1);
    runProcess(rank.getIndex());
  });
}

bool hasChildren() { return waitpid(-1, nullptr, WNOHANG) != -1; }

} // namespace

TEST_CASE("collectives and exchanges work among forked processes") {
  RankTest test = createCommunicationTest(Device::Cpu, 4);
  CHECK_NOTHROW(runOnProcesses(4, kTimeout, test.getRankFunction()));
}

TEST_CASE("collectives and exchanges work under torchrun and srun") {
  RankTest test = createCommunicationTest(Device::Cpu, 3);
  CHECK_NOTHROW(
      runUnderFakeLauncher(3, GENERATE(false, true), [&](int) { test.run(); }));
}

TEST_CASE("collectives and exchanges work under mpirun", "[.][mpi]") {
  REQUIRE(std::getenv("OMPI_COMM_WORLD_SIZE"));
  CHECK_NOTHROW(createCommunicationTest(Device::Cpu, 3).run());
}

TEST_CASE("transports under mpirun coexist with separate messages",
          "[.][mpi]") {
  Program program = ProgramBuilder(Device::Cpu, 3).buildProgram();
  JoinedRank first = joinJob(program, kTimeout).value(),
             second = joinJob(program, kTimeout).value();
  // MPI buffers messages this small, so the sends do not wait.
  if (first.rank.getIndex() == 0) {
    first.transport->send(1, asBytes(1), "first");
    second.transport->send(1, asBytes(2), "second");
  } else if (first.rank.getIndex() == 1) {
    int value = 0;
    second.transport->receive(0, asMutableBytes(value), "second");
    CHECK(value == 2);
    first.transport->receive(0, asMutableBytes(value), "first");
    CHECK(value == 1);
  }
  first.transport->barrier("finishing");
}

// test_launchers.py runs this test, and checks that mpirun exits.
TEST_CASE("a rank exits after it caught a timeout under mpirun",
          "[.][mpi-stall]") {
  JoinedRank joined =
      joinJob(ProgramBuilder(Device::Cpu, 2).buildProgram(), Seconds(3))
          .value();
  if (joined.rank.getIndex() == 1)
    pause();
  CHECK_THROWS_WITH(joined.transport->barrier("a sum"),
                    Contains("waited 3 s for rank 1"));
}

TEST_CASE(
    "a launcher's ranks must match the program's rank count and checksum") {
  auto runSeeded = [](int index) {
    Program program = ProgramBuilder(Device::Cpu, 2).buildProgram();
    program.seed = index;
    runOnRanks(program, kTimeout, [](const Rank &) {});
  };
  CHECK_THROWS_WITH(runUnderFakeLauncher(2, false, runSeeded),
                    Contains("rank 1 loaded a different program"));
  CHECK_THROWS_WITH(runUnderFakeLauncher(3, false, runSeeded),
                    Contains("started 3 processes, but the program needs 2"));
}

TEST_CASE("a process joins its TCP job a second time") {
  RankTest test = createCommunicationTest(Device::Cpu, 3);
  CHECK_NOTHROW(runUnderFakeLauncher(3, false, [&](int) {
    test.run();
    test.run();
  }));
}

TEST_CASE("a transport failure stays recorded after its exception is caught") {
  bool peerExits = GENERATE(false, true);
  std::array<int, 2> socketPair{};
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, socketPair.data()) == 0);
  std::vector<FileDescriptor> sockets(2);
  sockets[1] = FileDescriptor(socketPair[0]);
  FileDescriptor peer(socketPair[1]);
  SocketTransport transport(0, std::move(sockets), Seconds(0.05));
  Rank rank{transport};
  transport.send(1, asBytes(1), "a send");
  CHECK(!rank.failure.isSet());

  if (peerExits)
    peer = FileDescriptor();
  CHECK_THROWS_AS(transport.barrier("a sum"), RunError);
  CHECK(rank.failure.isSet());
  CHECK(!Rank{transport}.failure.isSet());
}

TEST_CASE("OMP_NUM_THREADS sets the thread count of a process") {
  // Each case changes the environment of a child process.
  auto getThreadCounts = [](const Environment &variables, int rankCount) {
    ProcessShared<std::array<int, 2>> counts;
    runUnderFakeLauncher(rankCount, false, [&](int) {
      unsetenv("OMP_NUM_THREADS");
      int defaultCount = getAvailableCoreCount();
      for (const auto &[name, value] : variables)
        setenv(name.c_str(), value.c_str(), 1);
      runOnRanks(ProgramBuilder(Device::Cpu, rankCount).buildProgram(),
                 kTimeout, [&](const Rank &rank) {
                   if (rank.getIndex() == 0)
                     *counts = {defaultCount, rank.threadCount};
                 });
    });
    return *counts;
  };
  auto [cores, threads] = getThreadCounts({}, 1);
  CHECK(threads == cores);
  CHECK(getThreadCounts({{"OMP_NUM_THREADS", "1"}}, 1)[1] == 1);
  CHECK(getThreadCounts({{"OMP_NUM_THREADS", "1,4"}}, 1)[1] == 1);
  CHECK(getThreadCounts({{"OMP_NUM_THREADS", "9999"}}, 1)[1] == cores);
  CHECK(getThreadCounts({}, 2)[1] == std::max(1, cores / 2));
  CHECK(getThreadCounts({{"OMP_NUM_THREADS", "2"}}, 2)[1] ==
        std::min(2, cores));
  for (const char *value : {"0", "many", "2x"})
    CHECK_THROWS_WITH(getThreadCounts({{"OMP_NUM_THREADS", value}}, 1),
                      Contains("expected a positive integer"));
}

TEST_CASE("torchrun's default of OMP_NUM_THREADS=1 counts as unset") {
  auto getRequest = [](const char *value, int rankCount) {
    ProcessShared<std::optional<int>> request;
    runUnderFakeLauncher(rankCount, false, [&](int index) {
      setenv("TORCHELASTIC_RUN_ID", "none", 1);
      setenv("OMP_NUM_THREADS", value, 1);
      if (index == 0)
        *request = getRequestedThreadCount();
    });
    return *request;
  };
  CHECK(!getRequest("1", 2));
  CHECK(getRequest("3", 2) == 3);
  CHECK(getRequest("1", 1) == 1);
}

TEST_CASE("the first error terminates all ranks") {
  auto *startRanks = GENERATE(&runOnThreads, &runOnProcesses);
  SECTION("a rank throws") {
    CHECK_THROWS_MATCHES(startRanks(4, kTimeout,
                                    [](const Rank &rank) {
                                      if (rank.getIndex() == 2)
                                        throw InputError("bad data");
                                      rank.transport.barrier("a sum");
                                    }),
                         InputError, Catch::Message("bad data"));
  }
  SECTION("a rank times out") {
    CHECK_THROWS_WITH(startRanks(2, Seconds(0.4),
                                 [](const Rank &rank) {
                                   if (rank.getIndex() == 1)
                                     std::this_thread::sleep_for(Seconds(0.6));
                                   rank.transport.barrier("a sum");
                                 }),
                      Contains("rank 0 waited 0.4 s for rank 1 in 'a sum'"));
  }
  CHECK(!hasChildren());
}

TEST_CASE("the error names a killed rank, and no child process remains") {
  auto runRank = [](const Rank &rank) {
    if (rank.getIndex() == 2)
      raise(SIGKILL);
    if (rank.getIndex() == 1)
      pause();
    rank.transport.barrier("a sum");
  };
  CHECK_THROWS_WITH(runOnProcesses(3, kTimeout, runRank),
                    Contains("rank 2 died of signal 9") && Contains("'a sum'"));
  CHECK(!hasChildren());
}

TEST_CASE("the thread transport reports send deadlocks and size mismatches") {
  auto sendFirst = [](const Rank &rank) {
    rank.transport.send(1 - rank.getIndex(), asBytes(1), "a send");
  };
  CHECK_THROWS_WITH(runOnThreads(2, Seconds(0.2), sendFirst),
                    Contains("waits for rank") && Contains("'a send'"));
  auto broadcastMismatchedSizes = [](const Rank &rank) {
    std::array<std::byte, 8> bytes{};
    rank.transport.broadcast(std::span(bytes).first(4 + rank.getIndex()),
                             "a message");
  };
  CHECK_THROWS_WITH(
      runOnThreads(2, kTimeout, broadcastMismatchedSizes),
      "rank 0 sent 4 bytes where rank 1 expected 5 in 'a message'");
}
