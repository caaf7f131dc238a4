// Clock types and helpers for deadlines and trace timestamps.

#ifndef MESHWRIGHT_SUPPORT_CLOCK_H
#define MESHWRIGHT_SUPPORT_CLOCK_H

#include <chrono>
#include <cstdint>

namespace meshwright {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

inline Clock::time_point computeDeadline(Seconds timeout) {
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(timeout);
}

/// Returns nanoseconds on the system clock, which processes, hosts and CUPTI
/// share.
inline int64_t getTraceTimestamp() {
  return std::chrono::nanoseconds(
             std::chrono::system_clock::now().time_since_epoch())
      .count();
}

} // namespace meshwright

#endif // MESHWRIGHT_SUPPORT_CLOCK_H
