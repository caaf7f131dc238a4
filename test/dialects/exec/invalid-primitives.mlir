// RUN: meshwright-opt %s --split-input-file --verify-diagnostics -o /dev/null

// Tests the verifiers of the primitives on flat tensors.
// Each valid case is followed by variants that violate one invariant.

func.func @valid_constant() {
  %0 = exec.constant(1.000000e+00 : f64) : tensor<4xf32>
  return
}

// -----

func.func @constant_type_mismatch() {
  // expected-error @+1 {{for elements of 'i32'}}
  %0 = exec.constant(1.000000e+00 : f64) : tensor<4xi32>
  return
}

// -----

func.func @constant_not_flat() {
  // expected-error @+1 {{must be flat tensor}}
  %0 = exec.constant(1.000000e+00 : f64) : tensor<2x2xf32>
  return
}

// -----

func.func @valid_map(%x: tensor<4xf32>) {
  %0 = exec.map add %x, %x : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @map_operand_count(%x: tensor<4xf32>, %integers: tensor<4xi32>) {
  // expected-error @+1 {{the operand count is 3; expected 2}}
  %0 = exec.map add %x, %integers, %x : (tensor<4xf32>, tensor<4xi32>, tensor<4xf32>) -> tensor<7xbf16>
  return
}

// -----

func.func @map_element_count(%x: tensor<4xf32>, %x6: tensor<6xf32>) {
  // expected-error @+1 {{the element count of operand 1 is 6; expected 4}}
  %0 = exec.map add %x, %x6 : (tensor<4xf32>, tensor<6xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @map_operand_type(%x: tensor<4xf32>, %integers: tensor<4xi32>) {
  // expected-error @+1 {{the element type of operand 0 is 'i32'; expected 'f32'}}
  %0 = exec.map add %integers, %x : (tensor<4xi32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @map_half_precision(%half: tensor<4xbf16>) {
  // expected-error @+1 {{computes in 'bf16'; expected f32}}
  %0 = exec.map add %half, %half : (tensor<4xbf16>, tensor<4xbf16>) -> tensor<4xbf16>
  return
}

// -----

func.func @map_result_type(%x: tensor<4xf32>) {
  // expected-error @+1 {{the element type of the result is 'bf16'; expected 'f32'}}
  %0 = exec.map add %x, %x : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xbf16>
  return
}

// -----

func.func @valid_map_compare(%x: tensor<4xf32>) {
  %0 = exec.map less %x, %x : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xi1>
  return
}

// -----

func.func @map_compare_result_type(%x: tensor<4xf32>) {
  // expected-error @+1 {{the element type of the result is 'f32'; expected 'i1'}}
  %0 = exec.map less %x, %x : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @valid_map_select(%x: tensor<4xf32>, %mask: tensor<4xi1>) {
  %0 = exec.map select %mask, %x, %x : (tensor<4xi1>, tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @map_select_condition_type(%x: tensor<4xf32>) {
  // expected-error @+1 {{the element type of operand 0 is 'f32'; expected 'i1'}}
  %0 = exec.map select %x, %x, %x : (tensor<4xf32>, tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @valid_map_random(%positions: tensor<4xi64>) {
  %0 = exec.map random16 %positions, %positions, %positions : (tensor<4xi64>, tensor<4xi64>, tensor<4xi64>) -> tensor<4xi32>
  return
}

// -----

func.func @map_random_result_type(%positions: tensor<4xi64>) {
  // expected-error @+1 {{the element type of the result is 'i64'; expected 'i32'}}
  %0 = exec.map random16 %positions, %positions, %positions : (tensor<4xi64>, tensor<4xi64>, tensor<4xi64>) -> tensor<4xi64>
  return
}

// -----

func.func @valid_map_convert(%x: tensor<4xf32>) {
  %0 = exec.map convert %x : (tensor<4xf32>) -> tensor<4xbf16>
  return
}

// -----

func.func @map_convert_element_count(%x: tensor<4xf32>) {
  // expected-error @+1 {{the element count of operand 0 is 4; expected 2}}
  %0 = exec.map convert %x : (tensor<4xf32>) -> tensor<2xbf16>
  return
}

// -----

func.func @valid_index() {
  %0 = exec.index <<0, 4 : 1> + <0 rank [0, 4] micro_batch [0, 8]>> : tensor<4xi64>
  return
}

// -----

func.func @index_element_count() {
  // expected-error @+1 {{the element count is 3; expected 4}}
  %0 = exec.index <<0, 4 : 1> + <0 rank [0, 4] micro_batch [0, 8]>> : tensor<3xi64>
  return
}

// -----

func.func @valid_view(%x: tensor<4xf32>) {
  %0 = exec.view %x <<2, 2 : 1>> : tensor<4xf32> -> tensor<2xf32>
  return
}

// -----

func.func @view_out_of_bounds(%x: tensor<4xf32>) {
  // expected-error @+1 {{the result accesses up to element 5 of 4}}
  %0 = exec.view %x <<3, 2 : 1>> : tensor<4xf32> -> tensor<2xf32>
  return
}

// -----

func.func @view_element_count(%x: tensor<4xf32>) {
  // expected-error @+1 {{the element count of the result is 3; expected 2}}
  %0 = exec.view %x <<2, 2 : 1>> : tensor<4xf32> -> tensor<3xf32>
  return
}

// -----

func.func @view_element_type(%x: tensor<4xf32>) {
  // expected-error @+1 {{the element type of the result is 'i32'; expected 'f32'}}
  %0 = exec.view %x <<2, 2 : 1>> : tensor<4xf32> -> tensor<2xi32>
  return
}

// -----

func.func @valid_reduce_rows(%x: tensor<4xf32>) {
  %0 = exec.reduce_rows sum %x : tensor<4xf32> -> tensor<2xf32>
  return
}

// -----

func.func @reduce_rows_row_count(%x: tensor<4xf32>) {
  // expected-error @+1 {{the source's element count is 4; expected a multiple of 3}}
  %0 = exec.reduce_rows sum %x : tensor<4xf32> -> tensor<3xf32>
  return
}

// -----

func.func @reduce_rows_element_type(%x: tensor<4xf32>) {
  // expected-error @+1 {{the element type of the result is 'i32'; expected 'f32'}}
  %0 = exec.reduce_rows sum %x : tensor<4xf32> -> tensor<2xi32>
  return
}

// -----

func.func @valid_reduce_columns(%x: tensor<4xf32>) {
  %0 = exec.reduce_columns max %x {columns = 2 : i64} : tensor<4xf32> -> tensor<2xf32>
  return
}

// -----

func.func @reduce_columns_source_size(%x: tensor<4xf32>) {
  // expected-error @+1 {{the source's element count is 4; expected a multiple of 3}}
  %0 = exec.reduce_columns max %x {columns = 3 : i64} : tensor<4xf32> -> tensor<2xf32>
  return
}

// -----

func.func @reduce_columns_result_size(%x: tensor<4xf32>) {
  // expected-error @+1 {{the result's element count is 3; expected a multiple of 2}}
  %0 = exec.reduce_columns max %x {columns = 2 : i64} : tensor<4xf32> -> tensor<3xf32>
  return
}

// -----

func.func @reduce_columns_element_type(%x: tensor<4xf32>) {
  // expected-error @+1 {{the element type of the result is 'i32'; expected 'f32'}}
  %0 = exec.reduce_columns max %x {columns = 2 : i64} : tensor<4xf32> -> tensor<2xi32>
  return
}

// -----

func.func @valid_gather(%x6: tensor<6xf32>, %indices: tensor<2xi64>) {
  %0 = exec.gather %x6, %indices : (tensor<6xf32>, tensor<2xi64>) -> tensor<4xf32>
  return
}

// -----

func.func @gather_index_type(%x6: tensor<6xf32>, %indices32: tensor<2xi32>) {
  // expected-error @+1 {{of 'i32'; expected i64}}
  %0 = exec.gather %x6, %indices32 : (tensor<6xf32>, tensor<2xi32>) -> tensor<4xf32>
  return
}

// -----

func.func @gather_result_size(%x6: tensor<6xf32>, %indices: tensor<2xi64>) {
  // expected-error @+1 {{is 3; expected a multiple of 2}}
  %0 = exec.gather %x6, %indices : (tensor<6xf32>, tensor<2xi64>) -> tensor<3xf32>
  return
}

// -----

func.func @gather_row_length(%x6: tensor<6xf32>, %indices: tensor<2xi64>) {
  // expected-error @+1 {{the table's element count is 6; expected a multiple of 4}}
  %0 = exec.gather %x6, %indices : (tensor<6xf32>, tensor<2xi64>) -> tensor<8xf32>
  return
}

// -----

func.func @gather_element_type(%x6: tensor<6xf32>, %indices: tensor<2xi64>) {
  // expected-error @+1 {{the element type of the result is 'i32'; expected 'f32'}}
  %0 = exec.gather %x6, %indices : (tensor<6xf32>, tensor<2xi64>) -> tensor<4xi32>
  return
}

// -----

func.func @valid_scatter(%x: tensor<4xf32>, %x6: tensor<6xf32>, %indices: tensor<2xi64>) {
  %0 = exec.scatter %x6, %indices, %x : (tensor<6xf32>, tensor<2xi64>, tensor<4xf32>) -> tensor<6xf32>
  return
}

// -----

func.func @scatter_result_type(%x: tensor<4xf32>, %x6: tensor<6xf32>, %indices: tensor<2xi64>) {
  // expected-error @+1 {{the result type is 'tensor<4xf32>'; expected 'tensor<6xf32>'}}
  %0 = exec.scatter %x6, %indices, %x : (tensor<6xf32>, tensor<2xi64>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @scatter_row_length(%x6: tensor<6xf32>, %x8: tensor<8xf32>, %indices: tensor<2xi64>) {
  // expected-error @+1 {{the table's element count is 6; expected a multiple of 4}}
  %0 = exec.scatter %x6, %indices, %x8 : (tensor<6xf32>, tensor<2xi64>, tensor<8xf32>) -> tensor<6xf32>
  return
}

// -----

func.func @valid_insert_slices(%x2: tensor<2xf32>) {
  %0 = exec.insert_slices %x2 {padded, bufferAccesses = [#exec.buffer_access<<1, 2 : 1>>]} : (tensor<2xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @insert_slices_overlapping(%x2: tensor<2xf32>) {
  // expected-error @+1 {{with 4 of 3 elements}}
  %0 = exec.insert_slices %x2, %x2 {bufferAccesses = [#exec.buffer_access<<0, 2 : 1>>, #exec.buffer_access<<1, 2 : 1>>]}
      : (tensor<2xf32>, tensor<2xf32>) -> tensor<3xf32>
  return
}

// -----

func.func @insert_slices_access_count(%x2: tensor<2xf32>) {
  // expected-error @+1 {{count is 0; expected 1}}
  %0 = exec.insert_slices %x2 {padded, bufferAccesses = []} : (tensor<2xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @insert_slices_out_of_bounds(%x2: tensor<2xf32>) {
  // expected-error @+1 {{accesses up to element 5 of 4}}
  %0 = exec.insert_slices %x2 {padded, bufferAccesses = [#exec.buffer_access<<3, 2 : 1>>]} : (tensor<2xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @view_before_start(%x: tensor<4xf32>) {
  %control = exec.view %x <<1, 2 : 1> + <0 rank [0, -1]>> : tensor<4xf32> -> tensor<2xf32>
  // expected-error @+1 {{the result starts at element -1; expected an in-bounds access}}
  %invalid = exec.view %x <<1, 2 : 1> + <0 rank [0, -2]>> : tensor<4xf32> -> tensor<2xf32>
  return
}
