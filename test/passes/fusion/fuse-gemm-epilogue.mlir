// DEFINE: %{fuse} = meshwright-opt --split-input-file --fuse-gemm-epilogue
// RUN: %{fuse} %s | FileCheck %s
// RUN: %{fuse} %s --generate-kernels | FileCheck %s --check-prefix=CODE
// RUN: sed 's/device = cuda/device = cpu/' %s | %{fuse} | FileCheck %s --check-prefix=UNFUSED
// RUN: sed 's/"strategy.json"/&, deterministic = true/' %s | %{fuse} | FileCheck %s --check-prefix=UNFUSED
// RUN: sed 's/"strategy.json"/&, gpu_architecture = sm_80/' %s | %{fuse} | FileCheck %s --check-prefix=UNFUSED

// A fused kernel compiles to both a generic epilogue and a Hopper GEMM.
// CODE: code = {{.*}}.target sm_80{{.*}}fusedCode = {{.*}}.target sm_90a{{.*}}m64n{{[0-9]+}}k16.f32.bf16.bf16

// Nothing is fused for the CPU, for sm_80, or in deterministic mode.
// UNFUSED-NOT: fused_gemm
// UNFUSED:     func @row_reduction
// UNFUSED-NOT: fused_gemm

// The epilogue's launch lists the GEMM's operands first. It also writes %c, because a later launch reads it. That launch
// still needs the original kernel.
// CHECK-LABEL: func @result_has_later_user
// CHECK:       exec.fused_gemm {
// CHECK-NEXT:    exec.launch on compute reads(%[[A:[0-9]+]], %[[B:[0-9]+]], %[[BIAS:[0-9]+]] : {{.*}} writes(%[[C:[0-9]+]] :
// CHECK:         exec.launch @epilogue_fused on compute reads(%[[A]], %[[B]], %[[BIAS]], %[[C]] : {{.*}} writes(%{{[0-9]+}}, %[[C]] :
// CHECK-NEXT:  }
// CHECK-NEXT:  exec.launch @epilogue on compute reads(%[[C]] :
// CHECK:       exec.kernel @epilogue attributes
// CHECK:       exec.kernel @epilogue_fused {{.*}} k = 64, transposed = true, bias = true, stores_output = true, parts = [3]>, operandCount = 6
// CHECK-NEXT:  exec.load {{.*}}pointer = 3
!a = memref<131072xbf16>
!b = memref<131072xbf16>
!bias = memref<2048xbf16>
!c = memref<4194304xbf16>
#all = #exec.buffer_access<<0, 4194304 : 1>>
module attributes {dist.options = #dist.options<device = cuda>, dist.strategy = #dist.strategy<file = "strategy.json">} {
  func.func @result_has_later_user() {
    %a = exec.buffer : !a
    %b = exec.buffer : !b
    %bias = exec.buffer : !bias
    %c = exec.buffer : !c
    %y = exec.buffer : !c
    exec.fragment "forward" {
      exec.launch on compute reads(%a, %b, %bias : !a, !b, !bias) writes(%c : !c)
          at [#exec.buffer_access<<0, 131072 : 1>>, #exec.buffer_access<<0, 64 : 1, 2048 : 64>>, #exec.buffer_access<<0, 2048 : 1>>, #all] {
      ^bb0(%a_value: tensor<131072xbf16>, %b_value: tensor<131072xbf16>, %bias_value: tensor<2048xbf16>):
        %0 = exec.matmul<batch = 1, m = 2048, n = 2048, k = 64> %a_value, %b_value bias %bias_value : tensor<2048xbf16>
            : tensor<131072xbf16>, tensor<131072xbf16> -> tensor<4194304xbf16>
      }
      exec.launch @epilogue on compute reads(%c : !c) writes(%y : !c) at [#all, #all]
      exec.launch @epilogue on compute reads(%c : !c) writes(%y : !c) at [#all, #all]
    }
    return
  }
  exec.kernel @epilogue attributes {rows = 1, columns = 4194304, operandCount = 2, alignments = array<i32: 8, 8>} {
    %0 = exec.load {indexMap = #exec.index_map<0, 4194304 : 1>, pointer = 0 : i32, width = 0} : () -> bf16
    %1 = exec.map convert %0 : (bf16) -> f32
    %2 = exec.map tanh %1 : (f32) -> f32
    %result = exec.map convert %2 : (f32) -> bf16
    exec.store %result {indexMap = #exec.index_map<0, 4194304 : 1>, pointer = 1 : i32} : (bf16) -> ()
  }
}

// -----

// A column reduction, as for a bias gradient, can run per tile. %c is not stored, and the unused kernel is erased.
// CHECK-LABEL: func @column_reduction
// CHECK:       exec.fused_gemm {
// CHECK:       exec.launch @epilogue_fused {{.*}} writes(%{{[0-9]+}} : memref<65536xf32>)
// CHECK-NOT:   exec.kernel @epilogue attributes
// CHECK:       exec.kernel @epilogue_fused {{.*}} k = 64, transposed = false, bias = false, stores_output = false, parts = [2]>
// CHECK:       exec.store_column_reduction
!a = memref<131072xbf16>
!b = memref<131072xbf16>
!c = memref<4194304xbf16>
#all = #exec.buffer_access<<0, 4194304 : 1>>
module attributes {dist.options = #dist.options<device = cuda>, dist.strategy = #dist.strategy<file = "strategy.json">} {
  func.func @column_reduction() {
    %a = exec.buffer : !a
    %b = exec.buffer : !b
    %c = exec.buffer : !c
    %y = exec.buffer : memref<65536xf32>
    exec.fragment "forward" {
      exec.launch on compute reads(%a, %b : !a, !b) writes(%c : !c)
          at [#exec.buffer_access<<0, 131072 : 1>>, #exec.buffer_access<<0, 131072 : 1>>, #all] {
      ^bb0(%a_value: tensor<131072xbf16>, %b_value: tensor<131072xbf16>):
        %0 = exec.matmul<batch = 1, m = 2048, n = 2048, k = 64> %a_value, %b_value
            : tensor<131072xbf16>, tensor<131072xbf16> -> tensor<4194304xbf16>
      }
      exec.launch @epilogue on compute reads(%c : !c) writes(%y : memref<65536xf32>) at [#all, #exec.buffer_access<<0, 65536 : 1>>]
    }
    return
  }
  exec.kernel @epilogue attributes {rows = 2048, columns = 2048, operandCount = 2, alignments = array<i32: 8, 8>} {
    %0 = exec.load {indexMap = #exec.index_map<0, 4194304 : 1>, pointer = 0 : i32, width = 0} : () -> bf16
    %1 = exec.map convert %0 : (bf16) -> f32
    exec.store_column_reduction %1 {pointer = 1 : i32, combiner = 0 : i32, groups = 32} : (f32) -> ()
  }
}

// -----

// A gated activation reads the right and then the left half of each row. `parts` lists the pointers from left to right.
// CHECK-LABEL: func @gated_activation
// CHECK:       exec.kernel @epilogue_fused {{.*}} parts = [3, 2]>
!a = memref<131072xbf16>
!b = memref<131072xbf16>
!c = memref<4194304xbf16>
#all = #exec.buffer_access<<0, 4194304 : 1>>
module attributes {dist.options = #dist.options<device = cuda>, dist.strategy = #dist.strategy<file = "strategy.json">} {
  func.func @gated_activation() {
    %a = exec.buffer : !a
    %b = exec.buffer : !b
    %c = exec.buffer : !c
    %y = exec.buffer : memref<2097152xbf16>
    exec.fragment "forward" {
      exec.launch on compute reads(%a, %b : !a, !b) writes(%c : !c)
          at [#exec.buffer_access<<0, 131072 : 1>>, #exec.buffer_access<<0, 131072 : 1>>, #all] {
      ^bb0(%a_value: tensor<131072xbf16>, %b_value: tensor<131072xbf16>):
        %0 = exec.matmul<batch = 1, m = 2048, n = 2048, k = 64> %a_value, %b_value
            : tensor<131072xbf16>, tensor<131072xbf16> -> tensor<4194304xbf16>
      }
      exec.launch @epilogue on compute reads(%c, %c : !c, !c) writes(%y : memref<2097152xbf16>)
          at [#exec.buffer_access<<1024, 2048 : 2048, 1024 : 1>>, #exec.buffer_access<<0, 2048 : 2048, 1024 : 1>>, #exec.buffer_access<<0, 2097152 : 1>>]
    }
    return
  }
  exec.kernel @epilogue attributes {rows = 1, columns = 2097152, operandCount = 3, alignments = array<i32: 8, 8, 8>} {
    %0 = exec.load {indexMap = #exec.index_map<0, 2097152 : 1>, pointer = 0 : i32, width = 0} : () -> bf16
    %1 = exec.map convert %0 : (bf16) -> f32
    %2 = exec.load {indexMap = #exec.index_map<0, 2097152 : 1>, pointer = 1 : i32, width = 0} : () -> bf16
    %3 = exec.map convert %2 : (bf16) -> f32
    %4 = exec.map multiply %1, %3 : (f32, f32) -> f32
    %result = exec.map convert %4 : (f32) -> bf16
    exec.store %result {indexMap = #exec.index_map<0, 2097152 : 1>, pointer = 2 : i32} : (bf16) -> ()
  }
}

// -----

// A row reduction, as in a softmax, needs complete rows, which no tile holds.
// CHECK-LABEL: func @row_reduction
// CHECK-NOT:   _fused
// CHECK:       exec.launch @epilogue on
!a = memref<131072xbf16>
!b = memref<131072xbf16>
!c = memref<4194304xbf16>
#all = #exec.buffer_access<<0, 4194304 : 1>>
module attributes {dist.options = #dist.options<device = cuda>, dist.strategy = #dist.strategy<file = "strategy.json">} {
  func.func @row_reduction() {
    %a = exec.buffer : !a
    %b = exec.buffer : !b
    %c = exec.buffer : !c
    %y = exec.buffer : !c
    exec.fragment "forward" {
      exec.launch on compute reads(%a, %b : !a, !b) writes(%c : !c)
          at [#exec.buffer_access<<0, 131072 : 1>>, #exec.buffer_access<<0, 131072 : 1>>, #all] {
      ^bb0(%a_value: tensor<131072xbf16>, %b_value: tensor<131072xbf16>):
        %0 = exec.matmul<batch = 1, m = 2048, n = 2048, k = 64> %a_value, %b_value
            : tensor<131072xbf16>, tensor<131072xbf16> -> tensor<4194304xbf16>
      }
      exec.launch @epilogue on compute reads(%c : !c) writes(%y : !c) at [#all, #all]
    }
    return
  }
  exec.kernel @epilogue attributes {rows = 2048, columns = 2048, operandCount = 2, alignments = array<i32: 8, 8>} {
    %0 = exec.load {indexMap = #exec.index_map<0, 4194304 : 1>, pointer = 0 : i32, width = 0} : () -> bf16
    %1 = exec.map convert %0 : (bf16) -> f32
    %2 = exec.row_reduce %1 {combiner = 0 : i32} : (f32) -> f32
    %result = exec.map convert %2 : (f32) -> bf16
    exec.store %result {indexMap = #exec.index_map<0, 4194304 : 1>, pointer = 1 : i32} : (bf16) -> ()
  }
}

// -----

// Rows of 63 elements are not aligned to 16 bytes.
// CHECK-LABEL: func @unaligned_rows
// CHECK-NOT:   _fused
// CHECK:       exec.launch @epilogue on
!a = memref<129024xbf16>
!b = memref<129024xbf16>
!c = memref<4194304xbf16>
#all = #exec.buffer_access<<0, 4194304 : 1>>
module attributes {dist.options = #dist.options<device = cuda>, dist.strategy = #dist.strategy<file = "strategy.json">} {
  func.func @unaligned_rows() {
    %a = exec.buffer : !a
    %b = exec.buffer : !b
    %c = exec.buffer : !c
    %y = exec.buffer : !c
    exec.fragment "forward" {
      exec.launch on compute reads(%a, %b : !a, !b) writes(%c : !c)
          at [#exec.buffer_access<<0, 129024 : 1>>, #exec.buffer_access<<0, 129024 : 1>>, #all] {
      ^bb0(%a_value: tensor<129024xbf16>, %b_value: tensor<129024xbf16>):
        %0 = exec.matmul<batch = 1, m = 2048, n = 2048, k = 63> %a_value, %b_value
            : tensor<129024xbf16>, tensor<129024xbf16> -> tensor<4194304xbf16>
      }
      exec.launch @epilogue on compute reads(%c : !c) writes(%y : !c) at [#all, #all]
    }
    return
  }
  exec.kernel @epilogue attributes {rows = 1, columns = 4194304, operandCount = 2, alignments = array<i32: 8, 8>} {
    %0 = exec.load {indexMap = #exec.index_map<0, 4194304 : 1>, pointer = 0 : i32, width = 0} : () -> bf16
    %1 = exec.map convert %0 : (bf16) -> f32
    %2 = exec.map tanh %1 : (f32) -> f32
    %result = exec.map convert %2 : (f32) -> bf16
    exec.store %result {indexMap = #exec.index_map<0, 4194304 : 1>, pointer = 1 : i32} : (bf16) -> ()
  }
}

// -----

// A result with fewer than 2^22 elements is not worth fusing.
// CHECK-LABEL: func @small_result
// CHECK-NOT:   _fused
// CHECK:       exec.launch @epilogue on
!a = memref<65536xbf16>
!b = memref<131072xbf16>
!c = memref<2097152xbf16>
#all = #exec.buffer_access<<0, 2097152 : 1>>
module attributes {dist.options = #dist.options<device = cuda>, dist.strategy = #dist.strategy<file = "strategy.json">} {
  func.func @small_result() {
    %a = exec.buffer : !a
    %b = exec.buffer : !b
    %c = exec.buffer : !c
    %y = exec.buffer : !c
    exec.fragment "forward" {
      exec.launch on compute reads(%a, %b : !a, !b) writes(%c : !c)
          at [#exec.buffer_access<<0, 65536 : 1>>, #exec.buffer_access<<0, 131072 : 1>>, #all] {
      ^bb0(%a_value: tensor<65536xbf16>, %b_value: tensor<131072xbf16>):
        %0 = exec.matmul<batch = 1, m = 1024, n = 2048, k = 64> %a_value, %b_value
            : tensor<65536xbf16>, tensor<131072xbf16> -> tensor<2097152xbf16>
      }
      exec.launch @epilogue on compute reads(%c : !c) writes(%y : !c) at [#all, #all]
    }
    return
  }
  exec.kernel @epilogue attributes {rows = 1, columns = 2097152, operandCount = 2, alignments = array<i32: 8, 8>} {
    %0 = exec.load {indexMap = #exec.index_map<0, 2097152 : 1>, pointer = 0 : i32, width = 0} : () -> bf16
    %1 = exec.map convert %0 : (bf16) -> f32
    %2 = exec.map tanh %1 : (f32) -> f32
    %result = exec.map convert %2 : (f32) -> bf16
    exec.store %result {indexMap = #exec.index_map<0, 2097152 : 1>, pointer = 1 : i32} : (bf16) -> ()
  }
}
