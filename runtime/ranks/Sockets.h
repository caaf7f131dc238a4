// Implements `Transport` with one stream socket for each pair of ranks.

#ifndef MESHWRIGHT_RUNTIME_RANKS_SOCKETS_H
#define MESHWRIGHT_RUNTIME_RANKS_SOCKETS_H

#include "runtime/ranks/FailureFlag.h"
#include "runtime/ranks/Transport.h"

#include <poll.h>

namespace meshwright::runtime {

class SocketTransport final : public Transport {
public:
  /// `sockets` is indexed by peer rank; `sockets[rank]` is unused.
  SocketTransport(int rank, std::vector<FileDescriptor> sockets,
                  Seconds timeout);

  void exchange(std::span<const Send> sends, std::span<const Receive> receives,
                std::string_view operation) override;
  std::optional<int> findDisconnectedPeer() override;

private:
  FailureFlag failure;
  std::vector<FileDescriptor> sockets;
  std::vector<Send> pendingSends;
  std::vector<Receive> pendingReceives;
  std::vector<pollfd> pollEntries;
};

/// Waits until one of `sockets` is ready. Returns false if `deadline` passes
/// first.
bool pollUntil(std::span<pollfd> sockets, Clock::time_point deadline);

/// Raises the soft `RLIMIT_NOFILE` to the hard limit.
void raiseFileDescriptorLimit();

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_RANKS_SOCKETS_H
