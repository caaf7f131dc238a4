// RUN: meshwright-opt %s --split-input-file --verify-diagnostics --annotate --compact-tokens=size=1,16,8 | FileCheck %s

// The layers run on 16 slots, and the output projection on 8 labels. Key ranges replace `causal` and the mask.
// CHECK-LABEL: func @causal_model
// CHECK-DAG:     nn.input "ids" {{.*}}tensor<1x16xi64>
// CHECK-DAG:     %[[POSITIONS:.*]] = nn.input "packing.positions" {{.*}}tensor<1x16xi64>
// CHECK-DAG:     %[[ROTATED:.*]] = nn.rotary %{{.*}}, %{{.*}} : (tensor<1x1x16x4xf32>, tensor<1x1x16x1xi64>)
// CHECK-DAG:     %[[RANGES:.*]] = nn.input "packing.key_ranges.0" : tensor<1x1x16x2xi32>
// CHECK:         nn.attention %[[ROTATED]], %[[ROTATED]], %{{.*}}, %[[RANGES]] {stream = 0 : i64} :
// CHECK:         %[[SELECTED:.*]] = nn.select_tokens {{.*}} -> tensor<1x8x4xf32>
// CHECK:         %[[LOGITS:.*]] = nn.linear %[[SELECTED]], {{.*}} -> tensor<1x8x10xf32>
// CHECK:         %[[LABELS:.*]] = nn.input "packing.labels" {{.*}}tensor<1x8xi64>
// CHECK:         nn.cross_entropy %[[LOGITS]], %[[LABELS]]
!ids = tensor<3x12xi64>
!hidden = tensor<3x12x4xf32>
!heads = tensor<3x1x12x4xf32>
func.func @causal_model(%ids: !ids {nn.name = "ids"}, %mask: tensor<3x12xi1> {nn.name = "mask"},
                        %labels: !ids {nn.name = "labels"}) -> tensor<f32> {
  %table = nn.parameter "table" ones : tensor<10x4xf32>
  %x = nn.embedding %ids, %table : (!ids, tensor<10x4xf32>) -> !hidden
  %v = nn.reshape %x : (!hidden) -> !heads
  %q = nn.rotary %v : !heads
  %keys = nn.reshape %mask : (tensor<3x12xi1>) -> tensor<3x1x1x12xi1>
  %a = nn.attention %q, %q, %v, %keys {causal = true} : (!heads, !heads, !heads, tensor<3x1x1x12xi1>) -> !heads
  %y = nn.reshape %a : (!heads) -> !hidden
  %logits = nn.linear %y, %table : (!hidden, tensor<10x4xf32>) -> tensor<3x12x10xf32>
  %loss = nn.cross_entropy %logits, %labels : (tensor<3x12x10xf32>, !ids) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

!ids = tensor<3x12xi64>
!logits = tensor<3x12x10xf32>
func.func @softmax_over_tokens(%ids: !ids {nn.name = "ids"}, %labels: !ids {nn.name = "labels"}) -> tensor<f32> {
  %table = nn.parameter "table" ones : tensor<10x10xf32>
  %x = nn.embedding %ids, %table : (!ids, tensor<10x10xf32>) -> !logits
  // expected-error @+1 {{cannot compact the tokens: 'nn.softmax' combines different tokens}}
  %logits = nn.softmax %x {dim = 1} : !logits
  %loss = nn.cross_entropy %logits, %labels : (!logits, !ids) -> tensor<f32>
  return %loss : tensor<f32>
}
