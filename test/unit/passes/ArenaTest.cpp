// Tests the assignment of arena offsets to allocations with live ranges.

#include "passes/memory/Arena.h"

#include <catch2/catch.hpp>
#include <random>

using namespace meshwright;

TEST_CASE(
    "arena allocations with overlapping live ranges have disjoint bytes") {
  std::mt19937 engine(GENERATE(range(0, 20)));
  auto sampleBelow = [&](int64_t bound) {
    return static_cast<int64_t>(engine() % bound);
  };
  std::vector<Allocation> allocations;
  for (int index = 0; index < 200; ++index) {
    int64_t firstUse = sampleBelow(300);
    allocations.push_back(
        {1 + sampleBelow(5000), firstUse, firstUse + sampleBelow(40)});
  }
  int64_t arenaBytes = assignArenaOffsets(allocations), overlapCount = 0;
  for (const Allocation &lhs : allocations) {
    REQUIRE(lhs.offset % kBufferAlignment == 0);
    REQUIRE(lhs.offset + lhs.bytes <= arenaBytes);
    for (const Allocation &rhs : allocations)
      overlapCount += &lhs != &rhs && lhs.firstUse <= rhs.lastUse &&
                      rhs.firstUse <= lhs.lastUse &&
                      lhs.offset < rhs.offset + rhs.bytes &&
                      rhs.offset < lhs.offset + lhs.bytes;
  }
  REQUIRE(overlapCount == 0);
}

TEST_CASE(
    "arena packing coalesces adjacent free blocks for a larger allocation") {
  std::vector<Allocation> allocations{
      {256, 0, 1}, {512, 0, 2}, {256, 0, 9}, {768, 3, 9}};
  REQUIRE(assignArenaOffsets(allocations) == 1024);
}
