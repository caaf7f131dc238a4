// Enforces a timeout on CUDA and NCCL calls that have none, and that block
// while a peer is stalled.

#ifndef MESHWRIGHT_RUNTIME_CUDA_WATCHDOG_H
#define MESHWRIGHT_RUNTIME_CUDA_WATCHDOG_H

#include "runtime/ranks/Rank.h"

#include <condition_variable>
#include <mutex>
#include <thread>

namespace meshwright::runtime::cuda {

class Watchdog {
public:
  explicit Watchdog(const Transport &transport);

  /// Runs `body`, and terminates the process if it exceeds the transport's
  /// timeout.
  void runWithTimeout(const char *operation, auto &&body) {
    std::unique_ptr<Watchdog, OperationResetter> resetter(this);
    setOperation(operation);
    body();
  }

private:
  struct OperationResetter {
    void operator()(Watchdog *watchdog) const {
      watchdog->setOperation(nullptr);
    }
  };

  void setOperation(const char *operation);
  void runWatchdogLoop(const std::stop_token &stop);

  const Transport &transport;
  std::mutex mutex;
  const char *currentOperation = nullptr;
  Clock::time_point deadline;
  std::jthread thread;
};

} // namespace meshwright::runtime::cuda

#endif // MESHWRIGHT_RUNTIME_CUDA_WATCHDOG_H
