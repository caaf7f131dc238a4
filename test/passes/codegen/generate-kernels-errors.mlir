// RUN: meshwright-opt %s --generate-kernels --split-input-file --verify-diagnostics -o /dev/null

// Positive controls: each function on the type that it supports.
module {
  exec.kernel @sqrt attributes {rows = 1, columns = 64, operandCount = 2,
      alignments = array<i32: 8, 8>} {
    %x = exec.load {pointer = 0 : i32, indexMap = #exec.index_map<0, 64 : 1>, width = 0} : () -> f32
    %y = exec.map sqrt %x : (f32) -> f32
    exec.store %y {pointer = 1 : i32, indexMap = #exec.index_map<0, 64 : 1>} : (f32) -> ()
  }
  exec.kernel @not attributes {rows = 1, columns = 64, operandCount = 2,
      alignments = array<i32: 8, 8>} {
    %x = exec.load {pointer = 0 : i32, indexMap = #exec.index_map<0, 64 : 1>, width = 0} : () -> i32
    %y = exec.map not %x : (i32) -> i32
    exec.store %y {pointer = 1 : i32, indexMap = #exec.index_map<0, 64 : 1>} : (i32) -> ()
  }
}

// -----

module {
  exec.kernel @sqrt attributes {rows = 1, columns = 64, operandCount = 2,
      alignments = array<i32: 8, 8>} {
    %x = exec.load {pointer = 0 : i32, indexMap = #exec.index_map<0, 64 : 1>, width = 0} : () -> i32
    // expected-error @below {{applies sqrt to 'i32'; expected f32}}
    %y = exec.map sqrt %x : (i32) -> i32
    exec.store %y {pointer = 1 : i32, indexMap = #exec.index_map<0, 64 : 1>} : (i32) -> ()
  }
}

// -----

module {
  exec.kernel @not attributes {rows = 1, columns = 64, operandCount = 2,
      alignments = array<i32: 8, 8>} {
    %x = exec.load {pointer = 0 : i32, indexMap = #exec.index_map<0, 64 : 1>, width = 0} : () -> f32
    // expected-error @below {{applies not to 'f32'; expected an integer type}}
    %y = exec.map not %x : (f32) -> f32
    exec.store %y {pointer = 1 : i32, indexMap = #exec.index_map<0, 64 : 1>} : (f32) -> ()
  }
}

// -----

// The positive controls of the next two are in generate-kernels-fused-gemm.mlir.
module {
  // expected-error @below {{has a fused GEMM, but runs on the CPU; expected a CUDA kernel}}
  exec.kernel @gemm attributes {rows = 1, columns = 262144, operandCount = 4,
      alignments = array<i32: 8, 8, 8, 8>,
      fusedGemm = #exec.fused_gemm<m = 512, n = 512, k = 128, transposed = false, bias = false, stores_output = false, parts = [2]>} {
    %c = exec.load {pointer = 2 : i32, indexMap = #exec.index_map<0, 262144 : 1>, width = 0} : () -> f16
    %x = exec.map convert %c : (f16) -> f32
    %y = exec.map tanh %x : (f32) -> f32
    %z = exec.map convert %y : (f32) -> f16
    exec.store %z {pointer = 3 : i32, indexMap = #exec.index_map<0, 262144 : 1>} : (f16) -> ()
  }
}

// -----

module attributes {dist.options = #dist.options<device = cuda>} {
  // expected-error @below {{has a fused GEMM with the result pointers array<i32: 3>; expected a load from one of them}}
  exec.kernel @gemm attributes {rows = 1, columns = 262144, operandCount = 4,
      alignments = array<i32: 8, 8, 8, 8>,
      fusedGemm = #exec.fused_gemm<m = 512, n = 512, k = 128, transposed = false, bias = false, stores_output = false, parts = [3]>} {
    %c = exec.load {pointer = 2 : i32, indexMap = #exec.index_map<0, 262144 : 1>, width = 0} : () -> f16
    %x = exec.map convert %c : (f16) -> f32
    %y = exec.map tanh %x : (f32) -> f32
    %z = exec.map convert %y : (f32) -> f16
    exec.store %z {pointer = 3 : i32, indexMap = #exec.index_map<0, 262144 : 1>} : (f16) -> ()
  }
}
