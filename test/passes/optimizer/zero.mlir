// --zero replaces each exec.bucket with buffers and collectives. Each case below sets the module's strategy, and may
// change the bucket's attributes. The bucket has 512 elements: a weight, a bias, and 80 elements of padding.

// DEFINE: %{strategy} =
// DEFINE: %{edit} =
// DEFINE: %{input} = sed -e 's/strategy<>/strategy<%{strategy}>/' -e '%{edit}' %s
// DEFINE: %{check} = %{input} | meshwright-opt --zero | FileCheck %s --implicit-check-not=exec.bucket \
// DEFINE:   --implicit-check-not=exec.collective --implicit-check-not=exec.copy --check-prefix

// Stage 0: every rank stores the whole bucket, and all-reduces its gradient once the last member has one.
// RUN: %{check} STAGE0
// STAGE0:       exec.bind_tensor %[[WEIGHTS:[0-9]+]] as <label = "weight", role = weight, {{.*}} : memref<512xf32>
// STAGE0-NEXT:  exec.bind_tensor %[[WEIGHTS]] as <label = "bias", {{.*}} offset = #exec.rank_dependent_int<384>
// STAGE0-NEXT:  exec.bind_tensor %[[STATE:[0-9]+]] as <label = "momentum/weight", {{.*}} : memref<512xf32>
// STAGE0:       "initialize"
// STAGE0:       exec.write %{{.*}} to %[[WEIGHTS]] <<0, 384 : 1>>
// STAGE0-NEXT:  exec.write %{{.*}} to %[[WEIGHTS]] <<384, 48 : 1>>
// STAGE0-NEXT:  exec.write %{{.*}} to %[[WEIGHTS]] <<432, 80 : 1>>
// STAGE0-NEXT:  %[[ZEROS:.*]] = exec.constant(0.0
// STAGE0-NEXT:  exec.write %[[ZEROS]] to %[[STATE]]
// STAGE0-NEXT:  "refresh weights"
// STAGE0-NEXT:  "prologue"
// STAGE0-NEXT:  "forward 0"
// STAGE0-NEXT:  exec.read %[[WEIGHTS]]
// STAGE0:       %[[DW:.*]] = exec.map tanh
// STAGE0:       %[[DB:.*]] = exec.map cos
// STAGE0:       %[[LOCAL:.*]] = exec.insert_slices %[[DW]], %[[DB]], {{.*}} -> tensor<512xf32>
// STAGE0-NEXT:  %[[GRADIENT:.*]] = exec.collective allreduce sum %[[LOCAL]] on #world axes [0]
// STAGE0-NEXT:  exec.bind_tensor %[[GRADIENT]] as <label = "weight", role = gradient
// Both ranks have the same gradient, so only rank 0 contributes to the squared norm.
// STAGE0:       exec.map multiply %[[GRADIENT]], %[[GRADIENT]]
// STAGE0:       %[[SQUARES:.*]] = exec.map select
// STAGE0:       "epilogue"
// STAGE0:       %[[TOTALS:.*]] = exec.insert_slices %{{.*}}, %[[SQUARES]] {{.*}} -> tensor<2xf32>
// STAGE0-NEXT:  exec.collective allreduce sum %[[TOTALS]] on #all
// STAGE0:       exec.optimizer_step
// STAGE0-NEXT:  exec.update @sgd gradient %[[GRADIENT]] : tensor<512xf32> weights %[[WEIGHTS]] : memref<512xf32>
// STAGE0-SAME:    states %[[STATE]] : memref<512xf32>{{$}}

// Stages 1 to 3: each rank stores 256 elements, whatever the members' boundaries. Rank 1 has the last 128 elements of
// the weight, and the bias. With one micro-batch the stages differ only in the number of exec.read_weights ops, which
// --lower-to-exec decides.
// REDEFINE: %{strategy} = zero = <stage = 1>
// RUN: %{check} SHARDED
// REDEFINE: %{strategy} = zero = <stage = 2>
// RUN: %{check} SHARDED
// REDEFINE: %{strategy} = zero = <stage = 3>
// RUN: %{check} SHARDED
// SHARDED:      exec.bind_tensor %[[WEIGHTS:[0-9]+]] as <label = "weight", role = weight
// SHARDED-SAME:   begin = #exec.rank_dependent_int<0 rank [0, 256]>, end = #exec.rank_dependent_int<256 rank [0, 128]>
// SHARDED-NEXT: exec.bind_tensor %[[WEIGHTS]] as <label = "bias", role = weight
// SHARDED-SAME:   begin = #exec.rank_dependent_int<0>, end = #exec.rank_dependent_int<0 rank [0, 48]>
// SHARDED:      "initialize"
// SHARDED:      %[[INITIAL:.*]] = exec.view %{{.*}} <<0, 256 : 1> + <0 rank [0, 256]>>
// SHARDED-NEXT: exec.write %[[INITIAL]] to %[[WEIGHTS]]
// SHARDED:      "forward 0"
// SHARDED-NEXT: %[[SHARD:.*]] = exec.read %[[WEIGHTS]] : memref<256xf32>
// SHARDED-NEXT: %[[GATHERED:.*]] = exec.collective allgather {{.*}}%[[SHARD]] on #world axes [0] {{.*}} -> tensor<512xf32>
// SHARDED-NEXT: exec.view %[[GATHERED]] <<0, 384 : 1>>
// SHARDED-NEXT: exec.view %[[GATHERED]] <<384, 48 : 1>>
// SHARDED:      %[[GRADIENT:.*]] = exec.collective reducescatter sum {{.*}} on #world axes [0] {{.*}} -> tensor<256xf32>
// SHARDED-NOT:  exec.map select
// SHARDED:      "epilogue"
// SHARDED:      exec.collective allreduce sum {{.*}} on #all
// SHARDED:      exec.update @sgd gradient %[[GRADIENT]] : tensor<256xf32> weights %[[WEIGHTS]] : memref<256xf32>

// ZeRO does not apply to a mesh without its axis.
// REDEFINE: %{strategy} = zero = <stage = 1, axis = "other">
// RUN: %{check} STAGE0

// With micro-batches, stage 1 accumulates the whole gradient and reduces it once, in the epilogue.
// REDEFINE: %{strategy} = zero = <stage = 1>, micro_batches = 2
// RUN: %{check} REDUCE-ONCE
// REDUCE-ONCE:      %[[ACCUMULATOR:.*]] = exec.buffer : memref<512xf32>
// REDUCE-ONCE:      "prologue"
// REDUCE-ONCE-NEXT: %[[ZEROS:.*]] = exec.constant(0.0
// REDUCE-ONCE-NEXT: exec.write %[[ZEROS]] to %[[ACCUMULATOR]]
// REDUCE-ONCE:      exec.collective allgather
// REDUCE-ONCE:      %[[SUM:.*]] = exec.map add
// REDUCE-ONCE-NEXT: exec.write %[[SUM]] to %[[ACCUMULATOR]]
// REDUCE-ONCE-NEXT: "epilogue"
// REDUCE-ONCE:      %[[LOCAL:.*]] = exec.read %[[ACCUMULATOR]]
// REDUCE-ONCE-NEXT: exec.collective reducescatter sum %[[LOCAL]]
// REDUCE-ONCE:      exec.collective allreduce sum {{.*}} on #all

// Stages 2 and 3 reduce each micro-batch's gradient, and accumulate only the rank's shard.
// REDEFINE: %{strategy} = zero = <stage = 2>, micro_batches = 2
// RUN: %{check} REDUCE-EACH
// REDEFINE: %{strategy} = zero = <stage = 3>, micro_batches = 2
// RUN: %{check} REDUCE-EACH
// REDUCE-EACH:      %[[ACCUMULATOR:.*]] = exec.buffer : memref<256xf32>
// REDUCE-EACH:      exec.collective allgather
// REDUCE-EACH:      %[[SHARD:.*]] = exec.collective reducescatter
// REDUCE-EACH-NEXT: %[[OLD:.*]] = exec.read %[[ACCUMULATOR]]
// REDUCE-EACH-NEXT: %[[SUM:.*]] = exec.map add %[[OLD]], %[[SHARD]]
// REDUCE-EACH-NEXT: exec.write %[[SUM]] to %[[ACCUMULATOR]]
// REDUCE-EACH-NEXT: "epilogue"
// REDUCE-EACH:      exec.collective allreduce sum {{.*}} on #all

// Offload keeps the master weights and the optimizer state on the host. The device has a copy of the weights.
// REDEFINE: %{strategy} = zero = <stage = 2, offload = true>
// RUN: %{check} OFFLOAD
// OFFLOAD:      %[[STATE:.*]] = exec.buffer {host, persistent} : memref<256xf32>
// OFFLOAD-NEXT: %[[COMPUTE:.*]] = exec.buffer {persistent, weights} : memref<256xf32>
// OFFLOAD-NEXT: %[[MASTER:.*]] = exec.buffer {host, persistent, weights} : memref<256xf32>
// OFFLOAD:      %[[INITIAL:.*]] = exec.copy %{{.*}} to_host
// OFFLOAD-NEXT: exec.write %[[INITIAL]] to %[[MASTER]]
// OFFLOAD:      "refresh weights"
// OFFLOAD-NEXT: %[[ON_HOST:.*]] = exec.read %[[MASTER]]
// OFFLOAD-NEXT: %[[ON_DEVICE:.*]] = exec.copy %[[ON_HOST]] :
// OFFLOAD-NEXT: exec.write %[[ON_DEVICE]] to %[[COMPUTE]]
// OFFLOAD:      "forward 0"
// OFFLOAD-NEXT: exec.read %[[COMPUTE]]
// OFFLOAD-NEXT: exec.collective allgather
// OFFLOAD:      %[[SHARD:.*]] = exec.collective reducescatter
// OFFLOAD-NEXT: %[[GRADIENT:.*]] = exec.copy %[[SHARD]] to_host
// OFFLOAD:      %[[SQUARES:.*]] = exec.reduce_rows sum
// OFFLOAD-NEXT: exec.copy %[[SQUARES]] :
// OFFLOAD:      exec.collective allreduce sum {{.*}} on #all
// OFFLOAD:      exec.update @sgd gradient %[[GRADIENT]] {{.*}} weights %[[MASTER]] {{.*}} states %[[STATE]]
// OFFLOAD-SAME:   compute_weights %[[COMPUTE]]

// A frozen bucket has no optimizer state, and is neither sharded nor offloaded.
// RUN: sed -e 's/strategy<>/strategy<%{strategy}>/' -e 's/, rule = @sgd//' -e '/exec.add_gradient/d' \
// RUN:   -e '/exec.zero_gradients/d' -e 's/, %%bucket : (tensor<1xf32>, memref<512xf32>)/ : (tensor<1xf32>)/' \
// RUN:   -e 's/buckets %%bucket : memref<512xf32>//' %s | meshwright-opt --zero \
// RUN:   | FileCheck %s --check-prefix=FROZEN --implicit-check-not='exec.buffer {' --implicit-check-not=exec.collective \
// RUN:     --implicit-check-not=exec.copy --implicit-check-not="exec.update @"
// FROZEN:      %[[WEIGHTS:.*]] = exec.buffer {persistent, weights} : memref<512xf32>
// FROZEN-NEXT: exec.buffer {persistent} : memref<1xi64>
// FROZEN:      "forward 0"
// FROZEN-NEXT: exec.read %[[WEIGHTS]]
// FROZEN:      exec.collective allreduce sum {{.*}} on #all

// Averaging scales the gradient after its reduction.
// REDEFINE: %{strategy} =
// REDEFINE: %{edit} = s/rule = @sgd/&, gradientScale = 0.5/
// RUN: %{check} AVERAGE
// AVERAGE:      %[[SUM:.*]] = exec.collective allreduce sum {{.*}} on #world
// AVERAGE-NEXT: %[[SCALE:.*]] = exec.constant(5.000000e-01
// AVERAGE-NEXT: %[[GRADIENT:.*]] = exec.map multiply %[[SUM]], %[[SCALE]]
// AVERAGE:      exec.collective allreduce sum {{.*}} on #all
// AVERAGE:      exec.update @sgd gradient %[[GRADIENT]]

// Deterministic mode reduces each micro-batch at every stage. It sums the squared norm in fixed point, from blocks of
// 128 elements, so that the result is independent of the bucket size and the stage.
// REDEFINE: %{strategy} = deterministic = true, micro_batches = 2
// REDEFINE: %{edit} =
// RUN: %{check} DETERMINISTIC
// DETERMINISTIC: exec.collective allreduce sum {{.*}} on #world
// DETERMINISTIC: "epilogue"
// DETERMINISTIC: exec.reduce_rows sum {{.*}} : tensor<512xf32> -> tensor<4xf32>
// DETERMINISTIC: exec.collective allreduce sum {{.*}} on #all {{.*}} -> tensor<1xf32>
// DETERMINISTIC: exec.collective allreduce max {{.*}} on #all {{.*}} -> tensor<1xf32>
// DETERMINISTIC: exec.map convert {{.*}} -> tensor<4xi64>
// DETERMINISTIC: exec.collective allreduce sum {{.*}} on #all {{.*}} -> tensor<1xi64>

// The errors. Every case above is a positive control: the input differs only by the edit.
// REDEFINE: %{strategy} =
// REDEFINE: %{edit} = /exec.add_gradient.*\[1\]/d
// RUN: %{input} | not meshwright-opt --zero 2>&1 | FileCheck %s --check-prefix=MISSING-GRADIENT
// MISSING-GRADIENT: error: 'exec.reduce_totals' op uses bucket 0 before all its members have gradients

// REDEFINE: %{edit} = s/rule = @sgd/rule = @undefined/
// RUN: %{input} | not meshwright-opt --zero 2>&1 | FileCheck %s --check-prefix=UNDEFINED-RULE
// UNDEFINED-RULE: error: 'exec.bucket' op refers to @undefined, which is not an 'exec.update_rule'

// REDEFINE: %{edit} = /exec.begin_fragment/d
// RUN: %{input} | not meshwright-opt --zero 2>&1 | FileCheck %s --check-prefix=NOT-LOWERED
// NOT-LOWERED: error: this pass needs the output of --lower-to-exec

#world = #dist.mesh<@world ["dp" = 2] ranks [0, 1]>
#weight = #exec.bucket_member<label = "weight", layout = #dist.layout<#world, [48, 8]>, offset = 0, size = 384>
#bias = #exec.bucket_member<label = "bias", layout = #dist.layout<#world, [48]>, offset = 384, size = 48>
module attributes {dist.strategy = #dist.strategy<>} {
  dist.mesh @world ["dp" = 2] ranks [0, 1]
  func.func @rank_0() attributes {dist.ranks = array<i64: 0, 1>} {
    %counter = exec.buffer {persistent} : memref<1xi64>
    %bucket = exec.bucket 0 [#weight, #bias] {partialAxes = array<i32: 0>, readsMasterType, rule = @sgd} : memref<512xf32>

    exec.begin_fragment "initialize"
    %initial_weight = exec.constant(2.0 : f64) : tensor<384xf32>
    %initial_bias = exec.constant(3.0 : f64) : tensor<48xf32>
    exec.initialize_weights %bucket with %initial_weight, %initial_bias : memref<512xf32>, tensor<384xf32>, tensor<48xf32>

    exec.begin_fragment "refresh weights"
    exec.refresh_weights %bucket : memref<512xf32>

    exec.begin_fragment "prologue"
    exec.zero_gradients %bucket : memref<512xf32>

    exec.begin_fragment "forward 0"
    %weights = exec.read_weights %bucket : (memref<512xf32>) -> tensor<512xf32>
    %weight = exec.view %weights <<0, 384 : 1>> : tensor<512xf32> -> tensor<384xf32>
    %bias = exec.view %weights <<384, 48 : 1>> : tensor<512xf32> -> tensor<48xf32>
    %loss = exec.reduce_rows sum %bias : tensor<48xf32> -> tensor<1xf32>
    %weight_gradient = exec.map tanh %weight : (tensor<384xf32>) -> tensor<384xf32>
    exec.add_gradient %weight_gradient to %bucket[0] : tensor<384xf32>, memref<512xf32>
    %bias_gradient = exec.map cos %bias : (tensor<48xf32>) -> tensor<48xf32>
    exec.add_gradient %bias_gradient to %bucket[1] : tensor<48xf32>, memref<512xf32>

    exec.begin_fragment "epilogue"
    %totals = exec.reduce_totals %loss, %bucket : (tensor<1xf32>, memref<512xf32>) -> tensor<2xf32>

    exec.begin_fragment "update"
    %total = exec.view %totals <<0>> : tensor<2xf32> -> tensor<1xf32>
    %succeeded, %applied = exec.optimizer_step %counter : memref<1xi64> loss %total squared_norm %total
        gradient_norm %total gradient_scale %total buckets %bucket : memref<512xf32> {
    ^bb0:
    }
    return
  }
  exec.update_rule @sgd states ["momentum"] {
  ^bb0(%weight: tensor<1xf32>, %gradient: tensor<1xf32>, %rate: tensor<1xf32>, %count: tensor<1xf32>, %momentum: tensor<1xf32>):
    exec.yield %weight, %gradient : tensor<1xf32>, tensor<1xf32>
  }
}
