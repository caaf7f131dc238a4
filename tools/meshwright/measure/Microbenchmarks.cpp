#include "tools/meshwright/measure/Microbenchmarks.h"

#include <format>

using meshwright::planner::Cluster;

namespace meshwright::tool {
namespace {

std::string formatTensorType(std::initializer_list<int64_t> shape) {
  std::string type = "tensor<";
  for (int64_t size : shape)
    type += std::format("{}x", size);
  return type + "f32>";
}

/// `layerBody` computes %y from the input %x and the weight %w.
std::string createLayeredModel(int64_t layerCount, const std::string &inputType,
                               const std::string &weightType,
                               const std::string &layerBody) {
  return std::format(R"(!x = {}
!w = {}
func.func @layer(%x: !x) -> !x {{
  %w = nn.parameter "weight" normal(0.0, 0.02) : !w
  {}
  return %y : !x
}}
func.func @model(%x: !x {{nn.name = "x"}}) -> tensor<f32> {{
  %y = nn.repeat "h" {} times @layer(%x) : (!x) -> !x
  %squares = nn.square %y : !x
  %loss = nn.mean %squares : (!x) -> tensor<f32>
  return %loss : tensor<f32>
}})",
                     inputType, weightType, layerBody, layerCount);
}

std::string createMatmulModel(int64_t layerCount, int64_t rowCount,
                              int64_t width) {
  return createLayeredModel(
      layerCount, formatTensorType({rowCount, width}),
      formatTensorType({width, width}),
      "%h = nn.linear %x, %w : (!x, !w) -> !x\n%y = nn.gelu %h : !x");
}

/// The batch size is 1, so the optimizer update dominates the step.
std::string createOptimizerBoundModel(int64_t width) {
  return createLayeredModel(4, formatTensorType({1, width}),
                            formatTensorType({width, width}),
                            "%y = nn.linear %x, %w : (!x, !w) -> !x");
}

std::string createAttentionModel() {
  return createLayeredModel(
      4, formatTensorType({8, 16, 2048, 64}), formatTensorType({64}),
      "%q = nn.add %x, %w : (!x, !w) -> !x\n"
      "%y = nn.attention %q, %q, %q {causal = true} : !x");
}

/// `extraKeys` is empty, or JSON object members with a leading comma.
std::string createStrategy(const std::string &precision,
                           const std::string &extraKeys = "") {
  return std::format(
      R"({{"optimizer": {{"type": "adamw", "lr": 1e-6}}, "precision": "{}"{}}})",
      precision, extraKeys);
}

/// With two micro-batches, gradients are all-reduced after the last backward
/// pass, so no compute overlaps with the communication.
std::string createDataParallelStrategy(int64_t rankCount, int64_t bucketBytes) {
  return createStrategy("f32", std::format(R"json(,
      "meshes": {{"world": {{"axes": ["dp"], "shape": [{}]}}}},
      "place": [{{"match": "x", "placements": ["shard(0)"]}}],
      "micro_batches": 2, "gradient_sync": {{"bucket_bytes": {}}})json",
                                           rankCount, bucketBytes));
}

} // namespace

std::vector<Microbenchmark> createMicrobenchmarks(program::Device device,
                                                  int64_t rankCount) {
  bool isGpu = device == program::Device::Cuda;
  std::vector<Microbenchmark> benchmarks{
      {&Cluster::launchLatency, "small kernel launches",
       createMatmulModel(24, 32, 32), createStrategy("f32")},
      {&Cluster::memoryBandwidth, "optimizer updates",
       createOptimizerBoundModel(isGpu ? 8192 : 1024), createStrategy("f32")},
      {&Cluster::f32FlopsPerSecond, "f32 GEMMs",
       isGpu ? createMatmulModel(2, 4096, 2048)
             : createMatmulModel(2, 512, 512),
       createStrategy("f32")}};
  if (isGpu)
    benchmarks.insert(
        benchmarks.end(),
        {{&Cluster::tf32FlopsPerSecond, "TF32 GEMMs",
          createMatmulModel(4, 8192, 2048), createStrategy("tf32")},
         {&Cluster::halfFlopsPerSecond, "bf16 GEMMs",
          createMatmulModel(4, 16384, 2048), createStrategy("bf16")},
         {&Cluster::attentionFlopsPerSecond, "bf16 attention",
          createAttentionModel(), createStrategy("bf16")},
         {&Cluster::hostMemoryBandwidth, "offloaded optimizer updates",
          createOptimizerBoundModel(2048),
          createStrategy("bf16", R"(, "zero": {"offload": true})")}});
  if (rankCount > 1)
    benchmarks.insert(benchmarks.end(),
                      {{&Cluster::linkLatency, "small all-reduces",
                        createMatmulModel(24, 2 * rankCount, 32),
                        createDataParallelStrategy(rankCount, 1)},
                       {&Cluster::linkBandwidth, "large all-reduces",
                        createMatmulModel(4, 2 * rankCount, isGpu ? 4096 : 512),
                        createDataParallelStrategy(rankCount, 1 << 30)}});
  return benchmarks;
}

} // namespace meshwright::tool
