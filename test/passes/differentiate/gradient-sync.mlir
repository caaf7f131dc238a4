// RUN: meshwright-opt %s --gradient-sync --split-input-file --mlir-print-local-scope \
// RUN:   | sed -f %S/../Inputs/abbreviate-layouts.sed | FileCheck %s \
// RUN:     --implicit-check-not=comm. --implicit-check-not=dist.convert --implicit-check-not=nn.scale

// --gradient-sync converts each update's gradient to the layout of its parameter. It reads only the updates, so a
// constant takes the role of the gradient here. Every inserted op is checked.

// The gradient is reduced only along "dp", where it is partial; "tp" shards it and "unused" replicates it.
// CHECK-LABEL: func.func @partial_axis
// CHECK:         %[[GRADIENT:.*]] = nn.constant
// CHECK-NEXT:    %[[REDUCED:.*]] = comm.all_reduce %[[GRADIENT]] over ["dp"] {{.*}} -> tensor<4x6xf32, @m [4 ["tp"], 6]>
// CHECK-NEXT:    nn.sgd %{{.*}}, %[[REDUCED]]
#m = #dist.mesh<@m ["unused" = 2, "dp" = 2, "tp" = 2]>
!weight = tensor<4x6xf32, #dist.layout<#m, [4 ["tp"], 6]>>
!gradient = tensor<4x6xf32, #dist.layout<#m, [4 ["tp"], 6], sum "dp">>
func.func @partial_axis() -> !weight {
  %w = nn.parameter "w" ones : !weight
  %y = nn.tanh %w : !weight
  %gradient = nn.constant 0.0 : !gradient
  nn.sgd %w, %gradient {lr = 0.1, weight_decay = 0.0, momentum = 0.0, dampening = 0.0, nesterov = false} : !weight, !gradient
  return %y : !weight
}

// -----

// Without the partial axis, nothing is inserted.
// CHECK-LABEL: func.func @no_partial_axis
#m = #dist.mesh<@m ["unused" = 2, "dp" = 2, "tp" = 2]>
!weight = tensor<4x6xf32, #dist.layout<#m, [4 ["tp"], 6]>>
!gradient = tensor<4x6xf32, #dist.layout<#m, [4 ["tp"], 6]>>
func.func @no_partial_axis() -> !weight {
  %w = nn.parameter "w" ones : !weight
  %y = nn.tanh %w : !weight
  %gradient = nn.constant 0.0 : !gradient
  nn.sgd %w, %gradient {lr = 0.1, weight_decay = 0.0, momentum = 0.0, dampening = 0.0, nesterov = false} : !weight, !gradient
  return %y : !weight
}

// -----

// Each partial mesh axis gets an all-reduce. The sum over micro-batches is left to gradient accumulation.
// CHECK-LABEL: func.func @two_partial_axes
// CHECK:         comm.all_reduce {{.*}} over ["dp"]
// CHECK-NEXT:    comm.all_reduce {{.*}} over ["sp"] {{.*}} -> tensor<4x6xf32, @m [4, 6], sum "micro_batch">
#m = #dist.mesh<@m ["dp" = 2, "sp" = 2] micro_batches 2>
!weight = tensor<4x6xf32, #dist.layout<#m, [4, 6]>>
!gradient = tensor<4x6xf32, #dist.layout<#m, [4, 6], sum "micro_batch", sum "dp", sum "sp">>
func.func @two_partial_axes() -> !weight {
  %w = nn.parameter "w" ones : !weight
  %y = nn.tanh %w : !weight
  %gradient = nn.constant 0.0 : !gradient
  nn.sgd %w, %gradient {lr = 0.1, weight_decay = 0.0, momentum = 0.0, dampening = 0.0, nesterov = false} : !weight, !gradient
  return %y : !weight
}

// -----

// `gradient_sync.average` divides by the size of each reduced axis, and records the product on the update.
// CHECK-LABEL: func.func @average
// CHECK:         comm.all_reduce {{.*}} over ["dp"]
// CHECK-NEXT:    nn.scale {{.*}} {by = 5.000000e-01 : f64}
// CHECK-NEXT:    comm.all_reduce {{.*}} over ["sp"]
// CHECK-NEXT:    nn.scale {{.*}} {by = 2.500000e-01 : f64}
// CHECK-NEXT:    nn.sgd {{.*}} nn.gradient_scale = 1.250000e-01
#m = #dist.mesh<@m ["dp" = 2, "sp" = 4]>
!weight = tensor<4x6xf32, #dist.layout<#m, [4, 6]>>
!gradient = tensor<4x6xf32, #dist.layout<#m, [4, 6], sum "dp", sum "sp">>
module attributes {dist.strategy = #dist.strategy<gradient_sync = <average = true>>} {
  func.func @average() -> !weight {
    %w = nn.parameter "w" ones : !weight
    %y = nn.tanh %w : !weight
    %gradient = nn.constant 0.0 : !gradient
    nn.sgd %w, %gradient {lr = 0.1, weight_decay = 0.0, momentum = 0.0, dampening = 0.0, nesterov = false} : !weight, !gradient
    return %y : !weight
  }
}

// -----

// `zero.dim` stores the parameter sharded along that dimension. Its users read a gathered copy, and its gradient is
// converted to the stored layout, which --reshard turns into a reduce-scatter.
// CHECK-LABEL: func.func @zero_dim
// CHECK-NEXT:    %[[W:.*]] = nn.parameter "w" ones : tensor<4x6xf32, @m [4, 6 ["dp"]]>
// CHECK-NEXT:    %[[GATHERED:.*]] = dist.convert %[[W]] {{.*}} -> tensor<4x6xf32, @m [4, 6]>
// CHECK-NEXT:    nn.tanh %[[GATHERED]]
// CHECK:         %[[SCATTERED:.*]] = dist.convert {{.*}} sum "dp"> -> tensor<4x6xf32, @m [4, 6 ["dp"]]>
// CHECK-NEXT:    nn.sgd %[[W]], %[[SCATTERED]]
#m = #dist.mesh<@m ["dp" = 2]>
!weight = tensor<4x6xf32, #dist.layout<#m, [4, 6]>>
!gradient = tensor<4x6xf32, #dist.layout<#m, [4, 6], sum "dp">>
module attributes {dist.strategy = #dist.strategy<zero = <stage = 3, dim = 1>>} {
  func.func @zero_dim() -> !weight {
    %w = nn.parameter "w" ones : !weight
    %y = nn.tanh %w : !weight
    %gradient = nn.constant 0.0 : !gradient
    nn.sgd %w, %gradient {lr = 0.1, weight_decay = 0.0, momentum = 0.0, dampening = 0.0, nesterov = false} : !weight, !gradient
    return %y : !weight
  }
}

// -----

// `zero.dim` does not apply to a parameter that is already sharded along the ZeRO axis.
// CHECK-LABEL: func.func @zero_dim_on_sharded_parameter
// CHECK-NEXT:    nn.parameter "w" ones : tensor<4x6xf32, @m [4 ["dp"], 6]>
#m = #dist.mesh<@m ["dp" = 2]>
!weight = tensor<4x6xf32, #dist.layout<#m, [4 ["dp"], 6]>>
!gradient = tensor<4x6xf32, #dist.layout<#m, [4 ["dp"], 6]>>
module attributes {dist.strategy = #dist.strategy<zero = <stage = 3, dim = 1>>} {
  func.func @zero_dim_on_sharded_parameter() -> !weight {
    %w = nn.parameter "w" ones : !weight
    %y = nn.tanh %w : !weight
    %gradient = nn.constant 0.0 : !gradient
    nn.sgd %w, %gradient {lr = 0.1, weight_decay = 0.0, momentum = 0.0, dampening = 0.0, nesterov = false} : !weight, !gradient
    return %y : !weight
  }
}

// -----

// Each all-reduce directly follows the op that computes its gradient, so it can overlap the rest of the backward pass.
// CHECK-LABEL: func.func @position
// CHECK:         %[[DW:.*]] = nn.constant 2.0
// CHECK-NEXT:    comm.all_reduce %[[DW]]
// CHECK-NEXT:    %[[DV:.*]] = nn.constant 1.0
// CHECK-NEXT:    comm.all_reduce %[[DV]]
// CHECK-NEXT:    nn.sgd
// CHECK-NEXT:    nn.sgd
#m = #dist.mesh<@m ["dp" = 2]>
!weight = tensor<f32, #dist.layout<#m, []>>
!gradient = tensor<f32, #dist.layout<#m, [], sum "dp">>
func.func @position() -> !weight {
  %v = nn.parameter "v" ones : !weight
  %w = nn.parameter "w" ones : !weight
  %dw = nn.constant 2.0 : !gradient
  %dv = nn.constant 1.0 : !gradient
  nn.sgd %v, %dv {lr = 0.1, weight_decay = 0.0, momentum = 0.0, dampening = 0.0, nesterov = false} : !weight, !gradient
  nn.sgd %w, %dw {lr = 0.1, weight_decay = 0.0, momentum = 0.0, dampening = 0.0, nesterov = false} : !weight, !gradient
  return %w : !weight
}
