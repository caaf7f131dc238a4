// Records communication failures, so that destructors skip collective shutdown
// calls that other ranks may never join.

#ifndef MESHWRIGHT_RUNTIME_RANKS_FAILUREFLAG_H
#define MESHWRIGHT_RUNTIME_RANKS_FAILUREFLAG_H

#include <atomic>
#include <cstdint>

namespace meshwright::runtime {

/// Records the failure of a transport or a back end, and stays set after the
/// exception is caught. Setting one flag sets every existing flag in the
/// process; flags constructed later start unset.
///
/// A loadable module has its own copy of the runtime's statics and of
/// libstdc++, so it must copy a flag from its caller and not construct one.
class FailureFlag {
public:
  FailureFlag();

  void set() const { ++*failureCount; }
  bool isSet() const { return *failureCount != initialFailureCount; }

  /// Returns whether this thread is unwinding an exception that was thrown
  /// outside the module.
  bool isCallerUnwinding() const { return countUncaughtExceptions() > 0; }

  /// Returns `function()`, and sets the flag if it throws.
  decltype(auto) setOnException(auto &&function) const {
    try {
      return function();
    } catch (...) {
      set();
      throw;
    }
  }

private:
  std::atomic<uint64_t> *failureCount;
  uint64_t initialFailureCount;
  int (*countUncaughtExceptions)();
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_RANKS_FAILUREFLAG_H
