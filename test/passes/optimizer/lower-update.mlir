// --lower-update replaces exec.optimizer_step with primitives, and inlines the update rules.

// DEFINE: %{strategy} =
// DEFINE: %{edit} =
// DEFINE: %{input} = sed -e 's/strategy<>/strategy<%{strategy}>/' -e '%{edit}' %s
// DEFINE: %{check} = %{input} | meshwright-opt --lower-update | FileCheck %s --implicit-check-not=exec.optimizer_step \
// DEFINE:   --implicit-check-not=exec.update --implicit-check-not=exec.copy --check-prefix

// RUN: %{check} CHECK
// CHECK-DAG:  %[[WEIGHTS:.*]] = exec.buffer {persistent} : memref<128xf32>
// CHECK-DAG:  %[[COMPUTE:.*]] = exec.buffer {persistent} : memref<128xbf16>
// CHECK:      "update"
// CHECK-NEXT: %[[LOSS:.*]] = exec.constant(3.0
// CHECK-NEXT: %[[SQUARED_NORM:.*]] = exec.constant(4.9

// The step fails if the loss or the squared norm is not finite, or if an earlier step has failed.
// CHECK:      %[[FINITE_NORM:.*]] = exec.map lessequal %[[SQUARED_NORM]],
// CHECK-NEXT: %[[MAGNITUDE:.*]] = exec.map abs %[[LOSS]]
// CHECK-NEXT: %[[FINITE_LOSS:.*]] = exec.map lessequal %[[MAGNITUDE]],
// CHECK-NEXT: exec.map and %[[FINITE_NORM]], %[[FINITE_LOSS]]
// CHECK:      exec.bind_tensor %[[UPDATES:[0-9]+]] as <label = "updates", role = counter
// CHECK-NEXT: exec.bind_tensor %[[PENDING_ERROR:[0-9]+]] as <label = "pending_error"
// CHECK:      %[[FIRST_ERROR:.*]] = exec.map select
// CHECK-NEXT: %[[SUCCEEDED:.*]] = exec.map equal %[[FIRST_ERROR]],
// CHECK-NEXT: %[[APPLIED:.*]] = exec.map and %[[SUCCEEDED]], %[[FINITE_NORM]]

// The rule runs on the scaled gradient. Its scalar op stays scalar. The buffers change only if the update is applied.
// CHECK:      %[[OLD_WEIGHTS:.*]] = exec.read %[[WEIGHTS]]
// CHECK-NEXT: %[[OLD_STATE:.*]] = exec.read %[[STATE:[0-9]+]]
// CHECK:      %[[GRADIENT:.*]] = exec.map multiply {{.*}} -> tensor<128xf32>
// CHECK-NEXT: %[[VELOCITY:.*]] = exec.map add %[[OLD_STATE]], %[[GRADIENT]]
// CHECK-NEXT: exec.map negate {{.*}} -> tensor<1xf32>
// CHECK:      %[[UPDATED:.*]] = exec.map fma %[[VELOCITY]], %{{.*}}, %[[OLD_WEIGHTS]]
// CHECK-NEXT: %[[MASK:.*]] = exec.view %[[APPLIED]]
// CHECK-NEXT: %[[NEW_WEIGHTS:.*]] = exec.map select %[[MASK]], %[[UPDATED]], %[[OLD_WEIGHTS]]
// CHECK-NEXT: %[[NEW_STATE:.*]] = exec.map select %[[MASK]], %[[VELOCITY]], %[[OLD_STATE]]
// CHECK-NEXT: exec.write %[[NEW_WEIGHTS]] to %[[WEIGHTS]]
// CHECK-NEXT: exec.write %[[NEW_STATE]] to %[[STATE]]
// CHECK-NEXT: %[[ROUNDED:.*]] = exec.map convert %[[NEW_WEIGHTS]]
// CHECK-NEXT: exec.write %[[ROUNDED]] to %[[COMPUTE]]

// The metrics go to a ring buffer. The step counter counts successful steps, and "updates" counts applied updates.
// CHECK:      exec.metrics_buffer %[[METRICS:[0-9]+]]
// CHECK:      exec.write %{{.*}} to %[[METRICS]]
// CHECK:      exec.map convert %[[SUCCEEDED]] {{.*}} -> tensor<1xi64>
// CHECK:      exec.write {{.*}} memref<1xi64>
// CHECK:      exec.map convert %[[APPLIED]] {{.*}} -> tensor<1xi64>
// CHECK:      exec.write %{{.*}} to %[[UPDATES]]
// CHECK-NEXT: exec.write %[[FIRST_ERROR]] to %[[PENDING_ERROR]]
// CHECK-NEXT: return

// The learning rate schedule is a function of "updates".
// REDEFINE: %{strategy} = optimizer = <schedule = <warmup_steps = 10, decay = cosine, total_steps = 100>>
// RUN: %{check} SCHEDULE
// SCHEDULE:     %[[COUNT:.*]] = exec.map convert {{.*}} (tensor<1xi64>) -> tensor<1xf32>
// SCHEDULE-DAG: %[[WARMUP_STEPS:.*]] = exec.constant(1.000000e+01
// SCHEDULE-DAG: exec.map cos
// SCHEDULE-DAG: %[[IN_WARMUP:.*]] = exec.map less %[[COUNT]], %[[WARMUP_STEPS]]
// SCHEDULE:     %[[RATE:.*]] = exec.map select %[[IN_WARMUP]],
// SCHEDULE:     exec.map negate %[[RATE]]

// Under offload, the device computes the scalars that the rule reads, and copies them to the host. The new weights are
// copied back in bf16.
// REDEFINE: %{strategy} = zero = <stage = 1, offload = true>
// REDEFINE: %{edit} = s/{persistent} : memref<128xf32>/{host, persistent} : memref<128xf32>/
// RUN: %{check} OFFLOAD
// OFFLOAD-COUNT-2: exec.copy %{{.*}} to_host : tensor<1xf32>
// OFFLOAD:         exec.copy %{{.*}} to_host : tensor<1xi1>
// OFFLOAD:         %[[COPY:.*]] = exec.copy %{{[0-9]+}} : tensor<128xbf16>
// OFFLOAD-NEXT:    exec.write %[[COPY]]

// With can_skip, a non-finite norm is not an error. An index error takes precedence over other errors.
// REDEFINE: %{strategy} = precision = f16
// REDEFINE: %{edit} = s/gradient_scale %%gradient_scale/& index_error %%index_error loss_scale %%norm can_skip %%can_skip/
// RUN: %{check} OPTIONAL-OPERANDS
// OPTIONAL-OPERANDS:      %[[INDEX_ERROR:.*]] = exec.constant(6.0
// OPTIONAL-OPERANDS-NEXT: %[[CAN_SKIP:.*]] = exec.map less
// OPTIONAL-OPERANDS:      exec.map or %{{.*}}, %[[CAN_SKIP]]
// OPTIONAL-OPERANDS:      %[[HAS_INDEX_ERROR:.*]] = exec.map less %{{.*}}, %[[INDEX_ERROR]]
// OPTIONAL-OPERANDS-NEXT: exec.map select %[[HAS_INDEX_ERROR]], %[[INDEX_ERROR]],

// The same f16 step without a loss_scale operand is an error.
// REDEFINE: %{edit} =
// RUN: %{input} | not meshwright-opt --lower-update 2>&1 | FileCheck %s --check-prefix=ERROR -DPASS=--scale-loss
// ERROR: error: this pass needs the output of [[PASS]]

// REDEFINE: %{strategy} =
// REDEFINE: %{edit} = s/^ *%%counter = .*/& %%bucket = exec.bucket 0 [#member] : memref<128xf32>/
// RUN: %{input} | not meshwright-opt --lower-update 2>&1 | FileCheck %s --check-prefix=ERROR -DPASS=--zero

// REDEFINE: %{edit} = /exec.begin_fragment/d
// RUN: %{input} | not meshwright-opt --lower-update 2>&1 | FileCheck %s --check-prefix=ERROR -DPASS=--lower-to-exec

// Evaluation writes only the metrics and the step counter.
// REDEFINE: %{edit} = s/options<>/options<evaluate = true>/
// RUN: %{check} EVALUATE --implicit-check-not=exec.write --implicit-check-not=exec.bind_tensor
// EVALUATE: "initialize"
// EVALUATE: exec.write %{{.*}} to %[[METRICS:[0-9]+]]
// EVALUATE: "update"
// EVALUATE: exec.metrics_buffer %[[METRICS]]
// EVALUATE: exec.write %{{.*}} to %[[METRICS]]
// EVALUATE: exec.write {{.*}} memref<1xi64>

#layout = #dist.layout<#dist.mesh<@world ["dp" = 1] ranks [0]>, [128]>
#member = #exec.bucket_member<label = "weight", layout = #layout, offset = 0, size = 128>
module attributes {dist.options = #dist.options<>, dist.strategy = #dist.strategy<>} {
  func.func @rank_0() attributes {dist.ranks = array<i64: 0>} {
    %counter = exec.buffer {persistent} : memref<1xi64>
    %weights = exec.buffer {persistent} : memref<128xf32>
    %state = exec.buffer {persistent} : memref<128xf32>
    %compute_weights = exec.buffer {persistent} : memref<128xbf16>
    %gradient_buffer = exec.buffer {persistent} : memref<128xf32>

    exec.begin_fragment "initialize"

    exec.begin_fragment "update"
    %loss = exec.constant(3.0 : f64) : tensor<1xf32>
    %squared_norm = exec.constant(49.0 : f64) : tensor<1xf32>
    %norm = exec.constant(7.0 : f64) : tensor<1xf32>
    %gradient_scale = exec.constant(0.25 : f64) : tensor<1xf32>
    %index_error = exec.constant(6.0 : f64) : tensor<1xf32>
    %can_skip = exec.map less %loss, %norm : (tensor<1xf32>, tensor<1xf32>) -> tensor<1xi1>
    %gradient = exec.read %gradient_buffer : memref<128xf32> -> tensor<128xf32>
    %succeeded, %applied = exec.optimizer_step %counter : memref<1xi64> loss %loss squared_norm %squared_norm
        gradient_norm %norm gradient_scale %gradient_scale {
      exec.update @momentum gradient %gradient : tensor<128xf32> weights %weights : memref<128xf32>
          states %state : memref<128xf32> compute_weights %compute_weights : memref<128xbf16>
    }
    return
  }
  exec.update_rule @momentum states ["velocity"] {
  ^bb0(%weight: tensor<1xf32>, %gradient: tensor<1xf32>, %rate: tensor<1xf32>, %count: tensor<1xf32>, %velocity: tensor<1xf32>):
    %new_velocity = exec.map add %velocity, %gradient : (tensor<1xf32>, tensor<1xf32>) -> tensor<1xf32>
    %negated_rate = exec.map negate %rate : (tensor<1xf32>) -> tensor<1xf32>
    %new_weight = exec.map fma %new_velocity, %negated_rate, %weight : (tensor<1xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<1xf32>
    exec.yield %new_weight, %new_velocity : tensor<1xf32>, tensor<1xf32>
  }
}
