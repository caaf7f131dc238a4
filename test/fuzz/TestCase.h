// Declares the test case of meshwright-fuzz, a random model with a random
// strategy, and the functions that generate and shrink one.

#ifndef MESHWRIGHT_TEST_FUZZ_TESTCASE_H
#define MESHWRIGHT_TEST_FUZZ_TESTCASE_H

#include "passes/Compiler.h"

#include <functional>
#include <string>
#include <vector>

namespace meshwright::fuzz {

struct TestCase {
  /// MLIR source text.
  std::string model;
  /// The members of the strategy's JSON object, each as `"key": value`.
  std::vector<std::string> strategyEntries;

  /// Returns the strategy as JSON text.
  std::string formatStrategy() const;
  CompileRequest
  createCompileRequest(program::Device device = program::Device::Cpu) const;
};

/// Returns the test case for `seed`, which uses at most `maxRanks` ranks. Each
/// op is built by its own `sample` method, so a new op needs no change here.
TestCase generateTestCase(uint64_t seed, int64_t maxRanks);

/// Removes ops, annotations and strategy entries from `testCase` for as long as
/// `isFailing` remains true.
TestCase shrinkTestCase(TestCase testCase,
                        const std::function<bool(const TestCase &)> &isFailing);

} // namespace meshwright::fuzz

#endif // MESHWRIGHT_TEST_FUZZ_TESTCASE_H
