// RUN: meshwright-opt %s --split-input-file --verify-diagnostics -o /dev/null

// Tests the verifiers of the library call ops.
// Each valid case is followed by variants that violate one invariant.

func.func @valid_matmul(%x: tensor<4xf32>) {
  %0 = exec.matmul<batch = 1, m = 2, n = 2, k = 2> %x, %x : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @matmul_lhs_size(%x: tensor<4xf32>) {
  // expected-error @+1 {{the element count of a is 4; expected 6}}
  %0 = exec.matmul<batch = 1, m = 3, n = 2, k = 2> %x, %x : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @matmul_rhs_size(%x: tensor<4xf32>) {
  // expected-error @+1 {{the element count of b is 4; expected 6}}
  %0 = exec.matmul<batch = 1, m = 2, n = 3, k = 2> %x, %x : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @matmul_result_size(%x: tensor<4xf32>) {
  // expected-error @+1 {{the element count of the result is 6; expected 4}}
  %0 = exec.matmul<batch = 1, m = 2, n = 2, k = 2> %x, %x : tensor<4xf32>, tensor<4xf32> -> tensor<6xf32>
  return
}

// -----

func.func @matmul_operand_types(%x: tensor<4xf32>, %half: tensor<4xbf16>) {
  // expected-error @+1 {{the element type of b is 'bf16'; expected 'f32'}}
  %0 = exec.matmul<batch = 1, m = 2, n = 2, k = 2> %x, %half : tensor<4xf32>, tensor<4xbf16> -> tensor<4xf32>
  return
}

// -----

func.func @valid_matmul_bias(%x: tensor<4xf32>, %x2: tensor<2xf32>) {
  %0 = exec.matmul<batch = 1, m = 2, n = 2, k = 2> %x, %x bias %x2 : tensor<2xf32> : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @matmul_bias_size(%x: tensor<4xf32>) {
  // expected-error @+1 {{the element count of the bias is 4; expected 2}}
  %0 = exec.matmul<batch = 1, m = 2, n = 2, k = 2> %x, %x bias %x : tensor<4xf32> : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @matmul_bias_type(%x: tensor<4xf32>, %half2: tensor<2xbf16>) {
  // expected-error @+1 {{the element type of the bias is 'bf16'; expected 'f32'}}
  %0 = exec.matmul<batch = 1, m = 2, n = 2, k = 2> %x, %x bias %half2 : tensor<2xbf16> : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @matmul_bias_and_accumulator(%x: tensor<4xf32>, %x2: tensor<2xf32>) {
  // expected-error @+1 {{has both a bias and an accumulator; expected at most one}}
  %0 = exec.matmul<batch = 1, m = 2, n = 2, k = 2> %x, %x bias %x2 : tensor<2xf32> accumulator %x : tensor<4xf32> : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @valid_matmul_accumulator(%x: tensor<4xf32>, %half: tensor<4xbf16>) {
  %0 = exec.matmul<batch = 1, m = 2, n = 2, k = 2> %half, %half accumulator %x : tensor<4xf32> : tensor<4xbf16>, tensor<4xbf16> -> tensor<4xf32>
  return
}

// -----

func.func @matmul_accumulator_type(%half: tensor<4xbf16>) {
  // expected-error @+1 {{the type of the accumulator is 'tensor<4xbf16>'; expected 'tensor<4xf32>'}}
  %0 = exec.matmul<batch = 1, m = 2, n = 2, k = 2> %half, %half accumulator %half : tensor<4xbf16> : tensor<4xbf16>, tensor<4xbf16> -> tensor<4xf32>
  return
}

// -----

func.func @valid_attention(%query: tensor<512xbf16>, %key: tensor<256xbf16>) {
  %0:2 = exec.attention <batch_size = 1, head_count = 2, kv_head_count = 1, query_length = 32, key_length = 32, head_dim = 8, scale = 1.000000e+00 : f64, causal = true, dropout = 0.000000e+00 : f64>(%query, %key, %key) : tensor<512xbf16>, tensor<256xbf16>, tensor<256xbf16> -> tensor<512xbf16>, tensor<64xf32>
  return
}

// -----

func.func @attention_f32(%f32_query: tensor<512xf32>, %key: tensor<256xbf16>) {
  // expected-error @+1 {{computes in 'f32'; expected bf16 or f16}}
  %0:2 = exec.attention <batch_size = 1, head_count = 2, kv_head_count = 1, query_length = 32, key_length = 32, head_dim = 8, scale = 1.000000e+00 : f64, causal = true, dropout = 0.000000e+00 : f64>(%f32_query, %key, %key) : tensor<512xf32>, tensor<256xbf16>, tensor<256xbf16> -> tensor<512xbf16>, tensor<64xf32>
  return
}

// -----

func.func @attention_head_count(%query: tensor<512xbf16>, %key: tensor<256xbf16>) {
  // expected-error @+1 {{head_count is 2; expected a multiple of 3}}
  %0:2 = exec.attention <batch_size = 1, head_count = 2, kv_head_count = 3, query_length = 32, key_length = 32, head_dim = 8, scale = 1.000000e+00 : f64, causal = true, dropout = 0.000000e+00 : f64>(%query, %key, %key) : tensor<512xbf16>, tensor<256xbf16>, tensor<256xbf16> -> tensor<512xbf16>, tensor<64xf32>
  return
}

// -----

func.func @attention_key_size(%query: tensor<512xbf16>, %key: tensor<256xbf16>) {
  // expected-error @+1 {{the element count of operand 1 is 256; expected 128}}
  %0:2 = exec.attention <batch_size = 1, head_count = 2, kv_head_count = 1, query_length = 32, key_length = 16, head_dim = 8, scale = 1.000000e+00 : f64, causal = true, dropout = 0.000000e+00 : f64>(%query, %key, %key) : tensor<512xbf16>, tensor<256xbf16>, tensor<256xbf16> -> tensor<512xbf16>, tensor<64xf32>
  return
}

// -----

func.func @attention_result_size(%query: tensor<512xbf16>, %key: tensor<256xbf16>) {
  // expected-error @+1 {{the element count of result 1 is 32; expected 64}}
  %0:2 = exec.attention <batch_size = 1, head_count = 2, kv_head_count = 1, query_length = 32, key_length = 32, head_dim = 8, scale = 1.000000e+00 : f64, causal = true, dropout = 0.000000e+00 : f64>(%query, %key, %key) : tensor<512xbf16>, tensor<256xbf16>, tensor<256xbf16> -> tensor<512xbf16>, tensor<32xf32>
  return
}

// -----

func.func @attention_missing_dropout_mask(%query: tensor<512xbf16>, %key: tensor<256xbf16>) {
  // expected-error @+1 {{and no dropout_mask; expected both or neither}}
  %0:2 = exec.attention <batch_size = 1, head_count = 2, kv_head_count = 1, query_length = 32, key_length = 32, head_dim = 8, scale = 1.000000e+00 : f64, causal = true, dropout = 5.000000e-01 : f64>(%query, %key, %key) : tensor<512xbf16>, tensor<256xbf16>, tensor<256xbf16> -> tensor<512xbf16>, tensor<64xf32>
  return
}

// -----

func.func @valid_attention_dropout(%query: tensor<512xbf16>, %key: tensor<256xbf16>, %bits: tensor<64xi32>) {
  %0:2 = exec.attention <batch_size = 1, head_count = 2, kv_head_count = 1, query_length = 32, key_length = 32, head_dim = 8, scale = 1.000000e+00 : f64, causal = true, dropout = 5.000000e-01 : f64> mask %bits : tensor<64xi32> dropout_mask %bits : tensor<64xi32>(%query, %key, %key) : tensor<512xbf16>, tensor<256xbf16>, tensor<256xbf16> -> tensor<512xbf16>, tensor<64xf32>
  return
}

// -----

func.func @attention_dropout_zero_probability(%query: tensor<512xbf16>, %key: tensor<256xbf16>, %bits: tensor<64xi32>) {
  // expected-error @+1 {{and a dropout_mask; expected both or neither}}
  %0:2 = exec.attention <batch_size = 1, head_count = 2, kv_head_count = 1, query_length = 32, key_length = 32, head_dim = 8, scale = 1.000000e+00 : f64, causal = true, dropout = 0.000000e+00 : f64> mask %bits : tensor<64xi32> dropout_mask %bits : tensor<64xi32>(%query, %key, %key) : tensor<512xbf16>, tensor<256xbf16>, tensor<256xbf16> -> tensor<512xbf16>, tensor<64xf32>
  return
}

// -----

func.func @attention_dropout_mask_size(%query: tensor<512xbf16>, %key: tensor<256xbf16>, %bits: tensor<64xi32>) {
  // expected-error @+1 {{the element count of operand 0 is 64; expected 128}}
  %0:2 = exec.attention <batch_size = 1, head_count = 2, kv_head_count = 1, query_length = 32, key_length = 64, head_dim = 8, scale = 1.000000e+00 : f64, causal = true, dropout = 5.000000e-01 : f64> mask %bits : tensor<64xi32> dropout_mask %bits : tensor<64xi32>(%query, %key, %key) : tensor<512xbf16>, tensor<256xbf16>, tensor<256xbf16> -> tensor<512xbf16>, tensor<64xf32>
  return
}

// -----

func.func @valid_attention_backward(%query: tensor<512xbf16>, %key: tensor<256xbf16>, %log_sum_exp: tensor<64xf32>) {
  %0:3 = exec.attention_backward <batch_size = 1, head_count = 2, kv_head_count = 1, query_length = 32, key_length = 32, head_dim = 8, scale = 1.000000e+00 : f64, causal = true, dropout = 0.000000e+00 : f64>(%query, %key, %key, %query, %log_sum_exp, %query) : tensor<512xbf16>, tensor<256xbf16>, tensor<256xbf16>, tensor<512xbf16>, tensor<64xf32>, tensor<512xbf16> -> tensor<512xbf16>, tensor<256xbf16>, tensor<256xbf16>
  return
}

// -----

func.func @attention_backward_gradient_size(%query: tensor<512xbf16>, %key: tensor<256xbf16>, %log_sum_exp: tensor<64xf32>) {
  // expected-error @+1 {{the element count of result 0 is 256; expected 512}}
  %0:3 = exec.attention_backward <batch_size = 1, head_count = 2, kv_head_count = 1, query_length = 32, key_length = 32, head_dim = 8, scale = 1.000000e+00 : f64, causal = true, dropout = 0.000000e+00 : f64>(%query, %key, %key, %query, %log_sum_exp, %query) : tensor<512xbf16>, tensor<256xbf16>, tensor<256xbf16>, tensor<512xbf16>, tensor<64xf32>, tensor<512xbf16> -> tensor<256xbf16>, tensor<256xbf16>, tensor<256xbf16>
  return
}

// -----

func.func @valid_all_reduce(%x: tensor<4xf32>) {
  %0 = exec.collective allreduce sum %x on #dist.mesh<@world ["dp" = 2] ranks [0, 1]> axes [0] channel 1 : tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @all_reduce_axis(%x: tensor<4xf32>) {
  // expected-error @+1 {{has axis 7; expected less than}}
  %0 = exec.collective allreduce sum %x on #dist.mesh<@world ["dp" = 2] ranks [0, 1]> axes [7] channel 1 : tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @all_reduce_result_size(%x: tensor<4xf32>) {
  // expected-error @+1 {{the element count of the result is 8; expected 4}}
  %0 = exec.collective allreduce sum %x on #dist.mesh<@world ["dp" = 2] ranks [0, 1]> axes [0] channel 1 : tensor<4xf32> -> tensor<8xf32>
  return
}

// -----

func.func @all_reduce_element_type(%x: tensor<4xf32>) {
  // expected-error @+1 {{the element type of the result is 'bf16'; expected 'f32'}}
  %0 = exec.collective allreduce sum %x on #dist.mesh<@world ["dp" = 2] ranks [0, 1]> axes [0] channel 1 : tensor<4xf32> -> tensor<4xbf16>
  return
}

// -----

func.func @valid_all_gather(%x: tensor<4xf32>) {
  %0 = exec.collective allgather sum %x on #dist.mesh<@world ["dp" = 2] ranks [0, 1]> axes [0] channel 1 : tensor<4xf32> -> tensor<8xf32>
  return
}

// -----

func.func @all_gather_result_size(%x: tensor<4xf32>) {
  // expected-error @+1 {{the element count of the result is 4; expected 8}}
  %0 = exec.collective allgather sum %x on #dist.mesh<@world ["dp" = 2] ranks [0, 1]> axes [0] channel 1 : tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @valid_reduce_scatter(%x: tensor<4xf32>) {
  %0 = exec.collective reducescatter sum %x on #dist.mesh<@world ["dp" = 2] ranks [0, 1]> axes [0] channel 1 : tensor<4xf32> -> tensor<2xf32>
  return
}

// -----

func.func @reduce_scatter_source_size(%x: tensor<4xf32>) {
  // expected-error @+1 {{the element count of the source is 4; expected 8}}
  %0 = exec.collective reducescatter sum %x on #dist.mesh<@world ["dp" = 2] ranks [0, 1]> axes [0] channel 1 : tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @valid_exchange(%x: tensor<4xf32>) {
  %0 = exec.exchange(%x) peers [#exec.rank_dependent_int<0 rank [1, 0]>, #exec.rank_dependent_int<0 rank [1, 0]>] channel 2 : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @exchange_peer_count(%x: tensor<4xf32>) {
  // expected-error @+1 {{the peer count is 1; expected 2}}
  %0 = exec.exchange(%x) peers [#exec.rank_dependent_int<0 rank [1, 0]>] channel 2 : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @exchange_no_peers(%x: tensor<4xf32>) {
  // expected-error @+1 {{has no peers; expected at least one message}}
  %0 = exec.exchange(%x) peers [] channel 2 : (tensor<4xf32>) -> tensor<4xf32>
  return
}
