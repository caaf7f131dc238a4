// RUN: meshwright-opt %s --split-input-file --verify-diagnostics

func.func @f(%a: tensor<4x6xf32>, %b: tensor<5x3xf32>) {
  // expected-error @+1 {{but should have}}
  %y = nn.matmul %a, %b : (tensor<4x6xf32>, tensor<5x3xf32>) -> tensor<4x3xf32>
  return
}

// -----

func.func @f(%a: tensor<4x6xf32>, %b: tensor<6x3xf32>) {
  // expected-error @+1 {{result 0 has shape}}
  %y = nn.matmul %a, %b : (tensor<4x6xf32>, tensor<6x3xf32>) -> tensor<4x4xf32>
  return
}

// -----

func.func @f(%a: tensor<4x6xf32>, %b: tensor<3x6xf32>, %c: tensor<6xf32>) {
  // expected-error @+1 {{operand 2 has shape}}
  %y = nn.linear %a, %b, %c : (tensor<4x6xf32>, tensor<3x6xf32>, tensor<6xf32>) -> tensor<4x3xf32>
  return
}

// -----

func.func @f(%a: tensor<4x6xf32>, %b: tensor<4xf32>) {
  // expected-error @+1 {{but should have}}
  %y = nn.add %a, %b : (tensor<4x6xf32>, tensor<4xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @f(%a: tensor<4x6xf32>, %b: tensor<4x6xbf16>) {
  // expected-error @+1 {{same element type}}
  %y = nn.add %a, %b : (tensor<4x6xf32>, tensor<4x6xbf16>) -> tensor<4x6xf32>
  return
}

// -----

func.func @f(%a: tensor<4xi64>) {
  // expected-error @+1 {{must be tensor of f32, bf16 or f16}}
  %y = nn.tanh %a : (tensor<4xi64>) -> tensor<4xi64>
  return
}

// -----

func.func @f(%a: tensor<?xf32>) {
  // expected-error @+1 {{tensor}}
  %y = nn.relu %a : (tensor<?xf32>) -> tensor<?xf32>
  return
}

// -----

func.func @f(%a: tensor<0xf32>) {
  // expected-error @+1 {{is empty}}
  %y = nn.relu %a : (tensor<0xf32>) -> tensor<0xf32>
  return
}

// -----

func.func @f(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{one of none, tanh}}
  %y = nn.gelu %a {approximate = "fast"} : (tensor<4x6xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @f(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{from 0 to 1}}
  %y = nn.dropout %a {p = 1.5} : (tensor<4x6xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @f(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{has no attribute}}
  %y = nn.dropout %a {rate = 0.5} : (tensor<4x6xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @f(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{names dimension 2 of a tensor of rank 2}}
  %y = nn.sum %a {dims = [2]} : (tensor<4x6xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @f(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{twice}}
  %y = nn.sum %a {dims = [1, -1]} : (tensor<4x6xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @f(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{names dimension -3}}
  %y = nn.softmax %a {dim = -3} : (tensor<4x6xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @f(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{reshapes 24 elements to 25}}
  %y = nn.reshape %a : (tensor<4x6xf32>) -> tensor<5x5xf32>
  return
}

// -----

func.func @f(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{but should have}}
  %y = nn.broadcast %a : (tensor<4x6xf32>) -> tensor<4x12xf32>
  return
}

// -----

func.func @f(%a: tensor<2x2x2x2x2x4x6xf32>) {
  // expected-error @+1 {{operand 0 has shape [2, 2, 2, 2, 2, 4, 6], but should have [6]}}
  %y = nn.broadcast %a : (tensor<2x2x2x2x2x4x6xf32>) -> tensor<6xf32>
  return
}

// -----

func.func @f(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{dimension}}
  %y = nn.transpose %a {dims = [0, 0]} : (tensor<4x6xf32>) -> tensor<4x4xf32>
  return
}

// -----

func.func @f(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{has start 4 and end 7; expected 0 <= start < end <= 6}}
  %y = nn.slice %a {dim = 1, start = 4, end = 7} : (tensor<4x6xf32>) -> tensor<4x3xf32>
  return
}

// -----

func.func @f(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{sizes that add up to 6}}
  %y:2 = nn.split %a {dim = 1, sizes = [2, 2]} : (tensor<4x6xf32>) -> (tensor<4x2xf32>, tensor<4x2xf32>)
  return
}

// -----

func.func @f(%a: tensor<4x6xf32>, %b: tensor<6xf32>) {
  // expected-error @+1 {{expected tensors of equal rank}}
  %y = nn.concat %a, %b {dim = 0} : (tensor<4x6xf32>, tensor<6xf32>) -> tensor<5x6xf32>
  return
}

// -----

func.func @f(%a: tensor<4x6xf32>, %b: tensor<4xf32>) {
  // expected-error @+1 {{operand 1 has shape}}
  %y = nn.layer_norm %a, %b : (tensor<4x6xf32>, tensor<4xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @f(%a: tensor<3xi64>, %b: tensor<4x6xf32>) {
  // expected-error @+1 {{has padding_idx 4; expected 0 <= padding_idx < 4}}
  %y = nn.embedding %a, %b {padding_idx = 4} : (tensor<3xi64>, tensor<4x6xf32>) -> tensor<3x6xf32>
  return
}

// -----

func.func @f(%a: tensor<4x6xf32>, %b: tensor<6xi64>) {
  // expected-error @+1 {{but should have}}
  %y = nn.cross_entropy %a, %b : (tensor<4x6xf32>, tensor<6xi64>) -> tensor<f32>
  return
}

// -----

func.func @f(%a: tensor<4x5xf32>) {
  // expected-error @+1 {{has a last dimension of size 5; expected an even size}}
  %y = nn.rotary %a : (tensor<4x5xf32>) -> tensor<4x5xf32>
  return
}

// -----

func.func @f(%a: tensor<1x3x2x4xf32>, %b: tensor<1x2x2x4xf32>, %c: tensor<1x2x2x4xf32>) {
  // expected-error @+1 {{has 3 query heads; expected a multiple of its 2 key/value heads}}
  %y = nn.attention %a, %b, %c : (tensor<1x3x2x4xf32>, tensor<1x2x2x4xf32>, tensor<1x2x2x4xf32>) -> tensor<1x3x2x4xf32>
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{has 1 arguments for the initializer 'normal'; expected 2}}
  %w = nn.parameter "w" normal(0.0) : tensor<4xf32>
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{must be f32, or frozen}}
  %w = nn.parameter "w" ones : tensor<4xbf16>
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{expected the name of a function with a body}}
  nn.call "scope" @absent() : () -> ()
  return
}

// -----

func.func @f(%a: tensor<f32>) {
  // expected-error @+1 {{has the type}}
  nn.call "scope" @f() : () -> ()
  return
}

// -----

!x = tensor<8x4xf32>
!w = tensor<3x4x4xf32>
func.func @experts_argument_count(%x: !x, %experts: tensor<8x4xi64>, %w: !w) {
  // expected-error @below {{expected an activation with 1 arguments}}
  %y = nn.experts %x, %experts, %x, %w, %w : (!x, tensor<8x4xi64>, !x, !w, !w) -> !x {
  ^body(%gate: tensor<f32>, %up: tensor<f32>):
    nn.yield %gate : tensor<f32>
  }
  return
}

// -----

!x = tensor<8x4xf32>
!w = tensor<3x4x4xf32>
func.func @experts_activation_op(%x: !x, %experts: tensor<8x4xi64>, %w: !w) {
  %y = nn.experts %x, %experts, %x, %w, %w : (!x, tensor<8x4xi64>, !x, !w, !w) -> !x {
  ^body(%hidden: tensor<f32>):
    // expected-error @below {{'nn.sum' is not allowed in an activation function}}
    %sum = nn.sum %hidden : tensor<f32>
    nn.yield %sum : tensor<f32>
  }
  return
}

// -----

func.func @argsort_count(%x: tensor<4xf32>) {
  // expected-error @below {{has count 5; expected 1 to 4}}
  %y = nn.argsort %x {count = 5} : (tensor<4xf32>) -> tensor<5xi64>
  return
}

// -----

func.func @scatter_maximum_of_floats(%indices: tensor<4xi64>, %x: tensor<4x1xf32>) {
  // expected-error @below {{expected an input of integers}}
  %y = nn.scatter %indices, %x {maximum = true} : (tensor<4xi64>, tensor<4x1xf32>) -> tensor<2x1xf32>
  return
}
