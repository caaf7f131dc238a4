// Tests launch dependencies and shard intersection against brute force.

#include "runtime/cpu/RandomOrder.h"
#include "test/unit/runtime/Programs.h"

#include <bitset>
#include <catch2/catch.hpp>
#include <set>

using namespace meshwright;
using namespace meshwright::test;

namespace {

constexpr int kLaunchCount = 40;

Program generateRandomLaunches(std::mt19937_64 &random) {
  ProgramBuilder builder(Device::Cpu, 1);
  for (int i = 0; i < kLaunchCount; ++i) {
    std::vector<Operand> operands(random() % 3);
    for (Operand &operand : operands)
      operand = {MemorySpace::Device,
                 -1,
                 {static_cast<int64_t>(random() % 40)},
                 static_cast<int64_t>(random() % 8),
                 random() % 4 != 0,
                 random() % 3 == 0};
    builder.addLaunch(Section::Gradients, KernelCall{}, operands,
                      static_cast<Stream>(random() % kStreamCount));
  }
  return builder.program;
}

bool mustPrecede(const Launch &a, const Launch &b) {
  for (const Operand &x : a.operands)
    for (const Operand &y : b.operands)
      if (std::max(x.offset.constant, y.offset.constant) <
              std::min(x.offset.constant + x.byteCount,
                       y.offset.constant + y.byteCount) &&
          ((x.isWritten && (y.isRead || y.isWritten)) ||
           (x.isRead && y.isWritten)))
        return true;
  return a.stream == b.stream;
}

ShardRegion generateRandomRegion(const std::vector<int64_t> &sizes,
                                 std::mt19937_64 &random) {
  auto sampleBelow = [&](int64_t limit) {
    return static_cast<int64_t>(random() % limit);
  };
  ShardRegion region;
  int64_t count = 1;
  for (int64_t size : sizes) {
    int64_t extent = sampleBelow(2) == 0 ? size : 1 + sampleBelow(size);
    region.factors.push_back({size, sampleBelow(size - extent + 1), extent});
    count *= extent;
  }
  region.begin = sampleBelow(count);
  region.end = region.begin + 1 + sampleBelow(count - region.begin);
  return region;
}

std::vector<int64_t> listGlobalIndices(const ShardRegion &region) {
  std::vector<int64_t> indices{0};
  for (ShardRegion::Factor factor : region.factors) {
    std::vector<int64_t> extendedIndices;
    for (int64_t outer : indices)
      for (int64_t i = 0; i < factor.extent; ++i)
        extendedIndices.push_back(outer * factor.size + factor.offset + i);
    indices = extendedIndices;
  }
  return {indices.begin() + region.begin, indices.begin() + region.end};
}

} // namespace

TEST_CASE("predecessors are the transitive reduction of the conflicts") {
  std::mt19937_64 random(GENERATE(range(0, 100)));
  Program program = generateRandomLaunches(random);
  std::array<std::byte, 2048> arena{};
  LaunchList launches(program, 0, {arena.data(), nullptr});
  std::span<const ResolvedLaunch> step =
      launches.getSectionLaunches(Section::Step);
  std::vector<std::vector<int32_t>> actual = findPredecessors(step),
                                    expected(kLaunchCount);

  std::vector<std::bitset<kLaunchCount>> ancestors(kLaunchCount);
  for (int later = 0; later < kLaunchCount; ++later) {
    for (int earlier = later - 1; earlier >= 0; --earlier) {
      if (ancestors[later][earlier] ||
          !mustPrecede(*step[earlier].launch, *step[later].launch))
        continue;
      expected[later].push_back(earlier);
      (ancestors[later] |= ancestors[earlier]).set(earlier);
    }
    std::ranges::sort(actual[later], std::greater());
  }
  CHECK(actual == expected);

  std::vector<int32_t> order = sampleLaunchOrder(step, random);
  std::bitset<kLaunchCount> done, tooEarly;
  for (int32_t index : order) {
    tooEarly[index] = (ancestors[index] & ~done).any();
    done.set(index);
  }
  CHECK((done.all() && tooEarly.none()));
}

TEST_CASE("reordering exposes a read that was not declared") {
  bool isDeclared = GENERATE(true, false);
  ProgramBuilder builder(Device::Cpu, 1);
  Buffer a = builder.allocate(1), b = builder.allocate(1);
  Operand source = a.asInput();
  source.isRead = isDeclared;
  builder.addLaunch(Section::Gradients, ZeroFill{}, {a.asOutput()});
  builder.addLaunch(Section::Gradients, Copy{}, {source, b.asOutput()},
                    Stream::AuxiliaryCompute);
  Program program = builder.buildProgram();
  SingleRankTransport transport(kTimeout);
  Rank rank{transport};
  std::set<uint8_t> results;
  for (uint64_t seed = 0; seed < 30; ++seed) {
    Executor executor(program, rank,
                      {.poisonArenas = true, .reorderSeed = seed});
    executor.run(Section::Step);
    results.insert(readBuffer<uint8_t>(executor, b)[0]);
  }
  CHECK(results.size() == (isDeclared ? 1 : 2));
}

TEST_CASE("forEachOverlap intersects regions with different factors") {
  std::mt19937_64 random(GENERATE(range(0, 300)));
  ShardRegion a = generateRandomRegion({3, 4, 5}, random),
              b = generateRandomRegion({2, 10, 1, 3}, random);
  std::vector<int64_t> indicesA = listGlobalIndices(a),
                       indicesB = listGlobalIndices(b), expected, overlapInA,
                       overlapInB;
  std::ranges::set_intersection(indicesA, indicesB,
                                std::back_inserter(expected));
  forEachOverlap(a, b, [&](int64_t i, int64_t j, int64_t count) {
    overlapInA.insert(overlapInA.end(), indicesA.begin() + i,
                      indicesA.begin() + i + count);
    overlapInB.insert(overlapInB.end(), indicesB.begin() + j,
                      indicesB.begin() + j + count);
  });
  CHECK(overlapInA == expected);
  CHECK(overlapInB == expected);
}
