// RUN: meshwright-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{names the axis "x" twice}}
dist.mesh @m ["x" = 2, "x" = 2]

// -----

// expected-error @+1 {{size 0; expected at least 1}}
dist.mesh @m ["x" = 0]

// -----

// expected-error @+1 {{lists 3 ranks; expected 2 for shape [2]}}
dist.mesh @m ["x" = 2] ranks [0, 1, 2]

// -----

// expected-error @+1 {{lists rank 1 twice}}
dist.mesh @m ["x" = 2] ranks [1, 1]

// -----

// expected-error @+1 {{lists rank -1}}
dist.mesh @m ["x" = 2] ranks [0, -1]

// -----

// expected-error @+1 {{exceeds the limit}}
dist.mesh @m ["x" = 4294967296, "y" = 4294967296]

// -----

dist.mesh @m ["dp" = 2, "tp" = 2]
func.func @f(%x: tensor<4x6xf32>) {
  // expected-error @+1 {{gives 3 placements, but mesh @m has 2 axes ("dp", "tp")}}
  %y = dist.shard %x on @m [replicate, replicate, replicate] : tensor<4x6xf32>
  return
}

// -----

dist.mesh @m ["dp" = 2, "tp" = 2]
func.func @f(%x: tensor<4x6xf32>) {
  // expected-error @+1 {{shards dimension 2 of a tensor of rank 2}}
  %y = dist.shard %x on @m [shard(2), replicate] : tensor<4x6xf32>
  return
}

// -----

dist.mesh @m ["dp" = 2, "tp" = 2]
func.func @f(%x: tensor<4x6xf32>) {
  // expected-error @+1 {{names the mesh @absent}}
  %y = dist.shard %x on @absent [replicate, replicate] : tensor<4x6xf32>
  return
}

// -----

dist.mesh @m ["dp" = 2, "tp" = 2]
func.func @f(%x: tensor<4x6xf32>) {
  // expected-error @+1 {{expected 'sum', 'max' or 'min'}}
  %y = dist.shard %x on @m [partial(mean), replicate] : tensor<4x6xf32>
  return
}

// -----

dist.mesh @m ["dp" = 2, "tp" = 2]
func.func @f(%x: tensor<4x6xf32>) {
  // expected-error @+1 {{whose product is not 6}}
  %y = dist.shard %x on @m [shard(1, factor 0 of [2, 2]), replicate] : tensor<4x6xf32>
  return
}

// -----

dist.mesh @m ["dp" = 2, "tp" = 2]
func.func @f(%x: tensor<4x6xf32>) {
  // expected-error @+1 {{shards factor 2 of [2, 3]; expected an index from 0 to 1}}
  %y = dist.shard %x on @m [shard(1, factor 2 of [2, 3]), replicate] : tensor<4x6xf32>
  return
}

// -----

dist.mesh @m ["dp" = 2, "tp" = 2]
func.func @f(%x: tensor<4x6xf32>) {
  // expected-error @+1 {{factors dimension 1 as both [2, 3] and [3, 2]}}
  %y = dist.shard %x on @m [shard(1, factor 0 of [2, 3]), shard(1, factor 0 of [3, 2])] : tensor<4x6xf32>
  return
}

// -----

// expected-error @below {{mesh @world has 4611686018427387904 micro-batches; expected 1 to 65536}}
dist.mesh @world ["dp" = 4] micro_batches 4611686018427387904

// -----

#world = #dist.mesh<@world ["dp" = 2]>
// expected-error @below {{exceeds the limit of 2^48 elements}}
#layout = #dist.layout<#world, [4611686018427387904 * 4]>

// -----

#world = #dist.mesh<@world ["dp" = 2]>
// expected-error @below {{axis "tp" is not an axis of mesh @world}}
#layout = #dist.layout<#world, [4 ["tp"]]>

// -----

#world = #dist.mesh<@world ["dp" = 2]>
// expected-error @below {{axis "dp" is used twice in a layout on mesh @world}}
#layout = #dist.layout<#world, [4 ["dp"]], sum "dp">
