// The rendezvous protocol:
//   1. Each rank connects to rank 0. Rank 0 sends its `Handshake` first, so a
//      rank never writes to another job or service that listens on the port.
//   2. The rank replies with its `Handshake`, including its listen endpoint.
//   3. Rank 0 sends the table of all endpoints to every rank.
//   4. Each rank connects to the other lower ranks, and sends its `Handshake`.

#include "runtime/ranks/Rendezvous.h"

#include "runtime/ranks/Rank.h"
#include "runtime/ranks/Sockets.h"
#include "runtime/ranks/Tcp.h"
#include "support/Checksum.h"
#include "support/Error.h"

#include <format>
#include <map>
#include <thread>

namespace meshwright::runtime {
namespace {

constexpr uint64_t kProtocolMagic = 0x4d57'5241'4e4b'0002;
constexpr Seconds kRetryInterval{0.02};
/// The timeout of one attempt to connect to rank 0 and receive its handshake.
constexpr Seconds kAttemptTimeout{2};
/// A client that sends no handshake within this timeout is disconnected.
constexpr Seconds kHandshakeTimeout{5};

struct Handshake {
  uint64_t magic = kProtocolMagic;
  uint64_t jobChecksum = 0;
  int32_t rank = 0, size = 0;
  tcp::Endpoint listenEndpoint;

  bool isSameJob(const Handshake &other) const {
    return magic == other.magic && jobChecksum == other.jobChecksum &&
           size == other.size;
  }
};

class Rendezvous {
public:
  Rendezvous(int rank, int size, const RendezvousAddress &address,
             Seconds timeout)
      : address(address), rankZeroAddress(tcp::resolveHost(address.host)),
        localHandshake{.jobChecksum = computeChecksum(address.jobId),
                       .rank = rank,
                       .size = size},
        deadline(computeDeadline(timeout)), sockets(size), endpoints(size) {}

  std::vector<FileDescriptor> runServer() {
    tcp::Endpoint primaryEndpoint{getListenAddress(), address.port};
    if (std::error_code error = addListener(primaryEndpoint))
      if (!address.alternatePort ||
          addListener({primaryEndpoint.address, *address.alternatePort}))
        throw RunError(std::format("cannot listen on port {} (set "
                                   "MESHWRIGHT_PORT to use another port): {}",
                                   address.port, error.message()));
    while (std::optional<int> peer = findMissingPeer()) {
      // Clients try the alternate port only while the primary one is in use.
      if (!listeners.contains(address.port))
        std::ignore = addListener(primaryEndpoint);
      acceptClients(*peer);
    }
    listeners.clear();
    for (int peer = 1; peer < localHandshake.size; ++peer)
      sendTo(peer, std::as_bytes(std::span(endpoints)));
    return std::move(sockets);
  }

  std::vector<FileDescriptor> runClient() {
    connectWithRetries(0, [&] { return connectToRankZero(); });
    uint32_t localAddress = tcp::getLocalEndpoint(sockets[0]).address;
    bool isOnRankZeroHost = tcp::Endpoint{localAddress}.isLoopback();
    if (std::error_code error =
            addListener({isOnRankZeroHost ? getListenAddress() : localAddress}))
      throw RunError("cannot listen for other ranks: " + error.message());
    localHandshake.listenEndpoint = {localAddress, listeners.begin()->first};
    sendTo(0, asBytes(localHandshake));
    receiveEndpoints();

    for (int peer = 1; peer < localHandshake.rank; ++peer) {
      tcp::Endpoint endpoint = endpoints[peer];
      // A loopback endpoint means that `peer` is on rank 0's host, which may
      // differ from this host.
      if (endpoint.isLoopback())
        endpoint.address = rankZeroAddress;
      connectWithRetries(peer,
                         [&] { return tcp::connectTo(endpoint, deadline); });
      sendTo(peer, asBytes(localHandshake));
    }
    while (std::optional<int> peer = findMissingPeer())
      acceptClients(*peer);
    return std::move(sockets);
  }

private:
  /// Returns the listen address for ranks on rank 0's host. The host name may
  /// resolve to a loopback address there, such as Debian's 127.0.1.1, and to a
  /// routable address on other hosts.
  uint32_t getListenAddress() const {
    bool isLoopbackOnly =
        address.host.starts_with("127.") || address.host == "localhost";
    return isLoopbackOnly ? rankZeroAddress : INADDR_ANY;
  }

  Clock::time_point getDeadline(Seconds timeout) const {
    return std::min(deadline, computeDeadline(timeout));
  }

  [[noreturn]] void throwPeerMissing(int peer) const {
    std::string message =
        std::format("rank {} received no response from rank {} in 'start-up'",
                    localHandshake.rank, peer);
    if (peer == 0 && !sockets[0] && foundOtherServer)
      message +=
          std::format("; port {} of {} belongs to another job or service (set "
                      "MESHWRIGHT_PORT to use another port)",
                      address.port, address.host);
    throw RunError(message);
  }

  /// Throws a `RunError` that names `peer` if the launcher has exited or
  /// `deadline` has passed.
  void checkDeadline(int peer) const {
    if (hasLauncherExited())
      throw RunError(std::format(
          "the launcher exited while rank {} waited for rank {} in 'start-up'",
          localHandshake.rank, peer));
    if (Clock::now() >= deadline)
      throwPeerMissing(peer);
  }

  std::error_code addListener(tcp::Endpoint endpoint) {
    auto listener = tcp::listenOn(endpoint);
    if (!listener)
      return listener.error();
    int port = tcp::getLocalEndpoint(*listener).port;
    listeners.emplace(port, std::move(*listener));
    return {};
  }

  /// Retries `tryConnect`, since `peer` may start later.
  void connectWithRetries(int peer, auto tryConnect) {
    while (!(sockets[peer] = tryConnect())) {
      checkDeadline(peer);
      std::this_thread::sleep_for(kRetryInterval);
    }
  }

  FileDescriptor connectToRankZero() {
    for (std::optional<int> port : {{address.port}, address.alternatePort}) {
      if (!port)
        break;
      Clock::time_point attemptDeadline = getDeadline(kAttemptTimeout);
      FileDescriptor socket =
          tcp::connectTo({rankZeroAddress, *port}, attemptDeadline);
      if (!socket)
        break;
      Handshake server;
      if (tcp::receiveAll(socket, asMutableBytes(server), attemptDeadline) &&
          server.isSameJob(localHandshake))
        return socket;
      foundOtherServer = true;
    }
    return FileDescriptor();
  }

  void sendTo(int peer, Bytes bytes) {
    if (!tcp::sendAll(sockets[peer], bytes, deadline))
      throwPeerMissing(peer);
  }

  void receiveEndpoints() {
    pollfd entry{sockets[0].get(), POLLIN, 0};
    while (!pollUntil({&entry, 1}, getDeadline(kRetryInterval)))
      checkDeadline(0);
    if (!tcp::receiveAll(
            sockets[0], std::as_writable_bytes(std::span(endpoints)), deadline))
      throwPeerMissing(0);
  }

  /// Returns the first higher rank that has not connected.
  std::optional<int> findMissingPeer() {
    while (nextPeer < localHandshake.size && sockets[nextPeer])
      ++nextPeer;
    return nextPeer < localHandshake.size ? std::optional(nextPeer)
                                          : std::nullopt;
  }

  void acceptClients(int missingPeer) {
    checkDeadline(missingPeer);
    std::vector<pollfd> entries;
    for (const auto &[port, listener] : listeners)
      entries.push_back({listener.get(), POLLIN, 0});
    if (!pollUntil(entries, getDeadline(kRetryInterval)))
      return;
    for (const auto &[port, listener] : listeners)
      if (FileDescriptor socket = tcp::acceptConnection(listener))
        registerClient(std::move(socket));
  }

  /// Disconnects a client that is not a missing rank of this job.
  void registerClient(FileDescriptor socket) {
    Clock::time_point handshakeDeadline = getDeadline(kHandshakeTimeout);
    if (localHandshake.rank == 0 &&
        !tcp::sendAll(socket, asBytes(localHandshake), handshakeDeadline))
      return;
    Handshake client;
    if (!tcp::receiveAll(socket, asMutableBytes(client), handshakeDeadline) ||
        !client.isSameJob(localHandshake) ||
        client.rank <= localHandshake.rank ||
        client.rank >= localHandshake.size || sockets[client.rank])
      return;
    endpoints[client.rank] = client.listenEndpoint;
    sockets[client.rank] = std::move(socket);
  }

  const RendezvousAddress &address;
  uint32_t rankZeroAddress;
  Handshake localHandshake;
  Clock::time_point deadline;
  /// Indexed by port.
  std::map<int, FileDescriptor> listeners;
  /// Indexed by rank.
  std::vector<FileDescriptor> sockets;
  std::vector<tcp::Endpoint> endpoints;
  int nextPeer = localHandshake.rank + 1;
  bool foundOtherServer = false;
};

} // namespace

std::vector<FileDescriptor> connectPeers(int rank, int size,
                                         const RendezvousAddress &address,
                                         Seconds timeout) {
  raiseFileDescriptorLimit();
  Rendezvous rendezvous(rank, size, address, timeout);
  return rank == 0 ? rendezvous.runServer() : rendezvous.runClient();
}

} // namespace meshwright::runtime
