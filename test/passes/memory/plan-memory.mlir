// RUN: meshwright-opt %s --split-input-file --verify-diagnostics --plan-memory | FileCheck %s

// The pass does not inspect kernels, so their definitions are omitted. A !buffer has 8192 bytes.
!buffer = memref<2048xf32>
!small = memref<10xf32>
#all = #exec.buffer_access<<0, 2048 : 1>>
#small = #exec.buffer_access<<0, 10 : 1>>

// No later launch reads the activations, as in frozen layers, so four of them alternate between two blocks. The
// persistent buffer is never reused.
// CHECK-LABEL: func @disjoint_live_ranges(
// CHECK-NEXT:  exec.buffer {offset = 0 : i64, persistent}
// CHECK-NEXT:  exec.buffer {offset = 8192 : i64}
// CHECK-NEXT:  exec.buffer {offset = 16384 : i64}
// CHECK-NEXT:  exec.buffer {offset = 8192 : i64}
// CHECK-NEXT:  exec.buffer {offset = 16384 : i64}
// CHECK:       device_bytes 24576 host_bytes 0 device_state_bytes 8192{{$}}
func.func @disjoint_live_ranges() {
  %w = exec.buffer {persistent} : !buffer
  %a = exec.buffer : !buffer
  %b = exec.buffer : !buffer
  %c = exec.buffer : !buffer
  %d = exec.buffer : !buffer
  exec.fragment "forward" {
    exec.launch @kernel on compute reads(%w : !buffer) writes(%a : !buffer) at [#all, #all]
    exec.launch @kernel on compute reads(%a : !buffer) writes(%b : !buffer) at [#all, #all]
    exec.launch @kernel on compute reads(%b : !buffer) writes(%c : !buffer) at [#all, #all]
    exec.launch @kernel on compute reads(%c : !buffer) writes(%d : !buffer) at [#all, #all]
  }
  exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>] update []
  return
}

// The state precedes a `local` buffer, so its offsets are the same in programs whose inputs have other sizes.
// CHECK-LABEL: func @state_precedes_inputs(
// CHECK-NEXT:  exec.buffer {local, offset = 8192 : i64, persistent}
// CHECK-NEXT:  exec.buffer {offset = 0 : i64, persistent}
// CHECK:       device_bytes 16384 host_bytes 0 device_state_bytes 8192{{$}}
func.func @state_precedes_inputs() {
  %input = exec.buffer {local, persistent} : !buffer
  %w = exec.buffer {persistent} : !buffer
  exec.fragment "forward" {
    exec.launch @kernel on compute reads(%input : !buffer) writes(%w : !buffer) at [#all, #all]
  }
  exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>] update []
  return
}

// A later fragment reads %a, so only %b can be reused.
// CHECK-LABEL: func @saved_activation(
// CHECK-NEXT:  exec.buffer {offset = 0 : i64, persistent}
// CHECK-NEXT:  exec.buffer {offset = 8192 : i64}
// CHECK-NEXT:  exec.buffer {offset = 16384 : i64}
// CHECK-NEXT:  exec.buffer {offset = 24576 : i64}
// CHECK-NEXT:  exec.buffer {offset = 16384 : i64}
// CHECK:       device_bytes 32768 host_bytes 0 device_state_bytes 8192{{$}}
func.func @saved_activation() {
  %w = exec.buffer {persistent} : !buffer
  %a = exec.buffer : !buffer
  %b = exec.buffer : !buffer
  %c = exec.buffer : !buffer
  %d = exec.buffer : !buffer
  exec.fragment "forward" {
    exec.launch @kernel on compute reads(%w : !buffer) writes(%a : !buffer) at [#all, #all]
    exec.launch @kernel on compute reads(%a : !buffer) writes(%b : !buffer) at [#all, #all]
    exec.launch @kernel on compute reads(%b : !buffer) writes(%c : !buffer) at [#all, #all]
    exec.launch @kernel on compute reads(%c : !buffer) writes(%d : !buffer) at [#all, #all]
  }
  exec.fragment "backward" {
    exec.launch @kernel on compute reads(%a : !buffer) writes(%w : !buffer) at [#all, #all]
  }
  exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>, #exec.task<fragment = 1>] update []
  return
}

// A use on a stream other than compute extends the live range by 6 launches, so %c cannot reuse %a.
// CHECK-LABEL: func @other_stream(
// CHECK-NEXT:  exec.buffer {offset = 0 : i64}
// CHECK-NEXT:  exec.buffer {offset = 8192 : i64}
// CHECK-NEXT:  exec.buffer {offset = 16384 : i64}
// CHECK:       device_bytes 24576 host_bytes 0 device_state_bytes 0{{$}}
func.func @other_stream() {
  %a = exec.buffer : !buffer
  %b = exec.buffer : !buffer
  %c = exec.buffer : !buffer
  exec.fragment "forward" {
    exec.launch @kernel on compute writes(%a : !buffer) at [#all]
    exec.launch @kernel on copy reads(%a : !buffer) writes(%b : !buffer) at [#all, #all]
    exec.launch @kernel on compute reads(%b : !buffer) writes(%c : !buffer) at [#all, #all]
  }
  exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>] update []
  return
}

// A `reusable` result overwrites an operand that dies at the launch.
// CHECK-LABEL: func @in_place(
// CHECK-NEXT:  exec.buffer {offset = 0 : i64}
// CHECK-NEXT:  exec.buffer {offset = 0 : i64}
// CHECK:       device_bytes 8192 host_bytes 0 device_state_bytes 0{{$}}
func.func @in_place() {
  %a = exec.buffer : !buffer
  %b = exec.buffer : !buffer
  exec.fragment "forward" {
    exec.launch @kernel on compute writes(%a : !buffer) at [#all]
    exec.launch @kernel on compute reads(%a : !buffer) writes(%b : !buffer) at [#all, #all] reusable [1, 0]
  }
  exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>] update []
  return
}

// It does not overwrite an operand that a later launch reads.
// CHECK-LABEL: func @in_place_operand_is_live(
// CHECK-NEXT:  exec.buffer {offset = 0 : i64}
// CHECK-NEXT:  exec.buffer {offset = 8192 : i64}
// CHECK:       device_bytes 16384 host_bytes 0 device_state_bytes 0{{$}}
func.func @in_place_operand_is_live() {
  %a = exec.buffer : !buffer
  %b = exec.buffer : !buffer
  exec.fragment "forward" {
    exec.launch @kernel on compute writes(%a : !buffer) at [#all]
    exec.launch @kernel on compute reads(%a : !buffer) writes(%b : !buffer) at [#all, #all] reusable [1, 0]
    exec.launch @kernel on compute reads(%a : !buffer) writes(%b : !buffer) at [#all, #all]
  }
  exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>] update []
  return
}

// Buffers of up to 4096 bytes are never reused, and are aligned to 256 bytes. The host arena is separate, and is
// aligned to 4096 bytes.
// CHECK-LABEL: func @small_and_host_buffers(
// CHECK-NEXT:  exec.buffer {offset = 0 : i64}
// CHECK-NEXT:  exec.buffer {offset = 256 : i64}
// CHECK-NEXT:  exec.buffer {offset = 512 : i64}
// CHECK-NEXT:  exec.buffer {host, offset = 0 : i64}
// CHECK:       device_bytes 768 host_bytes 4096 device_state_bytes 0{{$}}
func.func @small_and_host_buffers() {
  %small_a = exec.buffer : !small
  %small_b = exec.buffer : !small
  %small_c = exec.buffer : !small
  %small_host = exec.buffer {host} : !small
  exec.fragment "forward" {
    exec.launch @kernel on compute writes(%small_a : !small) at [#small]
    exec.launch @kernel on compute reads(%small_a : !small) writes(%small_b : !small) at [#small, #small]
    exec.launch @kernel on compute reads(%small_b : !small) writes(%small_c : !small) at [#small, #small]
    exec.launch @kernel on compute reads(%small_c : !small) writes(%small_host : !small) at [#small, #small]
  }
  exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>] update []
  return
}

// Each micro-batch has its own instance of the frame that holds %saved. Both forward tasks precede the backward tasks,
// so the two instances are live together.
// CHECK-LABEL: func @concurrent_micro_batches(
// CHECK-NEXT:  exec.buffer {offset = 0 : i64, persistent}
// CHECK-NEXT:  exec.buffer {frame = 0 : i32, offset = 0 : i64}
// CHECK:       frames = [8192]>, {{.*}}frames = [16384]>, {{.*}}frames = [8192]>, {{.*}}frames = [16384]>]
// CHECK-SAME:  device_bytes 24576 host_bytes 0 device_state_bytes 8192{{$}}
func.func @concurrent_micro_batches() {
  %w = exec.buffer {persistent} : !buffer
  %saved = exec.buffer : !buffer
  exec.fragment "forward" {
    exec.launch @kernel on compute reads(%w : !buffer) writes(%saved : !buffer) at [#all, #all]
  }
  exec.fragment "backward" {
    exec.launch @kernel on compute reads(%saved : !buffer) writes(%w : !buffer) at [#all, #all]
  }
  exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>, #exec.task<fragment = 0, micro_batch = 1>, #exec.task<fragment = 1>, #exec.task<fragment = 1, micro_batch = 1>] update []
  return
}

// If forward and backward tasks alternate, both instances have the same offset.
// CHECK-LABEL: func @sequential_micro_batches(
// CHECK-NEXT:  exec.buffer {offset = 0 : i64, persistent}
// CHECK-NEXT:  exec.buffer {frame = 0 : i32, offset = 0 : i64}
// CHECK:       frames = [8192]>, {{.*}}frames = [8192]>, {{.*}}frames = [8192]>, {{.*}}frames = [8192]>]
// CHECK-SAME:  device_bytes 16384 host_bytes 0 device_state_bytes 8192{{$}}
func.func @sequential_micro_batches() {
  %w = exec.buffer {persistent} : !buffer
  %saved = exec.buffer : !buffer
  exec.fragment "forward" {
    exec.launch @kernel on compute reads(%w : !buffer) writes(%saved : !buffer) at [#all, #all]
  }
  exec.fragment "backward" {
    exec.launch @kernel on compute reads(%saved : !buffer) writes(%w : !buffer) at [#all, #all]
  }
  exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>, #exec.task<fragment = 1>, #exec.task<fragment = 0, micro_batch = 1>, #exec.task<fragment = 1, micro_batch = 1>] update []
  return
}

// -----

// expected-error @below {{this pass needs the output of --fuse}}
func.func @not_fused() {
  exec.begin_fragment "forward"
  exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>] update []
  return
}
