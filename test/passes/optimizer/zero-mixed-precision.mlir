// --zero on a bucket that the step reads in bf16. The master weights stay in f32, and the compute weights are a bf16
// copy.

// DEFINE: %{strategy} =
// DEFINE: %{edit} =
// DEFINE: %{check} = sed -e 's/strategy<>/strategy<%{strategy}>/' -e '%{edit}' %s | meshwright-opt --zero \
// DEFINE:   | FileCheck %s --check-prefix

// The gradient is reduced in f32, so the matmul that produces it gets an f32 result.
// RUN: %{check} REPLICATED
// REPLICATED:      %[[COMPUTE:.*]] = exec.buffer {persistent, weights} : memref<256xbf16>
// REPLICATED-NEXT: %[[MASTER:.*]] = exec.buffer {persistent, weights} : memref<256xf32>
// REPLICATED:      "refresh weights"
// REPLICATED-NEXT: %[[WEIGHTS:.*]] = exec.read %[[MASTER]]
// REPLICATED-NEXT: %[[ROUNDED:.*]] = exec.map convert %[[WEIGHTS]]
// REPLICATED-NEXT: exec.write %[[ROUNDED]] to %[[COMPUTE]]
// REPLICATED-NEXT: "forward 0"
// REPLICATED-NEXT: exec.read %[[COMPUTE]]
// REPLICATED:      %[[LOCAL:.*]] = exec.matmul{{.*}} -> tensor<256xf32>
// REPLICATED:      %[[GRADIENT:.*]] = exec.collective allreduce sum %[[LOCAL]]
// REPLICATED:      exec.update @sgd gradient %[[GRADIENT]] : tensor<256xf32> weights %[[MASTER]]
// REPLICATED-SAME:   compute_weights %[[COMPUTE]]

// ZeRO all-gathers the bf16 copy.
// REDEFINE: %{strategy} = zero = <stage = 3>
// RUN: %{check} SHARDED
// SHARDED: exec.collective allgather {{.*}} : tensor<128xbf16> -> tensor<256xbf16>
// SHARDED: exec.collective reducescatter {{.*}} : tensor<256xf32> -> tensor<128xf32>
// SHARDED: exec.update {{.*}} compute_weights %{{.*}} : memref<128xbf16>

// If the step also reads the weights in f32, only f32 is all-gathered, and there are no compute weights.
// REDEFINE: %{edit} = s/halfType = bf16/&, readsMasterType/
// RUN: %{check} BOTH-TYPES --implicit-check-not=128xbf16
// BOTH-TYPES:      %[[GATHERED:.*]] = exec.collective allgather {{.*}} : tensor<128xf32> -> tensor<256xf32>
// BOTH-TYPES-NEXT: exec.map convert %[[GATHERED]] : (tensor<256xf32>) -> tensor<256xbf16>

// Two views of one member share its conversion, as the forward and backward matmuls of a tied embedding do.
// REDEFINE: %{edit} = s/halfType = bf16/&, readsMasterType/; s|^ *// views: ||; s/half, \(.\)half/transposed, \1repeated/
// RUN: %{check} SHARED --implicit-check-not="(tensor<256xf32>) -> tensor<256xbf16>"
// SHARED:      %[[CONVERTED:.*]] = exec.map convert {{.*}} : (tensor<256xf32>) -> tensor<256xbf16>
// SHARED-NEXT: exec.view %[[CONVERTED]] <<0, 16 : 1, 16 : 16>>
// SHARED-NEXT: exec.view %[[CONVERTED]] <<0, 16 : 16, 16 : 0>>

// A gradient that is not reduced, accumulated or scaled stays in bf16.
// REDEFINE: %{strategy} =
// REDEFINE: %{edit} = s/partialAxes = array<i32: 0>, //
// RUN: %{check} HALF-GRADIENT
// HALF-GRADIENT: exec.update @sgd gradient %{{.*}} : tensor<256xbf16>

// REDEFINE: %{strategy} = micro_batches = 2
// RUN: %{check} ACCUMULATED
// ACCUMULATED: exec.update @sgd gradient %{{.*}} : tensor<256xf32>

#world = #dist.mesh<@world ["dp" = 2] ranks [0, 1]>
#weight = #exec.bucket_member<label = "weight", layout = #dist.layout<#world, [16, 16]>, offset = 0, size = 256>
module attributes {dist.strategy = #dist.strategy<>} {
  dist.mesh @world ["dp" = 2] ranks [0, 1]
  func.func @rank_0() attributes {dist.ranks = array<i64: 0, 1>} {
    %counter = exec.buffer {persistent} : memref<1xi64>
    %bucket = exec.bucket 0 [#weight] {halfType = bf16, partialAxes = array<i32: 0>, rule = @sgd} : memref<256xf32>

    exec.begin_fragment "refresh weights"
    exec.refresh_weights %bucket : memref<256xf32>

    exec.begin_fragment "forward 0"
    %weights, %half = exec.read_weights %bucket : (memref<256xf32>) -> (tensor<256xf32>, tensor<256xbf16>)
    // views: %transposed = exec.view %half <<0, 16 : 1, 16 : 16>> : tensor<256xbf16> -> tensor<256xbf16>
    // views: %repeated = exec.view %half <<0, 16 : 16, 16 : 0>> : tensor<256xbf16> -> tensor<256xbf16>
    %product = exec.matmul<batch = 1, m = 16, n = 16, k = 16> %half, %half : tensor<256xbf16>, tensor<256xbf16> -> tensor<256xbf16>
    %gradient = exec.map convert %product : (tensor<256xbf16>) -> tensor<256xf32>
    exec.add_gradient %gradient to %bucket[0] : tensor<256xf32>, memref<256xf32>

    exec.begin_fragment "update"
    %one = exec.constant(1.0 : f64) : tensor<1xf32>
    %totals = exec.reduce_totals %one, %bucket : (tensor<1xf32>, memref<256xf32>) -> tensor<2xf32>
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
