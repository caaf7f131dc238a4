// Connects every pair of a job's ranks over TCP.

#ifndef MESHWRIGHT_RUNTIME_RANKS_RENDEZVOUS_H
#define MESHWRIGHT_RUNTIME_RANKS_RENDEZVOUS_H

#include "support/Clock.h"
#include "support/Posix.h"

#include <optional>
#include <vector>

namespace meshwright::runtime {

/// The address on which rank 0 listens, and the job that it accepts.
struct RendezvousAddress {
  std::string host;
  int port;
  /// Used only while another process listens on `port`.
  std::optional<int> alternatePort;
  /// Two ranks connect only if their job IDs are equal.
  std::string jobId;
};

/// Returns a socket for each rank but `rank`, whose entry is empty. If
/// `address.host` is "localhost" or a numeric loopback address, ranks listen
/// only on the loopback interface.
std::vector<FileDescriptor> connectPeers(int rank, int size,
                                         const RendezvousAddress &address,
                                         Seconds timeout);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_RANKS_RENDEZVOUS_H
