// Tests the CUDA back end. Every rank is a forked process, so the test process
// never initializes CUDA.

#include "runtime/Verify.h"
#include "test/unit/runtime/Conformance.h"

#include <catch2/catch.hpp>
#include <cmath>
#include <csignal>
#include <iostream>
#include <numeric>
#include <unistd.h>

using namespace meshwright;
using namespace meshwright::test;
using Catch::Contains;

namespace {

bool hasGpu() {
  static const bool isAvailable = [] {
    try {
      RankTest{ProgramBuilder(Device::Cuda, 1).buildProgram(),
               [](Executor &) {}}
          .run();
      return true;
    } catch (const InputError &error) {
      REQUIRE_THAT(error.what(),
                   Contains("GPU") && Contains("use --device cpu"));
      std::cout << "skipped: there is no GPU\n";
      return false;
    }
  }();
  return isAvailable;
}

/// result[i] += source[i] * factor, for int32s.
constexpr const char *kMultiplyAdd = R"(
.version 8.0
.target sm_75
.address_size 64
.visible .entry multiply_add(.param .u64 source, .param .u64 result, .param .u64 factor) {
  .reg .b32 %r<7>;
  .reg .b64 %rd<4>;
  mov.u32 %r0, %ctaid.x;
  mov.u32 %r1, %ntid.x;
  mov.u32 %r2, %tid.x;
  mad.lo.u32 %r3, %r0, %r1, %r2;
  ld.param.u64 %rd0, [source];
  ld.param.u64 %rd1, [result];
  ld.param.u64 %rd2, [factor];
  cvt.u32.u64 %r4, %rd2;
  mad.wide.u32 %rd0, %r3, 4, %rd0;
  mad.wide.u32 %rd1, %r3, 4, %rd1;
  ld.global.u32 %r5, [%rd0];
  ld.global.u32 %r6, [%rd1];
  mad.lo.u32 %r6, %r5, %r4, %r6;
  st.global.u32 [%rd1], %r6;
  ret;
})";

/// Operands have the layout [batch, position, head, head_dim], as a linear
/// layer produces.
struct AttentionCase {
  Attention call;

  int64_t getRowOffset(bool usesKeyStrides, int64_t batch, int64_t head,
                       int64_t position) const {
    AttentionStrides strides = call.strides[usesKeyStrides ? 1 : 0];
    return batch * strides.batch + head * strides.head +
           position * strides.position;
  }

  /// Adds the contribution of `query` to the reference outputs in `operands`.
  void addQuery(std::vector<std::vector<float>> &operands, int64_t batch,
                int64_t head, int64_t query) const {
    enum : uint8_t { Q, K, V, Out, Stats, DOut, DQ, DK, DV };
    int64_t row = getRowOffset(false, batch, head, query);
    auto getKeyRow = [&](int64_t key) {
      return getRowOffset(true, batch,
                          head / (call.headCount / call.kvHeadCount), key);
    };
    auto computeDot = [&](const float *a, const float *b) {
      return std::inner_product(a, a + call.headDim, b, 0.F);
    };
    auto addScaled = [&](float *destination, float factor,
                         const float *source) {
      for (int64_t i = 0; i < call.headDim; ++i)
        destination[i] += factor * source[i];
    };
    std::vector<float> probabilities(
        call.isCausal ? std::min(query + 1, call.keyLength) : call.keyLength);
    for (int64_t key = 0; key < std::ssize(probabilities); ++key)
      probabilities[key] =
          std::exp(call.scale *
                   computeDot(&operands[Q][row], &operands[K][getKeyRow(key)]));
    float total = std::reduce(probabilities.begin(), probabilities.end());
    operands[Stats][(batch * call.headCount + head) * call.queryLength +
                    query] = std::log(total);
    for (int64_t key = 0; key < std::ssize(probabilities); ++key)
      addScaled(&operands[Out][row], probabilities[key] /= total,
                &operands[V][getKeyRow(key)]);
    for (int64_t key = 0; key < std::ssize(probabilities); ++key) {
      float dScore =
          call.scale * probabilities[key] *
          (computeDot(&operands[DOut][row], &operands[V][getKeyRow(key)]) -
           computeDot(&operands[DOut][row], &operands[Out][row]));
      addScaled(&operands[DQ][row], dScore, &operands[K][getKeyRow(key)]);
      addScaled(&operands[DK][getKeyRow(key)], dScore, &operands[Q][row]);
      addScaled(&operands[DV][getKeyRow(key)], probabilities[key],
                &operands[DOut][row]);
    }
  }

  RankTest createTest(bool deterministic) {
    auto createStrides = [&](int64_t heads, int64_t positions) {
      return AttentionStrides{positions * heads * call.headDim, call.headDim,
                              heads * call.headDim};
    };
    AttentionStrides q = createStrides(call.headCount, call.queryLength),
                     k = createStrides(call.kvHeadCount, call.keyLength);
    call.strides = {q, k, k, q, {call.headCount * call.queryLength},
                    q, q, k, k};
    auto getValueType = [type = call.type](size_t i) {
      return i == 4 ? ElementType::F32 : type;
    };
    auto isInput = [](size_t i) { return i < 3 || i == 5; };

    ProgramBuilder builder(Device::Cuda, 1);
    builder.program.deterministic = deterministic;
    std::vector<std::vector<float>> values;
    std::vector<Buffer> buffers;
    std::vector<Operand> operands;
    for (size_t i = 0; i < call.strides.size(); ++i) {
      int64_t count = call.batchSize * call.strides[i].batch;
      values.push_back(isInput(i) ? generateRandomValues(count, i)
                                  : std::vector<float>(count));
      buffers.push_back(
          builder.allocate(count * getElementByteWidth(getValueType(i))));
      operands.push_back(i < 6 ? buffers[i].asInput() : buffers[i].asOutput());
    }
    for (int64_t i = 0; i < call.batchSize * call.headCount * call.queryLength;
         ++i)
      addQuery(values, i / call.queryLength / call.headCount,
               i / call.queryLength % call.headCount, i % call.queryLength);

    Attention forward = call, backward = call;
    forward.strides.resize(5);
    backward.isBackward = true;
    builder.addLaunch(Section::Gradients, forward,
                      {operands[0], operands[1], operands[2],
                       buffers[3].asOutput(), buffers[4].asOutput()});
    builder.addLaunch(Section::Gradients, backward, operands,
                      Stream::AuxiliaryCompute);
    return {builder.buildProgram(), [=](Executor &executor) {
              for (size_t i = 0; i < values.size(); ++i)
                if (isInput(i))
                  writeFloats(executor, buffers[i], getValueType(i), values[i]);
              executor.enqueueStep();
              executor.enqueueStep();
              for (size_t i = 0; i < values.size(); ++i) {
                std::vector<float> actual =
                    readFloats(executor, buffers[i], getValueType(i));
                double error = 0, norm = 0;
                for (size_t j = 0; j < actual.size(); ++j) {
                  error = std::hypot(error, actual[j] - values[i][j]);
                  norm = std::hypot(norm, values[i][j]);
                }
                checkOnRank(error < 1e-2 * norm,
                            std::format("operand {} has relative error {}", i,
                                        error / norm));
              }
            }};
  }
};

} // namespace

TEST_CASE("GPU matmuls match a reference loop", "[cuda]") {
  using enum ElementType;
  if (!hasGpu())
    return;
  auto [input, result] = GENERATE(std::pair(F32, F32), std::pair(BF16, BF16),
                                  std::pair(BF16, F32), std::pair(F16, F16));
  CHECK_NOTHROW(createMatmulTest(Device::Cuda, input, result).run());
}

TEST_CASE("fused attention matches a reference loop", "[cuda]") {
  if (!hasGpu())
    return;
  AttentionCase causal{
      {2, 3, 3, 128, 128, 64, ElementType::BF16, 0.125F, /*causal=*/true}};
  AttentionCase grouped{{2, 4, 2, 40, 72, 32, ElementType::F16, 0.25F}};
  AttentionCase shortSequence{
      {2, 2, 2, 24, 24, 64, ElementType::BF16, 0.125F, /*causal=*/true}};
  // More query blocks than a GPU has SMs.
  AttentionCase manyBlocks{
      {12, 8, 4, 333, 333, 8, ElementType::BF16, 1.F, /*causal=*/true}};
  AttentionCase fewKeys{
      {1, 2, 2, 300, 70, 56, ElementType::F16, 0.25F, /*causal=*/true}};
  AttentionCase fewQueries{
      {1, 2, 2, 70, 300, 16, ElementType::F16, 0.25F, /*causal=*/true}};
  AttentionCase largeScale{{1, 2, 2, 130, 650, 64, ElementType::F16, 2.F}};
  AttentionCase largeHead{
      {2, 2, 1, 136, 136, 128, ElementType::BF16, 0.125F, /*causal=*/true}};
  bool deterministic = GENERATE(false, true);
  for (AttentionCase *attentionCase :
       {&causal, &grouped, &shortSequence, &manyBlocks, &fewKeys, &fewQueries,
        &largeScale, &largeHead}) {
    CAPTURE(deterministic, attentionCase->call.queryLength,
            attentionCase->call.keyLength);
    CHECK_NOTHROW(attentionCase->createTest(deterministic).run());
  }
}

TEST_CASE("collectives and exchanges work through NCCL", "[cuda]") {
  if (hasGpu())
    CHECK_NOTHROW(createCommunicationTest(Device::Cuda, 4).run());
}

TEST_CASE(
    "queued steps each see their own batch, and a trace names their launches",
    "[cuda]") {
  if (!hasGpu())
    return;
  constexpr int64_t kCount = 1024, kSteps = 50;
  ProgramBuilder builder(Device::Cuda, 1);
  builder.program.kernels.push_back(
      {"multiply_add", Device::Cuda, kMultiplyAdd, 0, kCount / 128, 128});
  Buffer x =
      builder.addReplicated({"x", Role::Input, ElementType::I32, {kCount}});
  Buffer a = builder.allocate(x.bytes), b = builder.allocate(x.bytes),
         sum = builder.allocate(x.bytes);
  builder.addLaunch(Section::Gradients, ZeroFill{}, {a.asOutput()},
                    Stream::SmallKernels, "clear");
  builder.addLaunch(Section::Gradients, KernelCall{0, {{2}}},
                    {x.asInput(), a.asInputOutput()}, Stream::AuxiliaryCompute,
                    "double");
  builder.addLaunch(Section::Gradients, Copy{}, {x.asInput(), b.asOutput()},
                    Stream::Copy, "copy");
  builder.addLaunch(Section::Gradients, KernelCall{0, {{1}}},
                    {a.asInput(), b.asInputOutput()}, Stream::Compute, "join");
  builder.addLaunch(Section::Update, KernelCall{0, {{1}}},
                    {b.asInput(), sum.asInputOutput()},
                    Stream::AuxiliaryCompute, "sum");
  Program program = builder.buildProgram();
  CHECK_NOTHROW(runOnRanks(program, kTimeout, [&](const Rank &rank) {
    Executor executor(program, rank, {.enableTracing = true});
    for (int32_t step = 1; step <= kSteps; ++step) {
      if (step == kSteps)
        executor.getBackend().beginTrace();
      executor.feed([&](const Shard &, std::byte *out) {
        std::fill_n(reinterpret_cast<int32_t *>(out), kCount, step * step);
      });
      executor.enqueueStep();
    }
    int32_t expected = 3 * kSteps * (kSteps + 1) * (2 * kSteps + 1) / 6;
    checkOnRank(readBuffer<int32_t>(executor, sum) ==
                    std::vector(kCount, expected),
                "the sum");
    std::vector<std::string> names;
    for (const TraceEvent &event : executor.getBackend().endTrace()) {
      checkOnRank(event.start < event.end &&
                      event.end < event.start + 1'000'000,
                  "a duration");
      names.push_back(program.launchLabels[event.label]);
    }
    std::string order = std::format("{}", names);
    checkOnRank(
        std::erase(names, "copy") == 1 &&
            names == std::vector<std::string>{"clear", "double", "join", "sum"},
        order);
  }));
}

TEST_CASE("a plan with host kernels and NCCL verifies and trains", "[cuda]") {
  if (!hasGpu())
    return;
  TemporaryDirectory directory;
  writeRegressionData(directory / "data", 60);
  VerifyOptions verifyOptions;
  verifyOptions.steps = 2;
  CHECK(verify(createRegressionProgram(Device::Cuda, 2),
               createRegressionProgram(Device::Cuda, 1), verifyOptions)
            .failure == "");

  TrainOptions options;
  options.steps = 150;
  options.data.sources = {directory / "data"};
  options.save = directory / "saved";
  options.trace = directory / "trace.json";
  ProcessShared<float> loss;
  options.onStep = [&](const Progress &progress) {
    *loss = progress.report.loss;
  };
  CHECK(train(createRegressionProgram(Device::Cuda, 1), options).totalSteps ==
        150);
  CHECK(*loss < 1e-8);
  CHECK_THAT(readFileContent(options.trace),
             Contains("backward matmul") && Contains("host kernel"));
}

TEST_CASE("a GPU failure terminates the job and reports its cause", "[cuda]") {
  if (!hasGpu())
    return;
  RankTest killRankOne{createRegressionProgram(Device::Cuda, 2),
                       [](Executor &executor) {
                         executor.run(Section::Initialize);
                         executor.run(Section::Step);
                         if (executor.getTransport().getRank() == 1)
                           raise(SIGKILL);
                         executor.run(Section::Step);
                       }};
  CHECK_THROWS_WITH(killRankOne.run(), Contains("rank 1 died of signal 9"));

  ProgramBuilder builder(Device::Cuda, 1);
  builder.allocate(int64_t{1} << 42);
  CHECK_THROWS_WITH((RankTest{builder.buildProgram(), [](Executor &) {}}.run()),
                    Contains("MiB of GPU memory for the arena"));
}

TEST_CASE("a rank exits promptly after catching a peer timeout", "[cuda]") {
  if (!hasGpu())
    return;
  constexpr Seconds kPeerTimeout{30};
  constexpr int kExitStatus = 42;
  Program program = createRegressionProgram(Device::Cuda, 2);
  ProcessShared<Clock::time_point> failureTime;
  auto runRank = [&](const Rank &rank) {
    {
      Executor executor(program, rank, {});
      executor.run(Section::Initialize);
      executor.run(Section::Step);
      if (rank.getIndex() == 1)
        pause();
      try {
        executor.run(Section::Step);
      } catch (const RunError &) {
        *failureTime = Clock::now();
        // Turns a hang in the destructor or an exit handler into a failure.
        alarm(60);
      }
    }
    std::exit(kExitStatus);
  };
  CHECK_THROWS_WITH(runOnProcesses(2, kPeerTimeout, runRank),
                    std::format("rank 0 exited with status {}", kExitStatus));
  CHECK(Seconds(Clock::now() - *failureTime) < kPeerTimeout / 2);
}

TEST_CASE("an idle executor frees its GPU memory after a failure", "[cuda]") {
  if (!hasGpu())
    return;
  // A leak of each arena would exceed the memory of any GPU.
  constexpr int kExecutorCount = 48;
  ProgramBuilder builder(Device::Cuda, 1);
  builder.allocate(int64_t{8} << 30);
  Program program = builder.buildProgram();
  CHECK_NOTHROW(runOnRanks(program, kTimeout, [&](const Rank &rank) {
    // This executor keeps the primary context alive, and with it any leaked
    // memory.
    Executor first(program, rank, {});
    rank.failure.set();
    for (int i = 0; i < kExecutorCount; ++i)
      Executor executor(program, rank, {});
  }));
}
