// RUN: meshwright-opt %s --annotate --split-input-file --verify-diagnostics -o /dev/null

// Each invalid model below breaks one property of this valid one.
func.func @layer(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}
func.func @model(%x: tensor<f32> {nn.name = "x"}, %y: tensor<f32> {nn.name = "y"}) -> tensor<f32>
    attributes {nn.aliases = {v = "w"}, nn.training_only} {
  %a = nn.parameter "w" ones : tensor<f32>
  %b = nn.parameter "w" ones : tensor<f32>
  %z = nn.repeat "h" 2 times @layer(%b) : (tensor<f32>) -> tensor<f32>
  return %z : tensor<f32>
}

// -----

// expected-error @+1 {{expected a function named @model}}
module {}

// -----

// expected-error @+1 {{the model's first result must be its loss}}
func.func @model(%x: tensor<2xf32> {nn.name = "x"}) -> tensor<2xf32> {
  return %x : tensor<2xf32>
}

// -----

// expected-error @+1 {{argument 0 has a missing or duplicate name}}
func.func @model(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

// expected-error @+1 {{argument 1 has a missing or duplicate name}}
func.func @model(%x: tensor<f32> {nn.name = "x"}, %y: tensor<f32> {nn.name = "x"}) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

// expected-error @+1 {{@model is recursive}}
func.func @model() -> tensor<f32> {
  %y = nn.call "again" @model() : () -> tensor<f32>
  return %y : tensor<f32>
}

// -----

func.func @model() -> tensor<f32> {
  %a = nn.parameter "w" ones : tensor<2xf32>
  // expected-error @+1 {{the parameter "w" is declared differently}}
  %b = nn.parameter "w" ones : tensor<f32>
  return %b : tensor<f32>
}

// -----

// expected-error @+1 {{expected a dictionary from alias names, which must not be parameter names}}
func.func @model() -> tensor<f32> attributes {nn.aliases = {w = "w"}} {
  %w = nn.parameter "w" ones : tensor<f32>
  return %w : tensor<f32>
}

// -----

func.func @model() -> tensor<f32> {
  // expected-error @+1 {{'nn.input' is not allowed in a model}}
  %x = nn.input "x" : tensor<f32>
  return %x : tensor<f32>
}

// -----

func.func @layer(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}
func.func @model(%x: tensor<f32> {nn.name = "x"}) -> tensor<f32> {
  // expected-error @+1 {{the model exceeds the limit of 2097152 ops}}
  %y = nn.repeat "h" 1000000000000 times @layer(%x) : (tensor<f32>) -> tensor<f32>
  return %y : tensor<f32>
}

// -----

// expected-error @+1 {{this model was exported in training mode}}
module attributes {dist.options = #dist.options<evaluate = true>} {
  func.func @model(%x: tensor<f32> {nn.name = "x"}) -> tensor<f32> attributes {nn.training_only} {
    return %x : tensor<f32>
  }
}
