// RUN: meshwright-opt %s --split-input-file --verify-diagnostics -o /dev/null

// Tests the verifiers of kernels and the ops of their bodies.
// Each valid case is followed by variants that violate one invariant.

// Valid kernel.
exec.kernel @kernel attributes {alignments = array<i32: 4, 4, 1>, columns = 4 : i64, operandCount = 2 : i64, rows = 2 : i64} {
  %0 = exec.load {indexMap = #exec.index_map<0, 8 : 1>, pointer = 0 : i32, width = 0 : i64} : () -> f32
  exec.store %0 {indexMap = #exec.index_map<0, 8 : 1>, pointer = 1 : i32} : (f32) -> ()
}

// -----

// Kernel with empty grid.
// expected-error @+1 {{has a grid of 0 by 4; expected at least 1 by 1}}
exec.kernel @kernel attributes {alignments = array<i32: 4, 4, 1>, columns = 4 : i64, operandCount = 2 : i64, rows = 0 : i64} {
  %0 = exec.load {indexMap = #exec.index_map<0, 8 : 1>, pointer = 0 : i32, width = 0 : i64} : () -> f32
  exec.store %0 {indexMap = #exec.index_map<0, 8 : 1>, pointer = 1 : i32} : (f32) -> ()
}

// -----

// Kernel with too few alignments.
// expected-error @+1 {{has 1 alignments for 2 operands}}
exec.kernel @kernel attributes {alignments = array<i32: 4>, columns = 4 : i64, operandCount = 2 : i64, rows = 2 : i64} {
  %0 = exec.load {indexMap = #exec.index_map<0, 8 : 1>, pointer = 0 : i32, width = 0 : i64} : () -> f32
  exec.store %0 {indexMap = #exec.index_map<0, 8 : 1>, pointer = 1 : i32} : (f32) -> ()
}

// -----

// Kernel with out.
exec.kernel @kernel attributes {alignments = array<i32: 4, 4, 1>, columns = 4 : i64, operandCount = 2 : i64, rows = 2 : i64} {
  // expected-error @+1 {{uses pointer 2, but its kernel has 2}}
  %0 = exec.load {indexMap = #exec.index_map<0, 8 : 1>, pointer = 2 : i32, width = 0 : i64} : () -> f32
  exec.store %0 {indexMap = #exec.index_map<0, 8 : 1>, pointer = 1 : i32} : (f32) -> ()
}

// -----

// Kernel with out.
exec.kernel @kernel attributes {alignments = array<i32: 4, 4, 1>, columns = 4 : i64, operandCount = 2 : i64, rows = 2 : i64} {
  %0 = exec.load {indexMap = #exec.index_map<0, 8 : 1>, pointer = 0 : i32, width = 0 : i64} : () -> f32
  // expected-error @+1 {{uses pointer 2, but its kernel has 2}}
  exec.store %0 {indexMap = #exec.index_map<0, 8 : 1>, pointer = 2 : i32} : (f32) -> ()
}

// -----

// Valid global index.
exec.kernel @kernel attributes {alignments = array<i32: 4, 4, 1>, columns = 4 : i64, operandCount = 2 : i64, rows = 2 : i64} {
  %0 = exec.load {indexMap = #exec.index_map<0, 8 : 1>, pointer = 0 : i32, width = 0 : i64} : () -> f32
  %1 = exec.global_index {indexMap = #exec.index_map<0, 8 : 1>, scalar = 0 : i32} : () -> i64
}

// -----

// Global index with out.
exec.kernel @kernel attributes {alignments = array<i32: 4, 4, 1>, columns = 4 : i64, operandCount = 2 : i64, rows = 2 : i64} {
  %0 = exec.load {indexMap = #exec.index_map<0, 8 : 1>, pointer = 0 : i32, width = 0 : i64} : () -> f32
  // expected-error @+1 {{uses scalar 1, but its kernel has 1}}
  %1 = exec.global_index {indexMap = #exec.index_map<0, 8 : 1>, scalar = 1 : i32} : () -> i64
}

// -----

// Valid row reduction.
exec.kernel @kernel attributes {alignments = array<i32: 4, 4, 1>, columns = 4 : i64, operandCount = 2 : i64, rows = 2 : i64} {
  %0 = exec.load {indexMap = #exec.index_map<0, 8 : 1>, pointer = 0 : i32, width = 0 : i64} : () -> f32
  %2 = exec.row_reduce %0 {combiner = 0 : i32} : (f32) -> f32
}

// -----

// Row reduction with wrong result type.
exec.kernel @kernel attributes {alignments = array<i32: 4, 4, 1>, columns = 4 : i64, operandCount = 2 : i64, rows = 2 : i64} {
  %0 = exec.load {indexMap = #exec.index_map<0, 8 : 1>, pointer = 0 : i32, width = 0 : i64} : () -> f32
  // expected-error @+1 {{the element type of the result is 'i32'; expected 'f32'}}
  %2 = exec.row_reduce %0 {combiner = 0 : i32} : (f32) -> i32
}

// -----

// Valid column reduction.
exec.kernel @kernel attributes {alignments = array<i32: 4, 4, 1>, columns = 4 : i64, operandCount = 2 : i64, rows = 2 : i64} {
  %0 = exec.load {indexMap = #exec.index_map<0, 8 : 1>, pointer = 0 : i32, width = 0 : i64} : () -> f32
  exec.store_column_reduction %0 {combiner = 0 : i32, groups = 1 : i64, pointer = 1 : i32} : (f32) -> ()
}

// -----

// Column reduction with out.
exec.kernel @kernel attributes {alignments = array<i32: 4, 4, 1>, columns = 4 : i64, operandCount = 2 : i64, rows = 2 : i64} {
  %0 = exec.load {indexMap = #exec.index_map<0, 8 : 1>, pointer = 0 : i32, width = 0 : i64} : () -> f32
  // expected-error @+1 {{uses pointer 2, but its kernel has 2}}
  exec.store_column_reduction %0 {combiner = 0 : i32, groups = 1 : i64, pointer = 2 : i32} : (f32) -> ()
}

// -----

// Valid scatter add.
exec.kernel @kernel attributes {alignments = array<i32: 4, 4, 1>, columns = 4 : i64, operandCount = 2 : i64, rows = 2 : i64} {
  %0 = exec.load {indexMap = #exec.index_map<0, 8 : 1>, pointer = 0 : i32, width = 0 : i64} : () -> f32
  %1 = exec.global_index {indexMap = #exec.index_map<0, 8 : 1>, scalar = 0 : i32} : () -> i64
  exec.scatter_add %0, %1 {pointer = 1 : i32} : (f32, i64) -> ()
}

// -----

// Scatter add with out.
exec.kernel @kernel attributes {alignments = array<i32: 4, 4, 1>, columns = 4 : i64, operandCount = 2 : i64, rows = 2 : i64} {
  %0 = exec.load {indexMap = #exec.index_map<0, 8 : 1>, pointer = 0 : i32, width = 0 : i64} : () -> f32
  %1 = exec.global_index {indexMap = #exec.index_map<0, 8 : 1>, scalar = 0 : i32} : () -> i64
  // expected-error @+1 {{uses pointer 2, but its kernel has 2}}
  exec.scatter_add %0, %1 {pointer = 2 : i32} : (f32, i64) -> ()
}
