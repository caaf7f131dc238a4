// RUN: meshwright-opt %s --reshard --split-input-file --mlir-print-local-scope \
// RUN:   | sed -f %S/../Inputs/abbreviate-layouts.sed | FileCheck %s

// --reshard replaces each `dist.convert` with the cheapest sequence of local ops and collectives. The cost of a
// collective is a fixed latency plus the maximum number of bytes that a rank receives.

// Replicated to sharded is local.
// CHECK-LABEL: func.func @slice
// CHECK-NEXT:    nn.input
// CHECK-NEXT:    dist.slice
// CHECK-NEXT:    return
#m = #dist.mesh<@m ["x" = 4]>
!source = tensor<512x768xf32, #dist.layout<#m, [512, 768]>>
!target = tensor<512x768xf32, #dist.layout<#m, [512 ["x"], 768]>>
func.func @slice() -> !target {
  %x = nn.input "x" : !source
  %y = dist.convert %x : !source -> !target
  return %y : !target
}

// -----

// Sharded to replicated.
// CHECK-LABEL: func.func @all_gather
// CHECK-NEXT:    nn.input
// CHECK-NEXT:    comm.all_gather {{.*}} over ["x"]
// CHECK-NEXT:    return
#m = #dist.mesh<@m ["x" = 4]>
!source = tensor<512x768xf32, #dist.layout<#m, [512 ["x"], 768]>>
!target = tensor<512x768xf32, #dist.layout<#m, [512, 768]>>
func.func @all_gather() -> !target {
  %x = nn.input "x" : !source
  %y = dist.convert %x : !source -> !target
  return %y : !target
}

// -----

// An axis moves to another dimension.
// CHECK-LABEL: func.func @all_to_all
// CHECK-NEXT:    nn.input
// CHECK-NEXT:    comm.all_to_all {{.*}} over ["x"]
// CHECK-NEXT:    return
#m = #dist.mesh<@m ["x" = 4]>
!source = tensor<512x768xf32, #dist.layout<#m, [512 ["x"], 768]>>
!target = tensor<512x768xf32, #dist.layout<#m, [512, 768 ["x"]]>>
func.func @all_to_all() -> !target {
  %x = nn.input "x" : !source
  %y = dist.convert %x : !source -> !target
  return %y : !target
}

// -----

// Partial to replicated.
// CHECK-LABEL: func.func @all_reduce
// CHECK-NEXT:    nn.input
// CHECK-NEXT:    comm.all_reduce {{.*}} over ["x"]
// CHECK-NEXT:    return
#m = #dist.mesh<@m ["x" = 4]>
!source = tensor<512x768xf32, #dist.layout<#m, [512, 768], sum "x">>
!target = tensor<512x768xf32, #dist.layout<#m, [512, 768]>>
func.func @all_reduce() -> !target {
  %x = nn.input "x" : !source
  %y = dist.convert %x : !source -> !target
  return %y : !target
}

// -----

// Partial to sharded.
// CHECK-LABEL: func.func @reduce_scatter
// CHECK-NEXT:    nn.input
// CHECK-NEXT:    comm.reduce_scatter {{.*}} over ["x"]
// CHECK-NEXT:    return
#m = #dist.mesh<@m ["x" = 4]>
!source = tensor<512x768xf32, #dist.layout<#m, [512, 768], sum "x">>
!target = tensor<512x768xf32, #dist.layout<#m, [512 ["x"], 768]>>
func.func @reduce_scatter() -> !target {
  %x = nn.input "x" : !source
  %y = dist.convert %x : !source -> !target
  return %y : !target
}

// -----

// A shard that is padded with zeros is a partial sum, so no communication is needed.
// CHECK-LABEL: func.func @shard_to_partial_sum
// CHECK-NEXT:    nn.input
// CHECK-NEXT:    dist.make_partial
// CHECK-NEXT:    return
#m = #dist.mesh<@m ["x" = 4]>
!source = tensor<512x768xf32, #dist.layout<#m, [512 ["x"], 768]>>
!target = tensor<512x768xf32, #dist.layout<#m, [512, 768], sum "x">>
func.func @shard_to_partial_sum() -> !target {
  %x = nn.input "x" : !source
  %y = dist.convert %x : !source -> !target
  return %y : !target
}

// -----

// Padding does not give a partial maximum, so the shards are gathered first.
// CHECK-LABEL: func.func @shard_to_partial_max
// CHECK-NEXT:    nn.input
// CHECK-NEXT:    comm.all_gather {{.*}} over ["x"]
// CHECK-NEXT:    dist.make_partial
// CHECK-NEXT:    return
#m = #dist.mesh<@m ["x" = 4]>
!source = tensor<512x768xf32, #dist.layout<#m, [512 ["x"], 768]>>
!target = tensor<512x768xf32, #dist.layout<#m, [512, 768], max "x">>
func.func @shard_to_partial_max() -> !target {
  %x = nn.input "x" : !source
  %y = dist.convert %x : !source -> !target
  return %y : !target
}

// -----

// The shards keep their boundaries and only change ranks.
// CHECK-LABEL: func.func @permute
// CHECK-NEXT:    nn.input
// CHECK-NEXT:    comm.permute
// CHECK-NEXT:    return
#m = #dist.mesh<@m ["x" = 2, "y" = 2]>
!source = tensor<512x768xf32, #dist.layout<#m, [512 ["x"], 768]>>
!target = tensor<512x768xf32, #dist.layout<#m, [512 ["y"], 768]>>
func.func @permute() -> !target {
  %x = nn.input "x" : !source
  %y = dist.convert %x : !source -> !target
  return %y : !target
}

// -----

// Slicing first halves the bytes that the all-gather receives.
// CHECK-LABEL: func.func @slice_before_all_gather
// CHECK-NEXT:    nn.input
// CHECK-NEXT:    dist.slice {{.*}} -> tensor<512x768xf32, @m [512 ["x"], 768 ["y"]]>
// CHECK-NEXT:    comm.all_gather {{.*}} over ["x"]
// CHECK-NEXT:    return
#m = #dist.mesh<@m ["x" = 2, "y" = 2]>
!source = tensor<512x768xf32, #dist.layout<#m, [512 ["x"], 768]>>
!target = tensor<512x768xf32, #dist.layout<#m, [512, 768 ["y"]]>>
func.func @slice_before_all_gather() -> !target {
  %x = nn.input "x" : !source
  %y = dist.convert %x : !source -> !target
  return %y : !target
}

// -----

// Slicing first also halves the bytes of an all-reduce.
// CHECK-LABEL: func.func @slice_before_all_reduce
// CHECK-NEXT:    nn.input
// CHECK-NEXT:    dist.slice {{.*}} -> tensor<512x768xf32, @m [512 ["y"], 768], sum "x">
// CHECK-NEXT:    comm.all_reduce {{.*}} over ["x"]
// CHECK-NEXT:    return
#m = #dist.mesh<@m ["x" = 2, "y" = 2]>
!source = tensor<512x768xf32, #dist.layout<#m, [512, 768], sum "x">>
!target = tensor<512x768xf32, #dist.layout<#m, [512 ["y"], 768]>>
func.func @slice_before_all_reduce() -> !target {
  %x = nn.input "x" : !source
  %y = dist.convert %x : !source -> !target
  return %y : !target
}

// -----

// Axes with the same reduction kind share one collective.
// CHECK-LABEL: func.func @two_partial_sums
// CHECK-NEXT:    nn.input
// CHECK-NEXT:    comm.all_reduce {{.*}} over ["x", "y"]
// CHECK-NEXT:    return
#m = #dist.mesh<@m ["x" = 2, "y" = 2]>
!source = tensor<4x4xf32, #dist.layout<#m, [4, 4], sum "x", sum "y">>
!target = tensor<4x4xf32, #dist.layout<#m, [4, 4]>>
func.func @two_partial_sums() -> !target {
  %x = nn.input "x" : !source
  %y = dist.convert %x : !source -> !target
  return %y : !target
}

// -----

// Axes with different reduction kinds do not.
// CHECK-LABEL: func.func @partial_sum_and_max
// CHECK-NEXT:    nn.input
// CHECK-NEXT:    comm.all_reduce {{.*}} over ["x"]
// CHECK-NEXT:    comm.all_reduce {{.*}} over ["y"]
// CHECK-NEXT:    return
#m = #dist.mesh<@m ["x" = 2, "y" = 2]>
!source = tensor<4x4xf32, #dist.layout<#m, [4, 4], sum "x", max "y">>
!target = tensor<4x4xf32, #dist.layout<#m, [4, 4]>>
func.func @partial_sum_and_max() -> !target {
  %x = nn.input "x" : !source
  %y = dist.convert %x : !source -> !target
  return %y : !target
}

// -----

// One transfer changes both the mesh and the sharding.
// CHECK-LABEL: func.func @transfer
// CHECK-NEXT:    nn.input
// CHECK-NEXT:    comm.transfer
// CHECK-NEXT:    return
#a = #dist.mesh<@a ["x" = 4] ranks [0, 1, 2, 3]>
#b = #dist.mesh<@b ["y" = 2] ranks [5, 4]>
!source = tensor<512x768xf32, #dist.layout<#a, [512 ["x"], 768]>>
!target = tensor<512x768xf32, #dist.layout<#b, [512, 768 ["y"]]>>
func.func @transfer() -> !target {
  %x = nn.input "x" : !source
  %y = dist.convert %x : !source -> !target
  return %y : !target
}

// -----

// A partial value is reduced before it leaves its mesh. A reduce-scatter suffices, because the transfer gathers.
// CHECK-LABEL: func.func @partial_to_other_mesh
// CHECK-NEXT:    nn.input
// CHECK-NEXT:    comm.reduce_scatter {{.*}} over ["x"]
// CHECK-NEXT:    comm.transfer
// CHECK-NEXT:    return
#a = #dist.mesh<@a ["x" = 4] ranks [0, 1, 2, 3]>
#b = #dist.mesh<@b ["y" = 2] ranks [5, 4]>
!source = tensor<512x768xf32, #dist.layout<#a, [512, 768], sum "x">>
!target = tensor<512x768xf32, #dist.layout<#b, [512, 768]>>
func.func @partial_to_other_mesh() -> !target {
  %x = nn.input "x" : !source
  %y = dist.convert %x : !source -> !target
  return %y : !target
}

// -----

// The micro-batch axis has no collectives, so a rank gathers the full batch before it slices a micro-batch from it.
// Every new op inherits the attributes of the conversion.
// CHECK-LABEL: func.func @micro_batch
// CHECK-NEXT:    nn.input
// CHECK-NEXT:    comm.all_gather {{.*}} over ["x"] {nn.recomputed} {{.*}} -> tensor<8xf32, @m [8]>
// CHECK-NEXT:    dist.slice {{.*}} {nn.recomputed}
// CHECK-NEXT:    return
#m = #dist.mesh<@m ["x" = 2] micro_batches 2>
!source = tensor<8xf32, #dist.layout<#m, [8 ["x"]]>>
!target = tensor<8xf32, #dist.layout<#m, [8 ["micro_batch", "x"]]>>
func.func @micro_batch() -> !target {
  %x = nn.input "x" : !source
  %y = dist.convert %x {nn.recomputed} : !source -> !target
  return %y : !target
}
