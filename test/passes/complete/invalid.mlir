// RUN: meshwright-opt %s --complete --split-input-file --verify-diagnostics -o /dev/null

// The errors of --complete. Each invalid case follows a valid control that differs from it minimally.

dist.mesh @m ["x" = 1]
func.func @with_mesh() -> tensor<f32> {
  %x = nn.input "x" : tensor<f32>
  return %x : tensor<f32>
}

// -----

// expected-error @+1 {{the module has no 'dist.mesh'}}
module {
  func.func @without_mesh() -> tensor<f32> {
    %x = nn.input "x" : tensor<f32>
    return %x : tensor<f32>
  }
}

// -----

// expected-error @+1 {{--annotate}}
module {
  dist.mesh @m ["x" = 1]
  func.func @with_argument(%x: tensor<f32>) -> tensor<f32> {
    return %x : tensor<f32>
  }
}

// -----

module attributes {dist.strategy = #dist.strategy<micro_batches = 4>} {
  dist.mesh @m ["dp" = 1] micro_batches 4
  func.func @one_sample_per_micro_batch() -> tensor<f32> {
    %x = nn.input "x" : tensor<4xf32>
    %loss = nn.sum %x : (tensor<4xf32>) -> tensor<f32>
    return %loss : tensor<f32>
  }
}

// -----

module attributes {dist.strategy = #dist.strategy<micro_batches = 5>} {
  dist.mesh @m ["dp" = 1] micro_batches 5
  // expected-error @+1 {{a batch of 4 cannot be divided into 5 micro-batches}}
  func.func @too_many_micro_batches() -> tensor<f32> {
    %x = nn.input "x" : tensor<4xf32>
    %loss = nn.sum %x : (tensor<4xf32>) -> tensor<f32>
    return %loss : tensor<f32>
  }
}

// -----

module attributes {dist.strategy = #dist.strategy<micro_batches = 2>} {
  dist.mesh @m ["dp" = 1] micro_batches 2
  func.func @softmax_over_features() -> tensor<f32> {
    %x = nn.input "x" : tensor<4x4xf32>
    %w = nn.parameter "w" ones : tensor<4x4xf32>
    %h = nn.linear %x, %w : tensor<4x4xf32>
    %t = nn.transpose %h {dims = [0, 1]} : tensor<4x4xf32>
    %y = nn.softmax %t : tensor<4x4xf32>
    %loss = nn.sum %y : (tensor<4x4xf32>) -> tensor<f32>
    return %loss : tensor<f32>
  }
}

// -----

module attributes {dist.strategy = #dist.strategy<micro_batches = 2>} {
  dist.mesh @m ["dp" = 1] micro_batches 2
  func.func @softmax_over_batch() -> tensor<f32> {
    %x = nn.input "x" : tensor<4x4xf32>
    %w = nn.parameter "w" ones : tensor<4x4xf32>
    %h = nn.linear %x, %w : tensor<4x4xf32>
    %t = nn.transpose %h {dims = [1, 0]} : tensor<4x4xf32>
    // expected-error @+1 {{'nn.softmax' requires the full batch of operand 0, which depends on a parameter}}
    %y = nn.softmax %t : tensor<4x4xf32>
    %loss = nn.sum %y : (tensor<4x4xf32>) -> tensor<f32>
    return %loss : tensor<f32>
  }
}

// -----

module attributes {dist.strategy = #dist.strategy<micro_batches = 2>} {
  dist.mesh @m ["dp" = 1] micro_batches 2
  func.func @loss_is_sum_over_batch() -> tensor<f32> {
    %x = nn.input "x" : tensor<4x4xf32>
    %w = nn.parameter "w" ones : tensor<4x4xf32>
    %y = nn.linear %x, %w : tensor<4x4xf32>
    %loss = nn.sum %y : (tensor<4x4xf32>) -> tensor<f32>
    return %loss : tensor<f32>
  }
}

// -----

module attributes {dist.strategy = #dist.strategy<micro_batches = 2>} {
  dist.mesh @m ["dp" = 1] micro_batches 2
  func.func @loss_is_max_over_batch() -> tensor<f32> {
    %x = nn.input "x" : tensor<4x4xf32>
    %w = nn.parameter "w" ones : tensor<4x4xf32>
    %y = nn.linear %x, %w : tensor<4x4xf32>
    %loss = nn.max %y : (tensor<4x4xf32>) -> tensor<f32>
    // expected-error @+1 {{'func.return' requires the full batch of operand 0}}
    return %loss : tensor<f32>
  }
}
