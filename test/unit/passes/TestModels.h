// Builds models and strategies as text, for tests that call the compiler
// in-process.

#ifndef MESHWRIGHT_TEST_UNIT_PASSES_TESTMODELS_H
#define MESHWRIGHT_TEST_UNIT_PASSES_TESTMODELS_H

#include "passes/Compiler.h"

#include <format>
#include <fstream>
#include <sstream>
#include <string>
#include <string_view>

namespace meshwright::test {

/// Returns the contents of the file at `path`, relative to `examples/`.
inline std::string readExample(const std::string &path) {
  std::ostringstream contents;
  contents << std::ifstream(MESHWRIGHT_EXAMPLES "/" + path).rdbuf();
  return contents.str();
}

inline std::string replaceAll(std::string source, std::string_view pattern,
                              std::string_view replacement) {
  for (size_t index = source.find(pattern); index != std::string::npos;
       index = source.find(pattern, index + replacement.size()))
    source.replace(index, pattern.size(), replacement);
  return source;
}

/// Returns an MLP with the input "x" and the layers "h.0", "h.1" and so on,
/// each a linear followed by a tanh.
inline std::string buildMlpModel(int layerCount, int batchSize,
                                 int hiddenSize) {
  return std::format(R"(!x = tensor<{1}x{2}xf32>
!w = tensor<{2}x{2}xf32>
func.func @layer(%x: !x) -> !x {{
  %w = nn.parameter "weight" normal(0.0, 0.25) : !w
  %h = nn.linear %x, %w : (!x, !w) -> !x
  %y = nn.tanh %h : !x
  return %y : !x
}}
func.func @model(%x: !x {{nn.name = "x"}}) -> tensor<f32> {{
  %y = nn.repeat "h" {0} times @layer(%x) : (!x) -> !x
  %loss = nn.mean %y : (!x) -> tensor<f32>
  return %loss : tensor<f32>
}})",
                     layerCount, batchSize, hiddenSize);
}

/// Returns the strategy entries that shard dimension 0 of `inputName` over
/// `rankCount` ranks, with ZeRO stage `zeroStage`.
inline std::string buildDataParallelEntries(std::string_view inputName,
                                            int rankCount, int zeroStage) {
  return std::format(R"json(
      "meshes": {{"world": {{"axes": ["dp"], "shape": [{}]}}}},
      "place": [{{"match": "{}", "placements": ["shard(0)"]}}],
      "zero": {{"stage": {}}})json",
                     rankCount, inputName, zeroStage);
}

/// `strategyEntries` is the strategy's JSON object without its braces.
inline program::Program
compileModel(const std::string &model, const std::string &strategyEntries,
             program::Device device = program::Device::Cpu) {
  return compile(
      {{"model", model}, {"strategy", "{" + strategyEntries + "}"}, device});
}

} // namespace meshwright::test

#endif // MESHWRIGHT_TEST_UNIT_PASSES_TESTMODELS_H
