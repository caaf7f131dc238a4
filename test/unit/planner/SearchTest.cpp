// Tests the search and its solver against exhaustive enumeration, and the
// generation of glob patterns.

#include "planner/search/Search.h"

#include "passes/Driver.h"
#include "passes/strategy/Strategy.h"
#include "planner/Lower.h"
#include "planner/cost/Simulate.h"
#include "planner/search/PairwiseCostSolver.h"
#include "planner/search/Patterns.h"
#include "support/Error.h"

#include <catch2/catch.hpp>
#include <format>
#include <random>

using namespace meshwright;
using namespace meshwright::planner;
using StringList = std::vector<std::string>;

namespace {

/// Calls `visit` with each vector of indices such that `indices[i] < sizes[i]`.
void forEachCombination(const std::vector<size_t> &sizes, auto visit) {
  std::vector<size_t> indices(sizes.size());
  for (size_t dim = 0; dim < sizes.size();) {
    visit(indices);
    for (dim = 0; dim < sizes.size() && ++indices[dim] == sizes[dim]; ++dim)
      indices[dim] = 0;
  }
}

std::string createTwoLayerMlp(int64_t batchSize, int64_t width,
                              int64_t hiddenSize) {
  return std::format(R"(!x = tensor<{0}x{1}xf32>
    !h = tensor<{0}x{2}xf32>
    !up = tensor<{2}x{1}xf32>
    !down = tensor<{1}x{2}xf32>
    func.func @model(%x: !x {{nn.name = "x"}}) -> tensor<f32> {{
      %up = nn.parameter "up" normal(0.0, 0.02) : !up
      %down = nn.parameter "down" normal(0.0, 0.02) : !down
      %h = nn.linear %x, %up : (!x, !up) -> !h
      %activation = nn.gelu %h : !h
      %y = nn.linear %activation, %down : (!h, !down) -> !x
      %loss = nn.mean %y : (!x) -> tensor<f32>
      return %loss : tensor<f32>
    }})",
                     batchSize, width, hiddenSize);
}

/// Compiles and simulates every strategy for four GPUs, independently of the
/// search. Returns the minimum step time of the strategies that fit in memory.
double searchExhaustively(CompileRequest request, const Cluster &cluster) {
  const StringList placements{"replicate", "shard(0)", "shard(1)"};
  const StringList schedules{"1f1b", "gpipe", "zero-bubble", "zero-bubble-v",
                             "interleaved"};
  std::unique_ptr<mlir::MLIRContext> context = createContext();
  double minSeconds = INFINITY;
  auto evaluateStrategy = [&](const std::vector<size_t> &indices) {
    int dp = 1 << indices[0], tp = 1 << indices[1],
        stageCount = 1 << indices[2];
    size_t upPlacement = indices[3], downPlacement = indices[4];
    size_t zeroStage = indices[5], schedule = indices[7];
    int microBatchCount = 1 << indices[6];
    if (dp * tp * stageCount > 4 ||
        (tp == 1 && upPlacement + downPlacement > 0) ||
        (dp == 1 && zeroStage > 0) || (stageCount == 1 && schedule > 0))
      return;
    request.strategy.text = std::format(
        R"json({{
        "optimizer": {{"type": "adam"}},
        "meshes": {{"m": {{"axes": ["dp", "tp"], "shape": [{}, {}]}}}},
        "place": [{{"match": "x", "placements": ["shard(0)", "replicate"]}},
                  {{"match": "up", "placements": ["replicate", "{}"]}},
                  {{"match": "down", "placements": ["replicate", "{}"]}}],
        "zero": {{"stage": {}}},
        "micro_batches": {},
        "pipeline": {{"stages": {}, "schedule": "{}"}}}})json",
        dp, tp, placements[upPlacement], placements[downPlacement], zeroStage,
        microBatchCount, stageCount, schedules[schedule]);
    try {
      program::Program program = lowerModel(*context, request).program;
      if (std::ranges::all_of(program.rankPrograms,
                              [&](const program::RankProgram &rankProgram) {
                                return static_cast<double>(
                                           rankProgram.deviceArenaBytes) <=
                                       cluster.memoryBytes;
                              }))
        minSeconds =
            std::min(minSeconds, simulateStep(program, cluster).stepSeconds);
    } catch (const InputError &error) {
      REQUIRE_THAT(error.what(), Catch::Contains("too few ops"));
    }
  };
  forEachCombination({3, 3, 3, 3, 3, 4, 3, 5}, evaluateStrategy);
  return minSeconds;
}

} // namespace

TEST_CASE("variable elimination finds the same minimum as brute force") {
  std::mt19937 engine(GENERATE(range(0, 100)));
  auto sampleCost = [&] { return static_cast<double>(engine() % 100); };
  PairwiseCostSolver solver;
  std::vector<size_t> domainSizes(2 + engine() % 6);
  for (size_t &size : domainSizes) {
    size = 1 + engine() % 4;
    std::vector<double> costs(size);
    std::ranges::generate(costs, sampleCost);
    solver.addVariable(costs);
  }
  for (size_t pairCount = engine() % 14; pairCount > 0; --pairCount)
    if (size_t a = engine() % domainSizes.size(),
        b = engine() % domainSizes.size();
        a != b)
      solver.addPairwiseCost(a, b,
                             [&](size_t, size_t) { return sampleCost(); });
  double minCost = INFINITY;
  forEachCombination(domainSizes, [&](const std::vector<size_t> &assignment) {
    minCost = std::min(minCost, solver.computeCost(assignment));
  });
  CHECK(solver.computeCost(solver.findMinimum()) == minCost);
  // With a table size limit, the assignment may be suboptimal but is in range.
  std::vector<size_t> approximation = solver.findMinimum(/*maxTableSize=*/1);
  CHECK(std::ranges::equal(approximation, domainSizes, std::less()));
}

TEST_CASE("the search matches exhaustive search on two-layer MLPs") {
  auto [batchSize, width, hiddenSize, memoryMiB] =
      GENERATE(table<int64_t, int64_t, int64_t, double>({
          {8, 16, 64, 1e6},
          {64, 4096, 16384, 1e6},
          {65536, 256, 1024, 1e6},
          {4096, 2048, 2048, 1e6},
          {65536, 256, 1024, 100},
          {2048, 2048, 8192, 215},
      }));
  CAPTURE(batchSize, width, hiddenSize, memoryMiB);
  Cluster cluster = Cluster::getDefault();
  cluster.gpusPerHost = 4;
  cluster.memoryBytes = memoryMiB * (1 << 20);
  CompileRequest request{
      {"model", createTwoLayerMlp(batchSize, width, hiddenSize)},
      {"strategy", R"({"optimizer": {"type": "adam"}})"}};
  Plan plan = searchPlans(request, cluster).bestPlan;
  CAPTURE(plan.strategy);
  CHECK(plan.fitsInMemory(cluster));
  CHECK(plan.stepSeconds ==
        Approx(searchExhaustively(request, cluster)).epsilon(1e-9));
}

TEST_CASE("glob patterns merge layer indices and common components") {
  CHECK(createGlobPatterns(
            {"h.0.q.weight", "h.1.q.weight", "h.0.up.weight", "h.1.up.weight"},
            {"h.0.down.weight"}) == StringList{"h.*.{q,up}.weight"});
  CHECK(createGlobPatterns({"h.8.mlp", "h.9.mlp", "h.10.mlp"}, {"h.11.mlp"}) ==
        StringList{"h.{[8-9],10}.mlp"});
}

TEST_CASE(
    "glob patterns match exactly the given names, even with metacharacters") {
  std::mt19937 engine(GENERATE(range(0, 200)));
  const StringList components{"h",  "0",     "1", "9",   "10", "w",
                              "a*", "{b,c}", "[", "x\\", "?",  ""};
  std::map<std::string, bool> shouldMatch;
  for (int index = 0; index < 40; ++index) {
    std::string name = components[engine() % 6];
    for (size_t remaining = engine() % 3; remaining > 0; --remaining)
      name += "." + components[engine() % components.size()];
    shouldMatch[name] = engine() % 3 != 0;
  }
  StringList names, excludedNames;
  for (const auto &[name, expected] : shouldMatch)
    (expected ? names : excludedNames).push_back(name);
  std::vector<Glob> globs;
  for (const std::string &pattern : createGlobPatterns(names, excludedNames))
    globs.emplace_back(pattern, "pattern");
  for (const auto &[name, expected] : shouldMatch) {
    CAPTURE(name);
    CHECK(std::ranges::any_of(globs, [&](const Glob &glob) {
            return glob.matches(name);
          }) == expected);
  }
}
