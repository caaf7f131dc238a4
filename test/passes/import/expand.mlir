// RUN: meshwright-opt %s --split-input-file --verify-diagnostics --expand | FileCheck %s --implicit-check-not=nn.cross_entropy

// Only reductions cross the class dimension, so it can stay sharded. The mean divides by the count of valid labels.
// CHECK-LABEL: func @mean_cross_entropy
// CHECK-NEXT:    %[[LABELS:.*]] = nn.input "labels"
// CHECK-NEXT:    %[[LOGITS:.*]] = nn.parameter "logits"
// CHECK-NEXT:    %[[IGNORED:.*]] = nn.constant -100.0 : tensor<i64>
// CHECK-NEXT:    %[[VALID:.*]] = nn.compare %[[LABELS]], %[[IGNORED]] {is = "ne"}
// CHECK-NEXT:    %[[ONES:.*]] = nn.cast %[[VALID]]
// CHECK-NEXT:    %[[COUNT:.*]] = nn.sum %[[ONES]]
// CHECK:         %[[DETACHED:.*]] = nn.detach %[[LOGITS]]
// CHECK-NEXT:    %[[MAX:.*]] = nn.max %[[DETACHED]] {{.*}} -> tensor<8x1xf32>
// CHECK-NEXT:    %[[SHIFTED:.*]] = nn.subtract %[[LOGITS]], %[[MAX]]
// CHECK-NEXT:    %[[EXP:.*]] = nn.exp %[[SHIFTED]]
// CHECK-NEXT:    %[[EXP_SUM:.*]] = nn.sum %[[EXP]] {{.*}} -> tensor<8xf32>
// CHECK-NOT:     nn.mean
// CHECK:         nn.log %[[EXP_SUM]]
// CHECK:         %[[LOSSES:.*]] = nn.select %[[VALID]]
// CHECK-NEXT:    %[[SUM:.*]] = nn.sum %[[LOSSES]]
// CHECK-NEXT:    %[[MEAN:.*]] = nn.divide %[[SUM]], %[[COUNT]]
// CHECK-NEXT:    return %[[MEAN]]
func.func @mean_cross_entropy() -> tensor<f32> {
  %labels = nn.input "labels" : tensor<8xi64>
  %logits = nn.parameter "logits" ones : tensor<8x5xf32>
  %loss = nn.cross_entropy %logits, %labels : (tensor<8x5xf32>, tensor<8xi64>) -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// Half-precision logits are upcast, and label smoothing adds the mean logit. Without a reduction, the count is dead.
// CHECK-LABEL: func @smoothed_cross_entropy
// CHECK-NOT:     nn.sum
// CHECK:         nn.cast {{.*}} (tensor<8x5xbf16>) -> tensor<8x5xf32>
// CHECK-DAG:     nn.scale {{.*}} {by = 7.500000e-01 : f64}
// CHECK-DAG:     %[[MEAN:.*]] = nn.mean
// CHECK-DAG:     nn.scale %[[MEAN]] {by = 2.500000e-01 : f64}
// CHECK:         nn.log
// CHECK:         %[[LOSSES:.*]] = nn.select
// CHECK-NEXT:    %[[RESULT:.*]] = nn.cast %[[LOSSES]] {{.*}} -> tensor<8xbf16>
// CHECK-NEXT:    return %[[RESULT]]
func.func @smoothed_cross_entropy() -> tensor<8xbf16> {
  %labels = nn.input "labels" : tensor<8xi64>
  %logits = nn.input "logits" : tensor<8x5xbf16>
  %losses = nn.cross_entropy %logits, %labels {label_smoothing = 0.25, reduction = "none"}
      : (tensor<8x5xbf16>, tensor<8xi64>) -> tensor<8xbf16>
  return %losses : tensor<8xbf16>
}

// -----

// A max that needs a gradient takes that of the mean of the tied elements. The new ops inherit its pipeline stage, and
// its result still needs a gradient, so the min is expanded too.
// CHECK-LABEL: func @extremum_with_gradient
// CHECK-NEXT:    %[[W:.*]] = nn.parameter
// CHECK-NEXT:    %[[DETACHED:.*]] = nn.detach %[[W]] {dist.mesh = @stage}
// CHECK-NEXT:    %[[MAX:.*]] = nn.max %[[DETACHED]] {{.*}}dist.mesh = @stage
// CHECK-NEXT:    nn.compare %[[W]], %[[MAX]] {dist.mesh = @stage, is = "eq"}
// CHECK:         %[[MEAN:.*]] = nn.divide {{.*}}dist.mesh = @stage
// CHECK-NEXT:    %[[SURROGATE:.*]] = nn.detach %[[MAX]], %[[MEAN]]
// CHECK-NEXT:    %[[ROWS:.*]] = nn.reshape %[[SURROGATE]] {dist.mesh = @stage}
// CHECK-NEXT:    nn.detach %[[ROWS]] :
// CHECK-NEXT:    nn.min
// CHECK-NEXT:    nn.compare
func.func @extremum_with_gradient() -> tensor<f32> {
  %w = nn.parameter "w" ones : tensor<8x5xf32>
  %rows = nn.max %w {dims = [1], dist.mesh = @stage} : (tensor<8x5xf32>) -> tensor<8xf32>
  %min = nn.min %rows : (tensor<8xf32>) -> tensor<f32>
  return %min : tensor<f32>
}

// -----

// The same ops on a frozen parameter need no gradient, and are kept.
// CHECK-LABEL: func @extremum_without_gradient
// CHECK-NEXT:    nn.parameter
// CHECK-NEXT:    nn.max
// CHECK-NEXT:    nn.min
// CHECK-NEXT:    return
func.func @extremum_without_gradient() -> tensor<f32> {
  %w = nn.parameter "w" ones frozen : tensor<8x5xf32>
  %rows = nn.max %w {dims = [1]} : (tensor<8x5xf32>) -> tensor<8xf32>
  %min = nn.min %rows : (tensor<8xf32>) -> tensor<f32>
  return %min : tensor<f32>
}

// -----

// expected-error @+1 {{this pass needs the output of --annotate}}
module {
  func.func @has_arguments(%x: tensor<f32>) -> tensor<f32> {
    return %x : tensor<f32>
  }
}
