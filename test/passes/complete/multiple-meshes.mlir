// RUN: meshwright-opt %s --complete --split-input-file --mlir-print-local-scope \
// RUN:   | sed -f %S/../Inputs/abbreviate-layouts.sed | FileCheck %s --implicit-check-not=dist.convert --implicit-check-not="{dist.mesh"

// How --complete assigns ops to meshes. complete.mlir explains the notation.

// An op runs on the mesh of the parameter that it is the first to use, and later ops follow their operands. The
// sharding carries over to the axis with the same name. The constant is cloned instead of transferred.
// CHECK-LABEL: func.func @ops_follow_parameters() -> tensor<f32, @b [], sum "dp">
// CHECK-DAG:     nn.constant 2.0 : tensor<f32, @a []>
// CHECK-DAG:     nn.constant 2.0 : tensor<f32, @b []>
// CHECK:         nn.linear {{.*}} -> tensor<4x4xf32, @a [4 ["dp"], 4]>
// CHECK-NEXT:    nn.multiply {{.*}} -> tensor<4x4xf32, @a [4 ["dp"], 4]>
// CHECK:         dist.convert {{.*}} -> tensor<4x4xf32, @b [4 ["dp"], 4]>
// CHECK-NEXT:    nn.linear {{.*}} -> tensor<4x4xf32, @b [4 ["dp"], 4]>
// CHECK-NEXT:    nn.multiply {{.*}} -> tensor<4x4xf32, @b [4 ["dp"], 4]>
!t = tensor<4x4xf32>
dist.mesh @a ["dp" = 2] ranks [0, 1]
dist.mesh @b ["dp" = 2] ranks [2, 3]
func.func @ops_follow_parameters() -> tensor<f32> {
  %two = nn.constant 2.0 : tensor<f32>
  %x = nn.input "x" : !t
  %rows = dist.shard %x on @a [shard(0)] : !t
  %v = nn.parameter "v" ones : !t
  %vOnA = dist.shard %v on @a [replicate] : !t
  %0 = nn.linear %rows, %vOnA : !t
  %1 = nn.multiply %0, %two : (!t, tensor<f32>) -> !t
  %w = nn.parameter "w" ones : !t
  %wOnB = dist.shard %w on @b [replicate] : !t
  %2 = nn.linear %1, %wOnB : !t
  %3 = nn.multiply %2, %two : (!t, tensor<f32>) -> !t
  %loss = nn.sum %3 : (!t) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// A tied weight attracts only its first user. Its second user stays with the activation, and the weight is sent.
// CHECK-LABEL: func.func @tied_weight
// CHECK:         %[[W:.*]] = nn.parameter "w" ones : tensor<4x4xf32, @a [4, 4]>
// CHECK-NEXT:    %[[H:.*]] = nn.linear {{.*}} : tensor<4x4xf32, @a [4, 4]>
// CHECK-NEXT:    dist.convert %[[H]] {{.*}} -> tensor<4x4xf32, @b [4, 4]>
// CHECK-NEXT:    dist.convert %[[W]] {{.*}} -> tensor<4x4xf32, @b [4, 4]>
// CHECK-NEXT:    nn.linear {{.*}} : tensor<4x4xf32, @b [4, 4]>
!t = tensor<4x4xf32>
dist.mesh @a ["dp" = 1] ranks [0]
dist.mesh @b ["dp" = 1] ranks [1]
func.func @tied_weight() -> tensor<f32> {
  %x = nn.input "x" : !t
  %w = nn.parameter "w" ones : !t
  %wOnA = dist.shard %w on @a [replicate] : !t
  %h = nn.linear %x, %wOnA : !t
  %hOnB = dist.reshard %h to @b [replicate] : !t
  %y = nn.linear %hOnB, %wOnA : !t
  %loss = nn.sum %y : (!t) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// The `dist.mesh` attribute, which --annotate sets for `pipeline.stages`, selects a mesh and is then removed. Meshes
// with equal shapes and no common axis name match their axes by index.
// CHECK-LABEL: func.func @axes_matched_by_index
// CHECK:         dist.convert {{.*}} : tensor<8xf32, @a [8 ["x"]]> -> tensor<8xf32, @b [8 ["y"]]>
// CHECK-NEXT:    nn.tanh {{.*}} : tensor<8xf32, @b [8 ["y"]]>
dist.mesh @a ["x" = 2] ranks [0, 1]
dist.mesh @b ["y" = 2] ranks [2, 3]
func.func @axes_matched_by_index() -> tensor<f32> {
  %x = nn.input "x" : tensor<8xf32>
  %rows = dist.shard %x on @a [shard(0)] : tensor<8xf32>
  %y = nn.tanh %rows {dist.mesh = @b} : tensor<8xf32>
  %loss = nn.sum %y : (tensor<8xf32>) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// If the shapes differ too, "x" has no counterpart and the op is replicated.
// CHECK-LABEL: func.func @axes_not_matched
// CHECK:         dist.convert {{.*}} : tensor<8xf32, @a [8 ["x"]]> -> tensor<8xf32, @b [8]>
// CHECK-NEXT:    nn.tanh {{.*}} : tensor<8xf32, @b [8]>
dist.mesh @a ["x" = 2] ranks [0, 1]
dist.mesh @b ["y" = 3] ranks [2, 3, 4]
func.func @axes_not_matched() -> tensor<f32> {
  %x = nn.input "x" : tensor<8xf32>
  %rows = dist.shard %x on @a [shard(0)] : tensor<8xf32>
  %y = nn.tanh %rows {dist.mesh = @b} : tensor<8xf32>
  %loss = nn.sum %y : (tensor<8xf32>) -> tensor<f32>
  return %loss : tensor<f32>
}
