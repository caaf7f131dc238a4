// RUN: meshwright-opt %s --canonicalize | FileCheck %s

!t = tensor<4x4xf32>
dist.mesh @world ["dp" = 2]

// CHECK-LABEL: func @identities
// CHECK-NEXT:    return %arg0
func.func @identities(%x: !t) -> !t {
  %0 = nn.reshape %x : !t
  %1 = nn.transpose %0 {dims = [0, -1]} : !t
  return %1 : !t
}

// CHECK-LABEL: func @non_identities
// CHECK-NEXT:    nn.transpose
// CHECK-NEXT:    nn.reshape
func.func @non_identities(%x: !t) -> tensor<16xf32> {
  %0 = nn.transpose %x {dims = [1, 0]} : !t
  %1 = nn.reshape %0 : (!t) -> tensor<16xf32>
  return %1 : tensor<16xf32>
}

// Folding would lose the name, or move the constraint to the input.
// CHECK-LABEL: func @named_or_sharded
// CHECK-NEXT:    nn.reshape
// CHECK-NEXT:    nn.transpose
// CHECK-NEXT:    dist.shard
func.func @named_or_sharded(%x: !t) -> !t {
  %0 = nn.reshape %x {nn.name = "y"} : !t
  %1 = nn.transpose %0 {dims = [0, 1]} : !t
  %2 = dist.shard %1 on @world [shard(0)] : !t
  return %2 : !t
}
