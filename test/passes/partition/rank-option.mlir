// RUN: meshwright-opt %s --partition=rank=3 | FileCheck %s --implicit-check-not=func.func
// RUN: not meshwright-opt %s --partition=rank=4 2>&1 | FileCheck %s --check-prefix=INVALID

// The option `rank` creates only the function of that rank, even if it is not the first of its class.
// CHECK:      func.func @rank_3() {{.*}} {dist.ranks = array<i64: 3>}
// CHECK-NEXT:   nn.input "x" : tensor<2xf32,
// CHECK-NEXT:   comm.all_gather {{.*}} ranks [2, 3]

// INVALID: error: rank is 4; expected less than 4

#m = #dist.mesh<@m ["x" = 2, "y" = 2]>
!sharded = tensor<4xf32, #dist.layout<#m, [4 ["y"]]>>
!replicated = tensor<4xf32, #dist.layout<#m, [4]>>
dist.mesh @m ["x" = 2, "y" = 2]
func.func @model() -> !replicated {
  %x = nn.input "x" : !sharded
  %y = comm.all_gather %x over ["y"] : !sharded -> !replicated
  return %y : !replicated
}
