#include "runtime/ranks/RankThreadPool.h"

#include "support/Format.h"

namespace meshwright::runtime {

RankThreadPool::RankThreadPool(const program::Program &program, Seconds timeout)
    : joinedRank(joinJob(program, timeout)) {
  if (joinedRank) {
    callerRank = &joinedRank->rank;
    firstRank = callerRank->getIndex();
    return;
  }
  if (program.device == program::Device::Cuda && program.rankCount > 1)
    throwInputError(kNoLocation,
                    "each of the {} CUDA ranks needs a process; start them "
                    "with a launcher, as in 'torchrun --nproc-per-node {}'",
                    program.rankCount, program.rankCount);
  localRankCount = program.rankCount;
  startThreads(timeout);
}

void RankThreadPool::startThreads(Seconds timeout) {
  supervisor = std::thread([this, timeout] {
    try {
      runOnThreads(localRankCount, timeout, [&](const Rank &rank) {
        rank.getIndex() == 0 ? parkRankZero(rank) : runWorkerLoop(rank);
      });
    } catch (...) {
      // `tryRun` has stored the exception in `firstError`.
      return;
    }
  });
  std::unique_lock lock(mutex);
  taskFinished.wait(lock, [&] { return callerRank != nullptr; });
}

/// Publishes `rank` as `callerRank` and blocks until shutdown. Rethrowing
/// `firstError` unblocks the ranks that are still waiting for rank 0.
void RankThreadPool::parkRankZero(const Rank &rank) {
  std::unique_lock lock(mutex);
  callerRank = &rank;
  taskFinished.notify_one();
  shutdownRequested.wait(lock, [&] { return isShuttingDown; });
  if (firstError)
    std::rethrow_exception(firstError);
}

void RankThreadPool::runWorkerLoop(const Rank &rank) {
  std::unique_lock lock(mutex);
  for (int64_t completedCount = 0;; ++completedCount) {
    taskPosted.wait(
        lock, [&] { return isShuttingDown || taskCount > completedCount; });
    if (isShuttingDown)
      return;
    lock.unlock();
    bool succeeded = tryRun(*task, rank);
    lock.lock();
    if (--busyWorkerCount == 0 || !succeeded)
      taskFinished.notify_one();
    if (!succeeded)
      std::rethrow_exception(firstError);
  }
}

/// Returns false, and sets `firstError` if it is unset, if `function` throws.
bool RankThreadPool::tryRun(const RankFunction &function, const Rank &rank) {
  try {
    function(rank);
    return true;
  } catch (...) {
    std::scoped_lock lock(mutex);
    if (!firstError)
      firstError = std::current_exception();
    return false;
  }
}

void RankThreadPool::runOnLocalRanks(const RankFunction &function) {
  std::unique_lock lock(mutex);
  if (firstError)
    throw RunError(
        "the session has failed; create a new one from a checkpoint");
  task = &function;
  ++taskCount;
  busyWorkerCount = localRankCount - 1;
  lock.unlock();
  taskPosted.notify_all();
  tryRun(function, *callerRank);
  lock.lock();
  taskFinished.wait(lock, [&] { return busyWorkerCount == 0 || firstError; });
  if (!firstError)
    return;
  lock.unlock();
  shutDown();
  std::rethrow_exception(firstError);
}

void RankThreadPool::shutDown() {
  if (!supervisor.joinable())
    return;
  {
    std::scoped_lock lock(mutex);
    isShuttingDown = true;
  }
  taskPosted.notify_all();
  shutdownRequested.notify_one();
  supervisor.join();
}

} // namespace meshwright::runtime
