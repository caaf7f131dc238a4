// Tests the CPU back end.

#include "test/unit/runtime/Conformance.h"

#include <catch2/catch.hpp>
#include <cmath>
#include <csignal>

using namespace meshwright;
using namespace meshwright::test;

TEST_CASE("CPU matmuls match a reference loop") {
  CHECK_NOTHROW(
      createMatmulTest(Device::Cpu, ElementType::F32, ElementType::F32).run());
}

TEST_CASE("collectives and exchanges work among threads") {
  CHECK_NOTHROW(createCommunicationTest(Device::Cpu, GENERATE(3, 4)).run());
}

TEST_CASE("reductions use group order, accumulate in f32, and propagate NaN") {
  auto runAllReduce = [](Collective call, std::vector<float> valuesByRank) {
    ProgramBuilder builder(Device::Cpu, 3);
    call.groupIndex = {builder.addGroup({2, 0, 1})};
    Buffer value = builder.allocate(getElementByteWidth(call.type));
    builder.addLaunch(Section::Gradients, call,
                      {value.asInput(), value.asOutput()});
    RankTest{builder.buildProgram(),
             [&](Executor &executor) {
               float &rankValue =
                   valuesByRank[executor.getTransport().getRank()];
               writeFloats(executor, value, call.type, {rankValue});
               executor.run(Section::Step);
               rankValue = readFloats(executor, value, call.type)[0];
             }}
        .run();
    return valuesByRank[1];
  };
  CHECK(runAllReduce({}, {1e9F, 1, -1e9F}) == 1);
  CHECK(runAllReduce({.type = ElementType::BF16}, {1, 1, 256}) == 258);
  for (ReductionKind reduction : {ReductionKind::Max, ReductionKind::Min}) {
    CHECK(std::isnan(runAllReduce({.reduction = reduction}, {1, 2, NAN})));
    CHECK(std::isnan(runAllReduce({.reduction = reduction}, {NAN, 1, 2})));
  }
}

TEST_CASE("signals stay blocked after a GEMM until communication or the "
          "section's end") {
  static constexpr auto isSignalBlocked = [] {
    sigset_t mask;
    pthread_sigmask(SIG_BLOCK, nullptr, &mask);
    return sigismember(&mask, SIGUSR1) == 1;
  };
  auto recordSignalMask = [](void *const *operands, const int64_t *scalars,
                             int64_t, int64_t) {
    static_cast<int32_t *>(operands[0])[scalars[0]] = isSignalBlocked();
  };
  ProgramBuilder builder(Device::Cpu, 2);
  Buffer a = builder.allocate(4), c = builder.allocate(4),
         masks = builder.allocate(16);
  auto addProbe = [&](int64_t index) {
    builder.addHostKernel(Section::Gradients, recordSignalMask,
                          {masks.asInputOutput()}, {{index}});
  };
  auto addMatmul = [&] {
    builder.addLaunch(Section::Gradients,
                      Matmul{.a = {0, 1}, .b = {0, 1}, .c = {0, 1}},
                      {a.asInput(), a.asInput(), c.asOutput()});
  };
  addProbe(0);
  addMatmul();
  addProbe(1);
  builder.addLaunch(Section::Gradients, Collective{},
                    {c.asInput(), c.asOutput()});
  addProbe(2);
  addMatmul();
  addProbe(3);
  RankTest test{builder.buildProgram(), [&](Executor &executor) {
                  executor.run(Section::Step);
                  checkOnRank(readBuffer<int32_t>(executor, masks) ==
                                  std::vector{0, 1, 0, 1},
                              "the signal mask during the step");
                  checkOnRank(!isSignalBlocked(),
                              "the signal mask after the step");
                }};
  CHECK_NOTHROW(test.run());
}

TEST_CASE("every block of a large kernel runs once") {
  constexpr int64_t kBlockCount = 100'001;
  ProgramBuilder builder(Device::Cpu, 1);
  Buffer counts = builder.allocate(kBlockCount * 4);
  auto incrementCounts = [](void *const *operands, const int64_t *scalars,
                            int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i)
      static_cast<int32_t *>(operands[0])[i] +=
          static_cast<int32_t>(scalars[0]);
  };
  builder.addHostKernel(Section::Gradients, incrementCounts,
                        {counts.asInputOutput()}, {{7}}, kBlockCount);
  Program program = builder.buildProgram();
  SingleRankTransport transport(kTimeout);
  Rank rank{transport, /*threads=*/3};
  Executor executor(program, rank);
  executor.run(Section::Step);
  CHECK(std::ranges::count(readBuffer<int32_t>(executor, counts), 7) ==
        kBlockCount);
}

TEST_CASE("operand addresses depend on the task's frames and micro-batch") {
  ProgramBuilder builder(Device::Cpu, 1);
  builder.program.microBatchCount = 2;
  Buffer input = builder.allocate(8), result = builder.allocate(8);
  builder.getRankProgram().valueTables.push_back({{}, {0, 4}});
  builder.getRankProgram().valueTables.push_back({{}, {0, 1}});
  auto last =
      static_cast<int32_t>(builder.getRankProgram().valueTables.size() - 1);
  builder.getRankProgram().shardBindings.push_back(
      {.tensorIndex =
           builder.addTensor({"x", Role::Input, ElementType::I32, {2}}),
       .factors = {{2, 1, {0, last}}},
       .end = {1},
       .offset = {input.offset, last - 1},
       .microBatchCount = 2});
  builder.addLaunch(
      Section::Gradients, Copy{},
      {{MemorySpace::Device, -1, {input.offset, last - 1}, 4, true, false},
       {MemorySpace::Device, 0, {}, 4, false, true}});
  builder.getRankProgram().gradients = {{2, 0, {result.offset + 4}},
                                        {2, 1, {result.offset}}};
  Program program = builder.buildProgram();
  SingleRankTransport transport(kTimeout);
  Rank rank{transport};
  Executor executor(program, rank, {.poisonArenas = true});
  CHECK(std::isnan(readBuffer<float>(executor, result)[0]));
  executor.feed([](const Shard &shard, std::byte *buffer) {
    storeElement(
        buffer, 0,
        static_cast<int32_t>(10 + shard.region.getRunAt(0).globalIndex));
  });
  executor.run(Section::Step);
  CHECK(readBuffer<int32_t>(executor, result) == std::vector{11, 10});
}
