// Tests the bounds on arena size and code size under ZeRO and the pipeline
// schedules.

#include "runtime/Train.h"
#include "test/unit/passes/TestModels.h"

#include <catch2/catch.hpp>
#include <format>
#include <numeric>

namespace meshwright::test {
namespace {

using namespace program;

int64_t getMaxArenaBytes(const Program &program) {
  return std::ranges::max(program.rankPrograms, {},
                          &RankProgram::deviceArenaBytes)
      .deviceArenaBytes;
}

int64_t countElements(const Tensor &tensor) {
  return std::reduce(tensor.shape.begin(), tensor.shape.end(), int64_t{1},
                     std::multiplies());
}

/// Returns the size of the master weights and optimizer state, maximum over
/// ranks.
int64_t getMaxOptimizerBytes(const Program &program) {
  int64_t maxBytes = 0;
  for (const RankProgram &rankProgram : program.rankPrograms)
    for (size_t rankIndex = 0; rankIndex < rankProgram.ranks.size();
         ++rankIndex) {
      int64_t bytes = 0;
      for (const TensorShardBinding &binding : rankProgram.shardBindings) {
        const Tensor &tensor = program.tensors[binding.tensorIndex];
        if (tensor.role == Role::Weight || tensor.role == Role::OptimizerState)
          bytes += getElementByteWidth(tensor.type) *
                   (rankProgram.resolveValue(binding.end, rankIndex) -
                    rankProgram.resolveValue(binding.begin, rankIndex));
      }
      maxBytes = std::max(maxBytes, bytes);
    }
  return maxBytes;
}

TEST_CASE("GPT-2 model state size matches the formulas of the ZeRO paper") {
  constexpr double kRankCount = 8, kBucketBytes = 32 << 20;
  int zeroStage = GENERATE(0, 1, 2, 3);
  int microBatchCount = GENERATE(1, 2);
  // With 16 tokens per rank, activations are negligible beside model state.
  Program program = compileModel(
      replaceAll(readExample("gpt2/model.mlir"), "1024", "8"),
      std::format(R"({}, "precision": "bf16", "micro_batches": {},
                     "optimizer": {{"type": "adamw", "clip_norm": 1}})",
                  buildDataParallelEntries("ids", kRankCount, zeroStage),
                  microBatchCount),
      Device::Cuda);

  double parameterCount = 0, maxTensorElements = 0;
  for (const Tensor &tensor : program.tensors)
    if (tensor.role == Role::Weight) {
      parameterCount += countElements(tensor);
      maxTensorElements =
          std::max<double>(maxTensorElements, countElements(tensor));
    }
  REQUIRE(parameterCount > 123e6);

  // Each parameter has a bf16 weight, an f32 gradient, and an f32 master weight
  // with two Adam moments. Stage 1 stores unsharded gradients only to
  // accumulate them over micro-batches.
  bool shardsGradients =
      zeroStage >= 2 || (zeroStage == 1 && microBatchCount == 1);
  double stateBytes = parameterCount * (2 / (zeroStage >= 3 ? kRankCount : 1) +
                                        4 / (shardsGradients ? kRankCount : 1) +
                                        12 / (zeroStage >= 1 ? kRankCount : 1));
  // Temporary gradient buckets: that of the tied embedding table, and two of
  // `kBucketBytes`.
  double bucketBytes = 4 * maxTensorElements + 2 * kBucketBytes;
  // The embedding lookup reads the table in f32, so the table is gathered in
  // f32 and then cast. Stages 1 and 2 also store the bf16 shard that is the
  // source of their all-gather.
  if (zeroStage == 3)
    bucketBytes += (4 + 2) * maxTensorElements;
  else if (zeroStage > 0)
    stateBytes += 4 * maxTensorElements + 2 * parameterCount / kRankCount;
  auto arenaBytes = static_cast<double>(getMaxArenaBytes(program));
  CAPTURE(zeroStage, microBatchCount, stateBytes, bucketBytes, arenaBytes);
  CHECK(getMaxOptimizerBytes(program) ==
        Approx(12 * parameterCount / (zeroStage >= 1 ? kRankCount : 1))
            .epsilon(0.05));
  CHECK(arenaBytes <= 1.05 * stateBytes + bucketBytes);
}

TEST_CASE(
    "training allocates the planned arena and its peak memory does not grow") {
  Program program = compileModel(buildMlpModel(4, 16, 64),
                                 buildDataParallelEntries("x", 2, 3));
  runtime::TrainOptions options;
  runtime::TrainSummary shortRun = runtime::train(program, options);
  options.steps = 100;
  CHECK(shortRun.arenaBytes == getMaxArenaBytes(program));
  CHECK(runtime::train(program, options).peakBytes == shortRun.peakBytes);
}

TEST_CASE("1f1b stores activations for at most one micro-batch per stage") {
  constexpr int kStageCount = 4, kMicroBatchSize = 4096, kHiddenSize = 64;
  // Excludes the input, whose size is proportional to `microBatchCount`.
  auto getFirstStageArenaBytes = [&](const char *schedule,
                                     int microBatchCount) {
    Program program = compileModel(
        buildMlpModel(4 * kStageCount, kMicroBatchSize * microBatchCount,
                      kHiddenSize),
        std::format(R"("micro_batches": {},
                       "pipeline": {{"stages": {}, "schedule": "{}"}})",
                    microBatchCount, kStageCount, schedule),
        Device::Cuda);
    REQUIRE(program.rankPrograms[0].ranks == std::vector{0});
    return program.rankPrograms[0].deviceArenaBytes -
           int64_t{4} * kMicroBatchSize * kHiddenSize * microBatchCount;
  };
  // GPipe stores the activations of all micro-batches, so its arena measures
  // their size.
  int64_t fullPipelineBytes = getFirstStageArenaBytes("gpipe", kStageCount);
  int64_t bytesPerMicroBatch =
      getFirstStageArenaBytes("gpipe", kStageCount + 1) - fullPipelineBytes;
  REQUIRE(bytesPerMicroBatch >= 3 * 4 * kMicroBatchSize * kHiddenSize);
  for (int microBatchCount : {8, 32}) {
    CAPTURE(microBatchCount, bytesPerMicroBatch);
    CHECK(getFirstStageArenaBytes("1f1b", microBatchCount) <
          fullPipelineBytes + bytesPerMicroBatch);
  }
}

TEST_CASE("launch count is independent of the micro-batch count") {
  auto countLaunches = [](int microBatchCount) {
    Program program = compileModel(
        buildMlpModel(8, 64, 16),
        std::format(R"("pipeline": {{"stages": 2, "schedule": "zero-bubble-v"}},
                       "micro_batches": {})",
                    microBatchCount));
    size_t launchCount = 0;
    for (const RankProgram &rankProgram : program.rankPrograms)
      for (const Fragment &fragment : rankProgram.fragments)
        launchCount += fragment.launches.size();
    return launchCount;
  };
  CHECK(countLaunches(32) == countLaunches(4));
}

} // namespace
} // namespace meshwright::test
