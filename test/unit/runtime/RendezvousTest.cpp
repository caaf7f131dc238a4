// Tests the TCP rendezvous, including when other jobs and services use its
// port.

#include "runtime/ranks/Rendezvous.h"
#include "runtime/ranks/Sockets.h"
#include "runtime/ranks/Tcp.h"

#include <catch2/catch.hpp>
#include <future>
#include <thread>

using namespace meshwright;
using namespace meshwright::runtime;
using Catch::Contains;

namespace {

constexpr Seconds kRendezvousTimeout{60};

struct Listener {
  FileDescriptor socket = tcp::listenOn({INADDR_LOOPBACK}).value();
  int port = tcp::getLocalEndpoint(socket).port;
};

/// Starts `rank` of a two-rank job. The future holds the `value` that rank 0
/// sent.
std::future<int> startRank(int rank, const RendezvousAddress &address,
                           int value, Seconds timeout = kRendezvousTimeout) {
  return std::async(std::launch::async, [=] {
    SocketTransport transport(rank, connectPeers(rank, 2, address, timeout),
                              timeout);
    return transport.allGather(value, "test").front();
  });
}

void waitForListener(int port) {
  Clock::time_point deadline = computeDeadline(kRendezvousTimeout);
  while (!tcp::connectTo({INADDR_LOOPBACK, port}, deadline) &&
         Clock::now() < deadline)
    std::this_thread::sleep_for(Seconds(0.01));
}

} // namespace

TEST_CASE("the timeout error names a rank that never starts") {
  int port = Listener().port;
  CHECK_THROWS_WITH(connectPeers(0, 2, {"127.0.0.1", port}, Seconds(0.05)),
                    "rank 0 received no response from rank 1 in 'start-up'");
}

TEST_CASE("a rank does not join another job on its port") {
  int port = Listener().port;
  RendezvousAddress first{"127.0.0.1", port, {}, "job 1"},
      second{"127.0.0.1", port, {}, "job 2"};
  std::future<int> server = startRank(0, first, 1);
  waitForListener(port);
  CHECK_THROWS_WITH(startRank(1, second, 0, Seconds(0.3)).get(),
                    Contains("belongs to another job"));
  CHECK_THROWS_WITH(startRank(0, second, 2).get(),
                    Contains("Address already in use"));
  CHECK(startRank(1, first, 0).get() == 1);
  CHECK(server.get() == 1);
}

TEST_CASE("two jobs with one port both start") {
  // Both listeners exist until the statement ends, so their ports differ.
  auto [port, alternatePort] = std::pair(Listener().port, Listener().port);
  RendezvousAddress first{"127.0.0.1", port, {}, "job 1"},
      second{"127.0.0.1", port, alternatePort, "job 2"};
  std::future<int> firstServer = startRank(0, first, 1);
  waitForListener(port);
  std::future<int> secondServer = startRank(0, second, 2);
  waitForListener(alternatePort);
  SECTION("while the first holds the port") {
    CHECK(startRank(1, second, 0).get() == 2);
    CHECK(startRank(1, first, 0).get() == 1);
  }
  SECTION("after the first has released the port") {
    CHECK(startRank(1, first, 0).get() == 1);
    CHECK(startRank(1, second, 0).get() == 2);
  }
  CHECK(firstServer.get() == 1);
  CHECK(secondServer.get() == 2);
}

TEST_CASE(
    "a job starts if a service uses its port, and sends the service nothing") {
  Listener service;
  RendezvousAddress address{"127.0.0.1", service.port, Listener().port, "job"};
  std::future<int> server = startRank(0, address, 7);
  CHECK(startRank(1, address, 0).get() == 7);
  CHECK(server.get() == 7);
  FileDescriptor client = tcp::acceptConnection(service.socket);
  REQUIRE(client);
  char byte = 0;
  CHECK(!tcp::receiveAll(client, asMutableBytes(byte),
                         computeDeadline(kRendezvousTimeout)));
}
