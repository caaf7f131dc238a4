// RUN: meshwright-opt %s --generate-kernels | FileCheck %s

// A kernel with a GEMM gets both standalone code and a fused sm_90a variant. A
// cluster computes 256 x 256 elements, so 512 x 512 needs at most four.
module attributes {dist.options = #dist.options<device = cuda>} {
  // CHECK-LABEL: exec.kernel @bf16_transposed_with_bias
  // CHECK-SAME: code = #exec.kernel_code<{{[^"]*}}"{{[^"]*}}.target sm_80
  // CHECK-SAME: fusedCode = #exec.fused_gemm_code<max_clusters = 4, threads = 640, shared_bytes = 215088,
  // CHECK-SAME: .target sm_90a
  // CHECK-SAME: mbarrier.init
  // CHECK-SAME: setmaxnreg.inc.sync.aligned.u32 160;
  // CHECK-SAME: stmatrix
  // CHECK-SAME: wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {sum0, {{[^;]*}}, 1, 1, 0, 0;
  exec.kernel @bf16_transposed_with_bias attributes {rows = 1, columns = 262144, operandCount = 5,
      alignments = array<i32: 8, 8, 8, 8, 8>,
      fusedGemm = #exec.fused_gemm<m = 512, n = 512, k = 128, transposed = true, bias = true, stores_output = true, parts = [3]>} {
    %c = exec.load {pointer = 3 : i32, indexMap = #exec.index_map<0, 262144 : 1>, width = 0} : () -> bf16
    %x = exec.map convert %c : (bf16) -> f32
    %y = exec.map tanh %x : (f32) -> f32
    %z = exec.map convert %y : (f32) -> bf16
    exec.store %z {pointer = 4 : i32, indexMap = #exec.index_map<0, 262144 : 1>} : (bf16) -> ()
  }

  // B is [k, n], so wgmma transposes it.
  // CHECK-LABEL: exec.kernel @f16_row_major
  // CHECK-SAME: fusedCode =
  // CHECK-SAME: wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {sum0, {{[^;]*}}, 1, 1, 0, 1;
  exec.kernel @f16_row_major attributes {rows = 1, columns = 262144, operandCount = 4,
      alignments = array<i32: 8, 8, 8, 8>,
      fusedGemm = #exec.fused_gemm<m = 512, n = 512, k = 128, transposed = false, bias = false, stores_output = false, parts = [2]>} {
    %c = exec.load {pointer = 2 : i32, indexMap = #exec.index_map<0, 262144 : 1>, width = 0} : () -> f16
    %x = exec.map convert %c : (f16) -> f32
    %y = exec.map tanh %x : (f32) -> f32
    %z = exec.map convert %y : (f32) -> f16
    exec.store %z {pointer = 3 : i32, indexMap = #exec.index_map<0, 262144 : 1>} : (f16) -> ()
  }
}
