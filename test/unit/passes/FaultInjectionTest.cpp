// Injects faults into compiled programs and checks that `verify` and the
// deadlock check detect them.

#include "passes/Compiler.h"
#include "program/VerifyCommunication.h"
#include "runtime/Verify.h"

#include <catch2/catch.hpp>
#include <expected>

using namespace meshwright;
using namespace meshwright::program;
using Catch::Contains;

namespace {

constexpr const char *kModel = R"(
func.func @model(%x: tensor<6x4xf32> {nn.name = "x"}) -> tensor<f32> {
  %v = nn.parameter "v" normal(0.0, 1.0) : tensor<4x4xf32>
  %w = nn.parameter "w" normal(0.0, 1.0) : tensor<4x4xf32>
  %h = nn.linear %x, %v : (tensor<6x4xf32>, tensor<4x4xf32>) -> tensor<6x4xf32>
  %y = nn.linear %h, %w : (tensor<6x4xf32>, tensor<4x4xf32>) -> tensor<6x4xf32>
  %z = nn.square %y : tensor<6x4xf32>
  %loss = nn.sum %z : (tensor<6x4xf32>) -> tensor<f32>
  return %loss : tensor<f32>
})";

const std::string kDataParallelEntries = R"json(
  "meshes": {"m": {"axes": ["dp"], "shape": [2]}},
  "place": [{"match": "x", "placements": ["shard(0)"]}])json";
const std::string kPipelineEntries = R"("pipeline": {"stages": 2})";

Program compileWithStrategy(const std::string &strategyEntries) {
  return compile(
      {{"model.mlir", kModel}, {"strategy.json", "{" + strategyEntries + "}"}});
}

/// Compares `program` with the single-device program; the error is the
/// mismatch.
std::expected<void, std::string> verifyProgram(const Program &program) {
  std::string mismatch =
      runtime::verify(program, compileWithStrategy(""), {}).failure;
  if (!mismatch.empty())
    return std::unexpected(mismatch);
  return {};
}

template <typename Call>
std::vector<Launch *> getLaunches(RankProgram &rankProgram) {
  std::vector<Launch *> matchingLaunches;
  for (Fragment &fragment : rankProgram.fragments)
    for (Launch &launch : fragment.launches)
      if (std::holds_alternative<Call>(launch.call))
        matchingLaunches.push_back(&launch);
  return matchingLaunches;
}

} // namespace

TEST_CASE("verify fails when an all-reduce is removed") {
  Program program = compileWithStrategy(kDataParallelEntries);
  REQUIRE(verifyProgram(program).has_value());
  getLaunches<Collective>(program.rankPrograms[0]).front()->call = Copy{};
  REQUIRE_THAT(verifyProgram(program).error_or(""),
               Contains("model.mlir:") && Contains("the gradient of"));
}

TEST_CASE("verify fails when the declared gradient scale is incorrect") {
  Program program = compileWithStrategy(
      kDataParallelEntries + R"(, "gradient_sync": {"average": true})");
  REQUIRE(verifyProgram(program).has_value());
  // The program still halves the gradients, but now declares a scale of 1.
  for (Tensor &tensor : program.tensors)
    tensor.gradientScale = 1;
  REQUIRE_THAT(verifyProgram(program).error_or(""),
               Contains("the gradient of") && Contains("error 0.5"));
}

TEST_CASE("deadlock check reports the cycle when two ranks both send first") {
  Program program = compileWithStrategy(kPipelineEntries);
  std::vector<Launch *> exchanges =
      getLaunches<Exchange>(program.rankPrograms[1]);
  std::swap(*exchanges[0], *exchanges[1]);
  REQUIRE_THAT(verifyCommunication(program).error_or(""),
               Catch::Matches("rank 0 in comm.send.* waits for\\s+"
                              "rank 1 in comm.send.* waits for\\s+rank 0"));
}

TEST_CASE("deadlock check rejects a receive that does not match its send") {
  Program program = compileWithStrategy(kPipelineEntries);
  Launch &receive = *getLaunches<Exchange>(program.rankPrograms[1]).front();
  auto &call = std::get<Exchange>(receive.call);
  SECTION("different size") { receive.operands[0].byteCount -= 4; }
  SECTION("different element type") { call.type = ElementType::I32; }
  SECTION("different channel ID") { ++call.channelId; }
  REQUIRE_THAT(verifyCommunication(program).error_or(""),
               Contains("does not match"));
}

TEST_CASE("deadlock check rejects a collective that one rank omits") {
  Program program = compileWithStrategy(kPipelineEntries);
  getLaunches<Collective>(program.rankPrograms[1]).back()->call = Copy{};
  REQUIRE_THAT(verifyCommunication(program).error_or(""),
               Contains("rank 1, which has finished"));
}
