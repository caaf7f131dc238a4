// RUN: meshwright-opt %s --mlir-print-local-scope | FileCheck %s
// RUN: meshwright-opt %s | meshwright-opt --mlir-print-local-scope | FileCheck %s
// RUN: meshwright-opt %s --mlir-print-op-generic | meshwright-opt --mlir-print-local-scope | FileCheck %s

// Shows the syntax of every exec op, and checks that it round-trips in both the
// custom and the generic form.

// CHECK-LABEL: func.func @constant(
func.func @constant() {
  // CHECK: exec.constant(1.000000e+00 : f64) : tensor<4xf32>
  %0 = exec.constant(1.000000e+00 : f64) : tensor<4xf32>
  return
}

// CHECK-LABEL: func.func @map(
func.func @map(%x: tensor<4xf32>) {
  // CHECK: exec.map add %{{.+}}, %{{.+}} : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %0 = exec.map add %x, %x : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// CHECK-LABEL: func.func @map_compare(
func.func @map_compare(%x: tensor<4xf32>) {
  // CHECK: exec.map less %{{.+}}, %{{.+}} : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xi1>
  %0 = exec.map less %x, %x : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xi1>
  return
}

// CHECK-LABEL: func.func @map_select(
func.func @map_select(%x: tensor<4xf32>, %mask: tensor<4xi1>) {
  // CHECK: exec.map select %{{.+}}, %{{.+}}, %{{.+}} : (tensor<4xi1>, tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %0 = exec.map select %mask, %x, %x : (tensor<4xi1>, tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// CHECK-LABEL: func.func @map_random(
func.func @map_random(%positions: tensor<4xi64>) {
  // CHECK: exec.map random16 %{{.+}}, %{{.+}}, %{{.+}} : (tensor<4xi64>, tensor<4xi64>, tensor<4xi64>) -> tensor<4xi32>
  %0 = exec.map random16 %positions, %positions, %positions : (tensor<4xi64>, tensor<4xi64>, tensor<4xi64>) -> tensor<4xi32>
  return
}

// CHECK-LABEL: func.func @map_convert(
func.func @map_convert(%x: tensor<4xf32>) {
  // CHECK: exec.map convert %{{.+}} : (tensor<4xf32>) -> tensor<4xbf16>
  %0 = exec.map convert %x : (tensor<4xf32>) -> tensor<4xbf16>
  return
}

// CHECK-LABEL: func.func @index(
func.func @index() {
  // CHECK: exec.index <<0, 4 : 1> + <0 rank [0, 4] micro_batch [0, 8]>> : tensor<4xi64>
  %0 = exec.index <<0, 4 : 1> + <0 rank [0, 4] micro_batch [0, 8]>> : tensor<4xi64>
  return
}

// CHECK-LABEL: func.func @view(
func.func @view(%x: tensor<4xf32>) {
  // CHECK: exec.view %{{.+}} <<2, 2 : 1>> : tensor<4xf32> -> tensor<2xf32>
  %0 = exec.view %x <<2, 2 : 1>> : tensor<4xf32> -> tensor<2xf32>
  return
}

// CHECK-LABEL: func.func @reduce_rows(
func.func @reduce_rows(%x: tensor<4xf32>) {
  // CHECK: exec.reduce_rows sum %{{.+}} : tensor<4xf32> -> tensor<2xf32>
  %0 = exec.reduce_rows sum %x : tensor<4xf32> -> tensor<2xf32>
  return
}

// CHECK-LABEL: func.func @reduce_columns(
func.func @reduce_columns(%x: tensor<4xf32>) {
  // CHECK: exec.reduce_columns max %{{.+}} {columns = 2 : i64} : tensor<4xf32> -> tensor<2xf32>
  %0 = exec.reduce_columns max %x {columns = 2 : i64} : tensor<4xf32> -> tensor<2xf32>
  return
}

// CHECK-LABEL: func.func @gather(
func.func @gather(%x6: tensor<6xf32>, %indices: tensor<2xi64>) {
  // CHECK: exec.gather %{{.+}}, %{{.+}} : (tensor<6xf32>, tensor<2xi64>) -> tensor<4xf32>
  %0 = exec.gather %x6, %indices : (tensor<6xf32>, tensor<2xi64>) -> tensor<4xf32>
  return
}

// CHECK-LABEL: func.func @scatter(
func.func @scatter(%x: tensor<4xf32>, %x6: tensor<6xf32>, %indices: tensor<2xi64>) {
  // CHECK: exec.scatter %{{.+}}, %{{.+}}, %{{.+}} : (tensor<6xf32>, tensor<2xi64>, tensor<4xf32>) -> tensor<6xf32>
  %0 = exec.scatter %x6, %indices, %x : (tensor<6xf32>, tensor<2xi64>, tensor<4xf32>) -> tensor<6xf32>
  return
}

// CHECK-LABEL: func.func @insert_slices(
func.func @insert_slices(%x2: tensor<2xf32>) {
  // CHECK: exec.insert_slices %{{.+}} {bufferAccesses = [#exec.buffer_access<<1, 2 : 1>>], padded} : (tensor<2xf32>) -> tensor<4xf32>
  %0 = exec.insert_slices %x2 {bufferAccesses = [#exec.buffer_access<<1, 2 : 1>>], padded} : (tensor<2xf32>) -> tensor<4xf32>
  return
}

// CHECK-LABEL: func.func @buffer(
func.func @buffer() {
  // CHECK: exec.buffer {frame = 0 : i32, offset = 256 : i64} : memref<4xf32>
  %0 = exec.buffer {frame = 0 : i32, offset = 256 : i64} : memref<4xf32>
  return
}

// CHECK-LABEL: func.func @read(
func.func @read(%buffer: memref<4xf32>) {
  // CHECK: exec.read %{{.+}} : memref<4xf32> -> tensor<4xf32>
  %0 = exec.read %buffer : memref<4xf32> -> tensor<4xf32>
  return
}

// CHECK-LABEL: func.func @write(
func.func @write(%x2: tensor<2xf32>, %buffer: memref<4xf32>) {
  // CHECK: exec.write %{{.+}} to %{{.+}} <<0, 2 : 1> + <0 rank [0, 2]>> : tensor<2xf32>, memref<4xf32>
  exec.write %x2 to %buffer <<0, 2 : 1> + <0 rank [0, 2]>> : tensor<2xf32>, memref<4xf32>
  return
}

// CHECK-LABEL: func.func @bind_tensor(
func.func @bind_tensor(%buffer: memref<4xf32>) {
  // CHECK: exec.bind_tensor %{{.+}} as <label = "weight", role = weight, shape = [8]> {begin = #exec.rank_dependent_int<0>, end = #exec.rank_dependent_int<4>, offset = #exec.rank_dependent_int<0>, shard = #exec.shard<sizes = [8], extents = [4], offsets = [#exec.rank_dependent_int<0 rank [0, 4]>], replica = <0>, firstMicroBatch = 0, microBatches = 1>} : memref<4xf32>
  exec.bind_tensor %buffer as <label = "weight", role = weight, shape = [8]> {begin = #exec.rank_dependent_int<0>, end = #exec.rank_dependent_int<4>, offset = #exec.rank_dependent_int<0>, shard = #exec.shard<sizes = [8], extents = [4], offsets = [#exec.rank_dependent_int<0 rank [0, 4]>], replica = <0>, firstMicroBatch = 0, microBatches = 1>} : memref<4xf32>
  return
}

// CHECK-LABEL: func.func @metrics_buffer(
func.func @metrics_buffer() {
  // CHECK: exec.buffer {host, persistent} : memref<320xf32>
  %0 = exec.buffer {host, persistent} : memref<320xf32>
  // CHECK: exec.metrics_buffer %{{.+}} : memref<320xf32>
  exec.metrics_buffer %0 : memref<320xf32>
  return
}

// CHECK-LABEL: func.func @matmul(
func.func @matmul(%x: tensor<4xf32>) {
  // CHECK: exec.matmul<batch = 1, m = 2, n = 2, k = 2> %{{.+}}, %{{.+}} : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
  %0 = exec.matmul<batch = 1, m = 2, n = 2, k = 2> %x, %x : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
  return
}

// CHECK-LABEL: func.func @matmul_bias(
func.func @matmul_bias(%x: tensor<4xf32>, %x2: tensor<2xf32>) {
  // CHECK: exec.matmul<batch = 1, m = 2, n = 2, k = 2> %{{.+}}, %{{.+}} bias %{{.+}} : tensor<2xf32> : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
  %0 = exec.matmul<batch = 1, m = 2, n = 2, k = 2> %x, %x bias %x2 : tensor<2xf32> : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
  return
}

// CHECK-LABEL: func.func @matmul_accumulator(
func.func @matmul_accumulator(%x: tensor<4xf32>, %half: tensor<4xbf16>) {
  // CHECK: exec.matmul<batch = 1, m = 2, n = 2, k = 2> %{{.+}}, %{{.+}} accumulator %{{.+}} : tensor<4xf32> : tensor<4xbf16>, tensor<4xbf16> -> tensor<4xf32>
  %0 = exec.matmul<batch = 1, m = 2, n = 2, k = 2> %half, %half accumulator %x : tensor<4xf32> : tensor<4xbf16>, tensor<4xbf16> -> tensor<4xf32>
  return
}

// CHECK-LABEL: func.func @attention(
func.func @attention(%query: tensor<512xbf16>, %key: tensor<256xbf16>) {
  // CHECK: exec.attention <batch_size = 1, head_count = 2, kv_head_count = 1, query_length = 32, key_length = 32, head_dim = 8, scale = 1.000000e+00 : f64, causal = true, dropout = 0.000000e+00 : f64>(%{{.+}}, %{{.+}}, %{{.+}}) : tensor<512xbf16>, tensor<256xbf16>, tensor<256xbf16> -> tensor<512xbf16>, tensor<64xf32>
  %0:2 = exec.attention <batch_size = 1, head_count = 2, kv_head_count = 1, query_length = 32, key_length = 32, head_dim = 8, scale = 1.000000e+00 : f64, causal = true, dropout = 0.000000e+00 : f64>(%query, %key, %key) : tensor<512xbf16>, tensor<256xbf16>, tensor<256xbf16> -> tensor<512xbf16>, tensor<64xf32>
  return
}

// CHECK-LABEL: func.func @attention_dropout(
func.func @attention_dropout(%query: tensor<512xbf16>, %key: tensor<256xbf16>, %bits: tensor<64xi32>) {
  // CHECK: exec.attention <batch_size = 1, head_count = 2, kv_head_count = 1, query_length = 32, key_length = 32, head_dim = 8, scale = 1.000000e+00 : f64, causal = true, dropout = 5.000000e-01 : f64> mask %{{.+}} : tensor<64xi32> dropout_mask %{{.+}} : tensor<64xi32>(%{{.+}}, %{{.+}}, %{{.+}}) : tensor<512xbf16>, tensor<256xbf16>, tensor<256xbf16> -> tensor<512xbf16>, tensor<64xf32>
  %0:2 = exec.attention <batch_size = 1, head_count = 2, kv_head_count = 1, query_length = 32, key_length = 32, head_dim = 8, scale = 1.000000e+00 : f64, causal = true, dropout = 5.000000e-01 : f64> mask %bits : tensor<64xi32> dropout_mask %bits : tensor<64xi32>(%query, %key, %key) : tensor<512xbf16>, tensor<256xbf16>, tensor<256xbf16> -> tensor<512xbf16>, tensor<64xf32>
  return
}

// CHECK-LABEL: func.func @attention_backward(
func.func @attention_backward(%query: tensor<512xbf16>, %key: tensor<256xbf16>, %log_sum_exp: tensor<64xf32>) {
  // CHECK: exec.attention_backward <batch_size = 1, head_count = 2, kv_head_count = 1, query_length = 32, key_length = 32, head_dim = 8, scale = 1.000000e+00 : f64, causal = true, dropout = 0.000000e+00 : f64>(%{{.+}}, %{{.+}}, %{{.+}}, %{{.+}}, %{{.+}}, %{{.+}}) : tensor<512xbf16>, tensor<256xbf16>, tensor<256xbf16>, tensor<512xbf16>, tensor<64xf32>, tensor<512xbf16> -> tensor<512xbf16>, tensor<256xbf16>, tensor<256xbf16>
  %0:3 = exec.attention_backward <batch_size = 1, head_count = 2, kv_head_count = 1, query_length = 32, key_length = 32, head_dim = 8, scale = 1.000000e+00 : f64, causal = true, dropout = 0.000000e+00 : f64>(%query, %key, %key, %query, %log_sum_exp, %query) : tensor<512xbf16>, tensor<256xbf16>, tensor<256xbf16>, tensor<512xbf16>, tensor<64xf32>, tensor<512xbf16> -> tensor<512xbf16>, tensor<256xbf16>, tensor<256xbf16>
  return
}

// CHECK-LABEL: func.func @all_reduce(
func.func @all_reduce(%x: tensor<4xf32>) {
  // CHECK: exec.collective allreduce sum %{{.+}} on #dist.mesh<@world ["dp" = 2] ranks [0, 1]> axes [0] channel 1 : tensor<4xf32> -> tensor<4xf32>
  %0 = exec.collective allreduce sum %x on #dist.mesh<@world ["dp" = 2] ranks [0, 1]> axes [0] channel 1 : tensor<4xf32> -> tensor<4xf32>
  return
}

// CHECK-LABEL: func.func @all_gather(
func.func @all_gather(%x: tensor<4xf32>) {
  // CHECK: exec.collective allgather sum %{{.+}} on #dist.mesh<@world ["dp" = 2] ranks [0, 1]> axes [0] channel 1 : tensor<4xf32> -> tensor<8xf32>
  %0 = exec.collective allgather sum %x on #dist.mesh<@world ["dp" = 2] ranks [0, 1]> axes [0] channel 1 : tensor<4xf32> -> tensor<8xf32>
  return
}

// CHECK-LABEL: func.func @reduce_scatter(
func.func @reduce_scatter(%x: tensor<4xf32>) {
  // CHECK: exec.collective reducescatter sum %{{.+}} on #dist.mesh<@world ["dp" = 2] ranks [0, 1]> axes [0] channel 1 : tensor<4xf32> -> tensor<2xf32>
  %0 = exec.collective reducescatter sum %x on #dist.mesh<@world ["dp" = 2] ranks [0, 1]> axes [0] channel 1 : tensor<4xf32> -> tensor<2xf32>
  return
}

// CHECK-LABEL: func.func @exchange(
func.func @exchange(%x: tensor<4xf32>) {
  // CHECK: exec.exchange(%{{.+}}) peers [#exec.rank_dependent_int<0 rank [1, 0]>, #exec.rank_dependent_int<0 rank [1, 0]>] channel 2 : (tensor<4xf32>) -> tensor<4xf32>
  %0 = exec.exchange(%x) peers [#exec.rank_dependent_int<0 rank [1, 0]>, #exec.rank_dependent_int<0 rank [1, 0]>] channel 2 : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// CHECK-LABEL: func.func @copy(
func.func @copy(%x: tensor<4xf32>) {
  // CHECK: exec.copy %{{.+}} to_host : tensor<4xf32>
  %0 = exec.copy %x to_host : tensor<4xf32>
  return
}

// CHECK-LABEL: func.func @launch(
func.func @launch(%buffer: memref<4xf32>) {
  // CHECK: exec.fragment "step" {
  exec.fragment "step" {
    // CHECK: exec.launch on compute writes(%{{.+}} : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>] {
    exec.launch on compute writes(%buffer : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>] {
      // CHECK: exec.zero : tensor<4xf32>
      %0 = exec.zero : tensor<4xf32>
    }
  }
  return
}

// CHECK-LABEL: func.func @fused_gemm(
func.func @fused_gemm(%buffer: memref<4xf32>, %output: memref<4xf32>) {
  // CHECK: exec.fragment "step" {
  exec.fragment "step" {
    // CHECK: exec.fused_gemm {
    exec.fused_gemm {
      // CHECK: exec.launch on compute reads(%{{.+}}, %{{.+}} : memref<4xf32>, memref<4xf32>) writes(%{{.+}} : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>, #exec.buffer_access<<0, 4 : 1>>, #exec.buffer_access<<0, 4 : 1>>] {
      exec.launch on compute reads(%buffer, %buffer : memref<4xf32>, memref<4xf32>) writes(%output : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>, #exec.buffer_access<<0, 4 : 1>>, #exec.buffer_access<<0, 4 : 1>>] {
      ^bb0(%lhs: tensor<4xf32>, %rhs: tensor<4xf32>):
        // CHECK: exec.matmul<batch = 1, m = 2, n = 2, k = 2> %{{.+}}, %{{.+}} : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
        %0 = exec.matmul<batch = 1, m = 2, n = 2, k = 2> %lhs, %rhs : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>
      }
      // CHECK: exec.launch @epilogue on compute reads(%{{.+}} : memref<4xf32>) writes(%{{.+}} : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>, #exec.buffer_access<<0, 4 : 1>>] scalars [#exec.rank_dependent_int<0 rank [0, 4]>] reusable [1, 0]
      exec.launch @epilogue on compute reads(%output : memref<4xf32>) writes(%buffer : memref<4xf32>) at [#exec.buffer_access<<0, 4 : 1>>, #exec.buffer_access<<0, 4 : 1>>] scalars [#exec.rank_dependent_int<0 rank [0, 4]>] reusable [1, 0]
    }
  }
  return
}

// CHECK-LABEL: func.func @schedule(
func.func @schedule() {
  // CHECK: exec.begin_fragment "forward"
  exec.begin_fragment "forward"
  // CHECK: exec.begin_fragment "update"
  exec.begin_fragment "update"
  // CHECK: exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>, #exec.task<fragment = 0, micro_batch = 1, frames = [256]>] update [#exec.task<fragment = 1>] device_bytes 512 host_bytes 0
  exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>, #exec.task<fragment = 0, micro_batch = 1, frames = [256]>] update [#exec.task<fragment = 1>] device_bytes 512 host_bytes 0
  return
}

// CHECK-LABEL: func.func @bucket(
func.func @bucket() {
  // CHECK: exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  return
}

// CHECK-LABEL: func.func @initialize_weights(
func.func @initialize_weights(%x: tensor<4xf32>) {
  // CHECK: exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  // CHECK: exec.initialize_weights %{{.+}} with %{{.+}} : memref<128xf32>, tensor<4xf32>
  exec.initialize_weights %bucket with %x : memref<128xf32>, tensor<4xf32>
  return
}

// CHECK-LABEL: func.func @refresh_weights(
func.func @refresh_weights() {
  // CHECK: exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  // CHECK: exec.refresh_weights %{{.+}} : memref<128xf32>
  exec.refresh_weights %bucket : memref<128xf32>
  return
}

// CHECK-LABEL: func.func @read_weights(
func.func @read_weights() {
  // CHECK: exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  // CHECK: exec.read_weights %{{.+}} : (memref<128xf32>) -> (tensor<128xf32>, tensor<128xbf16>)
  %0:2 = exec.read_weights %bucket : (memref<128xf32>) -> (tensor<128xf32>, tensor<128xbf16>)
  return
}

// CHECK-LABEL: func.func @zero_gradients(
func.func @zero_gradients() {
  // CHECK: exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  // CHECK: exec.zero_gradients %{{.+}} : memref<128xf32>
  exec.zero_gradients %bucket : memref<128xf32>
  return
}

// CHECK-LABEL: func.func @add_gradient(
func.func @add_gradient(%x: tensor<4xf32>) {
  // CHECK: exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  // CHECK: exec.add_gradient %{{.+}} to %{{.+}}[0] : tensor<4xf32>, memref<128xf32>
  exec.add_gradient %x to %bucket[0] : tensor<4xf32>, memref<128xf32>
  return
}

// CHECK-LABEL: func.func @reduce_totals(
func.func @reduce_totals(%scalar: tensor<1xf32>) {
  // CHECK: exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  // CHECK: exec.reduce_totals %{{.+}}, %{{.+}} : (tensor<1xf32>, memref<128xf32>) -> tensor<2xf32>
  %0 = exec.reduce_totals %scalar, %bucket : (tensor<1xf32>, memref<128xf32>) -> tensor<2xf32>
  return
}

// CHECK-LABEL: func.func @loss_scale(
func.func @loss_scale() {
  // CHECK: exec.loss_scale
  %0 = exec.loss_scale
  return
}

// CHECK-LABEL: func.func @optimizer_step(
func.func @optimizer_step(%scalar: tensor<1xf32>, %flag: tensor<1xi1>, %counter: memref<1xi64>) {
  // CHECK: exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  %bucket = exec.bucket 0 [#exec.bucket_member<label = "weight", layout = <#dist.mesh<@world ["dp" = 2] ranks [0, 1]>, [4]>, offset = 0, size = 4>] {rule = @sgd} : memref<128xf32>
  // CHECK: exec.optimizer_step %{{.+}} : memref<1xi64> loss %{{.+}} squared_norm %{{.+}} gradient_norm %{{.+}} gradient_scale %{{.+}} index_error %{{.+}} loss_scale %{{.+}} can_skip %{{.+}} buckets %{{.+}} : memref<128xf32> {
  %0:2 = exec.optimizer_step %counter : memref<1xi64> loss %scalar squared_norm %scalar gradient_norm %scalar gradient_scale %scalar index_error %scalar loss_scale %scalar can_skip %flag buckets %bucket : memref<128xf32> {
  }
  return
}

// CHECK: exec.update_rule @sgd states ["momentum"] {
exec.update_rule @sgd states ["momentum"] {
^bb0(%weight: tensor<1xf32>, %gradient: tensor<1xf32>, %learning_rate_scale: tensor<1xf32>, %update_count: tensor<1xf32>, %momentum: tensor<1xf32>):
  // CHECK: exec.map subtract %{{.+}}, %{{.+}} : (tensor<1xf32>, tensor<1xf32>) -> tensor<1xf32>
  %0 = exec.map subtract %weight, %gradient : (tensor<1xf32>, tensor<1xf32>) -> tensor<1xf32>
  // CHECK: exec.yield %{{.+}}, %{{.+}}
  exec.yield %0, %momentum : tensor<1xf32>, tensor<1xf32>
}

// CHECK-LABEL: func.func @update(
func.func @update(%x: tensor<4xf32>, %buffer: memref<4xf32>, %output: memref<4xf32>, %half_buffer: memref<4xbf16>, %scalar: tensor<1xf32>, %counter: memref<1xi64>) {
  // CHECK: exec.optimizer_step %{{.+}} : memref<1xi64> loss %{{.+}} squared_norm %{{.+}} gradient_norm %{{.+}} gradient_scale %{{.+}} {
  %0:2 = exec.optimizer_step %counter : memref<1xi64> loss %scalar squared_norm %scalar gradient_norm %scalar gradient_scale %scalar {
    // CHECK: exec.update @sgd gradient %{{.+}} : tensor<4xf32> weights %{{.+}} : memref<4xf32> states %{{.+}} : memref<4xf32> compute_weights %{{.+}} : memref<4xbf16>
    exec.update @sgd gradient %x : tensor<4xf32> weights %buffer : memref<4xf32> states %output : memref<4xf32> compute_weights %half_buffer : memref<4xbf16>
  }
  return
}

// CHECK: exec.kernel @kernel attributes {alignments = array<i32: 4, 4, 1>, columns = 4 : i64, operandCount = 2 : i64, rows = 2 : i64} {
exec.kernel @kernel attributes {alignments = array<i32: 4, 4, 1>, columns = 4 : i64, operandCount = 2 : i64, rows = 2 : i64} {
  // CHECK: exec.load {indexMap = #exec.index_map<0, 8 : 1>, pointer = 0 : i32, width = 0 : i64} : () -> f32
  %0 = exec.load {indexMap = #exec.index_map<0, 8 : 1>, pointer = 0 : i32, width = 0 : i64} : () -> f32
  // CHECK: exec.global_index {indexMap = #exec.index_map<0, 8 : 1>, scalar = 0 : i32} : () -> i64
  %1 = exec.global_index {indexMap = #exec.index_map<0, 8 : 1>, scalar = 0 : i32} : () -> i64
  // CHECK: exec.row_reduce %{{.+}} {combiner = 0 : i32} : (f32) -> f32
  %2 = exec.row_reduce %0 {combiner = 0 : i32} : (f32) -> f32
  // CHECK: exec.store %{{.+}} {indexMap = #exec.index_map<0, 8 : 1>, pointer = 1 : i32} : (f32) -> ()
  exec.store %0 {indexMap = #exec.index_map<0, 8 : 1>, pointer = 1 : i32} : (f32) -> ()
  // CHECK: exec.store_column_reduction %{{.+}} {combiner = 0 : i32, groups = 1 : i64, pointer = 1 : i32} : (f32) -> ()
  exec.store_column_reduction %0 {combiner = 0 : i32, groups = 1 : i64, pointer = 1 : i32} : (f32) -> ()
  // CHECK: exec.scatter_add %{{.+}}, %{{.+}} {pointer = 1 : i32} : (f32, i64) -> ()
  exec.scatter_add %0, %1 {pointer = 1 : i32} : (f32, i64) -> ()
}
