// Runs ranks as threads of one process. A receiver copies directly from the
// sender's buffer.

#include "runtime/ranks/Rank.h"
#include "support/Format.h"
#include "support/Parallel.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace meshwright::runtime {
namespace {

/// Thrown to unwind a rank after another rank has failed.
struct PeerFailed {};

/// The state of one rank that its peers access, guarded by
/// `SharedState::mutex`.
struct ThreadRankState {
  std::condition_variable stateChanged;
  /// The sends that were posted to this rank, indexed by sender.
  std::vector<const Send *> incomingSends;
  /// The number of this rank's sends that are not yet received, and the number
  /// that a peer is copying.
  size_t pendingSendCount = 0, activeReaderCount = 0;
  /// While this rank is blocked: the peer that it waits for, and the operation.
  std::optional<int> awaitedPeer;
  std::string_view operation;
  bool isFinished = false;
};

struct SharedState {
  explicit SharedState(int rankCount)
      : rankStates(rankCount), runningCount(rankCount) {
    for (ThreadRankState &state : rankStates)
      state.incomingSends.resize(rankCount);
  }

  /// This method and `recordFailure` require `mutex` to be locked.
  void notifyAllRanks() {
    for (ThreadRankState &state : rankStates)
      state.stateChanged.notify_one();
  }

  void recordFailure(std::exception_ptr error, std::string_view description) {
    if (!firstError) {
      firstError = std::move(error);
      firstErrorMessage = description;
    }
    notifyAllRanks();
  }

  std::mutex mutex;
  std::vector<ThreadRankState> rankStates;
  std::exception_ptr firstError;
  std::string firstErrorMessage;
  int runningCount;
  std::condition_variable allFinished;
};

class ThreadTransport final : public Transport {
public:
  ThreadTransport(SharedState &shared, int rank, Seconds timeout)
      : Transport(rank, static_cast<int>(shared.rankStates.size()), timeout),
        shared(shared), state(shared.rankStates[rank]) {
    pendingReceives.reserve(size());
  }

  void exchange(std::span<const Send> sends, std::span<const Receive> receives,
                std::string_view operation) override {
    std::unique_lock lock(shared.mutex);
    state.operation = operation;
    state.pendingSendCount = sends.size();
    for (const Send &send : sends) {
      getPostedSend(send.peer) = &send;
      shared.rankStates[send.peer].stateChanged.notify_one();
    }
    pendingReceives.assign(receives.begin(), receives.end());
    try {
      waitForCompletion(sends, lock);
    } catch (...) {
      // Unwinding frees the send buffers, so cancel the sends and wait for
      // active readers.
      for (const Send &send : sends)
        getPostedSend(send.peer) = nullptr;
      state.stateChanged.wait(lock,
                              [&] { return state.activeReaderCount == 0; });
      throw;
    }
  }

  bool isInProcess() const override { return true; }

private:
  using Lock = std::unique_lock<std::mutex>;

  const Send *&getPostedSend(int peer) {
    return shared.rankStates[peer].incomingSends[getRank()];
  }

  void waitForCompletion(std::span<const Send> sends, Lock &lock) {
    Clock::time_point deadline = computeDeadline(getTimeout());
    while (!pendingReceives.empty() || state.pendingSendCount > 0) {
      if (shared.firstError)
        throw PeerFailed();
      if (tryReceive(lock))
        continue;
      int peer = findAwaitedPeer(sends);
      if (shared.rankStates[peer].isFinished)
        throwPeerDisconnected(peer, state.operation);
      // `awaitedPeer` stays set after a timeout, for the error message of a
      // peer that times out next.
      state.awaitedPeer = peer;
      if (Clock::now() >= deadline)
        throw RunError(describeTimeout(peer));
      state.stateChanged.wait_until(lock, deadline);
      state.awaitedPeer.reset();
    }
  }

  bool tryReceive(Lock &lock) {
    auto ready =
        std::ranges::find_if(pendingReceives, [&](const Receive &receive) {
          return state.incomingSends[receive.peer] != nullptr;
        });
    if (ready == pendingReceives.end())
      return false;
    Receive receive = *ready;
    *ready = pendingReceives.back();
    pendingReceives.pop_back();
    Bytes sentBytes = state.incomingSends[receive.peer]->bytes;
    if (sentBytes.size() != receive.bytes.size())
      throw RunError(
          std::format("rank {} sent {} bytes where rank {} expected {} in '{}'",
                      receive.peer, sentBytes.size(), getRank(),
                      receive.bytes.size(), state.operation));
    ThreadRankState &sender = shared.rankStates[receive.peer];
    ++sender.activeReaderCount;
    lock.unlock();
    std::copy_n(sentBytes.data(), sentBytes.size(), receive.bytes.data());
    lock.lock();
    bool wasCancelled =
        !std::exchange(state.incomingSends[receive.peer], nullptr);
    --sender.activeReaderCount;
    if (--sender.pendingSendCount == 0 || wasCancelled)
      sender.stateChanged.notify_one();
    return true;
  }

  int findAwaitedPeer(std::span<const Send> sends) {
    if (!pendingReceives.empty())
      return pendingReceives.front().peer;
    return std::ranges::find_if(sends,
                                [&](const Send &send) {
                                  return getPostedSend(send.peer) != nullptr;
                                })
        ->peer;
  }

  /// Follows the wait-for chain from `peer` until it reaches a rank that is not
  /// waiting, or a cycle.
  std::string describeTimeout(int peer) const {
    std::string description = formatTimeoutError(peer, state.operation);
    std::vector<bool> visited(size());
    for (visited[getRank()] = true; !visited[peer];) {
      visited[peer] = true;
      const ThreadRankState &other = shared.rankStates[peer];
      if (!other.awaitedPeer)
        return std::format("{}; rank {} has stalled", description, peer);
      description += std::format("; rank {} waits for rank {} in '{}'", peer,
                                 *other.awaitedPeer, other.operation);
      peer = *other.awaitedPeer;
    }
    return description;
  }

  SharedState &shared;
  ThreadRankState &state;
  std::vector<Receive> pendingReceives;
};

void runRank(SharedState &shared, int index, int threadCount, Seconds timeout,
             const RankFunction &function) {
  std::unique_lock lock(shared.mutex, std::defer_lock);
  try {
    ThreadTransport transport(shared, index, timeout);
    function({transport, threadCount, index});
    lock.lock();
  } catch (const std::exception &error) {
    lock.lock();
    shared.recordFailure(std::current_exception(), error.what());
  } catch (...) {
    lock.lock();
    shared.recordFailure(
        std::current_exception(),
        std::format("rank {} failed with an unknown exception", index));
  }
  shared.rankStates[index].isFinished = true;
  shared.notifyAllRanks();
  if (--shared.runningCount == 0)
    shared.allFinished.notify_all();
  else if (shared.firstError &&
           !shared.allFinished.wait_for(
               lock, timeout, [&] { return shared.runningCount == 0; }))
    exitImmediately(shared.firstErrorMessage);
}

} // namespace

void runOnThreads(int rankCount, Seconds timeout,
                  const RankFunction &function) {
  SharedState shared(rankCount);
  int threadCount = std::max(1, getAvailableCoreCount() / rankCount);
  {
    std::vector<std::jthread> workers;
    try {
      for (int index = 1; index < rankCount; ++index)
        workers.emplace_back([&, index] {
          runRank(shared, index, threadCount, timeout, function);
        });
    } catch (const std::system_error &error) {
      exitImmediately(
          std::format("cannot start {} threads: {}", rankCount, error.what()));
    }
    runRank(shared, 0, threadCount, timeout, function);
  }
  if (shared.firstError)
    std::rethrow_exception(shared.firstError);
}

} // namespace meshwright::runtime
