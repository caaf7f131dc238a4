// RUN: meshwright-opt %s --assign-streams | FileCheck %s

// The pass does not inspect kernels, so their definitions are omitted. A launch is small below 4 MiB, one !buffer.
!t = tensor<1048576xf32>
!buffer = memref<1048576xf32>
!small = memref<64xf32>
#all = #exec.buffer_access<<0, 1048576 : 1>>
#small = #exec.buffer_access<<0, 64 : 1>>
#world = #dist.mesh<@world ["dp" = 2] ranks [0, 1]>

// CHECK-LABEL: func @kernels
func.func @kernels() {
  %w = exec.buffer {persistent} : !buffer
  %host = exec.buffer {host} : !buffer
  %mask = exec.buffer : !buffer
  %a = exec.buffer : !buffer
  %h = exec.buffer : !buffer
  %b = exec.buffer : !buffer
  %c = exec.buffer : !buffer
  %unused = exec.buffer : !buffer
  %y = exec.buffer : !buffer
  %small_key = exec.buffer : !small
  %small_seed = exec.buffer : !small
  %small_scale = exec.buffer : !small
  exec.fragment "forward" {
    // A small launch without inputs.
    // CHECK: exec.launch @constant on copy
    exec.launch @constant on compute writes(%small_key : !small) at [#small]
    // A small launch that a matmul depends on, but that depends on no matmul.
    // CHECK: exec.launch @seed on small_kernels
    exec.launch @seed on compute reads(%small_key : !small) writes(%small_seed : !small) at [#small, #small]
    // A large launch with only small inputs can run early.
    // CHECK: exec.launch @dropout_mask on auxiliary_compute
    exec.launch @dropout_mask on compute reads(%small_seed : !small) writes(%mask : !buffer) at [#small, #all]
    // With large inputs, a launch that a matmul depends on stays on the compute stream.
    // CHECK: exec.launch @dropout on compute
    exec.launch @dropout on compute reads(%mask, %w : !buffer, !buffer) writes(%a : !buffer) at [#all, #all, #all]
    // CHECK: exec.launch on compute
    exec.launch on compute reads(%a, %w : !buffer, !buffer) writes(%h : !buffer) at [#all, #all, #all] {
    ^bb0(%lhs: !t, %rhs: !t):
      %0 = exec.matmul<batch = 1, m = 1024, n = 1024, k = 1024> %lhs, %rhs : !t, !t -> !t
    }
    // A launch between two matmuls is on the critical path.
    // CHECK: exec.launch @activation on compute
    exec.launch @activation on compute reads(%h : !buffer) writes(%b, %small_key : !buffer, !small) at [#all, #all, #small]
    // That also holds for a small launch.
    // CHECK: exec.launch @scale on compute
    exec.launch @scale on compute reads(%small_key : !small) writes(%small_scale : !small) at [#small, #small]
    exec.launch @multiply on compute reads(%b, %small_scale : !buffer, !small) writes(%c : !buffer) at [#all, #small, #all]
    // No matmul depends on this launch.
    // CHECK: exec.launch @statistics on auxiliary_compute
    exec.launch @statistics on compute reads(%h : !buffer) writes(%unused : !buffer) at [#all, #all]
    // The buffers are in host memory.
    // CHECK: exec.launch @host_update on host
    exec.launch @host_update on compute writes(%host : !buffer) at [#all]
    // CHECK: exec.launch on compute
    exec.launch on compute reads(%c, %w : !buffer, !buffer) writes(%y : !buffer) at [#all, #all, #all] {
    ^bb0(%lhs: !t, %rhs: !t):
      %0 = exec.matmul<batch = 1, m = 1024, n = 1024, k = 1024> %lhs, %rhs : !t, !t -> !t
    }
  }
  return
}

// The second matmul waits for neither the all-reduce of a gradient bucket nor the norm of its result.
// CHECK-LABEL: func @gradient_reduction
// CHECK:       exec.launch on compute
// CHECK:       exec.launch on communication {{.*}} writes(%[[SUM:[0-9]+]] :
// CHECK:       exec.launch @norm on auxiliary_compute reads(%[[SUM]] :
// CHECK-NEXT:  exec.launch on compute
func.func @gradient_reduction() {
  %w = exec.buffer {persistent} : !buffer
  %gradient = exec.buffer : !buffer
  %sum = exec.buffer : !buffer
  %y = exec.buffer : !buffer
  %small_norm = exec.buffer : !small
  exec.fragment "backward" {
    exec.launch on compute reads(%w, %w : !buffer, !buffer) writes(%gradient : !buffer) at [#all, #all, #all] {
    ^bb0(%lhs: !t, %rhs: !t):
      %0 = exec.matmul<batch = 1, m = 1024, n = 1024, k = 1024> %lhs, %rhs : !t, !t -> !t
    }
    exec.launch on compute reads(%gradient : !buffer) writes(%sum : !buffer) at [#all, #all] {
    ^bb0(%source: !t):
      %0 = exec.collective allreduce sum %source on #world axes [0] channel 0 : !t -> !t
    }
    exec.launch @norm on compute reads(%sum : !buffer) writes(%small_norm : !small) at [#all, #small]
    exec.launch on compute reads(%w, %w : !buffer, !buffer) writes(%y : !buffer) at [#all, #all, #all] {
    ^bb0(%lhs: !t, %rhs: !t):
      %0 = exec.matmul<batch = 1, m = 1024, n = 1024, k = 1024> %lhs, %rhs : !t, !t -> !t
    }
  }
  return
}

// After the last matmul, the large launches of each fragment alternate between two streams.
// CHECK-LABEL: func @trailing_launches
// CHECK:       exec.launch @first on auxiliary_compute
// CHECK-NEXT:  exec.launch @second on compute
// CHECK-NEXT:  exec.launch @third on auxiliary_compute
// CHECK:       exec.launch @next_fragment on auxiliary_compute
func.func @trailing_launches() {
  %w = exec.buffer {persistent} : !buffer
  %gradient = exec.buffer : !buffer
  %y = exec.buffer : !buffer
  exec.fragment "backward" {
    exec.launch on compute reads(%w, %w : !buffer, !buffer) writes(%gradient : !buffer) at [#all, #all, #all] {
    ^bb0(%lhs: !t, %rhs: !t):
      %0 = exec.matmul<batch = 1, m = 1024, n = 1024, k = 1024> %lhs, %rhs : !t, !t -> !t
    }
    exec.launch @first on compute reads(%gradient : !buffer) writes(%y : !buffer) at [#all, #all]
    exec.launch @second on compute reads(%gradient : !buffer) writes(%y : !buffer) at [#all, #all]
    exec.launch @third on compute reads(%gradient : !buffer) writes(%y : !buffer) at [#all, #all]
  }
  exec.fragment "update" {
    exec.launch @next_fragment on compute reads(%gradient : !buffer) writes(%w : !buffer) at [#all, #all]
  }
  return
}
