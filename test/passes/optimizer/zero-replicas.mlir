// --zero on a mesh with two axes. The weight is replicated along both, and its gradient is partial along "dp" (axis 1).

// DEFINE: %{device} = cpu
// DEFINE: %{strategy} =
// DEFINE: %{edit} =
// DEFINE: %{check} = sed -e 's/options<>/options<device = %{device}>/' -e 's/strategy<>/strategy<%{strategy}>/' \
// DEFINE:   -e '%{edit}' %s | meshwright-opt --zero | FileCheck %s --implicit-check-not="on #world" --check-prefix

// On a CPU, the replicas along "tp" compute the same bits, so only "dp" is reduced.
// RUN: %{check} PARTIAL-AXIS
// PARTIAL-AXIS: %[[LOCAL:.*]] = exec.map tanh
// PARTIAL-AXIS: exec.collective allreduce sum %[[LOCAL]] on #world axes [1]

// On a GPU, atomics make the replicas differ. Only the first replica along "tp" contributes, and both axes are reduced.
// REDEFINE: %{device} = cuda
// RUN: %{check} ALL-AXES
// ALL-AXES: %[[LOCAL:.*]] = exec.map tanh
// ALL-AXES: %[[MASKED:.*]] = exec.map select %{{.*}}, %[[LOCAL]],
// ALL-AXES: exec.collective allreduce sum %[[MASKED]] on #world axes [0, 1]

// Deterministic mode uses no atomics.
// REDEFINE: %{strategy} = deterministic = true
// RUN: %{check} PARTIAL-AXIS

// If the gradient is partial along both axes, ZeRO's axis is reduced first, which halves the all-reduce.
// REDEFINE: %{strategy} = zero = <stage = 1>
// REDEFINE: %{edit} = s/array<i32: 1>/array<i32: 0, 1>/
// RUN: %{check} ZERO-FIRST
// ZERO-FIRST: exec.collective reducescatter sum {{.*}} on #world axes [1] {{.*}} -> tensor<128xf32>
// ZERO-FIRST: exec.collective allreduce sum {{.*}} on #world axes [0] {{.*}} -> tensor<128xf32>

// Deterministic mode reduces the axes in mesh order at every stage.
// REDEFINE: %{strategy} = zero = <stage = 1>, deterministic = true
// RUN: %{check} MESH-ORDER
// MESH-ORDER: exec.collective allreduce sum {{.*}} on #world axes [0] {{.*}} -> tensor<256xf32>
// MESH-ORDER: exec.collective reducescatter sum {{.*}} on #world axes [1] {{.*}} -> tensor<128xf32>

// If the gradient is not partial along ZeRO's axis, each rank slices its shard without communication.
// REDEFINE: %{strategy} = zero = <stage = 1>
// REDEFINE: %{edit} = s/array<i32: 1>/array<i32: 0>/
// RUN: %{check} SLICED
// SLICED: %[[LOCAL:.*]] = exec.map tanh
// SLICED: %[[SHARD:.*]] = exec.view %[[LOCAL]] {{.*}} -> tensor<128xf32>
// SLICED: exec.collective allreduce sum %[[SHARD]] on #world axes [0]

#world = #dist.mesh<@world ["tp" = 2, "dp" = 2] ranks [0, 1, 2, 3]>
#weight = #exec.bucket_member<label = "weight", layout = #dist.layout<#world, [256]>, offset = 0, size = 256>
module attributes {dist.options = #dist.options<>, dist.strategy = #dist.strategy<>} {
  dist.mesh @world ["tp" = 2, "dp" = 2] ranks [0, 1, 2, 3]
  func.func @rank_0() attributes {dist.ranks = array<i64: 0, 1, 2, 3>} {
    %counter = exec.buffer {persistent} : memref<1xi64>
    %input = exec.buffer {persistent} : memref<256xf32>
    %bucket = exec.bucket 0 [#weight] {partialAxes = array<i32: 1>, readsMasterType, rule = @sgd} : memref<256xf32>

    exec.begin_fragment "forward 0"
    %x = exec.read %input : memref<256xf32> -> tensor<256xf32>
    %gradient = exec.map tanh %x : (tensor<256xf32>) -> tensor<256xf32>
    exec.add_gradient %gradient to %bucket[0] : tensor<256xf32>, memref<256xf32>

    exec.begin_fragment "update"
    %one = exec.constant(1.0 : f64) : tensor<1xf32>
    %succeeded, %applied = exec.optimizer_step %counter : memref<1xi64> loss %one squared_norm %one
        gradient_norm %one gradient_scale %one buckets %bucket : memref<256xf32> {
    ^bb0:
    }
    return
  }
  exec.update_rule @sgd states [] {
  ^bb0(%weight: tensor<1xf32>, %gradient: tensor<1xf32>, %rate: tensor<1xf32>, %count: tensor<1xf32>):
    exec.yield %weight : tensor<1xf32>
  }
}
