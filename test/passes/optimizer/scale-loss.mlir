// --scale-loss adds dynamic loss scaling to an f16 step.

// DEFINE: %{strategy} = precision = f16, loss_scale = <initial = 8.0, growth_interval = 5>
// DEFINE: %{input} = sed 's/strategy<>/strategy<%{strategy}>/' %s

// RUN: %{input} | meshwright-opt --scale-loss | FileCheck %s --implicit-check-not=exec.loss_scale

// The scale is a persistent scalar, which replaces exec.loss_scale.
// CHECK:      "initialize"
// CHECK:      %[[INITIAL:.*]] = exec.constant(8.0
// CHECK-NEXT: exec.write %[[INITIAL]] to %[[SCALE_BUFFER:[0-9]+]]
// CHECK:      "forward 0"
// CHECK-NEXT: %[[SEED:.*]] = exec.read %[[SCALE_BUFFER]]
// CHECK-NEXT: exec.map tanh %[[SEED]]

// The norm and the gradients are unscaled. An overflow only skips the update while the scale is above 1.
// CHECK:      %[[SQUARED_NORM:.*]] = exec.constant(4.9
// CHECK-NEXT: %[[OLD_NORM:.*]] = exec.constant(7.0
// CHECK-NEXT: %[[OLD_FACTOR:.*]] = exec.constant(2.5
// CHECK-NEXT: exec.bind_tensor %[[SCALE_BUFFER]] as <label = "loss_scale", role = counter
// CHECK-NEXT: %[[SCALE:.*]] = exec.read %[[SCALE_BUFFER]]
// CHECK-NEXT: %[[ONE:.*]] = exec.constant(1.0
// CHECK-NEXT: %[[INVERSE:.*]] = exec.map divide %[[ONE]], %[[SCALE]]
// CHECK-NEXT: %[[NORM:.*]] = exec.map multiply %[[OLD_NORM]], %[[INVERSE]]
// CHECK-NEXT: %[[FACTOR:.*]] = exec.map multiply %[[OLD_FACTOR]], %[[INVERSE]]
// CHECK-NEXT: %[[CAN_SKIP:.*]] = exec.map less %[[ONE]], %[[SCALE]]
// CHECK-NEXT: exec.optimizer_step {{.*}} squared_norm %[[SQUARED_NORM]] gradient_norm %[[NORM]]
// CHECK-SAME:   gradient_scale %[[FACTOR]] loss_scale %[[SCALE]] can_skip %[[CAN_SKIP]]

// The scale doubles after 5 consecutive updates, and halves after a skipped one. A failed step changes nothing.
// CHECK:      exec.bind_tensor %[[COUNT_BUFFER:[0-9]+]] as <label = "steps_at_scale", role = counter
// CHECK-NEXT: %[[OLD_SCALE:.*]] = exec.read %[[SCALE_BUFFER]]
// CHECK-NEXT: %[[OLD_COUNT:.*]] = exec.read %[[COUNT_BUFFER]]
// CHECK:      %[[COUNT:.*]] = exec.map select %applied,
// CHECK-NEXT: %[[INTERVAL:.*]] = exec.constant(5 : i64)
// CHECK-NEXT: exec.map lessequal %[[INTERVAL]], %[[COUNT]]
// CHECK-DAG:  %[[TWO:.*]] = exec.constant(2.0
// CHECK-DAG:  %[[DOUBLED:.*]] = exec.map multiply %[[OLD_SCALE]], %[[TWO]]
// CHECK-DAG:  %[[GROWN:.*]] = exec.map select %{{.*}}, %[[DOUBLED]], %[[OLD_SCALE]]
// CHECK-DAG:  %[[HALF:.*]] = exec.constant(5.000000e-01
// CHECK-DAG:  %[[HALVED:.*]] = exec.map multiply %[[OLD_SCALE]], %[[HALF]]
// CHECK-DAG:  %[[REDUCED:.*]] = exec.map max %[[HALVED]], %[[ONE]]
// CHECK:      %[[ADJUSTED:.*]] = exec.map select %applied, %[[GROWN]], %[[REDUCED]]
// CHECK:      %[[NEW_COUNT:.*]] = exec.map select %succeeded, %{{.*}}, %[[OLD_COUNT]]
// CHECK-NEXT: %[[NEW_SCALE:.*]] = exec.map select %succeeded, %[[ADJUSTED]], %[[OLD_SCALE]]
// CHECK-NEXT: exec.write %[[NEW_SCALE]] to %[[SCALE_BUFFER]]
// CHECK-NEXT: exec.write %[[NEW_COUNT]] to %[[COUNT_BUFFER]]

// RUN: %{input} | sed '/exec.begin_fragment/d' | not meshwright-opt --scale-loss 2>&1 \
// RUN:   | FileCheck %s --check-prefix=NOT-LOWERED
// NOT-LOWERED: error: this pass needs the output of --lower-to-exec

// An initial scale below 1 is also the minimum.
// REDEFINE: %{strategy} = precision = f16, loss_scale = <initial = 0.125>
// RUN: %{input} | meshwright-opt --scale-loss | FileCheck %s --check-prefix=MINIMUM
// MINIMUM:      "update"
// MINIMUM:      %[[MINIMUM:.*]] = exec.constant(1.250000e-01
// MINIMUM-NEXT: exec.map less %[[MINIMUM]],
// MINIMUM:      exec.map max %{{.*}}, %[[MINIMUM]]

// bf16 has the exponent range of f32, and needs no scaling.
// REDEFINE: %{strategy} = precision = bf16
// RUN: %{input} | meshwright-opt --scale-loss \
// RUN:   | FileCheck %s --check-prefix=UNCHANGED --implicit-check-not=exec.bind_tensor --implicit-check-not=can_skip
// UNCHANGED: exec.optimizer_step

module attributes {dist.options = #dist.options<>, dist.strategy = #dist.strategy<>} {
  func.func @rank_0() attributes {dist.ranks = array<i64: 0>} {
    %counter = exec.buffer {persistent} : memref<1xi64>
    exec.begin_fragment "initialize"
    exec.begin_fragment "forward 0"
    %seed = exec.loss_scale
    %gradient = exec.map tanh %seed : (tensor<1xf32>) -> tensor<1xf32>
    exec.begin_fragment "update"
    %loss = exec.constant(3.0 : f64) : tensor<1xf32>
    %squared_norm = exec.constant(49.0 : f64) : tensor<1xf32>
    %norm = exec.constant(7.0 : f64) : tensor<1xf32>
    %gradient_scale = exec.constant(0.25 : f64) : tensor<1xf32>
    %succeeded, %applied = exec.optimizer_step %counter : memref<1xi64> loss %loss squared_norm %squared_norm
        gradient_norm %norm gradient_scale %gradient_scale {
    ^bb0:
    }
    return
  }
}
