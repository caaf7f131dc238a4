// RUN: meshwright-opt %s --split-input-file --verify-diagnostics --fuse | FileCheck %s

// Bias, activation, dropout and residual between two matmuls become one kernel. The broadcast becomes an index map.
// CHECK-LABEL: func @elementwise_chain
// CHECK:       exec.fragment "forward"
// CHECK-NEXT:  exec.launch on compute reads(%[[X:[0-9]+]], {{.*}} writes(%[[H:[0-9]+]] :
// CHECK-NOT:   exec.launch
// CHECK:       exec.launch @kernel_0 on compute reads(%[[H]], {{.*}} writes(%[[SUM:[0-9]+]] : memref<4096xf32>)
// CHECK-NEXT:  exec.launch on compute reads(%[[SUM]], %[[X]] :
// CHECK:       exec.kernel @kernel_0
// CHECK-DAG:   exec.load {{.*}}<0, 64 : 0, 64 : 1>
// CHECK-DAG:   exec.map tanh
// CHECK-DAG:   exec.map random16
// CHECK:       exec.store
// CHECK-NOT:   exec.kernel
!t = tensor<4096xf32>
!buffer = memref<4096xf32>
func.func @elementwise_chain() {
  %state = exec.buffer {persistent} : !buffer
  exec.begin_fragment "forward"
  %x = exec.read %state : !buffer -> !t
  %h = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %x, %x : !t, !t -> !t
  %bias = exec.view %x <<0, 64 : 0, 64 : 1>> : !t -> !t
  %biased = exec.map add %h, %bias : (!t, !t) -> !t
  %activation = exec.map tanh %biased : (!t) -> !t
  %index = exec.index <<0, 4096 : 1>> : tensor<4096xi64>
  %key = exec.constant(1) : tensor<4096xi64>
  %bits = exec.map random16 %index, %key, %key : (tensor<4096xi64>, tensor<4096xi64>, tensor<4096xi64>) -> tensor<4096xi32>
  %mask = exec.map convert %bits : (tensor<4096xi32>) -> !t
  %dropped = exec.map multiply %activation, %mask : (!t, !t) -> !t
  %sum = exec.map add %dropped, %x : (!t, !t) -> !t
  %y = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %sum, %x : !t, !t -> !t
  exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>] update []
  return
}

// -----

// %a has two users in different kernels. Its expression uses the 20 instructions of %erf five times, but a common
// subexpression counts once, so %a is inexpensive enough to recompute. The first kernel stores only the normalized
// value, since the row sums stay in registers.
// CHECK-LABEL: func @inexpensive_shared_value
// CHECK:       exec.launch @kernel_0 on compute reads(%[[X:[0-9]+]] : {{.*}} writes(%{{[0-9]+}} : memref<4096xf32>)
// CHECK:       exec.launch @kernel_1 on compute reads(%{{[0-9]+}}, %[[X]] :
// CHECK:       exec.kernel @kernel_0 {{.*}}columns = 64
// CHECK:       exec.map erf
// CHECK-NOT:   exec.map erf
// CHECK:       exec.row_reduce
// CHECK:       exec.kernel @kernel_1
// CHECK:       exec.map erf
!t = tensor<4096xf32>
!buffer = memref<4096xf32>
func.func @inexpensive_shared_value() {
  %state = exec.buffer {persistent} : !buffer
  exec.begin_fragment "forward"
  %x = exec.read %state : !buffer -> !t
  %erf = exec.map erf %x : (!t) -> !t
  %polynomial = exec.map fma %erf, %erf, %erf : (!t, !t, !t) -> !t
  %a = exec.map fma %polynomial, %erf, %erf : (!t, !t, !t) -> !t
  %sums = exec.reduce_rows sum %a : !t -> tensor<64xf32>
  %broadcast = exec.view %sums <<0, 64 : 1, 64 : 0>> : tensor<64xf32> -> !t
  %normalized = exec.map divide %a, %broadcast : (!t, !t) -> !t
  %h = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %normalized, %x : !t, !t -> !t
  %sum = exec.map add %h, %a : (!t, !t) -> !t
  %y = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %sum, %x : !t, !t -> !t
  exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>] update []
  return
}

// -----

// Here %a takes 100 instructions, so the first kernel stores it and the second loads it.
// CHECK-LABEL: func @expensive_shared_value
// CHECK:       exec.launch @kernel_0 {{.*}} writes(%[[A:[0-9]+]], %{{[0-9]+}} :
// CHECK:       exec.launch @kernel_1 on compute reads(%{{[0-9]+}}, %[[A]] :
// CHECK:       exec.kernel @kernel_0
// CHECK:       exec.map erf
// CHECK:       exec.kernel @kernel_1
// CHECK-NOT:   exec.map erf
!t = tensor<4096xf32>
!buffer = memref<4096xf32>
func.func @expensive_shared_value() {
  %state = exec.buffer {persistent} : !buffer
  exec.begin_fragment "forward"
  %x = exec.read %state : !buffer -> !t
  %erf = exec.map erf %x : (!t) -> !t
  %sin = exec.map sin %erf : (!t) -> !t
  %cos = exec.map cos %sin : (!t) -> !t
  %log = exec.map log %cos : (!t) -> !t
  %a = exec.map tanh %log : (!t) -> !t
  %negated = exec.map negate %a : (!t) -> !t
  %h = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %negated, %x : !t, !t -> !t
  %sum = exec.map add %h, %a : (!t, !t) -> !t
  %y = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %sum, %x : !t, !t -> !t
  exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>] update []
  return
}

// -----

// A matmul reads a transposed operand through its strides, without a kernel.
// CHECK-LABEL: func @supported_view
// CHECK:       exec.fragment "forward"
// CHECK-NEXT:  exec.launch on compute {{.*}} at [#exec.buffer_access<<0, 64 : 1, 64 : 64>>,
// CHECK-NOT:   exec.kernel
!t = tensor<4096xf32>
!buffer = memref<4096xf32>
func.func @supported_view() {
  %state = exec.buffer {persistent} : !buffer
  exec.begin_fragment "forward"
  %x = exec.read %state : !buffer -> !t
  %transposed = exec.view %x <<0, 64 : 1, 64 : 64>> : !t -> !t
  %y = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %transposed, %x : !t, !t -> !t
  exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>] update []
  return
}

// -----

// Two strides cannot express a permutation of attention heads. One copy serves both gradient matmuls.
// CHECK-LABEL: func @unsupported_view
// CHECK:       exec.launch @kernel_0 {{.*}} writes(%[[COPY:[0-9]+]] :
// CHECK-NEXT:  exec.launch on compute reads(%[[COPY]],
// CHECK-NOT:   exec.launch @
// CHECK:       exec.launch on compute reads(%[[COPY]],
!t = tensor<4096xf32>
!buffer = memref<4096xf32>
func.func @unsupported_view() {
  %state = exec.buffer {persistent} : !buffer
  exec.begin_fragment "forward"
  %x = exec.read %state : !buffer -> !t
  %dy = exec.view %x <<0, 64 : 8, 8 : 512, 8 : 1>> : !t -> !t
  %transposed = exec.view %dy <<0, 64 : 1, 64 : 64>> : !t -> !t
  %dw = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %transposed, %x : !t, !t -> !t
  %dx = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %dy, %x : !t, !t -> !t
  exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>] update []
  return
}

// -----

// The matmul and the kernel write directly to their halves of the concatenation.
// CHECK-LABEL: func @inserted_slices
// CHECK:       exec.launch on compute {{.*}} writes(%[[BOTH:[0-9]+]] : memref<8192xf32>) {{.*}}<0, 4096 : 1>>]
// CHECK:       exec.launch @kernel_0 {{.*}} writes(%[[BOTH]] : memref<8192xf32>) {{.*}}<4096, 4096 : 1>>]
// CHECK-NEXT:  exec.launch on compute reads(%[[BOTH]],
!t = tensor<4096xf32>
!buffer = memref<4096xf32>
func.func @inserted_slices() {
  %state = exec.buffer {persistent} : !buffer
  exec.begin_fragment "forward"
  %x = exec.read %state : !buffer -> !t
  %h = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %x, %x : !t, !t -> !t
  %a = exec.map tanh %x : (!t) -> !t
  %both = exec.insert_slices %h, %a {bufferAccesses = [#exec.buffer_access<<0, 4096 : 1>>, #exec.buffer_access<<4096, 4096 : 1>>]} : (!t, !t) -> tensor<8192xf32>
  %y = exec.matmul<batch = 1, m = 128, n = 64, k = 64> %both, %x : tensor<8192xf32>, !t -> tensor<8192xf32>
  exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>] update []
  return
}

// -----

// Equal computations on different buffers share one kernel, whose result may overwrite its operand.
// CHECK-LABEL:   func @identical_kernels
// CHECK-COUNT-2: exec.launch @kernel_0 {{.*}} reusable [1, 0]
// CHECK:         exec.kernel @kernel_0
// CHECK-NOT:     exec.kernel
!t = tensor<4096xf32>
!buffer = memref<4096xf32>
func.func @identical_kernels() {
  %state = exec.buffer {persistent} : !buffer
  exec.begin_fragment "forward"
  %x = exec.read %state : !buffer -> !t
  %a = exec.map tanh %x : (!t) -> !t
  %h = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %a, %x : !t, !t -> !t
  %b = exec.map tanh %h : (!t) -> !t
  %y = exec.matmul<batch = 1, m = 64, n = 64, k = 64> %b, %x : !t, !t -> !t
  exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>] update []
  return
}

// -----

// expected-error @below {{this pass needs the output of --lower-update}}
func.func @missing_schedule() {
  exec.begin_fragment "forward"
  return
}
