// RUN: meshwright-opt %s --split-input-file --verify-diagnostics -o /dev/null

// Tests the verifiers of the bucket and optimizer ops.
// Each valid case is followed by variants that violate one invariant.

func.func @valid_bucket() {
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  return
}

// -----

func.func @bucket_no_members() {
  // expected-error @+1 {{has no members; expected at least one}}
  %bucket = exec.bucket 0 [] {rule = @sgd} : memref<128xf32>
  return
}

// -----

func.func @bucket_misaligned_member() {
  // expected-error @+1 {{at offset 4; expected a multiple of 128}}
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 4, size = 4>] {rule = @sgd} : memref<128xf32>
  return
}

// -----

func.func @bucket_overlapping_members() {
  // expected-error @+1 {{at offset 0; expected a multiple of 128 that is at least 4}}
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>, #exec.bucket_member<label = "bias", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  return
}

// -----

func.func @bucket_out_of_bounds() {
  // expected-error @+1 {{has members up to element 132 of 128}}
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 128, size = 4>] {rule = @sgd} : memref<128xf32>
  return
}

// -----

func.func @valid_initialize_weights(%x: tensor<4xf32>) {
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  exec.initialize_weights %bucket with %x : memref<128xf32>, tensor<4xf32>
  return
}

// -----

func.func @initialize_weights_not_a_bucket(%x: tensor<4xf32>) {
  %bucket = exec.buffer : memref<128xf32>
  // expected-error @+1 {{has a bucket operand that is not the result of 'exec.bucket'}}
  exec.initialize_weights %bucket with %x : memref<128xf32>, tensor<4xf32>
  return
}

// -----

func.func @initialize_weights_value_count(%x: tensor<4xf32>) {
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  // expected-error @+1 {{the value count is 2; expected 1}}
  exec.initialize_weights %bucket with %x, %x : memref<128xf32>, tensor<4xf32>, tensor<4xf32>
  return
}

// -----

func.func @initialize_weights_value_size(%x2: tensor<2xf32>) {
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  // expected-error @+1 {{the element count of weight is 2; expected 4}}
  exec.initialize_weights %bucket with %x2 : memref<128xf32>, tensor<2xf32>
  return
}

// -----

func.func @valid_refresh_weights() {
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  exec.refresh_weights %bucket : memref<128xf32>
  return
}

// -----

func.func @refresh_weights_not_a_bucket() {
  %bucket = exec.buffer : memref<128xf32>
  // expected-error @+1 {{has a bucket operand that is not the result of 'exec.bucket'}}
  exec.refresh_weights %bucket : memref<128xf32>
  return
}

// -----

func.func @valid_read_weights() {
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  %0:2 = exec.read_weights %bucket : (memref<128xf32>) -> (tensor<128xf32>, tensor<128xbf16>)
  return
}

// -----

func.func @read_weights_not_a_bucket() {
  %bucket = exec.buffer : memref<128xf32>
  // expected-error @+1 {{has a bucket operand that is not the result of 'exec.bucket'}}
  %0:2 = exec.read_weights %bucket : (memref<128xf32>) -> (tensor<128xf32>, tensor<128xbf16>)
  return
}

// -----

func.func @read_weights_result_size() {
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  // expected-error @+1 {{the element count of a result is 4; expected 128}}
  %0:2 = exec.read_weights %bucket : (memref<128xf32>) -> (tensor<128xf32>, tensor<4xbf16>)
  return
}

// -----

func.func @read_weights_element_type() {
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  // expected-error @+1 {{the element type of the weights is 'bf16'; expected 'f32'}}
  %0:2 = exec.read_weights %bucket : (memref<128xf32>) -> (tensor<128xbf16>, tensor<128xbf16>)
  return
}

// -----

func.func @valid_zero_gradients() {
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  exec.zero_gradients %bucket : memref<128xf32>
  return
}

// -----

func.func @zero_gradients_frozen() {
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] : memref<128xf32>
  // expected-error @+1 {{uses bucket 0, which is frozen}}
  exec.zero_gradients %bucket : memref<128xf32>
  return
}

// -----

func.func @valid_add_gradient(%x: tensor<4xf32>) {
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  exec.add_gradient %x to %bucket[0] : tensor<4xf32>, memref<128xf32>
  return
}

// -----

func.func @add_gradient_frozen(%x: tensor<4xf32>) {
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] : memref<128xf32>
  // expected-error @+1 {{uses bucket 0, which is frozen}}
  exec.add_gradient %x to %bucket[0] : tensor<4xf32>, memref<128xf32>
  return
}

// -----

func.func @add_gradient_member_index(%x: tensor<4xf32>) {
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  // expected-error @+1 {{has member 1; expected less than 1}}
  exec.add_gradient %x to %bucket[1] : tensor<4xf32>, memref<128xf32>
  return
}

// -----

func.func @add_gradient_size(%x2: tensor<2xf32>) {
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  // expected-error @+1 {{the element count of the gradient is 2; expected 4}}
  exec.add_gradient %x2 to %bucket[0] : tensor<2xf32>, memref<128xf32>
  return
}

// -----

func.func @valid_reduce_totals(%scalar: tensor<1xf32>) {
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  %0 = exec.reduce_totals %scalar, %bucket : (tensor<1xf32>, memref<128xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @reduce_totals_frozen(%scalar: tensor<1xf32>) {
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] : memref<128xf32>
  // expected-error @+1 {{uses bucket 0, which is frozen}}
  %0 = exec.reduce_totals %scalar, %bucket : (tensor<1xf32>, memref<128xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @reduce_totals_loss_size(%x: tensor<4xf32>) {
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  // expected-error @+1 {{the element count of the loss is 4; expected 1}}
  %0 = exec.reduce_totals %x, %bucket : (tensor<4xf32>, memref<128xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @reduce_totals_result_size(%scalar: tensor<1xf32>) {
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  // expected-error @+1 {{the element count of the result is 3; expected 2}}
  %0 = exec.reduce_totals %scalar, %bucket : (tensor<1xf32>, memref<128xf32>) -> tensor<3xf32>
  return
}

// -----

func.func @valid_optimizer_step(%scalar: tensor<1xf32>, %flag: tensor<1xi1>, %counter: memref<1xi64>) {
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  %0:2 = exec.optimizer_step %counter : memref<1xi64> loss %scalar squared_norm %scalar gradient_norm %scalar gradient_scale %scalar index_error %scalar loss_scale %scalar can_skip %flag buckets %bucket : memref<128xf32> {
  }
  return
}

// -----

func.func @optimizer_step_frozen(%scalar: tensor<1xf32>, %flag: tensor<1xi1>, %counter: memref<1xi64>) {
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] : memref<128xf32>
  // expected-error @+1 {{uses bucket 0, which is frozen}}
  %0:2 = exec.optimizer_step %counter : memref<1xi64> loss %scalar squared_norm %scalar gradient_norm %scalar gradient_scale %scalar index_error %scalar loss_scale %scalar can_skip %flag buckets %bucket : memref<128xf32> {
  }
  return
}

// -----

func.func @optimizer_step_contains_primitive(%scalar: tensor<1xf32>, %flag: tensor<1xi1>, %counter: memref<1xi64>) {
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  // expected-error @+1 {{contains 'exec.constant'; expected only 'exec.update'}}
  %0:2 = exec.optimizer_step %counter : memref<1xi64> loss %scalar squared_norm %scalar gradient_norm %scalar gradient_scale %scalar index_error %scalar loss_scale %scalar can_skip %flag buckets %bucket : memref<128xf32> {
    %1 = exec.constant(0.0) : tensor<4xf32>
  }
  return
}

// -----

// Valid update rule.
exec.update_rule @sgd states ["momentum"] {
^bb0(%weight: tensor<1xf32>, %gradient: tensor<1xf32>, %learning_rate_scale: tensor<1xf32>, %update_count: tensor<1xf32>, %momentum: tensor<1xf32>):
  %0 = exec.map subtract %weight, %gradient : (tensor<1xf32>, tensor<1xf32>) -> tensor<1xf32>
  exec.yield %0, %momentum : tensor<1xf32>, tensor<1xf32>
}

// -----

// Update rule with wrong argument count.
// expected-error @+1 {{the argument count is 4; expected 5}}
exec.update_rule @sgd states ["momentum"] {
^bb0(%weight: tensor<1xf32>, %gradient: tensor<1xf32>, %learning_rate_scale: tensor<1xf32>, %momentum: tensor<1xf32>):
  %0 = exec.map subtract %weight, %gradient : (tensor<1xf32>, tensor<1xf32>) -> tensor<1xf32>
  exec.yield %0, %momentum : tensor<1xf32>, tensor<1xf32>
}

// -----

// Update rule with non element.
// expected-error @+1 {{contains 'exec.reduce_rows'; expected only element-wise ops}}
exec.update_rule @sgd states ["momentum"] {
^bb0(%weight: tensor<1xf32>, %gradient: tensor<1xf32>, %learning_rate_scale: tensor<1xf32>, %update_count: tensor<1xf32>, %momentum: tensor<1xf32>):
  %0 = exec.reduce_rows sum %weight : tensor<1xf32> -> tensor<1xf32>
  exec.yield %0, %momentum : tensor<1xf32>, tensor<1xf32>
}

// -----

// Update rule with wrong yield count.
exec.update_rule @sgd states ["momentum"] {
^bb0(%weight: tensor<1xf32>, %gradient: tensor<1xf32>, %learning_rate_scale: tensor<1xf32>, %update_count: tensor<1xf32>, %momentum: tensor<1xf32>):
  %0 = exec.map subtract %weight, %gradient : (tensor<1xf32>, tensor<1xf32>) -> tensor<1xf32>
  // expected-error @+1 {{the value count is 1; expected 2}}
  exec.yield %0 : tensor<1xf32>
}

// -----

exec.update_rule @sgd states ["momentum"] {
^bb0(%weight: tensor<1xf32>, %gradient: tensor<1xf32>, %learning_rate_scale: tensor<1xf32>, %update_count: tensor<1xf32>, %momentum: tensor<1xf32>):
  %0 = exec.map subtract %weight, %gradient : (tensor<1xf32>, tensor<1xf32>) -> tensor<1xf32>
  exec.yield %0, %momentum : tensor<1xf32>, tensor<1xf32>
}

func.func @valid_update(%x: tensor<4xf32>, %buffer: memref<4xf32>, %output: memref<4xf32>, %half_buffer: memref<4xbf16>, %scalar: tensor<1xf32>, %counter: memref<1xi64>) {
  %0:2 = exec.optimizer_step %counter : memref<1xi64> loss %scalar squared_norm %scalar gradient_norm %scalar gradient_scale %scalar {
    exec.update @sgd gradient %x : tensor<4xf32> weights %buffer : memref<4xf32> states %output : memref<4xf32> compute_weights %half_buffer : memref<4xbf16>
  }
  return
}

// -----

exec.update_rule @sgd states ["momentum"] {
^bb0(%weight: tensor<1xf32>, %gradient: tensor<1xf32>, %learning_rate_scale: tensor<1xf32>, %update_count: tensor<1xf32>, %momentum: tensor<1xf32>):
  %0 = exec.map subtract %weight, %gradient : (tensor<1xf32>, tensor<1xf32>) -> tensor<1xf32>
  exec.yield %0, %momentum : tensor<1xf32>, tensor<1xf32>
}

func.func @update_operand_size(%x2: tensor<2xf32>, %buffer: memref<4xf32>, %output: memref<4xf32>, %half_buffer: memref<4xbf16>, %scalar: tensor<1xf32>, %counter: memref<1xi64>) {
  %0:2 = exec.optimizer_step %counter : memref<1xi64> loss %scalar squared_norm %scalar gradient_norm %scalar gradient_scale %scalar {
    // expected-error @+1 {{the element count of operand 0 is 2; expected 4}}
    exec.update @sgd gradient %x2 : tensor<2xf32> weights %buffer : memref<4xf32> states %output : memref<4xf32> compute_weights %half_buffer : memref<4xbf16>
  }
  return
}

// -----

exec.update_rule @sgd states ["momentum"] {
^bb0(%weight: tensor<1xf32>, %gradient: tensor<1xf32>, %learning_rate_scale: tensor<1xf32>, %update_count: tensor<1xf32>, %momentum: tensor<1xf32>):
  %0 = exec.map subtract %weight, %gradient : (tensor<1xf32>, tensor<1xf32>) -> tensor<1xf32>
  exec.yield %0, %momentum : tensor<1xf32>, tensor<1xf32>
}

func.func @update_unknown_rule(%x: tensor<4xf32>, %buffer: memref<4xf32>, %output: memref<4xf32>, %half_buffer: memref<4xbf16>, %scalar: tensor<1xf32>, %counter: memref<1xi64>) {
  %0:2 = exec.optimizer_step %counter : memref<1xi64> loss %scalar squared_norm %scalar gradient_norm %scalar gradient_scale %scalar {
    // expected-error @+1 {{refers to @unknown, which is not an 'exec.update_rule'}}
    exec.update @unknown gradient %x : tensor<4xf32> weights %buffer : memref<4xf32> states %output : memref<4xf32> compute_weights %half_buffer : memref<4xbf16>
  }
  return
}

// -----

exec.update_rule @sgd states ["momentum"] {
^bb0(%weight: tensor<1xf32>, %gradient: tensor<1xf32>, %learning_rate_scale: tensor<1xf32>, %update_count: tensor<1xf32>, %momentum: tensor<1xf32>):
  %0 = exec.map subtract %weight, %gradient : (tensor<1xf32>, tensor<1xf32>) -> tensor<1xf32>
  exec.yield %0, %momentum : tensor<1xf32>, tensor<1xf32>
}

func.func @update_state_count(%x: tensor<4xf32>, %buffer: memref<4xf32>, %half_buffer: memref<4xbf16>, %scalar: tensor<1xf32>, %counter: memref<1xi64>) {
  %0:2 = exec.optimizer_step %counter : memref<1xi64> loss %scalar squared_norm %scalar gradient_norm %scalar gradient_scale %scalar {
    // expected-error @+1 {{the state count is 0; expected 1}}
    exec.update @sgd gradient %x : tensor<4xf32> weights %buffer : memref<4xf32> compute_weights %half_buffer : memref<4xbf16>
  }
  return
}
