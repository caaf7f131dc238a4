// Runs a parallel plan and the single-device program, and compares them at
// every step.

#ifndef MESHWRIGHT_RUNTIME_VERIFY_H
#define MESHWRIGHT_RUNTIME_VERIFY_H

#include "runtime/Train.h"

namespace meshwright::runtime {

struct VerifyOptions : RunOptions {
  /// The maximum relative L2 error, in full and in reduced precision.
  double tolerance = 1e-5, reducedTolerance = 2e-2;
  /// A difference in the last bits of bf16 flips some FP8 roundings, and these
  /// flip more in later layers, until two plans differ about as much as each
  /// does from bf16. This is the machine epsilon of E5M2.
  double fp8Tolerance = 0.25;
  /// The denominator of a relative error is at least this fraction of the
  /// global gradient norm, because a gradient that cancels to zero consists
  /// only of rounding error.
  double floor = 1e-2;
};

struct VerifyResult {
  /// Describes the first tensor that differs; empty if the programs agree.
  std::string failure;
  double tolerance = 0;
  double largestError = 0;
  /// The location of `largestError`, such as "the gradient of \"w\" at step 2".
  std::string largestErrorLocation;
};

/// Starts the ranks of `plan` as `runOnRanks` does; rank 0 also runs
/// `reference`. Throws only if a program cannot be run.
VerifyResult verify(const program::Program &plan,
                    const program::Program &reference,
                    const VerifyOptions &options);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_VERIFY_H
