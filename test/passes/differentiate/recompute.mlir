// RUN: meshwright-opt %s --recompute --split-input-file | FileCheck %s --implicit-check-not=nn.recomputed

// --recompute clones the forward ops of the matched scopes into the backward pass. The scope of an op is the name of
// its location. Every clone is checked.

// Only "h.0" matches, and it includes its nested scopes. Its ops are cloned directly before the first gradient op that
// needs them, in dependency order. The parameter is not an activation, so it is not cloned.
// CHECK-LABEL: func.func @one_scope
// CHECK:         %[[X:.*]] = nn.input
// CHECK-NEXT:    %[[W:.*]] = nn.parameter
// CHECK:         %[[LOSS:.*]] = nn.exp
// CHECK:         nn.exp_grad %{{.*}} of %[[LOSS]]
// CHECK-NEXT:    %[[H:.*]] = nn.multiply %[[X]], %[[W]] {nn.recomputed}
// CHECK-NEXT:    %[[Y:.*]] = nn.tanh %[[H]] {nn.recomputed}
// CHECK-NEXT:    nn.tanh_grad %{{.*}} of %[[Y]]
// CHECK-NEXT:    nn.multiply_grad %{{.*}} of %[[H]]
!t = tensor<f32, #dist.layout<#dist.mesh<@m ["x" = 1]>, []>>
module attributes {dist.strategy = #dist.strategy<recompute = ["h.0"]>} {
  func.func @one_scope() -> !t {
    %x = nn.input "x" : !t
    %w = nn.parameter "w" ones : !t loc("h.0.linear")
    %h = nn.multiply %x, %w : !t loc("h.0.linear")
    %y = nn.tanh %h : !t loc("h.0.activation")
    %loss = nn.exp %y : !t loc("h.01")
    %seed = nn.constant 1.0 {nn.seed} : !t
    %dy = nn.exp_grad %seed of %loss wrt [0] : (!t, !t) -> !t
    %dh = nn.tanh_grad %dy of %y wrt [0] : (!t, !t) -> !t
    %dw = nn.multiply_grad %dh of %h wrt [1] : (!t, !t) -> !t
    return %loss : !t
  }
}

// -----

// Each matched scope is a separate checkpoint: it is recomputed from its saved operands, when its own gradient needs it.
// CHECK-LABEL: func.func @separate_scopes
// CHECK:         %[[SAVED:.*]] = nn.multiply
// CHECK:         nn.exp_grad
// CHECK-NEXT:    %[[Y:.*]] = nn.tanh %[[SAVED]] {nn.recomputed}
// CHECK-NEXT:    nn.tanh_grad %{{.*}} of %[[Y]]
// CHECK-NEXT:    %[[H:.*]] = nn.multiply {{.*}} {nn.recomputed}
// CHECK-NEXT:    nn.multiply_grad %{{.*}} of %[[H]]
!t = tensor<f32, #dist.layout<#dist.mesh<@m ["x" = 1]>, []>>
module attributes {dist.strategy = #dist.strategy<recompute = ["h.0.*"]>} {
  func.func @separate_scopes() -> !t {
    %x = nn.input "x" : !t
    %w = nn.parameter "w" ones : !t loc("h.0.linear")
    %h = nn.multiply %x, %w : !t loc("h.0.linear")
    %y = nn.tanh %h : !t loc("h.0.activation")
    %loss = nn.exp %y : !t loc("h.01")
    %seed = nn.constant 1.0 {nn.seed} : !t
    %dy = nn.exp_grad %seed of %loss wrt [0] : (!t, !t) -> !t
    %dh = nn.tanh_grad %dy of %y wrt [0] : (!t, !t) -> !t
    %dw = nn.multiply_grad %dh of %h wrt [1] : (!t, !t) -> !t
    return %loss : !t
  }
}

// -----

// If an op has several matching scopes, the outermost is the checkpoint.
// CHECK-LABEL: func.func @outermost_scope
// CHECK:         nn.exp_grad
// CHECK-NEXT:    %[[H:.*]] = nn.multiply {{.*}} {nn.recomputed}
// CHECK-NEXT:    nn.tanh %[[H]] {nn.recomputed}
!t = tensor<f32, #dist.layout<#dist.mesh<@m ["x" = 1]>, []>>
module attributes {dist.strategy = #dist.strategy<recompute = ["h.0.activation", "h.0"]>} {
  func.func @outermost_scope() -> !t {
    %x = nn.input "x" : !t
    %w = nn.parameter "w" ones : !t loc("h.0.linear")
    %h = nn.multiply %x, %w : !t loc("h.0.linear")
    %y = nn.tanh %h : !t loc("h.0.activation")
    %loss = nn.exp %y : !t loc("h.01")
    %seed = nn.constant 1.0 {nn.seed} : !t
    %dy = nn.exp_grad %seed of %loss wrt [0] : (!t, !t) -> !t
    %dh = nn.tanh_grad %dy of %y wrt [0] : (!t, !t) -> !t
    %dw = nn.multiply_grad %dh of %h wrt [1] : (!t, !t) -> !t
    return %loss : !t
  }
}

// -----

// Without patterns, the same function is unchanged.
// CHECK-LABEL: func.func @no_patterns
!t = tensor<f32, #dist.layout<#dist.mesh<@m ["x" = 1]>, []>>
module {
  func.func @no_patterns() -> !t {
    %x = nn.input "x" : !t
    %w = nn.parameter "w" ones : !t loc("h.0.linear")
    %h = nn.multiply %x, %w : !t loc("h.0.linear")
    %y = nn.tanh %h : !t loc("h.0.activation")
    %loss = nn.exp %y : !t loc("h.01")
    %seed = nn.constant 1.0 {nn.seed} : !t
    %dy = nn.exp_grad %seed of %loss wrt [0] : (!t, !t) -> !t
    %dh = nn.tanh_grad %dy of %y wrt [0] : (!t, !t) -> !t
    %dw = nn.multiply_grad %dh of %h wrt [1] : (!t, !t) -> !t
    return %loss : !t
  }
}

// -----

// A conversion within a mesh is recomputed, but a value from another mesh is saved instead of transferred again.
// CHECK-LABEL: func.func @conversions
// CHECK:         %[[RECEIVED:.*]] = dist.convert
// CHECK:         nn.sum_grad
// CHECK-NEXT:    %[[GATHERED:.*]] = dist.convert %[[RECEIVED]] {nn.recomputed}
// CHECK-NEXT:    nn.tanh %[[GATHERED]] {nn.recomputed}
// CHECK-NEXT:    nn.tanh_grad
#a = #dist.mesh<@a ["x" = 2] ranks [0, 1]>
#b = #dist.mesh<@b ["x" = 2] ranks [2, 3]>
!sharded_a = tensor<4xf32, #dist.layout<#a, [4 ["x"]]>>
!sharded_b = tensor<4xf32, #dist.layout<#b, [4 ["x"]]>>
!replicated_b = tensor<4xf32, #dist.layout<#b, [4]>>
!scalar = tensor<f32, #dist.layout<#b, []>>
module attributes {dist.strategy = #dist.strategy<recompute = ["block"]>} {
  func.func @conversions() -> !scalar {
    %x = nn.input "x" : !sharded_a
    %w = nn.parameter "w" ones : !sharded_a
    %h = nn.multiply %x, %w : !sharded_a
    %received = dist.convert %h : !sharded_a -> !sharded_b loc("block")
    %gathered = dist.convert %received : !sharded_b -> !replicated_b loc("block")
    %y = nn.tanh %gathered : !replicated_b loc("block")
    %loss = nn.sum %y : (!replicated_b) -> !scalar
    %seed = nn.constant 1.0 {nn.seed} : !scalar
    %dy = nn.sum_grad %seed of %loss wrt [0] : (!scalar, !scalar) -> !replicated_b
    %dh = nn.tanh_grad %dy of %y wrt [0] : (!replicated_b, !replicated_b) -> !replicated_b
    return %loss : !scalar
  }
}
