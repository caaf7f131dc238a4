// Tests encoding, decoding and validating programs.

#include "program/Encoding.h"
#include "program/Validate.h"
#include "support/Checksum.h"
#include "test/unit/runtime/Programs.h"

#include <catch2/catch.hpp>

using namespace meshwright;
using namespace meshwright::test;
using Catch::Contains;

TEST_CASE("encoding and decoding a program round-trips") {
  Program program = createRegressionProgram(Device::Cuda, 4);
  program.seed = UINT64_MAX;
  program.tensors[1].ignoreIndex = INT64_MIN;
  program.tensors[1].gradientScale = 0.1;
  std::string bytes = encodeProgram(program);
  Program decoded = decodeProgram(bytes, "p");
  CHECK(encodeProgram(decoded) == bytes);
  CHECK(decoded.seed == UINT64_MAX);
  CHECK(decoded.tensors[1].ignoreIndex == INT64_MIN);
  CHECK(decoded.tensors[1].gradientScale == 0.1);
  CHECK(decoded.kernels[0].code == program.kernels[0].code);
}

TEST_CASE("corrupt programs are rejected") {
  std::string bytes = encodeProgram(createRegressionProgram(Device::Cpu, 2));
  CHECK_THROWS_WITH(decodeProgram("func.func @model() {} // and so on", "p"),
                    "p: error: this is not a compiled program; expected the "
                    "output of 'meshwright compile'");
  CHECK_THROWS_WITH(decodeProgram(bytes.substr(0, 100), "p"),
                    Contains("truncated"));
  CHECK_THROWS_WITH(decodeProgram(bytes + "x", "p"), Contains("corrupt"));
  bytes[200] ^= 1;
  CHECK_THROWS_WITH(decodeProgram(bytes, "p"), Contains("corrupt"));
  bytes[8] = 99;
  CHECK_THROWS_WITH(decodeProgram(bytes, "p"), Contains("format version 99"));
}

TEST_CASE(
    "a mutated program with a valid checksum is rejected or stays in bounds") {
  constexpr size_t kHeaderBytes = 24;
  const std::string original =
      encodeProgram(createRegressionProgram(Device::Cpu, 2));
  int rejectedCount = 0, outOfBoundsCount = 0;
  for (size_t trial = 0; trial < 4 * (original.size() - kHeaderBytes);
       ++trial) {
    std::string bytes = original;
    bytes[kHeaderBytes + trial / 4] = static_cast<char>(splitMix64(trial));
    uint64_t bodyChecksum =
        computeChecksum(std::string_view(bytes).substr(kHeaderBytes));
    std::memcpy(&bytes[kHeaderBytes - sizeof bodyChecksum], &bodyChecksum,
                sizeof bodyChecksum);
    try {
      Program program = decodeProgram(bytes, "p");
      for (const std::vector<Shard> &shards : getRankShards(program, 1))
        for (const Shard &shard : shards)
          outOfBoundsCount += shard.address.offset < 0 ||
                              shard.address.offset + shard.bytes >
                                  program.rankPrograms[0].deviceArenaBytes;
    } catch (const InputError &) {
      ++rejectedCount;
    }
  }
  CHECK(rejectedCount > 1000);
  CHECK(outOfBoundsCount == 0);
}

TEST_CASE("validation errors name the out-of-range field") {
  Program program = createRegressionProgram(Device::Cpu, 2);
  RankProgram &rankProgram = program.rankPrograms[0];
  Launch &matmul = rankProgram.fragments[2].launches[0];
  auto checkRejected = [&](const char *message) {
    CHECK_THROWS_WITH(validateProgram(program, "p"), Contains(message));
  };
  SECTION("address") {
    matmul.operands[0].offset.constant = INT64_MAX;
    checkRejected("matmul launch 'forward matmul': the offset of operand 0 is "
                  "9223372036854775807");
  }
  SECTION("overflow") {
    std::get<Matmul>(matmul.call).m = INT64_MAX;
    checkRejected("operand 0 has a dimension with extent 9223372036854775807");
  }
  SECTION("extent") {
    ++std::get<Matmul>(matmul.call).m;
    checkRejected("operand 0 has 72 bytes, expected at least 84");
  }
  SECTION("group") {
    std::get<Collective>(rankProgram.fragments[2].launches[2].call)
        .groupIndex = {1};
    checkRejected("the process group index is 1, expected 0 to 0");
  }
  SECTION("box") {
    rankProgram.shardBindings[1].factors[0].offset.constant = 1;
    checkRejected("shard of tensor 'x': the offset of factor 0 on rank 1 is 7, "
                  "expected 0 to 6");
  }
  SECTION("ranks") {
    rankProgram.ranks[1] = 0;
    checkRejected(
        "rank 0 occurs 2 times in the list of rank programs, expected once");
  }
}
