// Tests saving, loading and merging checkpoints.

#include "runtime/Checkpoint.h"
#include "runtime/Gather.h"
#include "test/unit/runtime/Conformance.h"

#include <catch2/catch.hpp>
#include <csignal>
#include <sys/resource.h>
#include <thread>

using namespace meshwright;
using namespace meshwright::test;
using Catch::Contains;
namespace fs = std::filesystem;

namespace {

constexpr int64_t kCount = 144;
constexpr int32_t kWeight = 1, kOptimizerState = 2;

/// Returns a program with a weight that is sharded along one of `factors`, and
/// optimizer state in uneven flat shards, the last of which may be empty.
Program createShardedProgram(int rankCount, const std::vector<int64_t> &factors,
                             size_t shardedFactor) {
  ProgramBuilder builder(Device::Cpu, rankCount);
  builder.addSharded({"w", Role::Weight, ElementType::F32, {12, 12}}, factors,
                     shardedFactor);
  auto getBoundary = [&](int rank) {
    return rank == rankCount ? kCount : std::min<int64_t>(rank * 53, kCount);
  };
  builder.getRankProgram().shardBindings.push_back(
      {.tensorIndex = builder.addTensor(
           {"exp_avg/w", Role::OptimizerState, ElementType::F32, {12, 12}}),
       .factors = {{kCount, kCount}},
       .begin = builder.createRankDependentInt(getBoundary),
       .end = builder.createRankDependentInt(
           [&](int rank) { return getBoundary(rank + 1); }),
       .offset = {builder.allocate(kCount * 4).offset}});
  return builder.buildProgram();
}

std::vector<std::byte> getStepValues(int64_t step, int32_t tensor) {
  std::vector<float> values = generateRandomValues(kCount, step * 3 + tensor);
  Bytes bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

void saveStep(Executor &executor, const Path &directory, int64_t step) {
  executor.writeTensor(0, asBytes(step));
  for (int32_t tensor : {kWeight, kOptimizerState})
    executor.writeTensor(tensor, getStepValues(step, tensor));
  saveCheckpoint(executor, directory, /*overwrite=*/true);
}

void saveProgram(const Program &program, const Path &directory, int64_t step) {
  RankTest{program,
           [&](Executor &executor) { saveStep(executor, directory, step); }}
      .run();
}

struct LoadedState {
  int64_t step = 0;
  std::vector<std::byte> weight, optimizerState;

  bool isConsistent() const {
    return weight == getStepValues(step, kWeight) &&
           optimizerState == getStepValues(step, kOptimizerState);
  }
};

LoadedState loadState(const Path &path,
                      const Program &program = createShardedProgram(2, {12, 12},
                                                                    1)) {
  LoadedState state;
  RankTest{program,
           [&](Executor &executor) {
             initializeState(executor, path);
             Gatherer gatherer(executor);
             LoadedState rankState{executor.readStepCount(),
                                   gatherer.gather(kWeight).bytes,
                                   gatherer.gather(kOptimizerState).bytes};
             if (executor.getTransport().getRank() == 0)
               state = rankState;
           }}
      .run();
  return state;
}

int64_t countFiles(const Path &directory) {
  return std::distance(fs::directory_iterator(directory), {});
}

} // namespace

TEST_CASE("a checkpoint loads under any plan, and merges to the same bytes") {
  TemporaryDirectory directory;
  std::array plans{createShardedProgram(1, {kCount}, 0),
                   createShardedProgram(3, {12, 12}, 0),
                   createShardedProgram(4, {12, 12}, 1),
                   createShardedProgram(4, {3, 4, 12}, 1)};
  writeArrays(directory / "unsharded",
              {{"w",
                ElementType::F32,
                {12, 12},
                generateRandomValues(kCount, 7 * 3 + kWeight)}});
  for (const Program &savingPlan : plans) {
    saveProgram(savingPlan, directory / "saved", 7);
    CHECK(countFiles(directory / "saved") == savingPlan.rankCount + 1);
    for (const Program &loadingPlan : plans) {
      LoadedState state = loadState(directory / "saved", loadingPlan);
      CHECK((state.step == 7 && state.isConsistent()));
    }
    mergeCheckpoint(directory / "saved", directory / "merged");
    CHECK(readFileContent(directory / "merged") ==
          readFileContent(directory / "unsharded"));
  }
}

TEST_CASE("plain weights load from one file or several, converting types") {
  TemporaryDirectory directory;
  Path file = directory / "part-1.safetensors",
       index = directory / "model.safetensors.index.json";
  writeArrays(file, {{"w",
                      GENERATE(ElementType::BF16, ElementType::F16),
                      {12, 12},
                      generateRandomValues(kCount, kWeight)}});
  replaceFile(index,
              R"({"metadata": {}, "weight_map": {"w": "part-1.safetensors"}})");
  for (const Path &path : {file, index, directory.path})
    CHECK(loadState(path).weight == getStepValues(0, kWeight));

  replaceFile(index, R"({"weight_map": {"w": "../part-1.safetensors"}})");
  CHECK_THROWS_WITH(loadState(index),
                    Contains("is not a file in the same directory"));
  writeArrays(
      file,
      {{"w", ElementType::F32, {kCount}, generateRandomValues(kCount, 0)}});
  CHECK_THROWS_WITH(loadState(file),
                    Contains("is F32[144], but the model needs F32[12, 12]"));
  writeArrays(file, {});
  CHECK_THROWS_WITH(loadState(file), Contains("there is no weight \"w\""));
}

TEST_CASE("loading rejects a corrupt checkpoint") {
  TemporaryDirectory directory;
  saveProgram(createShardedProgram(3, {12, 12}, 0), directory.path, 1);
  Path shard = directory / "shard-1-rank-1.safetensors",
       index = directory / "index.json";
  auto replaceInFile = [](const Path &path, const std::string &from,
                          const std::string &to) {
    std::string content = readFileContent(path);
    replaceFile(path, content.replace(content.find(from), from.size(), to));
  };
  std::string message;
  SECTION("flipped bit") {
    std::string content = readFileContent(shard);
    content.back() ^= 1;
    replaceFile(shard, content);
    message = "the checksum of \"exp_avg/w\" does not match";
  }
  SECTION("missing shard file") {
    fs::remove(shard);
    message = "cannot read the file";
  }
  SECTION("changed shard offset") {
    replaceInFile(index, "[12,4,4]", "[12,5,4]");
    message = "the index is corrupt";
  }
  SECTION("unsupported version") {
    replaceInFile(index, "\"version\":2", "\"version\":4");
    message = "has version 4";
  }
  CHECK_THROWS_MATCHES(
      loadState(directory.path), InputError,
      Catch::Predicate<InputError>([&](const InputError &error) {
        return Contains(message).match(error.what());
      }));
}

TEST_CASE("saving does not modify a directory that is not a checkpoint") {
  TemporaryDirectory directory;
  Path file = directory / GENERATE("notes.txt", "index.json",
                                   "shard-1-rank-0.safetensors.old");
  replaceFile(file, "{}");
  CHECK_THROWS_AS(
      saveProgram(createShardedProgram(1, {kCount}, 0), directory.path, 1),
      InputError);
  CHECK((countFiles(directory.path) == 1 && readFileContent(file) == "{}"));
}

TEST_CASE("a checkpoint stays valid if a save is killed or the disk is full") {
  TemporaryDirectory directory;
  Program program = createShardedProgram(2, {12, 12}, 0);
  saveProgram(program, directory.path, 0);
  for (int trial = 0; trial < 30; ++trial) {
    RankTest saveForever{
        program, [&](Executor &executor) {
          std::jthread killThread([&] {
            std::this_thread::sleep_for(
                std::chrono::microseconds(splitMix64(trial) % 10'000));
            if (executor.getTransport().getRank() == trial % 2)
              raise(SIGKILL);
          });
          for (int64_t step = 1;; ++step)
            saveStep(executor, directory.path, step);
        }};
    REQUIRE_THROWS_WITH(
        runOnProcesses(2, kTimeout, saveForever.getRankFunction()),
        Contains("signal 9"));
    REQUIRE(loadState(directory.path).isConsistent());
  }

  saveProgram(program, directory.path, 5);
  CHECK(countFiles(directory.path) == 3);
  RankTest saveAboveSizeLimit{program, [&](Executor &executor) {
                                rlimit limit{300, 300};
                                std::signal(SIGXFSZ, SIG_IGN);
                                setrlimit(RLIMIT_FSIZE, &limit);
                                saveStep(executor, directory.path, 6);
                              }};
  CHECK_THROWS_WITH(
      runOnProcesses(2, kTimeout, saveAboveSizeLimit.getRankFunction()),
      Contains("File too large"));
  CHECK(loadState(directory.path).step == 5);
}
