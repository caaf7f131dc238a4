// --clip-gradients multiplies the step's gradient_scale by min(clip_norm / (gradient_norm + 1e-6), 1).

// DEFINE: %{clipped} = sed 's/strategy<>/strategy<optimizer = <clip_norm = 2.0>>/' %s

// RUN: %{clipped} | meshwright-opt --clip-gradients | FileCheck %s
// CHECK-DAG: %[[NORM:.*]] = exec.constant(7.0
// CHECK-DAG: %[[OLD_SCALE:.*]] = exec.constant(2.5
// CHECK-DAG: %[[EPSILON:.*]] = exec.constant({{9.99+[0-9]*E-7|1.0+e-06}}
// CHECK-DAG: %[[MAX_NORM:.*]] = exec.constant(2.0
// CHECK-DAG: %[[ONE:.*]] = exec.constant(1.000000e+00
// CHECK-DAG: %[[DIVISOR:.*]] = exec.map add %[[NORM]], %[[EPSILON]]
// CHECK-DAG: %[[RATIO:.*]] = exec.map divide %[[MAX_NORM]], %[[DIVISOR]]
// CHECK-DAG: %[[FACTOR:.*]] = exec.map min %[[RATIO]], %[[ONE]]
// CHECK-DAG: %[[SCALE:.*]] = exec.map multiply %[[FACTOR]], %[[OLD_SCALE]]
// The reported norm is the one before clipping.
// CHECK:     exec.optimizer_step {{.*}} gradient_norm %[[NORM]] gradient_scale %[[SCALE]]

// Without clip_norm, or in evaluation, the pass changes nothing.
// RUN: meshwright-opt %s --clip-gradients | FileCheck %s --check-prefix=UNCHANGED --implicit-check-not=exec.map
// RUN: %{clipped} | sed 's/options<>/options<evaluate = true>/' | meshwright-opt --clip-gradients \
// RUN:   | FileCheck %s --check-prefix=UNCHANGED --implicit-check-not=exec.map
// UNCHANGED: exec.optimizer_step

// RUN: %{clipped} | sed '/exec.begin_fragment/d' | not meshwright-opt --clip-gradients 2>&1 \
// RUN:   | FileCheck %s --check-prefix=NOT-LOWERED
// NOT-LOWERED: error: this pass needs the output of --lower-to-exec

module attributes {dist.options = #dist.options<>, dist.strategy = #dist.strategy<>} {
  func.func @rank_0() attributes {dist.ranks = array<i64: 0>} {
    %counter = exec.buffer {persistent} : memref<1xi64>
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
