// RUN: meshwright-opt %s --generate-kernels | FileCheck %s --implicit-check-not=.entry

// The launch attribute is the entry offset, the block count and the thread count.
module {
  // An element-wise kernel has a block for each 4096 elements.
  // CHECK-LABEL: exec.kernel @elementwise
  // CHECK-SAME: blocks = 3, threads = 1, bytes = "{{.+}}">
  exec.kernel @elementwise attributes {rows = 1, columns = 10000, operandCount = 2,
      alignments = array<i32: 1, 1>} {
    %x = exec.load {pointer = 0 : i32, indexMap = #exec.index_map<0, 10000 : 1>, width = 0} : () -> f32
    %y = exec.map exp %x : (f32) -> f32
    exec.store %y {pointer = 1 : i32, indexMap = #exec.index_map<0, 10000 : 1>} : (f32) -> ()
  }

  // A row reduction has a block for each row.
  // CHECK-LABEL: exec.kernel @row_sum
  // CHECK-SAME: blocks = 8, threads = 1,
  exec.kernel @row_sum attributes {rows = 8, columns = 1024, operandCount = 2,
      alignments = array<i32: 8, 8>} {
    %x = exec.load {pointer = 0 : i32, indexMap = #exec.index_map<0, 8192 : 1>, width = 0} : () -> f32
    %sum = exec.row_reduce %x {combiner = 0 : i32} : (f32) -> f32
    exec.store %sum {pointer = 1 : i32, indexMap = #exec.index_map<0, 8 : 1, 1024 : 0>, perRow} : (f32) -> ()
  }
}
