// RUN: meshwright-opt %s --differentiate --split-input-file --mlir-print-local-scope \
// RUN:   | sed -f %S/../Inputs/abbreviate-layouts.sed | FileCheck %s \
// RUN:     --implicit-check-not="_grad " --implicit-check-not=dist.convert --implicit-check-not=nn.sgd

// --differentiate appends the backward pass and the optimizer. `nn.f_grad %g of %y wrt [i]` is the gradient of operand
// i of the op that defines %y, given the gradient %g of %y. Every gradient op, conversion and update is checked.

// Data parallelism. The gradient of a partial value is replicated, that of a sharded value is sharded, and that of a
// weight that is replicated along "dp" is a partial sum. The input needs no gradient.
// CHECK-LABEL: func.func @data_parallel
// CHECK:         %[[W:.*]] = nn.parameter "w"
// CHECK-NEXT:    %[[H:.*]] = nn.linear
// CHECK-NEXT:    %[[Y:.*]] = nn.tanh
// CHECK-NEXT:    %[[LOSS:.*]] = nn.sum
// CHECK-NEXT:    %[[SEED:.*]] = nn.constant 1.0 {nn.seed} : tensor<f32, @m []>
// CHECK-NEXT:    %[[DY:.*]] = nn.sum_grad %[[SEED]] of %[[LOSS]] wrt [0] {{.*}} -> tensor<8x4xf32, @m [8 ["dp"], 4]>
// CHECK-NEXT:    %[[DH:.*]] = nn.tanh_grad %[[DY]] of %[[Y]] wrt [0] {{.*}} -> tensor<8x4xf32, @m [8 ["dp"], 4]>
// CHECK-NEXT:    %[[DW:.*]] = nn.linear_grad %[[DH]] of %[[H]] wrt [1] {{.*}} -> tensor<4x4xf32, @m [4, 4], sum "dp">
// CHECK-NEXT:    nn.sgd %[[W]], %[[DW]]
// CHECK-NEXT:    return %[[LOSS]]
#m = #dist.mesh<@m ["dp" = 2]>
!rows = tensor<8x4xf32, #dist.layout<#m, [8 ["dp"], 4]>>
!weight = tensor<4x4xf32, #dist.layout<#m, [4, 4]>>
!loss = tensor<f32, #dist.layout<#m, [], sum "dp">>
func.func @data_parallel() -> !loss {
  %x = nn.input "x" : !rows
  %w = nn.parameter "w" ones : !weight
  %h = nn.linear %x, %w : (!rows, !weight) -> !rows
  %y = nn.tanh %h : !rows
  %loss = nn.sum %y : (!rows) -> !loss
  return %loss : !loss
}

// -----

// Tensor parallelism. The gradient of the replicated activation is a partial sum. It is reduced at once, because only
// the reduction of a weight's gradient is left to --gradient-sync.
// CHECK-LABEL: func.func @tensor_parallel
// CHECK:         nn.sum_grad
// CHECK-NEXT:    %[[D:.*]]:2 = nn.linear_grad {{.*}} wrt [0, 1]
// CHECK-SAME:      -> (tensor<4x4xf32, @m [4, 4], sum "tp">, tensor<4x4xf32, @m [4 ["tp"], 4]>)
// CHECK-NEXT:    %[[DH:.*]] = dist.convert %[[D]]#0 {{.*}} -> tensor<4x4xf32, @m [4, 4]>
// CHECK-NEXT:    nn.linear_grad %[[DH]] {{.*}} wrt [1] {{.*}} -> tensor<4x4xf32, @m [4, 4]>
// CHECK-COUNT-2: nn.sgd
#m = #dist.mesh<@m ["tp" = 2]>
!replicated = tensor<4x4xf32, #dist.layout<#m, [4, 4]>>
!rows = tensor<4x4xf32, #dist.layout<#m, [4 ["tp"], 4]>>
!columns = tensor<4x4xf32, #dist.layout<#m, [4, 4 ["tp"]]>>
!loss = tensor<f32, #dist.layout<#m, [], sum "tp">>
func.func @tensor_parallel() -> !loss {
  %x = nn.input "x" : !replicated
  %v = nn.parameter "v" ones : !replicated
  %h = nn.linear %x, %v : !replicated
  %w = nn.parameter "w" ones : !rows
  %y = nn.linear %h, %w : (!replicated, !rows) -> !columns
  %loss = nn.sum %y : (!columns) -> !loss
  return %loss : !loss
}

// -----

// A weight with two uses. Its gradient terms skip the `dist.convert`, are added while they are still partial, and are
// converted to the weight's layout once.
// CHECK-LABEL: func.func @shared_weight
// CHECK:         dist.convert
// CHECK:         nn.sum_grad
// CHECK-NEXT:    %[[SECOND:.*]]:2 = nn.linear_grad {{.*}} wrt [0, 1]
// CHECK-NEXT:    %[[FIRST:.*]] = nn.linear_grad {{.*}} wrt [1]
// CHECK-NEXT:    %[[SUM:.*]] = nn.add %[[SECOND]]#1, %[[FIRST]] : tensor<4x4xf32, @m [4, 4], sum "dp">
// CHECK-NEXT:    %[[DW:.*]] = dist.convert %[[SUM]] {{.*}} -> tensor<4x4xf32, @m [4 ["dp"], 4]>
// CHECK-NEXT:    nn.sgd %{{.*}}, %[[DW]]
#m = #dist.mesh<@m ["dp" = 2]>
!replicated = tensor<4x4xf32, #dist.layout<#m, [4, 4]>>
!rows = tensor<4x4xf32, #dist.layout<#m, [4 ["dp"], 4]>>
!loss = tensor<f32, #dist.layout<#m, [], sum "dp">>
func.func @shared_weight() -> !loss {
  %x = nn.input "x" : !rows
  %stored = nn.parameter "w" ones : !rows
  %w = dist.convert %stored : !rows -> !replicated
  %h = nn.linear %x, %w : (!rows, !replicated) -> !rows
  %y = nn.linear %h, %w : (!rows, !replicated) -> !rows
  %loss = nn.sum %y : (!rows) -> !loss
  return %loss : !loss
}

// -----

// A partial gradient passes unreduced through a function of the weight alone, along "dp" and across micro-batches.
// CHECK-LABEL: func.func @function_of_weight
// CHECK:         nn.sum_grad
// CHECK-NEXT:    nn.multiply_grad {{.*}} -> tensor<f32, @m [], sum "micro_batch", sum "dp">
// CHECK-NEXT:    nn.exp_grad {{.*}} -> tensor<f32, @m [], sum "micro_batch", sum "dp">
// CHECK-NEXT:    nn.sgd
#m = #dist.mesh<@m ["dp" = 2] micro_batches 2>
!batch = tensor<8xf32, #dist.layout<#m, [8 ["micro_batch", "dp"]]>>
!scalar = tensor<f32, #dist.layout<#m, []>>
!loss = tensor<f32, #dist.layout<#m, [], sum "micro_batch", sum "dp">>
func.func @function_of_weight() -> !loss {
  %x = nn.input "x" : !batch
  %w = nn.parameter "w" ones : !scalar
  %scale = nn.exp %w : !scalar
  %y = nn.multiply %x, %scale : (!batch, !scalar) -> !batch
  %loss = nn.sum %y : (!batch) -> !loss
  return %loss : !loss
}

// -----

// Of four parameters, only the one that is trainable and reaches the loss through differentiable ops is updated.
// CHECK-LABEL: func.func @parameters_without_gradient
// CHECK:         %[[TRAINED:.*]] = nn.parameter "trained"
// CHECK:         nn.multiply_grad {{.*}} wrt [0] :
// CHECK-NEXT:    nn.multiply_grad {{.*}} wrt [0] :
// CHECK-NEXT:    nn.sgd %[[TRAINED]],
!scalar = tensor<f32, #dist.layout<#dist.mesh<@m ["x" = 1]>, []>>
func.func @parameters_without_gradient() -> !scalar {
  %trained = nn.parameter "trained" ones : !scalar
  %frozen = nn.parameter "frozen" ones frozen : !scalar
  %detached = nn.parameter "detached" ones : !scalar
  %unused = nn.parameter "unused" ones : !scalar
  %constant = nn.detach %detached : !scalar
  %y = nn.multiply %trained, %frozen : !scalar
  %loss = nn.multiply %y, %constant : !scalar
  return %loss : !scalar
}

// -----

// An unused result has a zero gradient.
// CHECK-LABEL: func.func @unused_result
// CHECK:         %[[USED:.*]] = nn.sum_grad
// CHECK-NEXT:    %[[ZERO:.*]] = nn.constant 0.0 : tensor<2xf32, @m [2]>
// CHECK-NEXT:    nn.split_grad %[[USED]], %[[ZERO]] of
// CHECK-NEXT:    nn.sgd
#m = #dist.mesh<@m ["x" = 1]>
!weight = tensor<4xf32, #dist.layout<#m, [4]>>
!half = tensor<2xf32, #dist.layout<#m, [2]>>
!scalar = tensor<f32, #dist.layout<#m, []>>
func.func @unused_result() -> !scalar {
  %w = nn.parameter "w" ones : !weight
  %halves:2 = nn.split %w {dim = 0, sizes = [2, 2]} : (!weight) -> (!half, !half)
  %loss = nn.sum %halves#0 : (!half) -> !scalar
  return %loss : !scalar
}

// -----

// The strategy selects the update op, and a parameter group overrides it and its hyperparameters.
// CHECK-LABEL: func.func @optimizer_groups
// CHECK:         nn.multiply_grad
// CHECK-NEXT:    nn.adamw {{.*}} lr = 5.000000e-01
// CHECK-NEXT:    nn.rmsprop {{.*}} lr = 2.500000e-01
!scalar = tensor<f32, #dist.layout<#dist.mesh<@m ["x" = 1]>, []>>
module attributes {dist.strategy = #dist.strategy<optimizer = <type = adamw, lr = 0.5, groups = [<match = "b", type = rmsprop, lr = 0.25>]>>} {
  func.func @optimizer_groups() -> !scalar {
    %w = nn.parameter "w" ones : !scalar
    %b = nn.parameter "b" ones : !scalar
    %loss = nn.multiply %w, %b : !scalar
    return %loss : !scalar
  }
}

// -----

// The same model gets no backward pass when it is compiled for evaluation.
// CHECK-LABEL: func.func @evaluation
// CHECK:         nn.multiply
// CHECK-NEXT:    return
!scalar = tensor<f32, #dist.layout<#dist.mesh<@m ["x" = 1]>, []>>
module attributes {dist.options = #dist.options<evaluate = true>} {
  func.func @evaluation() -> !scalar {
    %w = nn.parameter "w" ones : !scalar
    %b = nn.parameter "b" ones : !scalar
    %loss = nn.multiply %w, %b : !scalar
    return %loss : !scalar
  }
}
