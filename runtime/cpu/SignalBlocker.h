// Blocks asynchronous signals on the calling thread.

#ifndef MESHWRIGHT_RUNTIME_CPU_SIGNALBLOCKER_H
#define MESHWRIGHT_RUNTIME_CPU_SIGNALBLOCKER_H

#include <csignal>
#include <initializer_list>
#include <utility>

namespace meshwright::runtime {

/// Blocks all signals except synchronous faults on this thread. Stores the
/// previous mask in `previousMask`, unless it is null.
inline void blockAsynchronousSignals(sigset_t *previousMask = nullptr) {
  sigset_t mask;
  sigfillset(&mask);
  for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL})
    sigdelset(&mask, fault);
  pthread_sigmask(SIG_BLOCK, &mask, previousMask);
}

/// Blocks signals on demand, and restores the signal mask on destruction. Only
/// a change of state makes a system call.
class SignalBlocker {
public:
  SignalBlocker() = default;
  SignalBlocker(const SignalBlocker &) = delete;
  SignalBlocker &operator=(const SignalBlocker &) = delete;
  ~SignalBlocker() { unblockSignals(); }

  void blockSignals() {
    if (!std::exchange(isBlocking, true))
      blockAsynchronousSignals(&previousMask);
  }

  void unblockSignals() {
    if (std::exchange(isBlocking, false))
      pthread_sigmask(SIG_SETMASK, &previousMask, nullptr);
  }

private:
  bool isBlocking = false;
  sigset_t previousMask{};
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_CPU_SIGNALBLOCKER_H
