// RUN: meshwright-opt %s --generate-kernels | FileCheck %s --implicit-check-not=.volatile

module attributes {dist.options = #dist.options<device = cuda>} {
  // 256 threads per block each access 16 bytes, with the default cache policy.
  // CHECK-LABEL: exec.kernel @elementwise
  // CHECK-SAME: entry = 0, blocks = 8, threads = 256,
  // CHECK-SAME: .target sm_80
  // CHECK-SAME: .entry elementwise(
  // CHECK-SAME: ld.global.v4.b32
  // CHECK-SAME: ex2.approx.ftz.f32
  // CHECK-SAME: st.global.v4.b32
  exec.kernel @elementwise attributes {rows = 1, columns = 8192, operandCount = 2,
      alignments = array<i32: 8, 8>} {
    %x = exec.load {pointer = 0 : i32, indexMap = #exec.index_map<0, 8192 : 1>, width = 0} : () -> f32
    %y = exec.map exp %x : (f32) -> f32
    exec.store %y {pointer = 1 : i32, indexMap = #exec.index_map<0, 8192 : 1>} : (f32) -> ()
  }

  // A small in-place update uses streaming accesses.
  // CHECK-LABEL: exec.kernel @in_place
  // CHECK-SAME: ld.global.cs.v4.b32
  // CHECK-SAME: st.global.cs.v4.b32
  exec.kernel @in_place attributes {rows = 1, columns = 8192, operandCount = 1,
      alignments = array<i32: 8>} {
    %x = exec.load {pointer = 0 : i32, indexMap = #exec.index_map<0, 8192 : 1>, width = 0} : () -> f32
    %y = exec.map negate %x : (f32) -> f32
    exec.store %y {pointer = 0 : i32, indexMap = #exec.index_map<0, 8192 : 1>} : (f32) -> ()
  }

  // Streaming accesses are split according to the alignment of the operand.
  // CHECK-LABEL: exec.kernel @aligned_to_8_bytes
  // CHECK-SAME: ld.global.cs.v2.b32
  // CHECK-SAME: st.global.cs.v2.b32
  exec.kernel @aligned_to_8_bytes attributes {rows = 1, columns = 8192, operandCount = 1,
      alignments = array<i32: 2>} {
    %x = exec.load {pointer = 0 : i32, indexMap = #exec.index_map<0, 8192 : 1>, width = 0} : () -> f32
    %y = exec.map negate %x : (f32) -> f32
    exec.store %y {pointer = 0 : i32, indexMap = #exec.index_map<0, 8192 : 1>} : (f32) -> ()
  }

  // CHECK-LABEL: exec.kernel @aligned_to_4_bytes
  // CHECK-SAME: ld.global.cs.b32
  // CHECK-SAME: st.global.cs.b32
  exec.kernel @aligned_to_4_bytes attributes {rows = 1, columns = 8192, operandCount = 1,
      alignments = array<i32: 1>} {
    %x = exec.load {pointer = 0 : i32, indexMap = #exec.index_map<0, 8192 : 1>, width = 0} : () -> f32
    %y = exec.map negate %x : (f32) -> f32
    exec.store %y {pointer = 0 : i32, indexMap = #exec.index_map<0, 8192 : 1>} : (f32) -> ()
  }

  // CHECK-LABEL: exec.kernel @aligned_to_2_bytes
  // CHECK-SAME: ld.global.cs.b16
  // CHECK-SAME: st.global.cs.b16
  exec.kernel @aligned_to_2_bytes attributes {rows = 1, columns = 8192, operandCount = 1,
      alignments = array<i32: 1>} {
    %x = exec.load {pointer = 0 : i32, indexMap = #exec.index_map<0, 8192 : 1>, width = 0} : () -> bf16
    exec.store %x {pointer = 0 : i32, indexMap = #exec.index_map<0, 8192 : 1>} : (bf16) -> ()
  }

  // CHECK-LABEL: exec.kernel @aligned_to_1_byte
  // CHECK-SAME: ld.global.cs.b8
  // CHECK-SAME: st.global.cs.b8
  exec.kernel @aligned_to_1_byte attributes {rows = 1, columns = 8192, operandCount = 1,
      alignments = array<i32: 1>} {
    %x = exec.load {pointer = 0 : i32, indexMap = #exec.index_map<0, 8192 : 1>, width = 0} : () -> i1
    %y = exec.map not %x : (i1) -> i1
    exec.store %y {pointer = 0 : i32, indexMap = #exec.index_map<0, 8192 : 1>} : (i1) -> ()
  }

  // A row of 128 threads is reduced with shuffles, and then in shared memory.
  // CHECK-LABEL: exec.kernel @row_sum
  // CHECK-SAME: entry = 0, blocks = 4, threads = 256,
  // CHECK-SAME: shfl.sync.bfly
  // CHECK-SAME: st.shared
  // CHECK-SAME: bar.sync
  exec.kernel @row_sum attributes {rows = 8, columns = 1024, operandCount = 2,
      alignments = array<i32: 8, 8>} {
    %x = exec.load {pointer = 0 : i32, indexMap = #exec.index_map<0, 8192 : 1>, width = 0} : () -> f32
    %sum = exec.row_reduce %x {combiner = 0 : i32} : (f32) -> f32
    exec.store %sum {pointer = 1 : i32, indexMap = #exec.index_map<0, 8 : 1, 1024 : 0>, perRow} : (f32) -> ()
  }

  // A host kernel is compiled for the CPU, even in a CUDA program.
  // CHECK-LABEL: exec.kernel @offloaded
  // CHECK-SAME: blocks = 2, threads = 1,
  // CHECK-NOT: .entry
  exec.kernel @offloaded attributes {rows = 1, columns = 8192, operandCount = 2,
      alignments = array<i32: 8, 8>, host} {
    %x = exec.load {pointer = 0 : i32, indexMap = #exec.index_map<0, 8192 : 1>, width = 0} : () -> f32
    %y = exec.map exp %x : (f32) -> f32
    exec.store %y {pointer = 1 : i32, indexMap = #exec.index_map<0, 8192 : 1>} : (f32) -> ()
  }
}
