// RUN: meshwright-opt %s --split-input-file --verify-diagnostics -o /dev/null

// Tests the verifiers of the buffer ops.
// Each valid case is followed by variants that violate one invariant.

func.func @valid_buffer() {
  %0 = exec.buffer {frame = 0 : i32, offset = 256 : i64} : memref<4xf32>
  return
}

// -----

func.func @buffer_frame_without_offset() {
  // expected-error @+1 {{has a frame, so it needs an offset}}
  %0 = exec.buffer {frame = 0 : i32} : memref<4xf32>
  return
}

// -----

func.func @buffer_persistent_frame() {
  // expected-error @+1 {{cannot be persistent}}
  %0 = exec.buffer {frame = 0 : i32, offset = 256 : i64, persistent} : memref<4xf32>
  return
}

// -----

func.func @valid_read(%buffer: memref<4xf32>) {
  %0 = exec.read %buffer : memref<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @read_element_count(%buffer: memref<4xf32>) {
  // expected-error @+1 {{the element count is 2; expected 4}}
  %0 = exec.read %buffer : memref<4xf32> -> tensor<2xf32>
  return
}

// -----

func.func @read_element_type(%buffer: memref<4xf32>) {
  // expected-error @+1 {{the element type of the result is 'i32'; expected 'f32'}}
  %0 = exec.read %buffer : memref<4xf32> -> tensor<4xi32>
  return
}

// -----

func.func @valid_write(%x2: tensor<2xf32>, %buffer: memref<4xf32>) {
  exec.write %x2 to %buffer <<0, 2 : 1> + <0 rank [0, 2]>> : tensor<2xf32>, memref<4xf32>
  return
}

// -----

func.func @write_out_of_bounds_on_one_rank(%x2: tensor<2xf32>, %buffer: memref<4xf32>) {
  // expected-error @+1 {{the source accesses up to element 5 of 4}}
  exec.write %x2 to %buffer <<0, 2 : 1> + <0 rank [0, 3]>> : tensor<2xf32>, memref<4xf32>
  return
}

// -----

func.func @write_out_of_bounds_in_one_micro_batch(%x2: tensor<2xf32>, %buffer: memref<4xf32>) {
  // expected-error @+1 {{the source accesses up to element 5 of 4}}
  exec.write %x2 to %buffer <<0, 2 : 1> + <0 rank [0, 2] micro_batch [0, 1]>> : tensor<2xf32>, memref<4xf32>
  return
}

// -----

func.func @write_element_type(%half2: tensor<2xbf16>, %buffer: memref<4xf32>) {
  // expected-error @+1 {{the element type of the source is 'bf16'; expected 'f32'}}
  exec.write %half2 to %buffer <<0, 2 : 1> + <0 rank [0, 2]>> : tensor<2xbf16>, memref<4xf32>
  return
}

// -----

func.func @valid_bind_tensor(%buffer: memref<4xf32>) {
  exec.bind_tensor %buffer as <label = "weight", role = weight, shape = [8]> {begin = #exec.rank_dependent_int<0>, end = #exec.rank_dependent_int<4>, offset = #exec.rank_dependent_int<0>, shard = #exec.shard<sizes = [8], extents = [4], offsets = [#exec.rank_dependent_int<0 rank [0, 4]>], replica = <0>, firstMicroBatch = 0, microBatches = 1>} : memref<4xf32>
  return
}

// -----

func.func @bind_tensor_extent_count(%buffer: memref<4xf32>) {
  // expected-error @+1 {{the extent count is 2; expected 1}}
  exec.bind_tensor %buffer as <label = "weight", role = weight, shape = [8]> {begin = #exec.rank_dependent_int<0>, end = #exec.rank_dependent_int<4>, offset = #exec.rank_dependent_int<0>, shard = #exec.shard<sizes = [8], extents = [2, 2], offsets = [#exec.rank_dependent_int<0 rank [0, 4]>], replica = <0>, firstMicroBatch = 0, microBatches = 1>} : memref<4xf32>
  return
}

// -----

func.func @bind_tensor_offset_count(%buffer: memref<4xf32>) {
  // expected-error @+1 {{the offset count is 0; expected 1}}
  exec.bind_tensor %buffer as <label = "weight", role = weight, shape = [8]> {begin = #exec.rank_dependent_int<0>, end = #exec.rank_dependent_int<4>, offset = #exec.rank_dependent_int<0>, shard = #exec.shard<sizes = [8], extents = [4], offsets = [], replica = <0>, firstMicroBatch = 0, microBatches = 1>} : memref<4xf32>
  return
}

// -----

func.func @bind_tensor_factor_sizes(%buffer: memref<4xf32>) {
  // expected-error @+1 {{the product of the factors is 6; expected 8}}
  exec.bind_tensor %buffer as <label = "weight", role = weight, shape = [8]> {begin = #exec.rank_dependent_int<0>, end = #exec.rank_dependent_int<4>, offset = #exec.rank_dependent_int<0>, shard = #exec.shard<sizes = [6], extents = [4], offsets = [#exec.rank_dependent_int<0 rank [0, 4]>], replica = <0>, firstMicroBatch = 0, microBatches = 1>} : memref<4xf32>
  return
}

// -----

func.func @valid_metrics_buffer() {
  %0 = exec.buffer {host, persistent} : memref<320xf32>
  exec.metrics_buffer %0 : memref<320xf32>
  return
}

// -----

func.func @metrics_buffer_size() {
  %0 = exec.buffer {host, persistent} : memref<4xf32>
  // expected-error @+1 {{the size in bytes is 16; expected 1280}}
  exec.metrics_buffer %0 : memref<4xf32>
  return
}
