// RUN: not meshwright-opt %s --annotate %through-exec 2>&1 | FileCheck %s
// RUN: meshwright-opt %s --annotate --expand %through-exec -o /dev/null

// A cross-entropy must be expanded before --lower-to-exec.
// CHECK: error: this pass needs the output of --expand
func.func @model(%labels: tensor<64xi64> {nn.name = "labels"}) -> tensor<f32> {
  %logits = nn.parameter "logits" normal(0.0, 1.0) : tensor<64x128xf32>
  %loss = nn.cross_entropy %logits, %labels : (tensor<64x128xf32>, tensor<64xi64>) -> tensor<f32>
  return %loss : tensor<f32>
}
