// RUN: meshwright-opt %s --complete --split-input-file --mlir-print-local-scope \
// RUN:   | sed -f %S/../Inputs/abbreviate-layouts.sed | FileCheck %s --implicit-check-not=dist.convert

// Where --complete reduces a partial value. complete.mlir explains the notation.

// Sharding the contracted dimension gives a partial sum, which must be reduced before a nonlinear op.
// CHECK-LABEL: func.func @reduced_before_nonlinear_op
// CHECK:         nn.parameter "w" ones : tensor<64x4xf32, @m [64 ["x"], 4]>
// CHECK-NEXT:    nn.matmul {{.*}} -> tensor<4x4xf32, @m [4, 4], sum "x">
// CHECK-NEXT:    dist.convert {{.*}} -> tensor<4x4xf32, @m [4, 4]>
// CHECK-NEXT:    nn.relu {{.*}} : tensor<4x4xf32, @m [4, 4]>
dist.mesh @m ["x" = 2]
func.func @reduced_before_nonlinear_op() -> tensor<f32> {
  %x = nn.input "x" : tensor<4x64xf32>
  %columns = dist.shard %x on @m [shard(1)] : tensor<4x64xf32>
  %w = nn.parameter "w" ones : tensor<64x4xf32>
  %y = nn.matmul %columns, %w : (tensor<4x64xf32>, tensor<64x4xf32>) -> tensor<4x4xf32>
  %z = nn.relu %y : tensor<4x4xf32>
  %loss = nn.sum %z : (tensor<4x4xf32>) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// Two partial sums are added before they are reduced, which saves a collective. A linear op with one operand saves
// nothing, so the reduction precedes the scale.
// CHECK-LABEL: func.func @propagated_through_add
// CHECK:         nn.add {{.*}} : tensor<4xf32, @m [4], sum "x">
// CHECK-NEXT:    dist.convert {{.*}} -> tensor<4xf32, @m [4]>
// CHECK-NEXT:    nn.scale {{.*}} : tensor<4xf32, @m [4]>
dist.mesh @m ["x" = 2]
func.func @propagated_through_add() -> tensor<f32> {
  %x = nn.input "x" : tensor<8x4xf32>
  %rows = dist.shard %x on @m [shard(0)] : tensor<8x4xf32>
  %squares = nn.square %rows : tensor<8x4xf32>
  %a = nn.sum %rows {dims = [0]} : (tensor<8x4xf32>) -> tensor<4xf32>
  %b = nn.sum %squares {dims = [0]} : (tensor<8x4xf32>) -> tensor<4xf32>
  %sum = nn.add %a, %b : tensor<4xf32>
  %half = nn.scale %sum {by = 0.5} : tensor<4xf32>
  %z = nn.relu %half : tensor<4xf32>
  %loss = nn.sum %z : (tensor<4xf32>) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// A scalar stays partial through a linear op, so that the loss needs no collective.
// CHECK-LABEL: func.func @scalar_stays_partial() -> tensor<f32, @m [], sum "x">
// CHECK:         nn.scale {{.*}} : tensor<f32, @m [], sum "x">
dist.mesh @m ["x" = 2]
func.func @scalar_stays_partial() -> tensor<f32> {
  %x = nn.input "x" : tensor<8xf32>
  %rows = dist.shard %x on @m [shard(0)] : tensor<8xf32>
  %sum = nn.sum %rows : (tensor<8xf32>) -> tensor<f32>
  %loss = nn.scale %sum {by = 0.5} : tensor<f32>
  return %loss : tensor<f32>
}

// -----

// Only the loss may be returned as a partial, and only as a sum.
// CHECK-LABEL: func.func @results_are_reduced() -> (tensor<f32, @m []>, tensor<f32, @m []>)
// CHECK:         dist.convert {{.*}} : tensor<f32, @m [], max "x"> -> tensor<f32, @m []>
// CHECK-NEXT:    dist.convert {{.*}} : tensor<f32, @m [], sum "x"> -> tensor<f32, @m []>
dist.mesh @m ["x" = 2]
func.func @results_are_reduced() -> (tensor<f32>, tensor<f32>) {
  %x = nn.input "x" : tensor<8xf32>
  %rows = dist.shard %x on @m [shard(0)] : tensor<8xf32>
  %loss = nn.max %rows : (tensor<8xf32>) -> tensor<f32>
  %sum = nn.sum %rows : (tensor<8xf32>) -> tensor<f32>
  return %loss, %sum : tensor<f32>, tensor<f32>
}

// -----

// Every rank adds the bias of a row-parallel linear, so the bias becomes a partial sum and counts once.
// CHECK-LABEL: func.func @bias_counts_once
// CHECK:         %[[BIAS:.*]] = dist.convert {{.*}} : tensor<4xf32, @m [4]> -> tensor<4xf32, @m [4], sum "x">
// CHECK-NEXT:    nn.linear %{{.*}}, %{{.*}}, %[[BIAS]] {{.*}} -> tensor<2x4xf32, @m [2, 4], sum "x">
dist.mesh @m ["x" = 2]
func.func @bias_counts_once() -> tensor<f32> {
  %x = nn.input "x" : tensor<2x64xf32>
  %w = nn.parameter "w" ones : tensor<4x64xf32>
  %columns = dist.shard %w on @m [shard(1)] : tensor<4x64xf32>
  %b = nn.parameter "b" ones : tensor<4xf32>
  %y = nn.linear %x, %columns, %b : (tensor<2x64xf32>, tensor<4x64xf32>, tensor<4xf32>) -> tensor<2x4xf32>
  %loss = nn.sum %y : (tensor<2x4xf32>) -> tensor<f32>
  return %loss : tensor<f32>
}
