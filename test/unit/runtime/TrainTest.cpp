// Tests `train`, `evaluate` and `verify`.

#include "runtime/Verify.h"
#include "test/unit/runtime/Programs.h"

#include <catch2/catch.hpp>
#include <cmath>

using namespace meshwright;
using namespace meshwright::test;
using Catch::Contains;

namespace {

struct TrainingFixture {
  TrainingFixture() {
    writeRegressionData(directory / "data", 60);
    options.data = {{directory / "data"}, /*shuffle=*/true};
    options.onStep = [this](const Progress &progress) {
      losses[progress.step] = progress.report.loss;
    };
  }

  TrainSummary runTraining(int rankCount, int64_t steps) {
    options.steps = steps;
    return train(createRegressionProgram(Device::Cpu, rankCount), options);
  }

  TemporaryDirectory directory;
  TrainOptions options;
  std::map<int64_t, float> losses;
};

} // namespace

TEST_CASE_METHOD(TrainingFixture,
                 "training reports every step and reduces the loss") {
  options.trace = directory / "trace.json";
  TrainSummary summary = runTraining(3, 200);
  CHECK(losses.size() == 200);
  CHECK(losses[200] < losses[1] * 1e-6);
  CHECK(summary.stepsRun == 200);
  CHECK(summary.medianStepSeconds > 0);
  CHECK(summary.peakBytes > summary.arenaBytes);
  CHECK_THAT(
      readFileContent(options.trace),
      Contains(R"("name":"sum of the gradient","ph":"X","pid":2,"tid":3)"));
}

TEST_CASE_METHOD(
    TrainingFixture,
    "the same options resume an interrupted run with bitwise equal losses") {
  runTraining(2, 100);
  std::map<int64_t, float> uninterrupted = std::exchange(losses, {});
  std::atomic<bool> stop = true;
  options.stop = &stop;
  options.load = directory / "saved";
  options.save = directory / "./saved/";
  TrainSummary first = runTraining(2, 100);
  CHECK((first.stopped && first.totalSteps == 1));
  stop = false;
  CHECK(runTraining(2, 100).stepsRun == 99);
  CHECK(losses == uninterrupted);
  CHECK(runTraining(2, 100).stepsRun == 0);
  options.save.clear();
  CHECK(runTraining(4, 5).totalSteps == 105);
}

TEST_CASE_METHOD(TrainingFixture,
                 "an exception from onStep saves before it propagates") {
  options.save = directory / "saved";
  int64_t lastObservedStep = 0;
  options.onStep = [&](const Progress &progress) {
    lastObservedStep = progress.step;
    throw std::logic_error("from the observer");
  };
  CHECK_THROWS_WITH(runTraining(2, 1000), "from the observer");
  CHECK(lastObservedStep == 1);
  options.onStep = {};
  options.load = std::exchange(options.save, {});
  CHECK(runTraining(2, 0).totalSteps > 0);
}

TEST_CASE_METHOD(TrainingFixture,
                 "evaluation concatenates the outputs of all batches") {
  options.save = directory / "saved";
  runTraining(2, 200);
  EvaluateOptions evaluation;
  evaluation.data.sources = options.data.sources;
  evaluation.load = options.save;
  evaluation.fullEpoch = true;
  evaluation.output = directory / "out";
  CHECK(evaluate(createRegressionEvaluator(3), evaluation) < 1e-8);
  ArrayMap outputs = readSafetensors(evaluation.output),
           data = readSafetensors(directory / "data");
  CHECK(outputs.at("loss").shape == std::vector<int64_t>{5});
  REQUIRE(outputs.at("y").shape == data.at("target").shape);
  for (int64_t i = 0; i < 240; ++i)
    REQUIRE(loadElement<float>(outputs.at("y").bytes.data(), i) ==
            Approx(loadElement<float>(data.at("target").bytes.data(), i))
                .margin(1e-4));
}

TEST_CASE("verify accepts a correct plan under any stream interleaving") {
  VerifyOptions options;
  options.steps = 3;
  options.executor = {.poisonArenas = true,
                      .reorderSeed = GENERATE(1, 2, 3),
                      .maxDelay = std::chrono::microseconds(200)};
  VerifyResult result =
      verify(createRegressionProgram(Device::Cpu, 4),
             createRegressionProgram(Device::Cpu, 1), options);
  CHECK(result.failure.empty());
  CHECK((result.largestError > 0 && result.largestError < 1e-5));
}

TEST_CASE("verify names the first value that differs") {
  auto getFailure = [](const Program &plan) {
    return verify(plan, createRegressionProgram(Device::Cpu, 1), {}).failure;
  };
  auto getFailureWithBug = [&](InjectedBug bug) {
    return getFailure(createRegressionProgram(Device::Cpu, 2, bug));
  };
  std::string gradientError =
      "model.mlir:3:8: error: the gradient of \"w\" at step 1 differs";
  CHECK_THAT(getFailureWithBug(InjectedBug::NoAllReduce),
             Contains(gradientError));
  CHECK_THAT(getFailureWithBug(InjectedBug::WrongScale),
             Contains(gradientError) && Contains("relative error 1,"));
  CHECK_THAT(getFailureWithBug(InjectedBug::WrongLearningRate),
             Contains("the update of \"w\" at step 1 differs"));
  CHECK_THAT(getFailureWithBug(InjectedBug::WrongLoss),
             Contains("the loss at step 1 differs"));
  CHECK_THAT(getFailureWithBug(InjectedBug::WrongInitialValue),
             Contains("the initial value of \"w\" differs"));

  Program scaled =
      createRegressionProgram(Device::Cpu, 2, InjectedBug::WrongScale);
  scaled.tensors.back().gradientScale = 2;
  CHECK(getFailure(scaled).empty());

  Program divergingReplicas = createRegressionProgram(Device::Cpu, 2);
  RankProgram &rankProgram = divergingReplicas.rankPrograms[0];
  std::get<KernelCall>(rankProgram.fragments[3].launches[0].call)
      .scalars[0]
      .tableIndex = rankProgram.shardBindings[0].replicaIndex.tableIndex;
  CHECK_THAT(getFailure(divergingReplicas),
             Contains("differs bitwise between rank 1 and the rank that owns"));
}
