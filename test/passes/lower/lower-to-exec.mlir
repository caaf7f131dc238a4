// --lower-to-exec turns each rank class's nn ops into exec primitives on flat arrays, and divides them into fragments.
// It leaves the optimizer as exec.bucket ops, which --zero and --lower-update lower.

// DEFINE: %{strategy} =
// DEFINE: %{edit} =
// DEFINE: %{input} = sed -e 's/strategy<>/strategy<%{strategy}>/' -e '%{edit}' %s
// DEFINE: %{check} = %{input} | meshwright-opt --lower-to-exec | FileCheck %s --implicit-check-not="= nn." \
// DEFINE:   --implicit-check-not=exec.read_weights --check-prefix

// RUN: %{check} CHECK
// CHECK:      exec.bind_tensor %[[STEP:[0-9]+]] as <label = "step", role = counter
// CHECK-NEXT: %[[BUCKET1:.*]] = exec.bucket 0 [{{.*}}label = "w1", {{.*}}partialAxes = array<i32: 0>{{.*}}rule = @sgd}
// CHECK-NEXT: %[[BUCKET0:.*]] = exec.bucket 1 [{{.*}}label = "w0", {{.*}}rule = @sgd} : memref<128xf32>
// CHECK-NEXT: exec.begin_fragment "initialize"
// CHECK:      exec.map random24
// CHECK:      exec.initialize_weights %[[BUCKET1]]
// CHECK:      exec.initialize_weights %[[BUCKET0]]
// CHECK-NEXT: exec.begin_fragment "refresh weights"
// CHECK-NEXT: exec.refresh_weights %[[BUCKET1]]
// CHECK-NEXT: exec.refresh_weights %[[BUCKET0]]
// CHECK-NEXT: exec.begin_fragment "prologue"
// CHECK-NEXT: exec.zero_gradients %[[BUCKET1]]
// CHECK-NEXT: exec.zero_gradients %[[BUCKET0]]

// With one pipeline stage, both passes share a fragment. The second layer's weights are prefetched.
// CHECK-NEXT: exec.begin_fragment "forward 0"
// CHECK-NEXT: exec.bind_tensor %{{.*}} as <label = "x", role = input, shape = [4, 8]>
// CHECK:      exec.read_weights %[[BUCKET0]]
// CHECK-NEXT: exec.read_weights %[[BUCKET1]]
// CHECK:      %[[H:.*]] = exec.matmul<batch = 1, m = 2, n = 8, k = 8>
// CHECK-NEXT: exec.map tanh %[[H]] : (tensor<16xf32>)
// CHECK:      exec.matmul<batch = 1, m = 2, n = 8, k = 8>
// CHECK-NEXT: %[[LOSS:.*]] = exec.reduce_rows sum
// CHECK:      %[[DW1:.*]] = exec.matmul<batch = 1, m = 8, n = 8, k = 2>
// CHECK:      exec.matmul<batch = 1, m = 2, n = 8, k = 8>
// CHECK:      exec.add_gradient %[[DW1]] to %[[BUCKET1]][0]
// CHECK:      %[[DW0:.*]] = exec.matmul<batch = 1, m = 8, n = 8, k = 2>
// CHECK-NEXT: exec.add_gradient %[[DW0]] to %[[BUCKET0]][0]
// CHECK-NEXT: exec.begin_fragment "epilogue"
// CHECK-NEXT: exec.reduce_totals %[[LOSS]], %[[BUCKET1]], %[[BUCKET0]]
// CHECK:      exec.begin_fragment "update"
// CHECK:      exec.optimizer_step %[[STEP]] {{.*}} buckets %[[BUCKET1]], %[[BUCKET0]]
// CHECK:      exec.schedule

// Updates with equal attributes share a rule.
// CHECK:      exec.update_rule @sgd states []
// CHECK:      exec.constant(1.000000e-01
// CHECK-NOT:  exec.update_rule

// REDEFINE: %{edit} = /nn.sgd %%w0/{n;s/momentum = 0.0/momentum = 0.9/}
// RUN: %{check} TWO-RULES
// TWO-RULES-COUNT-2: exec.read_weights
// TWO-RULES:         exec.update_rule @sgd states []
// TWO-RULES:         exec.update_rule @{{.*}} states ["momentum_buffer"]

// Members of one bucket are aligned to 128 elements, in the order in which their gradients are produced.
// REDEFINE: %{edit} = s/nn.bucket = 1/nn.bucket = 0/
// RUN: %{check} ONE-BUCKET
// ONE-BUCKET: exec.bucket 0 [{{.*}}"w1", {{.*}} offset = 0, size = 64{{.*}}"w0", {{.*}} offset = 128, size = 64
// ONE-BUCKET: exec.read_weights

// A parameter without an update is frozen: its bucket has no rule, and takes no part in the optimizer step.
// REDEFINE: %{edit} = /nn.sgd %%w0/,+1d
// RUN: %{check} FROZEN
// FROZEN:         %[[TRAINED:.*]] = exec.bucket 0 {{.*}}rule = @sgd}
// FROZEN-NEXT:    exec.bucket 1 {{.*}}readsMasterType} :
// FROZEN-COUNT-2: exec.read_weights
// FROZEN:         exec.optimizer_step {{.*}} buckets %[[TRAINED]] :

// Below ZeRO stage 3, the prologue reads the weights once for all micro-batches, which share a fragment.
// REDEFINE: %{strategy} = micro_batches = 2, zero = <stage = 2>
// REDEFINE: %{edit} =
// RUN: %{check} MICRO-BATCHES
// MICRO-BATCHES:         "prologue"
// MICRO-BATCHES-COUNT-2: exec.read_weights
// MICRO-BATCHES:         "forward 0"
// MICRO-BATCHES:         exec.schedule {{.*}} #exec.task<fragment = 3>, #exec.task<fragment = 3, micro_batch = 1>

// Stage 3 reads them for each micro-batch, and again for the backward pass.
// REDEFINE: %{strategy} = micro_batches = 2, zero = <stage = 3>
// RUN: %{check} STAGE3
// STAGE3:         "forward 0"
// STAGE3-COUNT-2: exec.read_weights
// STAGE3:         exec.reduce_rows sum
// STAGE3-COUNT-2: exec.read_weights
// STAGE3:         "epilogue"

// In f16, the seed of the backward pass is multiplied by the loss scale.
// REDEFINE: %{strategy} = precision = f16
// RUN: %{check} LOSS-SCALE
// LOSS-SCALE-COUNT-2: exec.read_weights
// LOSS-SCALE:         %[[SCALE:.*]] = exec.loss_scale
// LOSS-SCALE-NEXT:    exec.map multiply %{{.*}}, %[[SCALE]]

// Each edit removes what one of the three earlier passes adds.
// REDEFINE: %{edit} = s/exec.stage_devices = array<i32: 0>, //
// RUN: %{input} | not meshwright-opt --lower-to-exec 2>&1 | FileCheck %s --check-prefix=ERROR
// REDEFINE: %{edit} = s/, nn.bucket = 1 : i32//
// RUN: %{input} | not meshwright-opt --lower-to-exec 2>&1 | FileCheck %s --check-prefix=ERROR
// REDEFINE: %{edit} = s/attributes {dist.ranks.*}//
// RUN: %{input} | not meshwright-opt --lower-to-exec 2>&1 | FileCheck %s --check-prefix=ERROR
// ERROR: error: this pass needs the output of --schedule, --bucket and --partition

#world = #dist.mesh<@world ["dp" = 2] ranks [0, 1]>
#forward = ["forward", 0]
#backward = ["backward", 0]
!x = tensor<2x8xf32, #dist.layout<#world, [4 ["dp"], 8]>>
!w = tensor<8x8xf32, #dist.layout<#world, [8, 8]>>
!dw = tensor<8x8xf32, #dist.layout<#world, [8, 8], sum "dp">>
!loss = tensor<f32, #dist.layout<#world, [], sum "dp">>
!seed = tensor<f32, #dist.layout<#world, []>>
module attributes {dist.strategy = #dist.strategy<>, exec.stage_devices = array<i32: 0>, nn.inputs = ["x"]} {
  dist.mesh @world ["dp" = 2] ranks [0, 1]
  func.func @rank_0() -> !loss attributes {dist.ranks = array<i64: 0, 1>} {
    %x = nn.input "x" {exec.fragment_id = #forward} : !x
    %w0 = nn.parameter "w0" normal(0.0, 1.0) {exec.fragment_id = #forward, nn.bucket = 1 : i32} : !w
    %h = nn.linear %x, %w0 {exec.fragment_id = #forward} : (!x, !w) -> !x
    %a = nn.tanh %h {exec.fragment_id = #forward} : !x
    %w1 = nn.parameter "w1" normal(0.0, 1.0) {exec.fragment_id = #forward, nn.bucket = 0 : i32} : !w
    %y = nn.linear %a, %w1 {exec.fragment_id = #forward} : (!x, !w) -> !x
    %loss = nn.sum %y {exec.fragment_id = #forward} : (!x) -> !loss
    %seed = nn.constant 1.0 {exec.fragment_id = #backward, nn.seed} : !seed
    %dy = nn.sum_grad %seed of %loss wrt [0] {exec.fragment_id = #backward} : (!seed, !loss) -> !x
    %da, %dw1 = nn.linear_grad %dy of %y wrt [0, 1] {exec.fragment_id = #backward} : (!x, !x) -> (!x, !dw)
    nn.sgd %w1, %dw1 {exec.fragment_id = #backward,
        lr = 0.1, momentum = 0.0, dampening = 0.0, nesterov = false, weight_decay = 0.0} : !w, !dw
    %dh = nn.tanh_grad %da of %a wrt [0] {exec.fragment_id = #backward} : (!x, !x) -> !x
    %dw0 = nn.linear_grad %dh of %h wrt [1] {exec.fragment_id = #backward} : (!x, !x) -> !dw
    nn.sgd %w0, %dw0 {exec.fragment_id = #backward,
        lr = 0.1, momentum = 0.0, dampening = 0.0, nesterov = false, weight_decay = 0.0} : !w, !dw
    return {exec.fragment_id = #forward} %loss : !loss
  }
}
