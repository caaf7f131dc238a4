// DEFINE: %{run} = meshwright-opt --split-input-file --verify-diagnostics --mix-precision
// RUN: %{run} %s | FileCheck %s -DHALF=bf16
// RUN: sed 's/precision = bf16/precision = f16/' %s | %{run} | FileCheck %s -DHALF=f16
// RUN: sed 's/precision = bf16/precision = tf32/' %s | %{run} | FileCheck %s --check-prefix=F32 --implicit-check-not=nn.cast
// RUN: sed 's/precision = bf16/precision = f32/' %s | %{run} | FileCheck %s --check-prefix=F32 --implicit-check-not=nn.cast

// A matmul runs in half precision. Data movement and annotations keep that type, and other ops get f32. Each value is
// cast only once.
// CHECK-LABEL: func @propagation
// CHECK-NEXT:    %[[X:.*]] = nn.input "x" : tensor<4x4xf32>
// CHECK-NEXT:    %[[W:.*]] = nn.parameter "w" ones : tensor<4x4xf32>
// CHECK-NEXT:    %[[X_HALF:.*]] = nn.cast %[[X]] {{.*}} -> tensor<4x4x[[HALF]]>
// CHECK-NEXT:    %[[W_HALF:.*]] = nn.cast %[[W]] {{.*}} -> tensor<4x4x[[HALF]]>
// CHECK-NEXT:    %[[Y:.*]] = nn.linear %[[X_HALF]], %[[W_HALF]] : tensor<4x4x[[HALF]]>
// CHECK-NEXT:    %[[T:.*]] = nn.transpose %[[Y]] {{.*}} : tensor<4x4x[[HALF]]>
// CHECK-NEXT:    %[[S:.*]] = dist.shard %[[T]] {{.*}} : tensor<4x4x[[HALF]]>
// CHECK-NEXT:    %[[Z:.*]] = nn.matmul %[[S]], %[[W_HALF]] : tensor<4x4x[[HALF]]>
// CHECK-NEXT:    %[[Z_F32:.*]] = nn.cast %[[Z]] {{.*}} -> tensor<4x4xf32>
// CHECK-NEXT:    %[[A:.*]] = nn.tanh %[[Z_F32]] : tensor<4x4xf32>
// CHECK-NEXT:    return %[[A]], %[[Z_F32]]
// F32-LABEL:   func @propagation
// F32:           nn.linear {{.*}} : tensor<4x4xf32>
!t = tensor<4x4xf32>
module attributes {dist.strategy = #dist.strategy<precision = bf16>} {
  dist.mesh @world ["dp" = 2]
  func.func @propagation() -> (!t, !t) {
    %x = nn.input "x" : !t
    %w = nn.parameter "w" ones : !t
    %y = nn.linear %x, %w : !t
    %t = nn.transpose %y {dims = [1, 0]} : !t
    %s = dist.shard %t on @world [shard(0)] : !t
    %z = nn.matmul %s, %w : !t
    %a = nn.tanh %z : !t
    return %a, %z : !t, !t
  }
}

// -----

// The cast of a weight is hoisted to its parameter. The cast of an input is not.
// CHECK-LABEL: func @hoisting
// CHECK-NEXT:    %[[X:.*]] = nn.input
// CHECK-NEXT:    %[[W:.*]] = nn.parameter
// CHECK-NEXT:    %[[XT:.*]] = nn.transpose %[[X]] {{.*}} : tensor<4x4xf32>
// CHECK-NEXT:    %[[XT_HALF:.*]] = nn.cast %[[XT]]
// CHECK-NEXT:    %[[W_HALF:.*]] = nn.cast %[[W]]
// CHECK-NEXT:    %[[WT:.*]] = nn.transpose %[[W_HALF]] {{.*}} : tensor<4x4x[[HALF]]>
// CHECK-NEXT:    nn.matmul %[[XT_HALF]], %[[WT]]
!t = tensor<4x4xf32>
module attributes {dist.strategy = #dist.strategy<precision = bf16>} {
  func.func @hoisting() -> !t {
    %x = nn.input "x" : !t
    %w = nn.parameter "w" ones : !t
    %xt = nn.transpose %x {dims = [1, 0]} : !t
    %wt = nn.transpose %w {dims = [1, 0]} : !t
    %y = nn.matmul %xt, %wt : !t
    return %y : !t
  }
}

// -----

// A concatenation is in half precision only if all of its operands are. A boolean attention mask keeps its type.
// CHECK-LABEL: func @mixed_operands
// CHECK:         %[[Y:.*]] = nn.attention {{.*}}tensor<4x4xi1>) -> tensor<1x1x4x4x[[HALF]]>
// CHECK-NEXT:    nn.concat %[[Y]], %[[Y]] {{.*}} -> tensor<2x1x4x4x[[HALF]]>
// CHECK-NEXT:    %[[Y_F32:.*]] = nn.cast %[[Y]]
// CHECK-NEXT:    nn.concat %[[Y_F32]], {{.*}} -> tensor<2x1x4x4xf32>
!t = tensor<1x1x4x4xf32>
!pair = tensor<2x1x4x4xf32>
module attributes {dist.strategy = #dist.strategy<precision = bf16>} {
  func.func @mixed_operands() -> (!pair, !pair) {
    %x = nn.input "x" : !t
    %mask = nn.input "mask" : tensor<4x4xi1>
    %y = nn.attention %x, %x, %x, %mask : (!t, !t, !t, tensor<4x4xi1>) -> !t
    %half = nn.concat %y, %y {dim = 0} : (!t, !t) -> !pair
    %mixed = nn.concat %y, %x {dim = 0} : (!t, !t) -> !pair
    return %half, %mixed : !pair, !pair
  }
}

// -----

// A matmul that the model declares in half precision keeps its type.
// CHECK-LABEL: func @declared_half
// CHECK-NEXT:    nn.input
// CHECK-NEXT:    nn.matmul {{.*}} : tensor<4x4xf16>
// CHECK-NEXT:    return
!t = tensor<4x4xf16>
module attributes {dist.strategy = #dist.strategy<precision = bf16>} {
  func.func @declared_half() -> !t {
    %x = nn.input "x" : !t
    %y = nn.matmul %x, %x : !t
    return %y : !t
  }
}

// -----

// expected-error @+1 {{this pass needs the output of --annotate}}
module {
  func.func @has_arguments(%x: tensor<f32>) -> tensor<f32> {
    return %x : tensor<f32>
  }
}

// -----

// A rounded table keeps the residual stream in half precision. The sum of two matmuls is still f32.
// CHECK-LABEL: func @rounded_embedding
// CHECK:         nn.parameter "table" {{.*}}tensor<4x4x[[HALF]]>
// CHECK:         nn.add {{.*}} : tensor<4x4x[[HALF]]>
// CHECK:         nn.add {{.*}} : tensor<4x4xf32>
!t = tensor<4x4xf32>
module attributes {dist.strategy = #dist.strategy<precision = bf16, memory = <round_frozen_weights = true>>} {
  func.func @rounded_embedding() -> !t {
    %ids = nn.input "ids" : tensor<4xi64>
    %table = nn.parameter "table" ones frozen : !t
    %x = nn.embedding %ids, %table : (tensor<4xi64>, !t) -> !t
    %y = nn.linear %x, %table : !t
    %residual = nn.add %x, %y : !t
    %z = nn.linear %residual, %table : !t
    %sum = nn.add %y, %z : !t
    return %sum : !t
  }
}
