// Tests that stream assignment overlaps communication with compute, and that no
// execution order that the streams allow changes a result.

#include "runtime/Gather.h"
#include "runtime/io/Dataset.h"
#include "test/unit/passes/TestModels.h"

#include <catch2/catch.hpp>
#include <format>

namespace meshwright::test {
namespace {

using namespace program;

using Weights = std::vector<std::vector<std::byte>>;

/// Returns the weights after three training steps. The ranks run as threads,
/// whose sends are unbuffered, so an ordering error causes a deadlock.
Weights trainAndGetWeights(const Program &program,
                           const runtime::ExecutorOptions &options) {
  Weights weights;
  runtime::Dataset syntheticData(program);
  auto trainRank = [&](const runtime::Rank &rank) {
    runtime::Executor executor(program, rank, options);
    executor.run(runtime::Section::Initialize);
    executor.run(runtime::Section::RefreshWeights);
    executor.feed(syntheticData, 0);
    for (int step = 0; step < 3; ++step)
      executor.run(runtime::Section::Step);
    runtime::Gatherer gatherer(executor);
    for (int32_t index = 0; index < std::ssize(program.tensors); ++index) {
      if (program.tensors[index].role != Role::Weight)
        continue;
      std::vector<std::byte> bytes = gatherer.gatherGlobalTensor(index);
      if (rank.getIndex() == 0)
        weights.push_back(std::move(bytes));
    }
  };
  runtime::runOnThreads(program.rankCount, Seconds(60), trainRank);
  return weights;
}

/// Checks that in-order execution gives the same weights as random orders that
/// the streams allow, with random delays and arenas that are filled with NaN.
void checkOrderIndependence(const Program &program) {
  Weights expected = trainAndGetWeights(program, {});
  REQUIRE(!expected.empty());
  for (uint64_t seed = 0; seed < 4; ++seed) {
    CAPTURE(seed);
    CHECK((expected ==
           trainAndGetWeights(program,
                              {.poisonArenas = true,
                               .reorderSeed = seed,
                               .maxDelay = std::chrono::microseconds(200)})));
  }
}

TEST_CASE("overlap is free of races when parameters are used out of order") {
  const char *model = R"(!t = tensor<12x12xf32>
func.func @model(%x: !t {nn.name = "x"}) -> tensor<f32> {
  %a = nn.parameter "a" normal(0.0, 0.5) : !t
  %b = nn.parameter "b" normal(0.0, 0.5) : !t
  %c = nn.parameter "c" normal(0.0, 0.5) : !t
  %0 = nn.linear %x, %a : !t
  %1 = nn.linear %0, %c : !t
  %2 = nn.linear %1, %b : !t
  %3 = nn.tanh %2 : !t
  %loss = nn.mean %3 : (!t) -> tensor<f32>
  return %loss : tensor<f32>
})";
  int zeroStage = GENERATE(0, 1, 2, 3);
  std::string extraEntries = GENERATE(
      R"("micro_batches": 1)", R"("micro_batches": 2, "precision": "bf16")");
  CAPTURE(zeroStage, extraEntries);
  checkOrderIndependence(compileModel(
      model,
      std::format(R"({}, {},
        "optimizer": {{"lr": 0.1, "momentum": 0.9, "clip_norm": 0.1}},
        "gradient_sync": {{"bucket_bytes": 1}})",
                  buildDataParallelEntries("x", 3, zeroStage), extraEntries)));
}

TEST_CASE("pipeline schedules give equal weights under random delays") {
  // The interleaved and ZB-V schedules have 4 stages on 2 devices, so forward
  // activations are sent in both directions.
  std::string schedule =
      GENERATE("gpipe", "1f1b", "interleaved", "zero-bubble", "zero-bubble-v");
  int replicaCount = GENERATE(1, 2);
  CAPTURE(schedule, replicaCount);
  checkOrderIndependence(compileModel(
      buildMlpModel(8, 10, 16),
      std::format(
          R"({}, "optimizer": {{"lr": 0.1}}, "micro_batches": 5,
                     "pipeline": {{"stages": 2, "schedule": "{}"}})",
          buildDataParallelEntries("x", replicaCount, replicaCount > 1 ? 3 : 0),
          schedule)));
}

/// Whether `first` and `second` access a common byte that at least one writes.
bool hasMemoryConflict(const RankProgram &rankProgram, const Launch &first,
                       const Launch &second) {
  for (const Operand &lhs : first.operands)
    for (const Operand &rhs : second.operands) {
      int64_t lhsOffset = rankProgram.resolveValue(lhs.offset, 0);
      int64_t rhsOffset = rankProgram.resolveValue(rhs.offset, 0);
      if ((lhs.isWritten || rhs.isWritten) && lhs.space == rhs.space &&
          lhsOffset < rhsOffset + rhs.byteCount &&
          rhsOffset < lhsOffset + lhs.byteCount)
        return true;
    }
  return false;
}

/// Returns, for each communication launch of at least `minBytes`, whether a
/// matmul can run concurrently, that is, whether neither launch depends on the
/// other, directly or transitively.
std::vector<bool> findOverlappedCollectives(const RankProgram &rankProgram,
                                            int64_t minBytes) {
  std::vector<Launch> launches;
  for (const Task &task : rankProgram.gradients) {
    REQUIRE(task.frameOffsets.empty());
    for (const Launch &launch :
         rankProgram.fragments[task.fragmentIndex].launches)
      launches.push_back(launch);
  }
  size_t count = launches.size();
  std::vector dependsOn(count, std::vector<bool>(count));
  for (size_t consumer = 0; consumer < count; ++consumer)
    for (size_t producer = 0; producer < consumer; ++producer) {
      if (launches[producer].stream != launches[consumer].stream &&
          !hasMemoryConflict(rankProgram, launches[producer],
                             launches[consumer]))
        continue;
      dependsOn[consumer][producer] = true;
      for (size_t ancestor = 0; ancestor < producer; ++ancestor)
        dependsOn[consumer][ancestor] =
            dependsOn[consumer][ancestor] || dependsOn[producer][ancestor];
    }

  std::vector<bool> isOverlapped;
  for (size_t collective = 0; collective < count; ++collective) {
    if (launches[collective].stream != Stream::Communication ||
        launches[collective].operands[0].byteCount < minBytes)
      continue;
    isOverlapped.push_back(false);
    for (size_t matmul = 0; matmul < count; ++matmul)
      if (std::holds_alternative<Matmul>(launches[matmul].call) &&
          !dependsOn[matmul][collective] && !dependsOn[collective][matmul])
        isOverlapped.back() = true;
  }
  return isOverlapped;
}

TEST_CASE("a matmul overlaps the collective of every bucket except the last") {
  constexpr int kLayerCount = 6, kHiddenSize = 1024, kRankCount = 4;
  int zeroStage = GENERATE(0, 1, 2, 3);
  std::string deterministic = GENERATE("false", "true");
  CAPTURE(zeroStage, deterministic);
  Program program = compileModel(
      buildMlpModel(kLayerCount, 256, kHiddenSize),
      std::format(R"({}, "gradient_sync": {{"bucket_bytes": 1}},
                     "deterministic": {})",
                  buildDataParallelEntries("x", kRankCount, zeroStage),
                  deterministic),
      Device::Cuda);
  std::vector<bool> isOverlapped = findOverlappedCollectives(
      program.rankPrograms[0], 4 * kHiddenSize * kHiddenSize / kRankCount);
  CAPTURE(isOverlapped);
  REQUIRE(isOverlapped.size() >= kLayerCount);

  // Under ZeRO, the all-gather of the first layer's weights cannot overlap
  // either. A deterministic all-reduce is two launches: an exchange and a
  // gather.
  int exposedPrefix = zeroStage > 0;
  int exposedSuffix = zeroStage == 0 && deterministic == "true" ? 2 : 1;
  CHECK(std::count(isOverlapped.begin() + exposedPrefix,
                   isOverlapped.end() - exposedSuffix, false) == 0);
}

} // namespace
} // namespace meshwright::test
