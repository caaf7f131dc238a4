// A thread pool that keeps the ranks of this process alive between calls.

#ifndef MESHWRIGHT_RUNTIME_RANKS_RANKTHREADPOOL_H
#define MESHWRIGHT_RUNTIME_RANKS_RANKTHREADPOOL_H

#include "runtime/ranks/Job.h"

#include <condition_variable>
#include <mutex>
#include <thread>

namespace meshwright::runtime {

/// Holds one rank under a launcher, and all ranks otherwise. The first rank
/// runs on the caller's thread, so a single-rank call wakes no other thread.
class RankThreadPool {
public:
  RankThreadPool(const program::Program &program, Seconds timeout);
  ~RankThreadPool() { shutDown(); }

  int size() const { return localRankCount; }
  /// This process runs ranks [getFirstRank(), getFirstRank() + size()).
  int getFirstRank() const { return firstRank; }

  /// Calls `function` on every local rank, and rethrows the first error. The
  /// ranks may then be out of sync, so every later call also throws.
  void runOnLocalRanks(const RankFunction &function);

private:
  void startThreads(Seconds timeout);
  void parkRankZero(const Rank &rank);
  void runWorkerLoop(const Rank &rank);
  bool tryRun(const RankFunction &function, const Rank &rank);
  void shutDown();

  std::optional<JoinedRank> joinedRank;
  const Rank *callerRank = nullptr;
  int localRankCount = 1, firstRank = 0;

  std::mutex mutex;
  std::condition_variable taskPosted, taskFinished, shutdownRequested;
  const RankFunction *task = nullptr;
  int64_t taskCount = 0;
  int busyWorkerCount = 0;
  bool isShuttingDown = false;
  std::exception_ptr firstError;
  std::thread supervisor;
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_RANKS_RANKTHREADPOOL_H
