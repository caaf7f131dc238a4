#include "runtime/ranks/Tcp.h"

#include "runtime/ranks/Sockets.h"
#include "support/Format.h"

#include <format>
#include <memory>
#include <netdb.h>
#include <netinet/tcp.h>

namespace meshwright::runtime::tcp {
namespace {

sockaddr_in toSocketAddress(Endpoint endpoint) {
  return {.sin_family = AF_INET,
          .sin_port = htons(endpoint.port),
          .sin_addr = {htonl(endpoint.address)}};
}

/// Returns the endpoint from `query`, which is `getsockname` or `getpeername`.
std::optional<Endpoint> queryEndpoint(const FileDescriptor &socket,
                                      auto query) {
  sockaddr_in address{};
  socklen_t length = sizeof address;
  if (query(socket.get(), reinterpret_cast<sockaddr *>(&address), &length) != 0)
    return std::nullopt;
  return Endpoint{ntohl(address.sin_addr.s_addr), ntohs(address.sin_port)};
}

/// Accepted sockets inherit these options from their listener.
FileDescriptor openSocket() {
  FileDescriptor descriptor(
      socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!descriptor)
    throwErrnoError("cannot open a socket");
  int enabled = 1;
  setsockopt(descriptor.get(), IPPROTO_TCP, TCP_NODELAY, &enabled,
             sizeof enabled);
  setsockopt(descriptor.get(), SOL_SOCKET, SO_REUSEADDR, &enabled,
             sizeof enabled);
  return descriptor;
}

bool waitForEvent(const FileDescriptor &socket, short event,
                  Clock::time_point deadline) {
  pollfd entry{socket.get(), event, 0};
  return pollUntil({&entry, 1}, deadline);
}

bool transferAll(const FileDescriptor &socket, auto bytes, short event,
                 auto transfer, Clock::time_point deadline) {
  while (!bytes.empty() && waitForEvent(socket, event, deadline)) {
    ssize_t byteCount =
        transfer(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (byteCount <= 0)
      break;
    bytes = bytes.subspan(byteCount);
  }
  return bytes.empty();
}

} // namespace

uint32_t resolveHost(const std::string &host) {
  addrinfo hints{.ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
  addrinfo *results = nullptr;
  if (int error = getaddrinfo(host.c_str(), nullptr, &hints, &results))
    throwInputError(kNoLocation, "cannot resolve the host \"{}\": {}", host,
                    gai_strerror(error));
  std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(results,
                                                           freeaddrinfo);
  return ntohl(
      reinterpret_cast<sockaddr_in *>(results->ai_addr)->sin_addr.s_addr);
}

Endpoint getLocalEndpoint(const FileDescriptor &socket) {
  return queryEndpoint(socket, getsockname).value();
}

std::expected<FileDescriptor, std::error_code> listenOn(Endpoint endpoint) {
  FileDescriptor listener = openSocket();
  sockaddr_in address = toSocketAddress(endpoint);
  if (bind(listener.get(), reinterpret_cast<sockaddr *>(&address),
           sizeof address) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0)
    return std::unexpected(std::error_code(errno, std::generic_category()));
  return listener;
}

FileDescriptor acceptConnection(const FileDescriptor &listener) {
  FileDescriptor socket(
      accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket && (errno == EMFILE || errno == ENFILE))
    throwErrnoError("cannot accept a connection");
  return socket;
}

FileDescriptor connectTo(Endpoint endpoint, Clock::time_point deadline) {
  FileDescriptor socket = openSocket();
  sockaddr_in address = toSocketAddress(endpoint);
  if (connect(socket.get(), reinterpret_cast<sockaddr *>(&address),
              sizeof address) != 0 &&
      errno != EINPROGRESS)
    return FileDescriptor();
  waitForEvent(socket, POLLOUT, deadline);
  std::optional<Endpoint> remote = queryEndpoint(socket, getpeername);
  // TCP can connect a socket to itself while nothing listens on a port.
  if (!remote || remote == getLocalEndpoint(socket))
    return FileDescriptor();
  return socket;
}

bool sendAll(const FileDescriptor &socket, Bytes bytes,
             Clock::time_point deadline) {
  return transferAll(socket, bytes, POLLOUT, ::send, deadline);
}

bool receiveAll(const FileDescriptor &socket, MutableBytes bytes,
                Clock::time_point deadline) {
  return transferAll(socket, bytes, POLLIN, ::recv, deadline);
}

} // namespace meshwright::runtime::tcp
