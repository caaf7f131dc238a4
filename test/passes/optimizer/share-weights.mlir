// --share-weights records the buckets of a training program, and gives them to an evaluation.

// RUN: meshwright-opt %s --split-input-file --share-weights | FileCheck %s

// CHECK-LABEL: module @training
// CHECK-SAME:  nn.weight_layout = "[{label = \22w\22, nn.bucket = 3 : i32, nn.reads_half_type = false,
// CHECK-SAME:  nn.reads_master_type = true, nn.trained = false, type = tensor<4xf32,
#world = #dist.mesh<@world ["dp" = 2] ranks [0, 1]>
module @training {
  dist.mesh @world ["dp" = 2] ranks [0, 1]
  func.func @model() -> tensor<4xf32, #dist.layout<#world, [4]>> {
    %w = nn.parameter "w" ones frozen {nn.bucket = 3 : i32} : tensor<4xf32, #dist.layout<#world, [4]>>
    return %w : tensor<4xf32, #dist.layout<#world, [4]>>
  }
}

// -----

// The evaluation gets the member "a" too, although it does not read it.
// CHECK-LABEL: module @adopts
// CHECK-SAME:  exec.reserved_bytes
// CHECK:       nn.parameter "a" {{.*}}nn.bucket = 3 {{.*}}nn.trained = true
// CHECK-NEXT:  %[[W:.*]] = nn.parameter "w" {{.*}}nn.bucket = 3 {{.*}}nn.trained = true
// CHECK-NEXT:  return %[[W]]
#world = #dist.mesh<@world ["dp" = 2] ranks [0, 1]>
module @adopts attributes {dist.options = #dist.options<evaluate = true>, exec.reserved_bytes = array<i64: 4096, 4096>,
    nn.weight_layout = "[{label = \22a\22, nn.bucket = 3 : i32, nn.reads_half_type = false, nn.reads_master_type = true, nn.trained = true, type = tensor<4xf32, #dist.layout<#dist.mesh<@world [\22dp\22 = 2] ranks [0, 1]>, [4]>>}, {label = \22w\22, nn.bucket = 3 : i32, nn.reads_half_type = false, nn.reads_master_type = true, nn.trained = true, type = tensor<4xf32, #dist.layout<#dist.mesh<@world [\22dp\22 = 2] ranks [0, 1]>, [4]>>}]"} {
  dist.mesh @world ["dp" = 2] ranks [0, 1]
  func.func @model() -> tensor<4xf32, #dist.layout<#world, [4]>> {
    %w = nn.parameter "w" ones {nn.bucket = 0 : i32} : tensor<4xf32, #dist.layout<#world, [4]>>
    return %w : tensor<4xf32, #dist.layout<#world, [4]>>
  }
}

// -----

// The training program lacks "w", so the evaluation keeps its own weights.
// CHECK-LABEL: module @declines attributes {dist.options = #dist.options<evaluate = true>} {
// CHECK:       nn.parameter "w" ones {nn.bucket = 0 : i32}
#world = #dist.mesh<@world ["dp" = 2] ranks [0, 1]>
module @declines attributes {dist.options = #dist.options<evaluate = true>, exec.reserved_bytes = array<i64: 4096, 4096>,
    nn.weight_layout = "[]"} {
  dist.mesh @world ["dp" = 2] ranks [0, 1]
  func.func @model() -> tensor<4xf32, #dist.layout<#world, [4]>> {
    %w = nn.parameter "w" ones {nn.bucket = 0 : i32} : tensor<4xf32, #dist.layout<#world, [4]>>
    return %w : tensor<4xf32, #dist.layout<#world, [4]>>
  }
}
