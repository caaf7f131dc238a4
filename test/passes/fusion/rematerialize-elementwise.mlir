// RUN: meshwright-opt %s --rematerialize-elementwise | FileCheck %s
// RUN: sed 's/recompute_bytes = 16383/recompute_bytes = 16384/' %s | meshwright-opt --rematerialize-elementwise | FileCheck %s --check-prefix=SAVED
// RUN: sed 's/, memory = <.*>>/>/' %s | meshwright-opt --rematerialize-elementwise | FileCheck %s --check-prefix=SAVED

// The activation %a has 16384 bytes. It is saved if it does not exceed `recompute_bytes`, as with the default value.
// SAVED-LABEL: func @operand_is_live_in_backward_pass
// SAVED:       %[[A:.*]] = exec.map tanh
// SAVED-NEXT:  exec.matmul<{{.*}}> %[[A]], %
// SAVED-NEXT:  exec.matmul<{{.*}}> %{{.*}}, %[[A]] :

!t = tensor<4096xf32>

module attributes {dist.strategy = #dist.strategy<file = "strategy.json", memory = <recompute_bytes = 16383>>} {

// %dh reads %h, so %a can be recomputed from %h. The weight gradient %dw sinks below %da and %dh, and the copy of %a is
// adjacent to %dh, where --fuse puts both in one kernel.
// CHECK-LABEL: func @operand_is_live_in_backward_pass
// CHECK:       %[[H:.*]] = exec.matmul
// CHECK-NEXT:  %[[A:.*]] = exec.map tanh %[[H]]
// CHECK-NEXT:  %[[Y:.*]] = exec.matmul<{{.*}}> %[[A]], %
// CHECK-NEXT:  %[[DA:.*]] = exec.matmul
// CHECK-NEXT:  %[[DH:.*]] = exec.map multiply %[[DA]], %[[H]]
// CHECK-NEXT:  %[[RECOMPUTED:.*]] = exec.map tanh %[[H]]
// CHECK-NEXT:  %[[DW:.*]] = exec.matmul<{{.*}}> %{{.*}}, %[[RECOMPUTED]] :
// CHECK-NEXT:  return %[[Y]], %[[DW]], %[[DH]]
func.func @operand_is_live_in_backward_pass() -> (!t, !t, !t) {
  %w = exec.constant(1.0) : !t
  %dy = exec.constant(2.0) : !t
  %h = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %w, %w : !t, !t -> !t
  %a = exec.map tanh %h : (!t) -> !t
  %y = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %a, %w : !t, !t -> !t
  %dw = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %dy, %a : !t, !t -> !t
  %da = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %dy, %w : !t, !t -> !t
  %dh = exec.map multiply %da, %h : (!t, !t) -> !t
  return %y, %dw, %dh : !t, !t, !t
}

// %dh does not read %h, so recomputation would only keep %h live instead of %a.
// CHECK-LABEL: func @operand_is_dead_in_backward_pass
// CHECK:       %[[A:.*]] = exec.map tanh
// CHECK-NEXT:  exec.matmul<{{.*}}> %[[A]], %
// CHECK-NEXT:  exec.matmul<{{.*}}> %{{.*}}, %[[A]] :
// CHECK-NOT:   exec.map tanh
func.func @operand_is_dead_in_backward_pass() -> (!t, !t, !t) {
  %w = exec.constant(1.0) : !t
  %dy = exec.constant(2.0) : !t
  %h = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %w, %w : !t, !t -> !t
  %a = exec.map tanh %h : (!t) -> !t
  %y = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %a, %w : !t, !t -> !t
  %dw = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %dy, %a : !t, !t -> !t
  %da = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %dy, %w : !t, !t -> !t
  %dh = exec.map negate %da : (!t) -> !t
  return %y, %dw, %dh : !t, !t, !t
}

// An op other than a matmul uses %a, which therefore stays live.
// CHECK-LABEL: func @value_has_other_user
// CHECK:       %[[A:.*]] = exec.map tanh
// CHECK-NEXT:  exec.matmul<{{.*}}> %[[A]], %
// CHECK-NEXT:  exec.matmul<{{.*}}> %{{.*}}, %[[A]] :
// CHECK-NOT:   exec.map tanh
func.func @value_has_other_user() -> (!t, !t, !t, !t) {
  %w = exec.constant(1.0) : !t
  %dy = exec.constant(2.0) : !t
  %h = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %w, %w : !t, !t -> !t
  %a = exec.map tanh %h : (!t) -> !t
  %y = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %a, %w : !t, !t -> !t
  %dw = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %dy, %a : !t, !t -> !t
  %da = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %dy, %w : !t, !t -> !t
  %dh = exec.map multiply %da, %h : (!t, !t) -> !t
  return %y, %dw, %dh, %a : !t, !t, !t, !t
}
}
