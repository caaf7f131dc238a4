// RUN: meshwright-opt %s --complete --split-input-file --mlir-print-local-scope \
// RUN:   | sed -f %S/../Inputs/abbreviate-layouts.sed | FileCheck %s --implicit-check-not=dist.convert

// With `micro_batches`, --complete shards the batch along "micro_batch", an axis whose coordinates run sequentially.
// complete.mlir explains the notation.

// The micro-batch axis is major to "dp", so each micro-batch is itself data-parallel. The loss is a sum over both.
// The first input defines the batch size, so "scale" is not sharded and "target" is.
// CHECK-LABEL: func.func @batch_is_sharded() -> tensor<f32, @m [], sum "micro_batch", sum "dp">
// CHECK-NEXT:    nn.input "x" : tensor<8x4xf32, @m [8 ["micro_batch", "dp"], 4]>
// CHECK-NEXT:    nn.input "scale" : tensor<4xf32, @m [4]>
// CHECK-NEXT:    nn.input "target" : tensor<8x4xf32, @m [8 ["micro_batch", "dp"], 4]>
module attributes {dist.strategy = #dist.strategy<micro_batches = 2>} {
  dist.mesh @m ["dp" = 2] micro_batches 2
  func.func @batch_is_sharded() -> tensor<f32> {
    %x = nn.input "x" : tensor<8x4xf32>
    %rows = dist.shard %x on @m [shard(0)] : tensor<8x4xf32>
    %scale = nn.input "scale" : tensor<4xf32>
    %target = nn.input "target" : tensor<8x4xf32>
    %y = nn.multiply %rows, %scale : (tensor<8x4xf32>, tensor<4xf32>) -> tensor<8x4xf32>
    %error = nn.subtract %y, %target : tensor<8x4xf32>
    %loss = nn.sum %error : (tensor<8x4xf32>) -> tensor<f32>
    return %loss : tensor<f32>
  }
}

// -----

// The divisor needs the full batch. It depends on no parameter, so it is computed from an unsharded clone of the input.
// invalid.mlir has the case in which it does depend on one.
// CHECK-LABEL: func.func @full_batch_of_input
// CHECK-NEXT:    %[[MICRO_BATCH:.*]] = nn.input "x" : tensor<8xf32, @m [8 ["micro_batch"]]>
// CHECK-NEXT:    %[[FULL_BATCH:.*]] = nn.input "x" : tensor<8xf32, @m [8]>
// CHECK-NEXT:    %[[SUM:.*]] = nn.sum %[[FULL_BATCH]] {{.*}} -> tensor<f32, @m []>
// CHECK-NEXT:    nn.divide %[[MICRO_BATCH]], %[[SUM]] {{.*}} -> tensor<8xf32, @m [8 ["micro_batch"]]>
module attributes {dist.strategy = #dist.strategy<micro_batches = 2>} {
  dist.mesh @m ["dp" = 1] micro_batches 2
  func.func @full_batch_of_input() -> tensor<f32> {
    %x = nn.input "x" : tensor<8xf32>
    %sum = nn.sum %x : (tensor<8xf32>) -> tensor<f32>
    %y = nn.divide %x, %sum : (tensor<8xf32>, tensor<f32>) -> tensor<8xf32>
    %loss = nn.sum %y : (tensor<8xf32>) -> tensor<f32>
    return %loss : tensor<f32>
  }
}

// -----

// A regularizer is the same in every micro-batch, so it becomes a partial sum and counts once.
// CHECK-LABEL: func.func @regularizer_counts_once
// CHECK:         dist.convert {{.*}} : tensor<f32, @m []> -> tensor<f32, @m [], sum "micro_batch">
// CHECK-NEXT:    nn.add {{.*}} : tensor<f32, @m [], sum "micro_batch">
module attributes {dist.strategy = #dist.strategy<micro_batches = 2>} {
  dist.mesh @m ["dp" = 1] micro_batches 2
  func.func @regularizer_counts_once() -> tensor<f32> {
    %x = nn.input "x" : tensor<8x4xf32>
    %w = nn.parameter "w" ones : tensor<4xf32>
    %y = nn.multiply %x, %w : (tensor<8x4xf32>, tensor<4xf32>) -> tensor<8x4xf32>
    %error = nn.sum %y : (tensor<8x4xf32>) -> tensor<f32>
    %penalty = nn.sum %w : (tensor<4xf32>) -> tensor<f32>
    %loss = nn.add %error, %penalty : tensor<f32>
    return %loss : tensor<f32>
  }
}
