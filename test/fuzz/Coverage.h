// Collects the statistics that `meshwright-fuzz --coverage` prints.

#ifndef MESHWRIGHT_TEST_FUZZ_COVERAGE_H
#define MESHWRIGHT_TEST_FUZZ_COVERAGE_H

#include "test/fuzz/TestCase.h"

#include <map>
#include <string>

namespace meshwright::fuzz {

/// Counts how often each op was tested with each kind of placement, and how
/// often each strategy entry was used.
class CoverageReport {
public:
  /// `testCase` must compile.
  void addTestCase(const TestCase &testCase);
  std::string formatTable() const;

private:
  /// Keyed by op name and then by placement kind.
  std::map<std::string, std::map<std::string, int64_t>> placementCounts;
  std::map<std::string, int64_t> strategyEntryCounts;
};

} // namespace meshwright::fuzz

#endif // MESHWRIGHT_TEST_FUZZ_COVERAGE_H
