#include "runtime/ranks/Sockets.h"

#include "support/Error.h"

#include <algorithm>
#include <sys/resource.h>
#include <sys/socket.h>

namespace meshwright::runtime {

bool pollUntil(std::span<pollfd> sockets, Clock::time_point deadline) {
  while (true) {
    auto remaining =
        std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    if (remaining.count() <= 0)
      return false;
    int readyCount =
        poll(sockets.data(), sockets.size(),
             static_cast<int>(std::min<int64_t>(remaining.count(), INT32_MAX)));
    if (readyCount > 0)
      return true;
    if (readyCount < 0 && errno != EINTR)
      throwErrnoError("cannot poll the sockets of the other ranks");
  }
}

void raiseFileDescriptorLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

SocketTransport::SocketTransport(int rank, std::vector<FileDescriptor> sockets,
                                 Seconds timeout)
    : Transport(rank, static_cast<int>(sockets.size()), timeout),
      sockets(std::move(sockets)) {}

void SocketTransport::exchange(std::span<const Send> sends,
                               std::span<const Receive> receives,
                               std::string_view operation) {
  // Transfers as many bytes as each socket allows without blocking, and adds
  // the sockets of unfinished messages to `pollEntries`.
  auto transferAvailable = [&](auto &messages, short event, auto transfer) {
    for (auto &[peer, bytes] : messages) {
      if (bytes.empty())
        continue;
      int socket = sockets[peer].get();
      ssize_t byteCount = transfer(socket, bytes.data(), bytes.size(),
                                   MSG_DONTWAIT | MSG_NOSIGNAL);
      if (byteCount == 0 ||
          (byteCount < 0 && errno != EAGAIN && errno != EINTR)) {
        failure.set();
        throwPeerDisconnected(peer, operation);
      }
      bytes = bytes.subspan(std::max<ssize_t>(byteCount, 0));
      if (!bytes.empty())
        pollEntries.push_back({socket, event, 0});
    }
    std::erase_if(messages,
                  [](auto &message) { return message.bytes.empty(); });
  };

  pendingSends.assign(sends.begin(), sends.end());
  pendingReceives.assign(receives.begin(), receives.end());
  do {
    pollEntries.clear();
    transferAvailable(pendingSends, POLLOUT, ::send);
    transferAvailable(pendingReceives, POLLIN, ::recv);
    if (pollEntries.empty())
      return;
  } while (pollUntil(pollEntries, computeDeadline(getTimeout())));
  failure.set();
  throw RunError(formatTimeoutError(
      pendingReceives.empty() ? pendingSends[0].peer : pendingReceives[0].peer,
      operation));
}

std::optional<int> SocketTransport::findDisconnectedPeer() {
  pollEntries.clear();
  for (const FileDescriptor &socket : sockets)
    pollEntries.push_back({socket.get(), POLLRDHUP, 0});
  poll(pollEntries.data(), pollEntries.size(), 0);
  for (int peer = 0; peer < size(); ++peer)
    if (pollEntries[peer].revents != 0)
      return peer;
  return std::nullopt;
}

} // namespace meshwright::runtime
