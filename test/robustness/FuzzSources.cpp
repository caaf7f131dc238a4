// Fuzzes the compiler's parsers, up to and including applying a strategy to a
// model. When the strategy is fuzzed, the model is read from the current
// directory.

#include "passes/Driver.h"
#include "passes/Passes.h"
#include "planner/cost/Cluster.h"
#include "test/robustness/Fuzzer.h"

#include <fstream>
#include <sstream>

using namespace meshwright;

static std::string readFileContent(const char *path) {
  return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
}

static void applyStrategy(std::string_view model, std::string_view strategy) {
  // An MLIRContext is slow to create, but retains every attribute, so it is
  // replaced periodically.
  constexpr int kRunsPerContext = 200;
  static std::unique_ptr<mlir::MLIRContext> context;
  static int runCount = 0;
  if (runCount++ % kRunsPerContext == 0)
    context = createContext();
  runPasses(
      *context,
      {{"model", std::string(model)}, {"strategy", std::string(strategy)}},
      [](mlir::OpPassManager &passes) {
        passes.addPass(createAnnotatePass());
      });
}

static void readCluster(std::string_view text) {
  planner::Cluster::parse({"cluster", std::string(text)}).toJson();
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  using Input = std::string_view;
  static const test::Readers readers{
      {"model", [](Input input) { applyStrategy(input, "{}"); }},
      {"strategy",
       [](Input input) {
         applyStrategy(readFileContent("model.mlir"), input);
       }},
      {"cluster", readCluster}};
  return test::runReader(readers, data, size);
}
