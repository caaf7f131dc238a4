// The interface for host-side communication between ranks.

#ifndef MESHWRIGHT_RUNTIME_RANKS_TRANSPORT_H
#define MESHWRIGHT_RUNTIME_RANKS_TRANSPORT_H

#include "support/Clock.h"
#include "support/Posix.h"

#include <cstring>
#include <optional>
#include <vector>

namespace meshwright::runtime {

struct Send {
  int peer;
  Bytes bytes;
};

struct Receive {
  int peer;
  MutableBytes bytes;
};

template <typename T>
Bytes asBytes(const T &value) {
  static_assert(std::is_trivially_copyable_v<T>);
  return std::as_bytes(std::span(&value, 1));
}

template <typename T>
MutableBytes asMutableBytes(T &value) {
  static_assert(std::is_trivially_copyable_v<T>);
  return std::as_writable_bytes(std::span(&value, 1));
}

/// Point-to-point and collective communication. Every method takes the name of
/// its `operation` for the `RunError` that it throws if a peer disconnects or
/// does not respond within the timeout.
class Transport {
public:
  Transport(int rank, int size, Seconds timeout)
      : localRank(rank), rankCount(size), waitTimeout(timeout) {}
  Transport(const Transport &) = delete;
  Transport &operator=(const Transport &) = delete;
  virtual ~Transport() = default;

  int getRank() const { return localRank; }
  int size() const { return rankCount; }
  Seconds getTimeout() const { return waitTimeout; }

  /// Runs `sends` and `receives` concurrently, at most one of each per peer.
  /// Messages match in order and must have equal sizes; a send may block until
  /// it is received.
  virtual void exchange(std::span<const Send> sends,
                        std::span<const Receive> receives,
                        std::string_view operation) = 0;

  /// Returns a peer that is known to have disconnected. Does not block.
  virtual std::optional<int> findDisconnectedPeer() { return std::nullopt; }

  /// Returns whether all ranks run in this process, and so have the same
  /// arguments.
  virtual bool isInProcess() const { return false; }

  void send(int peer, Bytes bytes, std::string_view operation);
  void receive(int peer, MutableBytes bytes, std::string_view operation);

  // Collectives: all ranks must call them in the same order.

  /// Copies `bytes` from rank `root` to every rank.
  void broadcast(MutableBytes bytes, std::string_view operation, int root = 0);
  void barrier(std::string_view operation) { allGather(char{}, operation); }

  /// Returns the `value` of every rank, indexed by rank.
  template <typename T>
  std::vector<T> allGather(const T &value, std::string_view operation) {
    std::vector<T> values(size(), value);
    allGatherInPlace(std::as_writable_bytes(std::span(values)), operation);
    return values;
  }

  /// Returns the `message` of every rank, indexed by rank. Their sizes may
  /// differ.
  std::vector<std::string> allGatherMessages(std::string_view message,
                                             std::string_view operation);

  /// Returns the `list` of every rank, indexed by rank, on rank 0, and an empty
  /// vector on other ranks.
  template <typename T>
  std::vector<std::vector<T>> gatherLists(std::vector<T> list,
                                          std::string_view operation) {
    if (getRank() != 0) {
      send(0, asBytes(list.size()), operation);
      send(0, std::as_bytes(std::span(list)), operation);
      return {};
    }
    std::vector<std::vector<T>> lists(size());
    lists[0] = std::move(list);
    for (int peer = 1; peer < size(); ++peer) {
      size_t count = 0;
      receive(peer, asMutableBytes(count), operation);
      lists[peer].resize(count);
      receive(peer, std::as_writable_bytes(std::span(lists[peer])), operation);
    }
    return lists;
  }

  [[noreturn]] void throwPeerDisconnected(int peer,
                                          std::string_view operation) const;

protected:
  std::string formatTimeoutError(int peer, std::string_view operation) const;

private:
  void allGatherInPlace(MutableBytes values, std::string_view operation);

  int localRank, rankCount;
  Seconds waitTimeout;
};

/// The transport of a single-rank program.
class SingleRankTransport final : public Transport {
public:
  explicit SingleRankTransport(Seconds timeout) : Transport(0, 1, timeout) {}

  void exchange(std::span<const Send>, std::span<const Receive>,
                std::string_view) override {}
  bool isInProcess() const override { return true; }
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_RANKS_TRANSPORT_H
