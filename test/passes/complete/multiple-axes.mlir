// RUN: meshwright-opt %s --complete --split-input-file --mlir-print-local-scope \
// RUN:   | sed -f %S/../Inputs/abbreviate-layouts.sed | FileCheck %s --implicit-check-not=dist.convert

// --complete on a mesh with two axes. complete.mlir explains the notation.

// Data and tensor parallelism, as in Megatron-LM: a column-parallel and a row-parallel linear need one reduction. The
// layout of "down" is inferred.
// CHECK-LABEL: func.func @data_and_tensor_parallel
// CHECK:         nn.linear {{.*}} -> tensor<8x16xf32, @m [8 ["dp"], 16 ["tp"]]>
// CHECK-NEXT:    nn.relu {{.*}} : tensor<8x16xf32, @m [8 ["dp"], 16 ["tp"]]>
// CHECK-NEXT:    nn.parameter "down" ones : tensor<4x16xf32, @m [4, 16 ["tp"]]>
// CHECK-NEXT:    nn.linear {{.*}} -> tensor<8x4xf32, @m [8 ["dp"], 4], sum "tp">
// CHECK-NEXT:    dist.convert {{.*}} -> tensor<8x4xf32, @m [8 ["dp"], 4]>
// CHECK-NEXT:    nn.tanh
dist.mesh @m ["dp" = 2, "tp" = 2]
func.func @data_and_tensor_parallel() -> tensor<f32> {
  %x = nn.input "x" : tensor<8x4xf32>
  %rows = dist.shard %x on @m [shard(0), replicate] : tensor<8x4xf32>
  %up = nn.parameter "up" ones : tensor<16x4xf32>
  %sharded = dist.shard %up on @m [replicate, shard(0)] : tensor<16x4xf32>
  %h = nn.linear %rows, %sharded : (tensor<8x4xf32>, tensor<16x4xf32>) -> tensor<8x16xf32>
  %a = nn.relu %h : tensor<8x16xf32>
  %down = nn.parameter "down" ones : tensor<4x16xf32>
  %y = nn.linear %a, %down : (tensor<8x16xf32>, tensor<4x16xf32>) -> tensor<8x4xf32>
  %z = nn.tanh %y : tensor<8x4xf32>
  %loss = nn.sum %z : (tensor<8x4xf32>) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// Two axes shard one dimension, in mesh order unless `order` says otherwise.
// CHECK-LABEL: func.func @two_axes_on_one_dimension
// CHECK-NEXT:    nn.input "a" : tensor<8xf32, @m [8 ["x", "y"]]>
// CHECK-NEXT:    nn.sum {{.*}} -> tensor<f32, @m [], sum "x", sum "y">
// CHECK-NEXT:    nn.input "b" : tensor<8xf32, @m [8 ["y", "x"]]>
dist.mesh @m ["x" = 2, "y" = 2]
func.func @two_axes_on_one_dimension() -> tensor<f32> {
  %a = nn.input "a" : tensor<8xf32>
  %xy = dist.shard %a on @m [shard(0), shard(0)] : tensor<8xf32>
  %sumA = nn.sum %xy : (tensor<8xf32>) -> tensor<f32>
  %b = nn.input "b" : tensor<8xf32>
  %yx = dist.shard %b on @m [shard(0, order 1), shard(0)] : tensor<8xf32>
  %sumB = nn.sum %yx : (tensor<8xf32>) -> tensor<f32>
  %loss = nn.add %sumA, %sumB : tensor<f32>
  return %loss : tensor<f32>
}

// -----

// "dp" shards the batch, so a weight that is sharded along it is only stored that way, as in FSDP. It is gathered,
// because it is smaller than the activation.
// CHECK-LABEL: func.func @weight_on_data_parallel_axis
// CHECK:         dist.convert {{.*}} : tensor<4x4xf32, @m [4 ["dp"], 4]> -> tensor<4x4xf32, @m [4, 4]>
// CHECK-NEXT:    nn.linear {{.*}} -> tensor<64x4xf32, @m [64 ["dp"], 4]>
dist.mesh @m ["dp" = 2, "tp" = 2]
func.func @weight_on_data_parallel_axis() -> tensor<f32> {
  %x = nn.input "x" : tensor<64x4xf32>
  %rows = dist.shard %x on @m [shard(0), replicate] : tensor<64x4xf32>
  %w = nn.parameter "w" ones : tensor<4x4xf32>
  %sharded = dist.shard %w on @m [shard(0), replicate] : tensor<4x4xf32>
  %y = nn.linear %rows, %sharded : (tensor<64x4xf32>, tensor<4x4xf32>) -> tensor<64x4xf32>
  %loss = nn.sum %y : (tensor<64x4xf32>) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// "tp" shards the sequence and not the batch, so a weight that is sharded along it requests tensor parallelism. The
// activation is gathered even though it is larger.
// CHECK-LABEL: func.func @weight_on_tensor_parallel_axis
// CHECK:         dist.convert {{.*}} : tensor<2x32x4xf32, @m [2 ["dp"], 32 ["tp"], 4]> -> tensor<2x32x4xf32, @m [2 ["dp"], 32, 4]>
// CHECK-NEXT:    nn.linear {{.*}} -> tensor<2x32x4xf32, @m [2 ["dp"], 32, 4 ["tp"]]>
!tokens = tensor<2x32x4xf32>
dist.mesh @m ["dp" = 2, "tp" = 2]
func.func @weight_on_tensor_parallel_axis() -> tensor<f32> {
  %x = nn.input "x" : !tokens
  %tokens = dist.shard %x on @m [shard(0), shard(1)] : !tokens
  %w = nn.parameter "w" ones : tensor<4x4xf32>
  %sharded = dist.shard %w on @m [replicate, shard(0)] : tensor<4x4xf32>
  %y = nn.linear %tokens, %sharded : (!tokens, tensor<4x4xf32>) -> !tokens
  %loss = nn.sum %y : (!tokens) -> tensor<f32>
  return %loss : tensor<f32>
}
