// Non-blocking IPv4 TCP sockets, with deadlines.

#ifndef MESHWRIGHT_RUNTIME_RANKS_TCP_H
#define MESHWRIGHT_RUNTIME_RANKS_TCP_H

#include "support/Clock.h"
#include "support/Posix.h"

#include <expected>
#include <netinet/in.h>
#include <system_error>

namespace meshwright::runtime::tcp {

/// An IPv4 address and a port, in host byte order.
struct Endpoint {
  uint32_t address = INADDR_ANY;
  int32_t port = 0;

  bool isLoopback() const { return address >> 24 == IN_LOOPBACKNET; }
  bool operator==(const Endpoint &) const = default;
};

/// Returns the address of `host`, or throws an `InputError`.
uint32_t resolveHost(const std::string &host);

Endpoint getLocalEndpoint(const FileDescriptor &socket);

/// Returns a socket that listens on `endpoint`. Port 0 selects a free port.
std::expected<FileDescriptor, std::error_code> listenOn(Endpoint endpoint);

/// Returns an empty descriptor if no connection is pending.
FileDescriptor acceptConnection(const FileDescriptor &listener);

/// Tries once to connect to `endpoint`. Returns an empty descriptor on failure.
FileDescriptor connectTo(Endpoint endpoint, Clock::time_point deadline);

/// Both return false if the peer disconnects or `deadline` passes first.
bool sendAll(const FileDescriptor &socket, Bytes bytes,
             Clock::time_point deadline);
bool receiveAll(const FileDescriptor &socket, MutableBytes bytes,
                Clock::time_point deadline);

} // namespace meshwright::runtime::tcp

#endif // MESHWRIGHT_RUNTIME_RANKS_TCP_H
