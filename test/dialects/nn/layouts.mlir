// RUN: meshwright-opt %s --split-input-file --verify-diagnostics -o /dev/null

#mesh = #dist.mesh<@world ["tp" = 2] ranks [0, 1]>
!replicated = tensor<4x4xf32, #dist.layout<#mesh, [4, 4]>>
!rows = tensor<4x4xf32, #dist.layout<#mesh, [4 ["tp"], 4]>>
!columns = tensor<4x4xf32, #dist.layout<#mesh, [4, 4 ["tp"]]>>
!partial = tensor<4x4xf32, #dist.layout<#mesh, [4, 4], sum "tp">>

// Each valid op here has an invalid variant below.
func.func @valid(%replicated: !replicated, %rows: !rows, %columns: !columns, %partial: !partial) {
  %0 = nn.relu %rows : !rows
  %1 = nn.add %partial, %partial : !partial
  %2 = nn.softmax %rows : !rows
  %3 = nn.linear %columns, %columns : (!columns, !columns) -> !partial
  %4 = nn.linear %rows, %replicated : (!rows, !replicated) -> !rows
  %5 = nn.linear_grad %rows of %4 wrt [1] : (!rows, !rows) -> !partial
  return
}

// -----

#mesh = #dist.mesh<@world ["tp" = 2] ranks [0, 1]>
!replicated = tensor<4x4xf32, #dist.layout<#mesh, [4, 4]>>
!partial = tensor<4x4xf32, #dist.layout<#mesh, [4, 4], sum "tp">>

func.func @nonlinear_op_on_partial(%x: !partial) {
  // expected-error @+1 {{has operand 0 partial along axis "tp", which it cannot propagate}}
  %0 = nn.relu %x : (!partial) -> !replicated
  return
}

// -----

#mesh = #dist.mesh<@world ["tp" = 2] ranks [0, 1]>
!replicated = tensor<4x4xf32, #dist.layout<#mesh, [4, 4]>>
!partial = tensor<4x4xf32, #dist.layout<#mesh, [4, 4], sum "tp">>

func.func @replicated_added_to_partial(%x: !partial, %y: !replicated) {
  // expected-error @+1 {{has operand 0 partial along axis "tp", which it cannot propagate}}
  %0 = nn.add %x, %y : (!partial, !replicated) -> !partial
  return
}

// -----

#mesh = #dist.mesh<@world ["tp" = 2] ranks [0, 1]>
!rows = tensor<4x4xf32, #dist.layout<#mesh, [4 ["tp"], 4]>>
!columns = tensor<4x4xf32, #dist.layout<#mesh, [4, 4 ["tp"]]>>

func.func @result_sharded_differently(%x: !rows) {
  // expected-error @+1 {{shards dimension 0 of result 0 differently from the corresponding dimension of operand 0}}
  %0 = nn.relu %x : (!rows) -> !columns
  return
}

// -----

#mesh = #dist.mesh<@world ["tp" = 2] ranks [0, 1]>
!columns = tensor<4x4xf32, #dist.layout<#mesh, [4, 4 ["tp"]]>>

func.func @unshardable_dimension(%x: !columns) {
  // expected-error @+1 {{shards dimension 1 of operand 0 in a way that its sharding rule does not allow}}
  %0 = nn.softmax %x : !columns
  return
}

// -----

#mesh = #dist.mesh<@world ["tp" = 2] ranks [0, 1]>
!replicated = tensor<4x4xf32, #dist.layout<#mesh, [4, 4]>>
!columns = tensor<4x4xf32, #dist.layout<#mesh, [4, 4 ["tp"]]>>

func.func @sharded_contraction(%x: !columns) {
  // expected-error @+1 {{result 0 is not partial along axis "tp"; expected partial(sum)}}
  %0 = nn.linear %x, %x : (!columns, !columns) -> !replicated
  return
}

// -----

#mesh = #dist.mesh<@world ["tp" = 2] ranks [0, 1]>
!rows = tensor<4x4xf32, #dist.layout<#mesh, [4 ["tp"], 4]>>

func.func @missing_layout(%x: !rows) {
  // expected-error @+1 {{with and without a layout}}
  %0 = nn.relu %x : (!rows) -> tensor<4x4xf32>
  return
}

// -----

#mesh = #dist.mesh<@world ["tp" = 2] ranks [0, 1]>
!replicated = tensor<4x4xf32, #dist.layout<#mesh, [4, 4]>>
!rows = tensor<4x4xf32, #dist.layout<#mesh, [4 ["tp"], 4]>>

func.func @weight_gradient_of_sharded_batch(%x: !rows, %w: !replicated) {
  %y = nn.linear %x, %w : (!rows, !replicated) -> !rows
  // expected-error @+1 {{result 0 is not partial along axis "tp"; expected partial(sum)}}
  %0 = nn.linear_grad %x of %y wrt [1] : (!rows, !rows) -> !replicated
  return
}
