// Conformance tests that every back end and transport must pass.

#ifndef MESHWRIGHT_TEST_UNIT_RUNTIME_CONFORMANCE_H
#define MESHWRIGHT_TEST_UNIT_RUNTIME_CONFORMANCE_H

#include "test/unit/runtime/Programs.h"

namespace meshwright::test {

/// A program, and a function that runs on each rank and throws if a result is
/// incorrect.
struct RankTest {
  Program program;
  std::function<void(Executor &)> runOnRank;

  RankFunction getRankFunction() const;
  /// Runs the test with `runOnRanks`.
  void run() const { runOnRanks(program, kTimeout, getRankFunction()); }
};

/// Tests every collective and element type, in place and out of place, on the
/// world group and on reversed subgroups; then a ring exchange.
RankTest createCommunicationTest(Device device, int rankCount);

/// Tests all four transpose combinations, with padding, batching, bias and
/// accumulation.
RankTest createMatmulTest(Device device, ElementType inputType,
                          ElementType resultType);

} // namespace meshwright::test

#endif // MESHWRIGHT_TEST_UNIT_RUNTIME_CONFORMANCE_H
