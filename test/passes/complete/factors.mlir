// RUN: meshwright-opt %s --complete --split-input-file --mlir-print-local-scope \
// RUN:   | sed -f %S/../Inputs/abbreviate-layouts.sed | FileCheck %s --implicit-check-not=dist.convert

// A layout writes a dimension as a product of factors, so a sharding survives a reshape: in `2 * 4 ["x"]`, each rank
// has half of each of two blocks of 4. complete.mlir explains the rest of the notation.

// Merging dimensions keeps a sharded minor dimension as a factor.
// CHECK-LABEL: func.func @merge_dimensions
// CHECK:         nn.reshape {{.*}} -> tensor<8xf32, @m [2 * 4 ["x"]]>
dist.mesh @m ["x" = 2]
func.func @merge_dimensions() -> tensor<f32> {
  %x = nn.input "x" : tensor<2x4xf32>
  %columns = dist.shard %x on @m [shard(1)] : tensor<2x4xf32>
  %flat = nn.reshape %columns : (tensor<2x4xf32>) -> tensor<8xf32>
  %loss = nn.sum %flat : (tensor<8xf32>) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// Two shards of 12 elements are two rows each of 4 x 3.
// CHECK-LABEL: func.func @aligned_reshape
// CHECK:         nn.reshape {{.*}} -> tensor<4x3xf32, @m [4 ["x"], 3]>
dist.mesh @m ["x" = 2]
func.func @aligned_reshape() -> tensor<f32> {
  %x = nn.input "x" : tensor<12xf32>
  %halves = dist.shard %x on @m [shard(0)] : tensor<12xf32>
  %matrix = nn.reshape %halves : (tensor<12xf32>) -> tensor<4x3xf32>
  %loss = nn.sum %matrix : (tensor<4x3xf32>) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// The same shards end in the middle of a row of 3 x 4, so they are gathered first.
// CHECK-LABEL: func.func @misaligned_reshape
// CHECK:         dist.convert {{.*}} : tensor<12xf32, @m [12 ["x"]]> -> tensor<12xf32, @m [12]>
// CHECK-NEXT:    nn.reshape {{.*}} -> tensor<3x4xf32, @m [3, 4]>
dist.mesh @m ["x" = 2]
func.func @misaligned_reshape() -> tensor<f32> {
  %x = nn.input "x" : tensor<12xf32>
  %halves = dist.shard %x on @m [shard(0)] : tensor<12xf32>
  %matrix = nn.reshape %halves : (tensor<12xf32>) -> tensor<3x4xf32>
  %loss = nn.sum %matrix : (tensor<3x4xf32>) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// A plain `shard(0)` of a fused QKV weight applies to the factor that its users can keep sharded. Each rank gets half
// of each of Q, K and V, so the split needs no communication.
// CHECK-LABEL: func.func @fused_qkv
// CHECK:         nn.parameter "qkv" ones : tensor<24x8xf32, @m [3 * 8 ["x"], 8]>
// CHECK-NEXT:    nn.linear {{.*}} -> tensor<4x24xf32, @m [4, 3 * 8 ["x"]]>
// CHECK-NEXT:    nn.split {{.*}} -> (tensor<4x8xf32, @m [4, 8 ["x"]]>, tensor<4x8xf32, @m [4, 8 ["x"]]>, tensor<4x8xf32, @m [4, 8 ["x"]]>)
!part = tensor<4x8xf32>
dist.mesh @m ["x" = 2]
func.func @fused_qkv() -> tensor<f32> {
  %x = nn.input "x" : !part
  %w = nn.parameter "qkv" ones : tensor<24x8xf32>
  %rows = dist.shard %w on @m [shard(0)] : tensor<24x8xf32>
  %qkv = nn.linear %x, %rows : (!part, tensor<24x8xf32>) -> tensor<4x24xf32>
  %parts:3 = nn.split %qkv {dim = 1, sizes = [8, 8, 8]} : (tensor<4x24xf32>) -> (!part, !part, !part)
  %loss = nn.sum %parts#0 : (!part) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// An explicit factor overrides that choice. Contiguous halves do not align with Q, K and V, so they are gathered.
// CHECK-LABEL: func.func @explicit_factor
// CHECK:         nn.parameter "qkv" ones : tensor<24x8xf32, @m [24 ["x"], 8]>
// CHECK-NEXT:    nn.linear {{.*}} -> tensor<4x24xf32, @m [4, 24 ["x"]]>
// CHECK-NEXT:    dist.convert {{.*}} -> tensor<4x24xf32, @m [4, 24]>
// CHECK-NEXT:    nn.split
!part = tensor<4x8xf32>
dist.mesh @m ["x" = 2]
func.func @explicit_factor() -> tensor<f32> {
  %x = nn.input "x" : !part
  %w = nn.parameter "qkv" ones : tensor<24x8xf32>
  %rows = dist.shard %w on @m [shard(0, factor 0 of [2, 12])] : tensor<24x8xf32>
  %qkv = nn.linear %x, %rows : (!part, tensor<24x8xf32>) -> tensor<4x24xf32>
  %parts:3 = nn.split %qkv {dim = 1, sizes = [8, 8, 8]} : (tensor<4x24xf32>) -> (!part, !part, !part)
  %loss = nn.sum %parts#0 : (!part) -> tensor<f32>
  return %loss : tensor<f32>
}
