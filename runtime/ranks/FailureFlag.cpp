#include "runtime/ranks/FailureFlag.h"

#include <exception>

namespace meshwright::runtime {

static std::atomic<uint64_t> processFailureCount;

FailureFlag::FailureFlag()
    : failureCount(&processFailureCount),
      initialFailureCount(processFailureCount),
      countUncaughtExceptions([] { return std::uncaught_exceptions(); }) {}

} // namespace meshwright::runtime
