// meshwright-fuzz: a differential fuzzer. Trains random models under random
// strategies and compares each with a single-device run. A failing test case is
// shrunk and written to case-SEED.mlir and case-SEED.json.

#include "program/Validate.h"
#include "runtime/Verify.h"
#include "support/Error.h"
#include "support/Posix.h"
#include "test/fuzz/Coverage.h"
#include "test/fuzz/TestCase.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/CommandLine.h"

#include <cstdio>
#include <expected>
#include <format>
#include <fstream>
#include <print>
#include <sys/wait.h>
#include <unistd.h>

using namespace meshwright;
using namespace meshwright::fuzz;
namespace cl = llvm::cl;

namespace {

cl::opt<uint64_t> firstSeed("seed", cl::desc("Seed of the first test case"),
                            cl::init(0));
cl::opt<uint64_t> caseCount("cases", cl::desc("Number of test cases to run"),
                            cl::init(100));
cl::opt<int> maxRanks("ranks",
                      cl::desc("Maximum number of ranks in a test case"),
                      cl::init(6));
cl::opt<bool> useCuda("cuda", cl::desc("Run on CUDA and NCCL"));
cl::opt<bool> printCoverage(
    "coverage",
    cl::desc("Print how often each op was tested with each kind of placement"));

program::Device getDevice() {
  return useCuda ? program::Device::Cuda : program::Device::Cpu;
}

/// Compiles `testCase`, first removing strategy entries that do not apply to
/// its model. The generator cannot know whether a model combines samples of the
/// batch, has enough ops for a pipeline, or has a live op in a recomputed
/// scope. Any other compile error is rethrown.
program::Program compileWithApplicableEntries(TestCase &testCase) {
  // A substring of the error message, and the key of the entry that causes it.
  constexpr std::array kExpectedErrors{
      std::pair("micro-batches", "\"micro_batches\""),
      std::pair("too few ops", "\"pipeline\""),
      std::pair("matches no scope", "\"recompute\"")};
  try {
    return compile(testCase.createCompileRequest(getDevice()));
  } catch (const InputError &error) {
    for (auto [substring, key] : kExpectedErrors)
      if (std::string_view(error.what()).contains(substring) &&
          std::erase_if(testCase.strategyEntries, [&](std::string_view entry) {
            return entry.starts_with(key);
          }) > 0)
        return compileWithApplicableEntries(testCase);
    throw;
  }
}

/// Compares `testCase` with its single-device run, and returns the mismatch or
/// exception as the error. To expose races and uninitialized reads, launches
/// run in a random order that their streams allow, with random delays, in
/// arenas that are filled with NaN.
std::expected<void, std::string> runTestCase(TestCase &testCase,
                                             uint64_t seed) {
  try {
    program::Program parallelProgram = compileWithApplicableEntries(testCase);
    program::validateProgram(parallelProgram, "the plan");
    CompileRequest referenceRequest =
        testCase.createCompileRequest(getDevice());
    referenceRequest.oneDevice = true;
    runtime::VerifyOptions options;
    options.steps = 2;
    options.timeout = Seconds(60);
    options.executor = {.poisonArenas = true, .autotune = false};
    options.executor.reorderSeed = seed + 1;
    options.executor.maxDelay =
        std::chrono::microseconds(seed % 8 == 0 ? 50 : 0);
    std::string mismatch =
        runtime::verify(parallelProgram, compile(referenceRequest), options)
            .failure;
    if (!mismatch.empty())
      return std::unexpected(mismatch);
    return {};
  } catch (const std::exception &error) {
    return std::unexpected(error.what());
  }
}

/// Calls `function` in a child process. Returns its result, or false if the
/// child crashes.
bool runInSubprocess(const std::function<bool()> &function) {
  std::fflush(stdout);
  pid_t child = fork();
  if (child == 0) {
    bool succeeded = function();
    std::fflush(stdout);
    _exit(succeeded ? 0 : 1);
  }
  int status = 0;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

void printFailure(const std::string &name, TestCase testCase, uint64_t seed) {
  std::print("{} fails: ", name);
  if (!runInSubprocess([&] {
        std::println(
            "{}",
            runTestCase(testCase, seed).error_or("no error when run again"));
        return true;
      }))
    std::println("the test process crashed");
}

/// Prints the failure of `testCase` and writes its shrunk form to files.
void reportFailure(const TestCase &testCase, uint64_t seed) {
  printFailure(std::format("case {}", seed), testCase, seed);
  auto isFailing = [&](TestCase candidate) {
    return !runInSubprocess(
        [&] { return runTestCase(candidate, seed).has_value(); });
  };
  TestCase shrunk = useCuda ? testCase : shrinkTestCase(testCase, isFailing);
  std::string stem = std::format("case-{}", seed);
  std::ofstream(stem + ".mlir") << shrunk.model;
  std::ofstream(stem + ".json") << shrunk.formatStrategy() << "\n";
  printFailure(stem + ".mlir", shrunk, seed);
}

} // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): terminating reports the error.
int main(int argc, char **argv) {
  setenv("MESHWRIGHT_VERIFY_IR", "1", /*replace=*/1);
  cl::ParseCommandLineOptions(
      argc, argv,
      "Compares random parallel programs with their single-device runs\n");
  CoverageReport coverage;
  uint64_t failureCount = 0;
  for (uint64_t seed = firstSeed; seed < firstSeed + caseCount; ++seed) {
    TestCase testCase = generateTestCase(seed, maxRanks);
    // The child sets bit `i` if strategy entry `i` applied to the model.
    ProcessShared<uint32_t> appliedEntryMask;
    bool passed = runInSubprocess([&] {
      TestCase applied = testCase;
      bool succeeded = runTestCase(applied, seed).has_value();
      for (auto [index, entry] : llvm::enumerate(testCase.strategyEntries))
        if (llvm::is_contained(applied.strategyEntries, entry))
          *appliedEntryMask |= 1U << index;
      return succeeded;
    });
    if (!passed) {
      ++failureCount;
      reportFailure(testCase, seed);
    } else if (printCoverage) {
      TestCase applied{testCase.model, {}};
      for (auto [index, entry] : llvm::enumerate(testCase.strategyEntries))
        if (*appliedEntryMask & (1U << index))
          applied.strategyEntries.push_back(entry);
      coverage.addTestCase(applied);
    }
  }
  if (printCoverage)
    std::print("{}", coverage.formatTable());
  std::println("{} of {} cases passed", caseCount - failureCount,
               caseCount.getValue());
  return failureCount > 0;
}
