// The gradient of %y has its heads transposed, which is a layout that no matmul library reads. --lower-to-exec gives
// both backward matmuls the same view, which keeps the innermost dimension.

// RUN: meshwright-opt %s --lower-to-exec | FileCheck %s
// CHECK:      %[[DY:.*]] = exec.view %{{.*}} <<0, 2 : 96, 3 : 8, 4 : 24, 8 : 1>>
// CHECK-NEXT: %[[DENSE:.*]] = exec.view %[[DY]] <<0, 192 : 1>>
// CHECK-NEXT: %[[TRANSPOSED:.*]] = exec.view %[[DENSE]] <<0, 32 : 1, 6 : 32>>
// CHECK-NEXT: exec.matmul<batch = 1, m = 32, n = 8, k = 6> %[[TRANSPOSED]],
// CHECK-NEXT: exec.matmul<batch = 1, m = 6, n = 8, k = 32> %[[DY]],

// After fusion, one copy serves both matmuls.
// RUN: meshwright-opt %s --lower-to-exec --zero --lower-update --fuse | FileCheck %s --check-prefix=FUSED
// FUSED-LABEL: exec.fragment "forward 0"
// FUSED:       exec.launch @kernel{{.*}} writes(%[[DY:[0-9]+]] : memref<192xf32>)
// FUSED-NEXT:  exec.launch on compute reads(%[[DY]],
// FUSED:       m = 32, n = 8, k = 6
// FUSED-NOT:   exec.launch @kernel{{.*}} writes({{.*}}memref<192xf32>)
// FUSED:       exec.launch on compute reads(%[[DY]],
// FUSED-NOT:   exec.launch
// FUSED:       m = 6, n = 8, k = 32

#device = #dist.mesh<@device ["x" = 1] ranks [0]>
#forward = ["forward", 0]
#backward = ["backward", 0]
!scalar = tensor<f32, #dist.layout<#device, []>>
!heads = tensor<2x4x3x8xf32, #dist.layout<#device, [2, 4, 3, 8]>>
!x = tensor<2x3x8xf32, #dist.layout<#device, [2, 3, 8]>>
!w = tensor<32x8xf32, #dist.layout<#device, [32, 8]>>
!y = tensor<2x3x32xf32, #dist.layout<#device, [2, 3, 32]>>
!split = tensor<2x3x4x8xf32, #dist.layout<#device, [2, 3, 4, 8]>>
module attributes {exec.stage_devices = array<i32: 0>, nn.inputs = ["c"]} {
  dist.mesh @device ["x" = 1] ranks [0]
  func.func @rank_0() -> !scalar attributes {dist.ranks = array<i64: 0>} {
    %c = nn.input "c" {exec.fragment_id = #forward} : !heads
    %x = nn.parameter "x" normal(0.0, 1.0) {exec.fragment_id = #forward, nn.bucket = 0 : i32} : !x
    %w = nn.parameter "w" normal(0.0, 1.0) {exec.fragment_id = #forward, nn.bucket = 0 : i32} : !w
    %y = nn.linear %x, %w {exec.fragment_id = #forward} : (!x, !w) -> !y
    %split = nn.reshape %y {exec.fragment_id = #forward} : (!y) -> !split
    %heads = nn.transpose %split {dims = [0, 2, 1, 3], exec.fragment_id = #forward} : (!split) -> !heads
    %weighted = nn.multiply %heads, %c {exec.fragment_id = #forward} : !heads
    %loss = nn.sum %weighted {exec.fragment_id = #forward} : (!heads) -> !scalar
    %seed = nn.constant 1.0 {exec.fragment_id = #backward, nn.seed} : !scalar
    %d_weighted = nn.sum_grad %seed of %loss wrt [0] {exec.fragment_id = #backward} : (!scalar, !scalar) -> !heads
    %d_heads = nn.multiply_grad %d_weighted of %weighted wrt [0] {exec.fragment_id = #backward}
        : (!heads, !heads) -> !heads
    %d_split = nn.transpose_grad %d_heads of %heads wrt [0] {exec.fragment_id = #backward} : (!heads, !heads) -> !split
    %dy = nn.reshape_grad %d_split of %split wrt [0] {exec.fragment_id = #backward} : (!split, !split) -> !y
    %gradients:2 = nn.linear_grad %dy of %y wrt [0, 1] {exec.fragment_id = #backward} : (!y, !y) -> (!x, !w)
    nn.sgd %w, %gradients#1 {exec.fragment_id = #backward,
        lr = 0.1, momentum = 0.0, dampening = 0.0, nesterov = false, weight_decay = 0.0} : !w, !w
    nn.sgd %x, %gradients#0 {exec.fragment_id = #backward,
        lr = 0.1, momentum = 0.0, dampening = 0.0, nesterov = false, weight_decay = 0.0} : !x, !x
    return {exec.fragment_id = #forward} %loss : !scalar
  }
}
