#include "runtime/cuda/Watchdog.h"

#include "support/Format.h"

namespace meshwright::runtime::cuda {

Watchdog::Watchdog(const Transport &transport)
    : transport(transport),
      thread([this](const std::stop_token &stop) { runWatchdogLoop(stop); }) {}

void Watchdog::setOperation(const char *operation) {
  std::scoped_lock lock(mutex);
  currentOperation = operation;
  // The extra second lets the transport time out first, since it can name the
  // peer.
  deadline = computeDeadline(transport.getTimeout() + Seconds(1));
}

void Watchdog::runWatchdogLoop(const std::stop_token &stop) {
  std::condition_variable_any stopCondition;
  std::unique_lock lock(mutex);
  while (!stopCondition.wait_for(lock, stop, std::chrono::milliseconds(250),
                                 [&] { return stop.stop_requested(); }))
    if (currentOperation && Clock::now() > deadline)
      exitImmediately(std::format(
          "rank {} waited {:g} s for its peers in '{}'", transport.getRank(),
          transport.getTimeout().count(), currentOperation));
}

} // namespace meshwright::runtime::cuda
