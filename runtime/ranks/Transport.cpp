#include "runtime/ranks/Transport.h"

#include "support/Format.h"

namespace meshwright::runtime {

void Transport::send(int peer, Bytes bytes, std::string_view operation) {
  Send message{peer, bytes};
  exchange({&message, 1}, {}, operation);
}

void Transport::receive(int peer, MutableBytes bytes,
                        std::string_view operation) {
  Receive message{peer, bytes};
  exchange({}, {&message, 1}, operation);
}

void Transport::broadcast(MutableBytes bytes, std::string_view operation,
                          int root) {
  if (getRank() != root)
    return receive(root, bytes, operation);
  std::vector<Send> sends;
  for (int peer = 0; peer < size(); ++peer)
    if (peer != root)
      sends.push_back({peer, bytes});
  exchange(sends, {}, operation);
}

void Transport::allGatherInPlace(MutableBytes values,
                                 std::string_view operation) {
  if (size() == 1)
    return;
  size_t bytesPerRank = values.size() / size();
  if (getRank() == 0) {
    std::vector<Receive> receives;
    for (int peer = 1; peer < size(); ++peer)
      receives.push_back(
          {peer, values.subspan(peer * bytesPerRank, bytesPerRank)});
    exchange({}, receives, operation);
  } else {
    send(0, values.subspan(getRank() * bytesPerRank, bytesPerRank), operation);
  }
  broadcast(values, operation);
}

std::vector<std::string>
Transport::allGatherMessages(std::string_view message,
                             std::string_view operation) {
  std::vector<std::string> messages;
  for (size_t byteCount : allGather(message.size(), operation))
    messages.emplace_back(byteCount, '\0');
  messages[getRank()] = message;
  std::vector<Send> sends;
  std::vector<Receive> receives;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != getRank() && !message.empty())
      sends.push_back({peer, std::as_bytes(std::span(message))});
    if (peer != getRank() && !messages[peer].empty())
      receives.push_back(
          {peer, std::as_writable_bytes(std::span(messages[peer]))});
  }
  exchange(sends, receives, operation);
  return messages;
}

void Transport::throwPeerDisconnected(int peer,
                                      std::string_view operation) const {
  throw RunError(
      std::format("rank {} exited while rank {} waited for it in '{}'", peer,
                  getRank(), operation));
}

std::string Transport::formatTimeoutError(int peer,
                                          std::string_view operation) const {
  return std::format("rank {} waited {:g} s for rank {} in '{}'", getRank(),
                     getTimeout().count(), peer, operation);
}

} // namespace meshwright::runtime
