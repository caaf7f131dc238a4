// RUN: meshwright-opt %s --split-input-file --verify-diagnostics -o /dev/null

// Tests the verifiers of launches, fused GEMMs, fragments and the schedule.
// Each valid case is followed by variants that violate one invariant.

func.func @valid_launch(%buffer: memref<4xf32>) {
  exec.fragment "step" {
    exec.launch on compute writes(%buffer : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>] {
      %0 = exec.zero : tensor<4xf32>
    }
  }
  return
}

// -----

func.func @launch_access_count(%buffer: memref<4xf32>) {
  exec.fragment "step" {
    // expected-error @+1 {{the access count is 0; expected 1}}
    exec.launch on compute writes(%buffer : memref<4xf32>) at [] {
      %0 = exec.zero : tensor<4xf32>
    }
  }
  return
}

// -----

func.func @launch_out_of_bounds(%buffer: memref<4xf32>) {
  exec.fragment "step" {
    // expected-error @+1 {{buffer 0 accesses up to element 5 of 4}}
    exec.launch on compute writes(%buffer : memref<4xf32>) at [#exec.buffer_access<<1, 4 : 1>>] {
      %0 = exec.zero : tensor<4xf32>
    }
  }
  return
}

// -----

func.func @launch_kernel_and_call(%buffer: memref<4xf32>) {
  exec.fragment "step" {
    // expected-error @+1 {{must have either a kernel or a region with one library call}}
    exec.launch @kernel on compute writes(%buffer : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>] {
      %0 = exec.zero : tensor<4xf32>
    }
  }
  return
}

// -----

func.func @launch_not_a_library_call(%buffer: memref<4xf32>) {
  exec.fragment "step" {
    // expected-error @+1 {{must have either a kernel or a region with one library call}}
    exec.launch on compute writes(%buffer : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>] {
      %0 = exec.constant(0.0) : tensor<4xf32>
    }
  }
  return
}

// -----

func.func @launch_element_type(%buffer: memref<4xf32>) {
  exec.fragment "step" {
    // expected-error @+1 {{the element type of buffer 0 is 'f32'; expected 'i32'}}
    exec.launch on compute writes(%buffer : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>] {
      %0 = exec.zero : tensor<4xi32>
    }
  }
  return
}

// -----

func.func @launch_access_size(%buffer: memref<4xf32>) {
  exec.fragment "step" {
    // expected-error @+1 {{the size of the access to buffer 0 is 4; expected 2}}
    exec.launch on compute writes(%buffer : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>] {
      %0 = exec.zero : tensor<2xf32>
    }
  }
  return
}

// -----

func.func @launch_unsupported_layout(%buffer: memref<4xf32>) {
  exec.fragment "step" {
    // expected-error @+1 {{which 'exec.zero' does not support}}
    exec.launch on compute writes(%buffer : memref<4xf32>) at [#exec.buffer_access<<0, 2 : 2>>] {
      %0 = exec.zero : tensor<2xf32>
    }
  }
  return
}

// -----

func.func @launch_unsupported_update(%buffer: memref<4xf32>) {
  exec.fragment "step" {
    // expected-error @+1 {{updates 1 buffers in place, which 'exec.zero' does not support}}
    exec.launch on compute updates(%buffer : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>] {
      %0 = exec.zero : tensor<4xf32>
    }
  }
  return
}

// -----

func.func @launch_read_count(%buffer: memref<4xf32>) {
  exec.fragment "step" {
    // expected-error @+1 {{the number of buffers read or updated is 1; expected 0}}
    exec.launch on compute reads(%buffer : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>] {
      %0 = exec.zero : tensor<4xf32>
    }
  }
  return
}

// -----

func.func @launch_written_count(%buffer: memref<4xf32>, %output: memref<4xf32>) {
  exec.fragment "step" {
    // expected-error @+1 {{the number of buffers updated or written is 2; expected 1}}
    exec.launch on compute writes(%buffer, %output : memref<4xf32>, memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>, #exec.buffer_access<<0, 4 : 1>>] {
      %0 = exec.zero : tensor<4xf32>
    }
  }
  return
}

// -----

func.func @valid_matmul_launch(%buffer: memref<4xf32>, %output: memref<4xf32>) {
  exec.fragment "step" {
    exec.launch on compute reads(%buffer, %buffer : memref<4xf32>, memref<4xf32>) writes(%output : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>, #exec.buffer_access<<0, 4 : 1>>, #exec.buffer_access<<0, 4 : 1>>] {
    ^bb0(%lhs: tensor<4xf32>, %rhs: tensor<4xf32>):
      %0 = exec.matmul<batch = 1, m = 2, n = 2, k = 2> %lhs, %rhs : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
    }
  }
  return
}

// -----

func.func @matmul_launch_operand_order(%buffer: memref<4xf32>, %output: memref<4xf32>) {
  exec.fragment "step" {
    // expected-error @+1 {{must pass its block arguments, in order, to 'exec.matmul'}}
    exec.launch on compute reads(%buffer, %buffer : memref<4xf32>, memref<4xf32>) writes(%output : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>, #exec.buffer_access<<0, 4 : 1>>, #exec.buffer_access<<0, 4 : 1>>] {
    ^bb0(%lhs: tensor<4xf32>, %rhs: tensor<4xf32>):
      %0 = exec.matmul<batch = 1, m = 2, n = 2, k = 2> %rhs, %lhs : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
    }
  }
  return
}

// -----

func.func @matmul_launch_column_major_result(%buffer: memref<4xf32>, %output: memref<4xf32>) {
  exec.fragment "step" {
    // expected-error @+1 {{which 'exec.matmul' does not support}}
    exec.launch on compute reads(%buffer, %buffer : memref<4xf32>, memref<4xf32>) writes(%output : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>, #exec.buffer_access<<0, 4 : 1>>, #exec.buffer_access<<0, 2 : 1, 2 : 2>>] {
    ^bb0(%lhs: tensor<4xf32>, %rhs: tensor<4xf32>):
      %0 = exec.matmul<batch = 1, m = 2, n = 2, k = 2> %lhs, %rhs : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
    }
  }
  return
}

// -----

func.func @valid_fused_gemm(%buffer: memref<4xf32>, %output: memref<4xf32>) {
  exec.fragment "step" {
    exec.fused_gemm {
      exec.launch on compute reads(%buffer, %buffer : memref<4xf32>, memref<4xf32>) writes(%output : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>, #exec.buffer_access<<0, 4 : 1>>, #exec.buffer_access<<0, 4 : 1>>] {
      ^bb0(%lhs: tensor<4xf32>, %rhs: tensor<4xf32>):
        %0 = exec.matmul<batch = 1, m = 2, n = 2, k = 2> %lhs, %rhs : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
      }
      exec.launch @epilogue on compute reads(%output : memref<4xf32>) writes(%buffer : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>, #exec.buffer_access<<0, 4 : 1>>] scalars [#exec.rank_dependent_int<0 rank [0, 4]>] reusable [1, 0]
    }
  }
  return
}

// -----

func.func @fused_gemm_no_epilogue(%buffer: memref<4xf32>, %output: memref<4xf32>) {
  exec.fragment "step" {
    // expected-error @+1 {{the launch of a matmul, and then the launch of a kernel}}
    exec.fused_gemm {
      exec.launch on compute reads(%buffer, %buffer : memref<4xf32>, memref<4xf32>) writes(%output : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>, #exec.buffer_access<<0, 4 : 1>>, #exec.buffer_access<<0, 4 : 1>>] {
      ^bb0(%lhs: tensor<4xf32>, %rhs: tensor<4xf32>):
        %0 = exec.matmul<batch = 1, m = 2, n = 2, k = 2> %lhs, %rhs : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
      }
    }
  }
  return
}

// -----

func.func @fused_gemm_unrelated_epilogue(%buffer: memref<4xf32>, %output: memref<4xf32>) {
  exec.fragment "step" {
    // expected-error @+1 {{has an epilogue that does not read the result of the matmul}}
    exec.fused_gemm {
      exec.launch on compute reads(%buffer, %buffer : memref<4xf32>, memref<4xf32>) writes(%output : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>, #exec.buffer_access<<0, 4 : 1>>, #exec.buffer_access<<0, 4 : 1>>] {
      ^bb0(%lhs: tensor<4xf32>, %rhs: tensor<4xf32>):
        %0 = exec.matmul<batch = 1, m = 2, n = 2, k = 2> %lhs, %rhs : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
      }
      exec.launch @epilogue on compute reads(%buffer : memref<4xf32>) writes(%buffer : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>, #exec.buffer_access<<0, 4 : 1>>] scalars [#exec.rank_dependent_int<0 rank [0, 4]>] reusable [1, 0]
    }
  }
  return
}

// -----

func.func @valid_fragment(%buffer: memref<4xf32>) {
  exec.fragment "step" {
    exec.launch on compute writes(%buffer : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>] {
      %0 = exec.zero : tensor<4xf32>
    }
  }
  return
}

// -----

func.func @fragment_contains_primitive(%buffer: memref<4xf32>) {
  // expected-error @+1 {{contains 'exec.constant'; expected only launches}}
  exec.fragment "step" {
    %1 = exec.constant(0.0) : tensor<4xf32>
    exec.launch on compute writes(%buffer : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>] {
      %0 = exec.zero : tensor<4xf32>
    }
  }
  return
}

// -----

func.func @fragment_missing(%buffer: memref<4xf32>) {
  // expected-error @+1 {{expects parent op to be one of 'exec.fragment, exec.fused_gemm'}}
  exec.launch on compute writes(%buffer : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>] {
    %0 = exec.zero : tensor<4xf32>
  }
  return
}

// -----

func.func @valid_schedule() {
  exec.begin_fragment "forward"
  exec.begin_fragment "update"
  exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>, #exec.task<fragment = 0, micro_batch = 1, frames = [256]>] update [#exec.task<fragment = 1>] device_bytes 512 host_bytes 0
  return
}

// -----

func.func @schedule_fragment_index() {
  exec.begin_fragment "forward"
  exec.begin_fragment "update"
  // expected-error @+1 {{runs fragment 2; expected less than 2}}
  exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>, #exec.task<fragment = 0, micro_batch = 1, frames = [256]>] update [#exec.task<fragment = 2>] device_bytes 512 host_bytes 0
  return
}

// -----

func.func @schedule_negative_fragment_index() {
  exec.begin_fragment "forward"
  exec.begin_fragment "update"
  // expected-error @+1 {{runs fragment -1; expected less than 2}}
  exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>, #exec.task<fragment = 0, micro_batch = 1, frames = [256]>] update [#exec.task<fragment = -1>] device_bytes 512 host_bytes 0
  return
}
