// RUN: meshwright-opt %s --split-input-file --annotate --fuse-adapters | FileCheck %s

// CHECK-LABEL: func @lora
// CHECK-DAG:     %[[X:.*]] = nn.input "x"
// CHECK-DAG:     %[[W:.*]] = nn.parameter "w"
// CHECK-DAG:     %[[A:.*]] = nn.parameter "a"
// CHECK-DAG:     %[[B:.*]] = nn.parameter "b"
// CHECK-NOT:     nn.linear
// CHECK:         nn.adapted_linear %[[X]], %[[W]], %[[A]], %[[B]] {scale = 5.000000e-01 : f64}
!x = tensor<4x8xf32>
func.func @lora(%x: !x {nn.name = "x"}) -> tensor<f32> {
  %w = nn.parameter "w" ones : tensor<8x8xf32>
  %a = nn.parameter "a" ones : tensor<2x8xf32>
  %b = nn.parameter "b" ones : tensor<8x2xf32>
  %base = nn.linear %x, %w : (!x, tensor<8x8xf32>) -> !x
  %down = nn.linear %x, %a : (!x, tensor<2x8xf32>) -> tensor<4x2xf32>
  %up = nn.linear %down, %b : (tensor<4x2xf32>, tensor<8x2xf32>) -> !x
  %term = nn.scale %up {by = 0.5} : !x
  %y = nn.add %base, %term : !x
  %loss = nn.sum %y : (!x) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// CHECK-LABEL: func @base_has_another_user
// CHECK-NOT:     nn.adapted_linear
!x = tensor<4x8xf32>
func.func @base_has_another_user(%x: !x {nn.name = "x"}) -> tensor<f32> {
  %w = nn.parameter "w" ones : tensor<8x8xf32>
  %a = nn.parameter "a" ones : tensor<2x8xf32>
  %b = nn.parameter "b" ones : tensor<8x2xf32>
  %base = nn.linear %x, %w : (!x, tensor<8x8xf32>) -> !x
  %down = nn.linear %x, %a : (!x, tensor<2x8xf32>) -> tensor<4x2xf32>
  %up = nn.linear %down, %b : (tensor<4x2xf32>, tensor<8x2xf32>) -> !x
  %y = nn.add %base, %up : !x
  %product = nn.multiply %y, %base : !x
  %loss = nn.sum %product : (!x) -> tensor<f32>
  return %loss : tensor<f32>
}
