// RUN: meshwright-opt %s --split-input-file --verify-diagnostics

// Each invalid op here has a valid counterpart in syntax.mlir.

#world = #dist.mesh<@world ["tp" = 2]>
!rows = tensor<4x4xf32, #dist.layout<#world, [4 ["tp"], 4]>>

func.func @missing_layout(%x: !rows) {
  // expected-error @+1 {{expected a layout in both}}
  %0 = comm.all_gather %x over ["tp"] : !rows -> tensor<4x4xf32>
  return
}

// -----

#world = #dist.mesh<@world ["tp" = 2]>
!rows = tensor<4x4xf32, #dist.layout<#world, [4 ["tp"], 4]>>

func.func @different_global_shape(%x: !rows) {
  // expected-error @+1 {{expected the same global shape and element type}}
  %0 = comm.all_gather %x over ["tp"] : !rows -> tensor<8x4xf32, #dist.layout<#world, [8, 4]>>
  return
}

// -----

#layout = #dist.layout<#dist.mesh<@world ["tp" = 2]>, [4]>

func.func @different_element_type(%x: tensor<4xf32, #layout>) {
  // expected-error @+1 {{expected the same global shape and element type}}
  %0 = comm.transfer %x : tensor<4xf32, #layout> -> tensor<4xbf16, #layout>
  return
}
