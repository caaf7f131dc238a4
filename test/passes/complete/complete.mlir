// RUN: meshwright-opt %s --complete --split-input-file --mlir-print-local-scope \
// RUN:   | sed -f %S/../Inputs/abbreviate-layouts.sed | FileCheck %s --implicit-check-not=dist.convert --implicit-check-not=dist.shard

// --complete gives every value a layout. In the CHECK lines, `@m [8 ["x"], 4], sum "y"` is a tensor of 8 x 4 on the
// mesh @m, with dimension 0 sharded along "x", that is a partial sum along "y". Every `dist.convert` is checked.
//
// This file covers one mesh axis. See also partial-values.mlir, factors.mlir, multiple-axes.mlir,
// multiple-meshes.mlir and micro-batches.mlir.

// Without annotations, every value is replicated.
// CHECK-LABEL: func.func @no_annotations
// CHECK-NEXT:    nn.input "x" : tensor<8x4xf32, @m [8, 4]>
// CHECK-NEXT:    nn.sum {{.*}} -> tensor<f32, @m []>
dist.mesh @m ["x" = 2]
func.func @no_annotations() -> tensor<f32> {
  %x = nn.input "x" : tensor<8x4xf32>
  %loss = nn.sum %x : (tensor<8x4xf32>) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// Data parallelism. The sharding of the input propagates forward, the weight stays replicated, and the loss is
// returned as a partial sum.
// CHECK-LABEL: func.func @forward_propagation() -> tensor<f32, @m [], sum "x">
// CHECK-NEXT:    nn.input "x" : tensor<8x4xf32, @m [8 ["x"], 4]>
// CHECK-NEXT:    nn.parameter "w" ones : tensor<4x6xf32, @m [4, 6]>
// CHECK-NEXT:    nn.matmul {{.*}} -> tensor<8x6xf32, @m [8 ["x"], 6]>
// CHECK-NEXT:    nn.transpose {{.*}} -> tensor<6x8xf32, @m [6, 8 ["x"]]>
// CHECK-NEXT:    nn.sum {{.*}} -> tensor<f32, @m [], sum "x">
dist.mesh @m ["x" = 2]
func.func @forward_propagation() -> tensor<f32> {
  %x = nn.input "x" : tensor<8x4xf32>
  %rows = dist.shard %x on @m [shard(0)] : tensor<8x4xf32>
  %w = nn.parameter "w" ones : tensor<4x6xf32>
  %y = nn.matmul %rows, %w : (tensor<8x4xf32>, tensor<4x6xf32>) -> tensor<8x6xf32>
  %t = nn.transpose %y {dims = [1, 0]} : (tensor<8x6xf32>) -> tensor<6x8xf32>
  %loss = nn.sum %t : (tensor<6x8xf32>) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// A `dist.shard` also propagates backward, here through a transpose to the input.
// CHECK-LABEL: func.func @backward_propagation
// CHECK-NEXT:    nn.input "x" : tensor<4x6xf32, @m [4, 6 ["x"]]>
// CHECK-NEXT:    nn.transpose {{.*}} -> tensor<6x4xf32, @m [6 ["x"], 4]>
dist.mesh @m ["x" = 2]
func.func @backward_propagation() -> tensor<f32> {
  %x = nn.input "x" : tensor<4x6xf32>
  %t = nn.transpose %x {dims = [1, 0]} : (tensor<4x6xf32>) -> tensor<6x4xf32>
  %y = dist.shard %t on @m [shard(0)] : tensor<6x4xf32>
  %loss = nn.sum %y : (tensor<6x4xf32>) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// A `dist.reshard` in the same position does not constrain its producer, and becomes a conversion.
// CHECK-LABEL: func.func @reshard_stops_backward_propagation
// CHECK-NEXT:    nn.input "x" : tensor<4x6xf32, @m [4, 6]>
// CHECK-NEXT:    nn.transpose {{.*}} -> tensor<6x4xf32, @m [6, 4]>
// CHECK-NEXT:    dist.convert {{.*}} -> tensor<6x4xf32, @m [6 ["x"], 4]>
dist.mesh @m ["x" = 2]
func.func @reshard_stops_backward_propagation() -> tensor<f32> {
  %x = nn.input "x" : tensor<4x6xf32>
  %t = nn.transpose %x {dims = [1, 0]} : (tensor<4x6xf32>) -> tensor<6x4xf32>
  %y = dist.reshard %t to @m [shard(0)] : tensor<6x4xf32>
  %loss = nn.sum %y : (tensor<6x4xf32>) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// If two operands conflict, the one with fewer bytes is converted.
// CHECK-LABEL: func.func @smaller_operand_is_converted
// CHECK:         dist.convert {{.*}} : tensor<8xf32, @m [8 ["x"]]> -> tensor<8xf32, @m [8]>
// CHECK-NEXT:    nn.add {{.*}} -> tensor<64x8xf32, @m [64 ["x"], 8]>
dist.mesh @m ["x" = 2]
func.func @smaller_operand_is_converted() -> tensor<f32> {
  %x = nn.input "x" : tensor<64x8xf32>
  %large = dist.shard %x on @m [shard(0)] : tensor<64x8xf32>
  %b = nn.parameter "b" ones : tensor<8xf32>
  %small = dist.shard %b on @m [shard(0)] : tensor<8xf32>
  %y = nn.add %small, %large : (tensor<8xf32>, tensor<64x8xf32>) -> tensor<64x8xf32>
  %loss = nn.sum %y : (tensor<64x8xf32>) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// A softmax cannot be sharded along its last dimension, so its operand is gathered. Both users share one conversion.
// CHECK-LABEL: func.func @unshardable_dimension
// CHECK:         %[[GATHERED:.*]] = dist.convert {{.*}} : tensor<4x8xf32, @m [4, 8 ["x"]]> -> tensor<4x8xf32, @m [4, 8]>
// CHECK-NEXT:    nn.softmax %[[GATHERED]] : tensor<4x8xf32, @m [4, 8]>
// CHECK-NEXT:    nn.softmax %[[GATHERED]] : tensor<4x8xf32, @m [4, 8]>
dist.mesh @m ["x" = 2]
func.func @unshardable_dimension() -> tensor<f32> {
  %x = nn.input "x" : tensor<4x8xf32>
  %columns = dist.shard %x on @m [shard(1)] : tensor<4x8xf32>
  %a = nn.softmax %columns : tensor<4x8xf32>
  %b = nn.softmax %columns : tensor<4x8xf32>
  %y = nn.add %a, %b : tensor<4x8xf32>
  %loss = nn.sum %y : (tensor<4x8xf32>) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// Dead ops are erased, but an unused parameter remains part of the model.
// CHECK-LABEL: func.func @dead_ops
// CHECK-NEXT:    nn.parameter "unused" ones : tensor<4xf32, @m [4 ["x"]]>
// CHECK-NEXT:    nn.input "x"
// CHECK-NEXT:    return
dist.mesh @m ["x" = 2]
func.func @dead_ops() -> tensor<f32> {
  %w = nn.parameter "unused" ones : tensor<4xf32>
  %sharded = dist.shard %w on @m [shard(0)] : tensor<4xf32>
  %dead = nn.tanh %sharded : tensor<4xf32>
  %x = nn.input "x" : tensor<f32>
  return %x : tensor<f32>
}
