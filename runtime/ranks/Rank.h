// Runs a function on every rank of a program.

#ifndef MESHWRIGHT_RUNTIME_RANKS_RANK_H
#define MESHWRIGHT_RUNTIME_RANKS_RANK_H

#include "program/Program.h"
#include "runtime/ranks/FailureFlag.h"
#include "runtime/ranks/Transport.h"

#include <functional>

namespace meshwright::runtime {

constexpr Seconds kDefaultTimeout{300};

struct Rank {
  Transport &transport;
  /// The number of compute threads: this rank's share of its host's cores.
  int threadCount = 1;
  /// Selects the GPU. Distinct among the ranks of a machine.
  int indexOnHost = 0;
  /// Whether all ranks share one loopback interface.
  bool allOnOneHost = true;
  /// True on exactly one of the ranks that a call of `runOnRanks` runs: the
  /// rank that returns the result to the caller.
  bool returnsResult = indexOnHost == 0;
  /// Set when the transport or the back end fails.
  FailureFlag failure;

  int getIndex() const { return transport.getRank(); }
};

using RankFunction = std::function<void(const Rank &)>;

/// Calls `function` for this process's rank under a launcher. Otherwise starts
/// all ranks: threads for a CPU program, and forked processes for a CUDA
/// program, so the caller must not have initialized CUDA. Rethrows the first
/// error of any rank.
void runOnRanks(const program::Program &program, Seconds timeout,
                const RankFunction &function);

/// Runs each rank on a thread; rank 0 runs on the calling thread. Threads
/// cannot be cancelled, so if a rank is still running `timeout` after another
/// rank failed, the process exits with status 1.
void runOnThreads(int rankCount, Seconds timeout, const RankFunction &function);

/// Runs each rank in a forked process. All children are terminated if any rank
/// or the parent fails or is killed.
void runOnProcesses(int rankCount, Seconds timeout,
                    const RankFunction &function);

/// Returns whether this process prints the job's output: rank 0 under a
/// launcher, and any process without one.
bool isLeadProcess();

/// Returns whether torchrun started this process and has since exited. Makes a
/// few non-blocking system calls.
bool hasLauncherExited();

/// Prints `error` and exits with status 1 without running destructors, for
/// cases in which unwinding could hang.
[[noreturn]] void exitImmediately(std::string_view error);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_RANKS_RANK_H
