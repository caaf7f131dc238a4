// --lower-to-exec fuses linear layers that read one input and whose weights are adjacent in a bucket.

// Each of the three matmuls covers both layers, and reads their weights and biases without a copy.
// RUN: meshwright-opt %s --lower-to-exec | FileCheck %s
// CHECK-LABEL: exec.begin_fragment "forward 0"
// CHECK-NOT:   exec.insert_slices
// CHECK:       exec.matmul<batch = 1, m = 4, n = 256, k = 8>{{.*}} bias
// CHECK:       exec.insert_slices {{.*}} -> tensor<1024xf32>
// CHECK:       exec.matmul<batch = 1, m = 256, n = 8, k = 4>
// CHECK:       exec.matmul<batch = 1, m = 4, n = 8, k = 256>
// CHECK-NOT:   exec.matmul

// The layers stay separate in different buckets, and in deterministic mode.
// RUN: sed '/nn.parameter "up/s/nn.bucket = 0/nn.bucket = 1/' %s | meshwright-opt --lower-to-exec \
// RUN:   | FileCheck %s --check-prefix=SEPARATE
// RUN: sed 's/^module attributes {/&dist.strategy = #dist.strategy<deterministic = true>, /' %s \
// RUN:   | meshwright-opt --lower-to-exec | FileCheck %s --check-prefix=SEPARATE
// SEPARATE-COUNT-2: exec.matmul<batch = 1, m = 4, n = 128, k = 8>

#device = #dist.mesh<@device ["x" = 1] ranks [0]>
#forward = ["forward", 0]
#backward = ["backward", 0]
!scalar = tensor<f32, #dist.layout<#device, []>>
!x = tensor<4x8xf32, #dist.layout<#device, [4, 8]>>
!shift = tensor<8xf32, #dist.layout<#device, [8]>>
!weight = tensor<128x8xf32, #dist.layout<#device, [128, 8]>>
!bias = tensor<128xf32, #dist.layout<#device, [128]>>
!y = tensor<4x128xf32, #dist.layout<#device, [4, 128]>>
module attributes {exec.stage_devices = array<i32: 0>, nn.inputs = ["input"]} {
  dist.mesh @device ["x" = 1] ranks [0]
  func.func @rank_0() -> !scalar attributes {dist.ranks = array<i64: 0>} {
    %input = nn.input "input" {exec.fragment_id = #forward} : !x
    %shift = nn.parameter "shift" zeros {exec.fragment_id = #forward, nn.bucket = 0 : i32} : !shift
    %x = nn.add %input, %shift {exec.fragment_id = #forward} : (!x, !shift) -> !x
    %gate_weight = nn.parameter "gate.weight" normal(0.0, 1.0) {exec.fragment_id = #forward, nn.bucket = 0 : i32}
        : !weight
    %gate_bias = nn.parameter "gate.bias" zeros {exec.fragment_id = #forward, nn.bucket = 0 : i32} : !bias
    %gate = nn.linear %x, %gate_weight, %gate_bias {exec.fragment_id = #forward} : (!x, !weight, !bias) -> !y
    %up_weight = nn.parameter "up.weight" normal(0.0, 1.0) {exec.fragment_id = #forward, nn.bucket = 0 : i32} : !weight
    %up_bias = nn.parameter "up.bias" zeros {exec.fragment_id = #forward, nn.bucket = 0 : i32} : !bias
    %up = nn.linear %x, %up_weight, %up_bias {exec.fragment_id = #forward} : (!x, !weight, !bias) -> !y
    %y = nn.multiply %gate, %up {exec.fragment_id = #forward} : !y
    %loss = nn.sum %y {exec.fragment_id = #forward} : (!y) -> !scalar
    %seed = nn.constant 1.0 {exec.fragment_id = #backward, nn.seed} : !scalar
    %dy = nn.sum_grad %seed of %loss wrt [0] {exec.fragment_id = #backward} : (!scalar, !scalar) -> !y
    %d_factors:2 = nn.multiply_grad %dy of %y wrt [0, 1] {exec.fragment_id = #backward} : (!y, !y) -> (!y, !y)
    %d_up:3 = nn.linear_grad %d_factors#1 of %up wrt [0, 1, 2] {exec.fragment_id = #backward}
        : (!y, !y) -> (!x, !weight, !bias)
    nn.sgd %up_bias, %d_up#2 {exec.fragment_id = #backward,
        lr = 0.1, momentum = 0.0, dampening = 0.0, nesterov = false, weight_decay = 0.0} : !bias, !bias
    nn.sgd %up_weight, %d_up#1 {exec.fragment_id = #backward,
        lr = 0.1, momentum = 0.0, dampening = 0.0, nesterov = false, weight_decay = 0.0} : !weight, !weight
    %d_gate:3 = nn.linear_grad %d_factors#0 of %gate wrt [0, 1, 2] {exec.fragment_id = #backward}
        : (!y, !y) -> (!x, !weight, !bias)
    nn.sgd %gate_bias, %d_gate#2 {exec.fragment_id = #backward,
        lr = 0.1, momentum = 0.0, dampening = 0.0, nesterov = false, weight_decay = 0.0} : !bias, !bias
    nn.sgd %gate_weight, %d_gate#1 {exec.fragment_id = #backward,
        lr = 0.1, momentum = 0.0, dampening = 0.0, nesterov = false, weight_decay = 0.0} : !weight, !weight
    %dx = nn.add %d_up#0, %d_gate#0 {exec.fragment_id = #backward} : !x
    %d_shift = nn.add_grad %dx of %x wrt [1] {exec.fragment_id = #backward} : (!x, !x) -> !shift
    nn.sgd %shift, %d_shift {exec.fragment_id = #backward,
        lr = 0.1, momentum = 0.0, dampening = 0.0, nesterov = false, weight_decay = 0.0} : !shift, !shift
    return {exec.fragment_id = #forward} %loss : !scalar
  }
}
