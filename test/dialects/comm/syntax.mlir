// RUN: meshwright-opt %s | meshwright-opt | FileCheck %s

// A layout's alias has the mesh's name and the initials of its placements.
// CHECK-DAG: #world_P_ = #dist.layout<#world, [4, 4], sum "tp">
// CHECK-DAG: #world_S0_ = #dist.layout<#world, [4 ["tp"], 4]>
#world = #dist.mesh<@world ["tp" = 2] ranks [0, 1]>
#other = #dist.mesh<@other ["tp" = 2] ranks [2, 3]>
#rows = #dist.layout<#world, [4 ["tp"], 4]>
#remote = #dist.layout<#other, [4, 4]>
!replicated = tensor<4x4xf32, #dist.layout<#world, [4, 4]>>
!rows = tensor<4x4xf32, #rows>
!columns = tensor<4x4xf32, #dist.layout<#world, [4, 4 ["tp"]]>>
!partial = tensor<4x4xf32, #dist.layout<#world, [4, 4], sum "tp">>
!remote = tensor<4x4xf32, #remote>

// CHECK-LABEL: func @global_shapes
func.func @global_shapes(%partial: !partial, %rows: !rows) {
  // CHECK-NEXT: comm.all_reduce %arg0 over ["tp"] : tensor<4x4xf32, #world_P_> -> tensor<4x4xf32, #world_R_>
  %0 = comm.all_reduce %partial over ["tp"] : !partial -> !replicated
  // CHECK-NEXT: comm.reduce_scatter %arg0 over ["tp"] : tensor<4x4xf32, #world_P_> -> tensor<4x4xf32, #world_S0_>
  %1 = comm.reduce_scatter %partial over ["tp"] : !partial -> !rows
  // CHECK-NEXT: comm.all_gather %arg1 over ["tp"] : tensor<4x4xf32, #world_S0_> -> tensor<4x4xf32, #world_R_>
  %2 = comm.all_gather %rows over ["tp"] : !rows -> !replicated
  // CHECK-NEXT: comm.all_to_all %arg1 over ["tp"] : tensor<4x4xf32, #world_S0_> -> tensor<4x4xf32, #world_S1_>
  %3 = comm.all_to_all %rows over ["tp"] : !rows -> !columns
  // CHECK-NEXT: comm.permute %arg1 over ["tp"] :
  %4 = comm.permute %rows over ["tp"] : !rows -> !rows
  // CHECK-NEXT: comm.transfer %arg1 : tensor<4x4xf32, #world_S0_> -> tensor<4x4xf32, #other_R_>
  %5 = comm.transfer %rows : !rows -> !remote
  return
}

// After partitioning, types have local shapes, and ops list their ranks.
// CHECK-LABEL: func @local_shapes
func.func @local_shapes(%shard: tensor<2x4xf32, #rows>) {
  // CHECK-NEXT: comm.all_gather %arg0 over ["tp"] ranks [0, 1] : tensor<2x4xf32, #world_S0_> -> tensor<4x4xf32, #world_R_>
  %0 = comm.all_gather %shard over ["tp"] ranks [0, 1] : tensor<2x4xf32, #rows> -> !replicated
  // CHECK-NEXT: comm.send %arg0(#other_R_) to [2, 3] : tensor<2x4xf32, #world_S0_>
  comm.send %shard (#remote) to [2, 3] : tensor<2x4xf32, #rows>
  // CHECK-NEXT: comm.recv(#world_S0_) from [0, 1] : tensor<4x4xf32, #other_R_>
  %1 = comm.recv (#rows) from [0, 1] : !remote
  return
}
