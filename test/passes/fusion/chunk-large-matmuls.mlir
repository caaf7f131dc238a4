// RUN: meshwright-opt %s --chunk-large-matmuls | FileCheck %s
// RUN: sed 's/tile_bytes = 16384/tile_bytes = 32768/' %s | meshwright-opt --chunk-large-matmuls | FileCheck %s --check-prefix=UNCHANGED
// RUN: sed 's/memory = </deterministic = true, &/' %s | meshwright-opt --chunk-large-matmuls | FileCheck %s --check-prefix=UNCHANGED

// The first matmul of each function has a 64x128 f32 result: 32 KiB, or two chunks of `tile_bytes`. Nothing is chunked
// if `tile_bytes` holds the complete result, or in deterministic mode.
// UNCHANGED:     exec.matmul<batch = 1, m = 64, n = 128, k = 8>
// UNCHANGED-NOT: m = 32

!x = tensor<512xf32>
!w = tensor<1024xf32>
!logits = tensor<8192xf32>

module attributes {dist.strategy = #dist.strategy<file = "strategy.json", memory = <tile_bytes = 16384>>} {

// The structure of a cross-entropy and its gradients. Each chunk has the matmul, the row reduction and both gradient
// matmuls. The weight gradient accumulates over the chunks, and the input gradient is concatenated.
// CHECK-LABEL: func @rowwise_users
// CHECK-NOT:   exec.matmul
// CHECK:       exec.matmul<batch = 1, m = 32, n = 128, k = 8>
// CHECK:       exec.reduce_rows sum {{.*}} -> tensor<32xf32>
// CHECK:       %[[DW0:.*]] = exec.matmul<batch = 1, m = 128, n = 8, k = 32> %{{[0-9]+}}, %{{[a-z0-9]+}} :
// CHECK:       %[[DX0:.*]] = exec.matmul<batch = 1, m = 32, n = 8, k = 128>
// CHECK:       exec.matmul<batch = 1, m = 32, n = 128, k = 8>
// CHECK:       exec.reduce_rows sum {{.*}} -> tensor<32xf32>
// CHECK:       %[[DW:.*]] = exec.matmul<batch = 1, m = 128, n = 8, k = 32> {{.*}} accumulator %[[DW0]]
// CHECK:       %[[DX1:.*]] = exec.matmul<batch = 1, m = 32, n = 8, k = 128>
// CHECK-NEXT:  %[[DX:.*]] = exec.insert_slices %[[DX0]], %[[DX1]]
// CHECK-NEXT:  return %[[DW]], %[[DX]]
func.func @rowwise_users() -> (!w, !x) {
  %x = exec.constant(1.0) : !x
  %w = exec.constant(2.0) : !w
  %logits = exec.matmul<batch = 1, m = 64, n = 128, k = 8> %x, %w : !x, !w -> !logits
  %sums = exec.reduce_rows sum %logits : !logits -> tensor<64xf32>
  %broadcast = exec.view %sums <<0, 64 : 1, 128 : 0>> : tensor<64xf32> -> !logits
  %gradient = exec.map divide %logits, %broadcast : (!logits, !logits) -> !logits
  %transposed = exec.view %gradient <<0, 128 : 1, 64 : 128>> : !logits -> !logits
  %dw = exec.matmul<batch = 1, m = 128, n = 8, k = 64> %transposed, %x : !logits, !x -> !w
  %dx = exec.matmul<batch = 1, m = 64, n = 8, k = 128> %gradient, %w : !logits, !w -> !x
  return %dw, %dx : !w, !x
}

// The same, except that each row's gradient depends on the sum of all rows.
// CHECK-LABEL: func @dependency_between_rows
// CHECK:       exec.matmul<batch = 1, m = 64, n = 128, k = 8>
// CHECK:       exec.matmul<batch = 1, m = 128, n = 8, k = 64>
func.func @dependency_between_rows() -> !w {
  %x = exec.constant(1.0) : !x
  %w = exec.constant(2.0) : !w
  %logits = exec.matmul<batch = 1, m = 64, n = 128, k = 8> %x, %w : !x, !w -> !logits
  %sums = exec.reduce_rows sum %logits : !logits -> tensor<64xf32>
  %sum = exec.reduce_rows sum %sums : tensor<64xf32> -> tensor<1xf32>
  %broadcast = exec.view %sum <<0, 8192 : 0>> : tensor<1xf32> -> !logits
  %gradient = exec.map divide %logits, %broadcast : (!logits, !logits) -> !logits
  %transposed = exec.view %gradient <<0, 128 : 1, 64 : 128>> : !logits -> !logits
  %dw = exec.matmul<batch = 1, m = 128, n = 8, k = 64> %transposed, %x : !logits, !x -> !w
  return %dw : !w
}

// A gated layer reads the two halves of each row, which chunks allow.
// CHECK-LABEL:   func @gated_layer
// CHECK-COUNT-2: exec.matmul<batch = 1, m = 32, n = 128, k = 8>
func.func @gated_layer() -> !x {
  %x = exec.constant(1.0) : !x
  %w = exec.constant(2.0) : !w
  %hidden = exec.matmul<batch = 1, m = 64, n = 128, k = 8> %x, %w : !x, !w -> !logits
  %gate = exec.view %hidden <<0, 64 : 128, 64 : 1>> : !logits -> tensor<4096xf32>
  %up = exec.view %hidden <<64, 64 : 128, 64 : 1>> : !logits -> tensor<4096xf32>
  %gated = exec.map multiply %gate, %up : (tensor<4096xf32>, tensor<4096xf32>) -> tensor<4096xf32>
  %y = exec.matmul<batch = 1, m = 64, n = 8, k = 64> %gated, %x : tensor<4096xf32>, !x -> !x
  return %y : !x
}

// If both halves are also used later, as by the backward pass, chunks would save no memory.
// CHECK-LABEL: func @gated_layer_with_saved_activations
// CHECK:       exec.matmul<batch = 1, m = 64, n = 128, k = 8>
func.func @gated_layer_with_saved_activations() -> (!x, tensor<4096xf32>, tensor<4096xf32>) {
  %x = exec.constant(1.0) : !x
  %w = exec.constant(2.0) : !w
  %hidden = exec.matmul<batch = 1, m = 64, n = 128, k = 8> %x, %w : !x, !w -> !logits
  %gate = exec.view %hidden <<0, 64 : 128, 64 : 1>> : !logits -> tensor<4096xf32>
  %up = exec.view %hidden <<64, 64 : 128, 64 : 1>> : !logits -> tensor<4096xf32>
  %gated = exec.map multiply %gate, %up : (tensor<4096xf32>, tensor<4096xf32>) -> tensor<4096xf32>
  %y = exec.matmul<batch = 1, m = 64, n = 8, k = 64> %gated, %x : tensor<4096xf32>, !x -> !x
  return %y, %gate, %up : !x, tensor<4096xf32>, tensor<4096xf32>
}

// Chunking requires m >= 4 * k. With fewer rows, the f32 weight gradient would use the memory that it saves.
// CHECK-LABEL: func @row_count_threshold
// CHECK-COUNT-2: exec.matmul<batch = 1, m = 32, n = 128, k = 16>
// CHECK:       exec.matmul<batch = 1, m = 64, n = 128, k = 32>
func.func @row_count_threshold() -> (tensor<64xf32>, tensor<64xf32>) {
  %x16 = exec.constant(1.0) : tensor<1024xf32>
  %w16 = exec.constant(2.0) : tensor<2048xf32>
  %y16 = exec.matmul<batch = 1, m = 64, n = 128, k = 16> %x16, %w16 : tensor<1024xf32>, tensor<2048xf32> -> !logits
  %sums16 = exec.reduce_rows sum %y16 : !logits -> tensor<64xf32>
  %x32 = exec.constant(1.0) : tensor<2048xf32>
  %w32 = exec.constant(2.0) : tensor<4096xf32>
  %y32 = exec.matmul<batch = 1, m = 64, n = 128, k = 32> %x32, %w32 : tensor<2048xf32>, tensor<4096xf32> -> !logits
  %sums32 = exec.reduce_rows sum %y32 : !logits -> tensor<64xf32>
  return %sums16, %sums32 : tensor<64xf32>, tensor<64xf32>
}
}
