// RUN: meshwright-opt %s | meshwright-opt | FileCheck %s

// CHECK: dist.mesh @world ["dp" = 2, "tp" = 2] ranks [0, 1, 2, 3]
// CHECK: dist.mesh @odd ["x" = 2] ranks [3, 1]
dist.mesh @world ["dp" = 2, "tp" = 2]
dist.mesh @odd ["x" = 2] ranks [3, 1]

func.func @f(%x: tensor<4x24xf32>) {
  // CHECK: on @world [shard(0), partial(max)]
  %a = dist.shard %x on @world [shard(0), partial(max)] : tensor<4x24xf32>
  // CHECK: on @world [replicate, shard(1, factor 1 of [3, 4, 2], order 1)]
  %b = dist.shard %x on @world [replicate, shard(1, factor 1 of [3, 4, 2], order 1)] : tensor<4x24xf32>
  // CHECK: to @odd [replicate]
  %c = dist.reshard %x to @odd [replicate] : tensor<4x24xf32>
  return
}
