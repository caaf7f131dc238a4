// RUN: meshwright-opt %s --schedule --split-input-file | FileCheck %s

// --schedule assigns each op to a fragment, written [phase, stage], and records the device (mesh) of each stage. The
// order in which the fragments run is tested in test/unit/passes/PipelineSchedulesTest.cpp.

// Two stages. A transfer belongs to the stage that sends it, and a parameter to the stage that uses it.
// CHECK-LABEL: module @two_stages
// CHECK-SAME:    exec.stage_devices = array<i32: 0, 1>
// CHECK:         nn.input "x" {exec.fragment_id = ["forward", 0]}
// CHECK-NEXT:    nn.parameter "v" {{.*}} ["forward", 0]
// CHECK-NEXT:    nn.parameter "w" {{.*}} ["forward", 1]
// CHECK-NEXT:    nn.linear {{.*}} ["forward", 0]
// CHECK-NEXT:    comm.transfer {{.*}} ["send forward", 0]
// CHECK-NEXT:    nn.linear {{.*}} ["forward", 1]
// CHECK-NEXT:    nn.sum {{.*}} ["forward", 1]
// CHECK-NEXT:    nn.constant {{.*}} ["backward", 1]
// CHECK-NEXT:    nn.sum_grad {{.*}} ["backward", 1]
// CHECK-NEXT:    nn.linear_grad {{.*}} wrt [0, 1] {{.*}} ["backward", 1]
// CHECK-NEXT:    comm.transfer {{.*}} ["send backward", 1]
// CHECK-NEXT:    nn.linear_grad {{.*}} wrt [1] {{.*}} ["backward", 0]
// CHECK-NEXT:    nn.sgd {{.*}} ["backward", 1]
// CHECK-NEXT:    return {{.*}} ["forward", 1]
#a = #dist.mesh<@a ["x" = 1] ranks [0]>
#b = #dist.mesh<@b ["x" = 1] ranks [1]>
!on_a = tensor<4x4xf32, #dist.layout<#a, [4, 4]>>
!on_b = tensor<4x4xf32, #dist.layout<#b, [4, 4]>>
!scalar = tensor<f32, #dist.layout<#b, []>>
module @two_stages attributes {dist.strategy = #dist.strategy<pipeline = <schedule = "1f1b">>} {
  func.func @model() -> !scalar {
    %x = nn.input "x" : !on_a
    %v = nn.parameter "v" ones : !on_a
    %w = nn.parameter "w" ones : !on_b
    %h = nn.linear %x, %v : !on_a
    %received = comm.transfer %h : !on_a -> !on_b
    %y = nn.linear %received, %w : !on_b
    %loss = nn.sum %y : (!on_b) -> !scalar
    %seed = nn.constant 1.0 {nn.seed} : !scalar
    %dy = nn.sum_grad %seed of %loss wrt [0] : (!scalar, !scalar) -> !on_b
    %dreceived, %dw = nn.linear_grad %dy of %y wrt [0, 1] : (!on_b, !on_b) -> (!on_b, !on_b)
    %dh = comm.transfer %dreceived : !on_b -> !on_a
    %dv = nn.linear_grad %dh of %h wrt [1] : (!on_a, !on_a) -> !on_a
    nn.sgd %w, %dw {lr = 0.1, weight_decay = 0.0, momentum = 0.0, dampening = 0.0, nesterov = false} : !on_b, !on_b
    return %loss : !scalar
  }
}

// -----

// The same function under a zero-bubble schedule. The gradient of a matmul is split in two, and the ops that only an
// update depends on move to the phase "weights".
// CHECK-LABEL: module @zero_bubble
// CHECK:         nn.sum_grad {{.*}} ["backward", 1]
// CHECK-NEXT:    %[[DH:.*]] = nn.linear_grad {{.*}} wrt [0] {{.*}} ["backward", 1]
// CHECK-NEXT:    %[[DW:.*]] = nn.linear_grad {{.*}} wrt [1] {{.*}} ["weights", 1]
// CHECK-NEXT:    comm.transfer %[[DH]] {{.*}} ["send backward", 1]
// CHECK-NEXT:    nn.linear_grad {{.*}} wrt [1] {{.*}} ["weights", 0]
// CHECK-NEXT:    nn.sgd %{{.*}}, %[[DW]] {{.*}} ["weights", 1]
#a = #dist.mesh<@a ["x" = 1] ranks [0]>
#b = #dist.mesh<@b ["x" = 1] ranks [1]>
!on_a = tensor<4x4xf32, #dist.layout<#a, [4, 4]>>
!on_b = tensor<4x4xf32, #dist.layout<#b, [4, 4]>>
!scalar = tensor<f32, #dist.layout<#b, []>>
module @zero_bubble attributes {dist.strategy = #dist.strategy<pipeline = <schedule = "zero-bubble">>} {
  func.func @model() -> !scalar {
    %x = nn.input "x" : !on_a
    %v = nn.parameter "v" ones : !on_a
    %w = nn.parameter "w" ones : !on_b
    %h = nn.linear %x, %v : !on_a
    %received = comm.transfer %h : !on_a -> !on_b
    %y = nn.linear %received, %w : !on_b
    %loss = nn.sum %y : (!on_b) -> !scalar
    %seed = nn.constant 1.0 {nn.seed} : !scalar
    %dy = nn.sum_grad %seed of %loss wrt [0] : (!scalar, !scalar) -> !on_b
    %dreceived, %dw = nn.linear_grad %dy of %y wrt [0, 1] : (!on_b, !on_b) -> (!on_b, !on_b)
    %dh = comm.transfer %dreceived : !on_b -> !on_a
    %dv = nn.linear_grad %dh of %h wrt [1] : (!on_a, !on_a) -> !on_a
    nn.sgd %w, %dw {lr = 0.1, weight_decay = 0.0, momentum = 0.0, dampening = 0.0, nesterov = false} : !on_b, !on_b
    return %loss : !scalar
  }
}

// -----

// A single stage has no pipeline bubble, so its gradient op is not split.
// CHECK-LABEL: module @zero_bubble_on_one_stage
// CHECK-SAME:    exec.stage_devices = array<i32: 0>
// CHECK:         nn.linear_grad {{.*}} wrt [0, 1] {{.*}} ["backward", 0]
!t = tensor<4x4xf32, #dist.layout<#dist.mesh<@m ["x" = 1]>, [4, 4]>>
module @zero_bubble_on_one_stage attributes {dist.strategy = #dist.strategy<pipeline = <schedule = "zero-bubble">>} {
  func.func @model() -> !t {
    %x = nn.input "x" : !t
    %w = nn.parameter "w" ones : !t
    %y = nn.linear %x, %w : !t
    %seed = nn.constant 1.0 {nn.seed} : !t
    %dx, %dw = nn.linear_grad %seed of %y wrt [0, 1] : (!t, !t) -> (!t, !t)
    return %y : !t
  }
}

// -----

// Returning to a mesh starts a new stage on the same device. An input is read in the last stage that its users allow,
// and a recomputed op runs in the stage of its gradient op.
// CHECK-LABEL: module @mesh_visited_twice
// CHECK-SAME:    exec.stage_devices = array<i32: 0, 1, 0>
// CHECK:         nn.input "x" {{.*}} ["forward", 0]
// CHECK-NEXT:    nn.input "target" {{.*}} ["forward", 2]
// CHECK:         nn.multiply {{.*}} ["forward", 0]
// CHECK-NEXT:    comm.transfer {{.*}} ["send forward", 0]
// CHECK-NEXT:    nn.tanh {{.*}} ["forward", 1]
// CHECK-NEXT:    comm.transfer {{.*}} ["send forward", 1]
// CHECK-NEXT:    nn.subtract {{.*}} ["forward", 2]
// CHECK:         nn.subtract_grad {{.*}} ["backward", 2]
// CHECK-NEXT:    comm.transfer {{.*}} ["send backward", 2]
// CHECK-NEXT:    nn.tanh {{.*}} ["backward", 1], nn.recomputed
// CHECK-NEXT:    nn.tanh_grad {{.*}} ["backward", 1]
// CHECK-NEXT:    comm.transfer {{.*}} ["send backward", 1]
// CHECK-NEXT:    nn.multiply_grad {{.*}} ["backward", 0]
!on_a = tensor<f32, #dist.layout<#dist.mesh<@a ["x" = 1] ranks [0]>, []>>
!on_b = tensor<f32, #dist.layout<#dist.mesh<@b ["x" = 1] ranks [1]>, []>>
module @mesh_visited_twice {
  func.func @model() -> !on_a {
    %x = nn.input "x" : !on_a
    %target = nn.input "target" : !on_a
    %w = nn.parameter "w" ones : !on_a
    %0 = nn.multiply %x, %w : !on_a
    %1 = comm.transfer %0 : !on_a -> !on_b
    %2 = nn.tanh %1 : !on_b
    %3 = comm.transfer %2 : !on_b -> !on_a
    %loss = nn.subtract %3, %target : !on_a
    %seed = nn.constant 1.0 {nn.seed} : !on_a
    %d3 = nn.subtract_grad %seed of %loss wrt [0] : (!on_a, !on_a) -> !on_a
    %d2 = comm.transfer %d3 : !on_a -> !on_b
    %clone = nn.tanh %1 {nn.recomputed} : !on_b
    %d1 = nn.tanh_grad %d2 of %clone wrt [0] : (!on_b, !on_b) -> !on_b
    %d0 = comm.transfer %d1 : !on_b -> !on_a
    %dw = nn.multiply_grad %d0 of %0 wrt [1] : (!on_a, !on_a) -> !on_a
    return %loss : !on_a
  }
}

// -----

// Collectives and input-dependent ops that are invariant across micro-batches run once, in the prologue, together with
// their producers. `nn.exp` is only a local function of a weight, so it stays in the forward pass.
// CHECK-LABEL: module @prologue
// CHECK:         nn.parameter "w" {{.*}} ["prologue", 0]
// CHECK-NEXT:    comm.all_gather {{.*}} ["prologue", 0]
// CHECK-NEXT:    nn.tanh {{.*}} ["prologue", 0]
// CHECK-NEXT:    nn.input "mask" {{.*}} ["prologue", 0]
// CHECK-NEXT:    nn.multiply {{.*}} ["prologue", 0]
// CHECK-NEXT:    nn.exp {{.*}} ["forward", 0]
// CHECK-NEXT:    nn.input "x" {{.*}} ["forward", 0]
// CHECK-NEXT:    nn.linear {{.*}} ["forward", 0]
#m = #dist.mesh<@m ["dp" = 2] micro_batches 2>
!sharded = tensor<4x4xf32, #dist.layout<#m, [4 ["dp"], 4]>>
!weight = tensor<4x4xf32, #dist.layout<#m, [4, 4]>>
!batch = tensor<8x4xf32, #dist.layout<#m, [8 ["micro_batch", "dp"], 4]>>
module @prologue attributes {dist.strategy = #dist.strategy<micro_batches = 2>} {
  func.func @model() -> !batch {
    %stored = nn.parameter "w" ones : !sharded
    %gathered = comm.all_gather %stored over ["dp"] : !sharded -> !weight
    %w = nn.tanh %gathered : !weight
    %mask = nn.input "mask" : !weight
    %masked = nn.multiply %w, %mask : !weight
    %v = nn.exp %gathered : !weight
    %x = nn.input "x" : !batch
    %h = nn.linear %x, %masked : (!batch, !weight) -> !batch
    %y = nn.linear %h, %v : (!batch, !weight) -> !batch
    return %y : !batch
  }
}

// -----

// Without micro-batches, the same function has no prologue.
// CHECK-LABEL: module @one_micro_batch
// CHECK-NOT:     "prologue"
#m = #dist.mesh<@m ["dp" = 2]>
!sharded = tensor<4x4xf32, #dist.layout<#m, [4 ["dp"], 4]>>
!weight = tensor<4x4xf32, #dist.layout<#m, [4, 4]>>
!batch = tensor<8x4xf32, #dist.layout<#m, [8 ["dp"], 4]>>
module @one_micro_batch {
  func.func @model() -> !batch {
    %stored = nn.parameter "w" ones : !sharded
    %gathered = comm.all_gather %stored over ["dp"] : !sharded -> !weight
    %w = nn.tanh %gathered : !weight
    %mask = nn.input "mask" : !weight
    %masked = nn.multiply %w, %mask : !weight
    %v = nn.exp %gathered : !weight
    %x = nn.input "x" : !batch
    %h = nn.linear %x, %masked : (!batch, !weight) -> !batch
    %y = nn.linear %h, %v : (!batch, !weight) -> !batch
    return %y : !batch
  }
}
