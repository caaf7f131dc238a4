// RUN: meshwright-opt %s --partition --split-input-file --mlir-print-local-scope \
// RUN:   | sed -f %S/../Inputs/abbreviate-layouts.sed | FileCheck %s --implicit-check-not=func.func

// --partition creates one function for each class of ranks that have equal local shapes, named after the first rank of
// the class. A type has the local shape, and its layout keeps the global one. Every function is checked.

// With even shards, all ranks share one function. A collective gets the process group of the first rank, and a channel
// ID that is the same on all ranks.
// CHECK-LABEL: module @even_shards
// CHECK:         func.func @rank_0() {{.*}} {dist.ranks = array<i64: 0, 1, 2, 3>}
// CHECK-NEXT:      nn.input "x" : tensor<4x3xf32, @m [8 ["x"], 6 ["y"]]>
// CHECK-NEXT:      comm.all_gather {{.*}} over ["x"] ranks [0, 2] {comm.id = 0 : i64} {{.*}} -> tensor<8x3xf32,
// CHECK-NEXT:      comm.all_gather {{.*}} over ["y"] ranks [0, 1] {comm.id = 1 : i64} {{.*}} -> tensor<8x6xf32,
#m = #dist.mesh<@m ["x" = 2, "y" = 2]>
!tiles = tensor<8x6xf32, #dist.layout<#m, [8 ["x"], 6 ["y"]]>>
!columns = tensor<8x6xf32, #dist.layout<#m, [8, 6 ["y"]]>>
!replicated = tensor<8x6xf32, #dist.layout<#m, [8, 6]>>
module @even_shards {
  dist.mesh @m ["x" = 2, "y" = 2]
  func.func @model() -> !replicated {
    %x = nn.input "x" : !tiles
    %0 = comm.all_gather %x over ["x"] : !tiles -> !columns
    %1 = comm.all_gather %0 over ["y"] : !columns -> !replicated
    return %1 : !replicated
  }
}

// -----

// 5 elements on 4 ranks give shards of 2, 2, 1 and 0, so there are three classes.
// CHECK-LABEL: module @uneven_shards
// CHECK:         func.func @rank_0() -> tensor<2xf32, {{.*}} array<i64: 0, 1>}
// CHECK:         func.func @rank_2() -> tensor<1xf32, {{.*}} array<i64: 2>}
// CHECK:         func.func @rank_3() -> tensor<0xf32, {{.*}} array<i64: 3>}
!t = tensor<5xf32, #dist.layout<#dist.mesh<@m ["x" = 4]>, [5 ["x"]]>>
module @uneven_shards {
  dist.mesh @m ["x" = 4]
  func.func @model() -> !t {
    %x = nn.input "x" : !t
    return %x : !t
  }
}

// -----

// The ranks have equal shapes in the first micro-batch (2 and 2) but not in the second (2 and 1), so they are in
// different classes. The types show the first micro-batch.
// CHECK-LABEL: module @uneven_micro_batches
// CHECK:         func.func @rank_0() -> tensor<2xf32, {{.*}} array<i64: 0>}
// CHECK:         func.func @rank_1() -> tensor<2xf32, {{.*}} array<i64: 1>}
!t = tensor<7xf32, #dist.layout<#dist.mesh<@m ["x" = 2] micro_batches 2>, [7 ["micro_batch", "x"]]>>
module @uneven_micro_batches attributes {dist.strategy = #dist.strategy<micro_batches = 2>} {
  dist.mesh @m ["x" = 2] micro_batches 2
  func.func @model() -> !t {
    %x = nn.input "x" : !t
    return %x : !t
  }
}

// -----

// With one more sample, they share a function.
// CHECK-LABEL: module @even_micro_batches
// CHECK:         func.func @rank_0() -> tensor<2xf32, {{.*}} array<i64: 0, 1>}
!t = tensor<8xf32, #dist.layout<#dist.mesh<@m ["x" = 2] micro_batches 2>, [8 ["micro_batch", "x"]]>>
module @even_micro_batches attributes {dist.strategy = #dist.strategy<micro_batches = 2>} {
  dist.mesh @m ["x" = 2] micro_batches 2
  func.func @model() -> !t {
    %x = nn.input "x" : !t
    return %x : !t
  }
}

// -----

// A function has only the ops and results on its meshes. A transfer becomes a send on rank 0, which is only in @a, and
// a receive on rank 2, which is only in @b. It remains a transfer on rank 1, which is in both.
// CHECK-LABEL: module @transfer
// CHECK:         func.func @rank_0() attributes
// CHECK-NEXT:      %[[X:.*]] = nn.input
// CHECK-NEXT:      comm.send %[[X]]{{.*}} to [1] {comm.id = 0 : i64}
// CHECK-NEXT:      return{{$}}
// CHECK:         func.func @rank_1() -> tensor<4xf32,
// CHECK-NEXT:      nn.input
// CHECK-NEXT:      comm.transfer {{.*}} {comm.id = 0 : i64}
// CHECK-NEXT:      nn.tanh
// CHECK:         func.func @rank_2() -> tensor<4xf32,
// CHECK-NEXT:      %[[RECEIVED:.*]] = comm.recv{{.*}} from [1] {comm.id = 0 : i64}
// CHECK-NEXT:      nn.tanh %[[RECEIVED]]
!on_a = tensor<8xf32, #dist.layout<#dist.mesh<@a ["x" = 2] ranks [0, 1]>, [8 ["x"]]>>
!on_b = tensor<8xf32, #dist.layout<#dist.mesh<@b ["x" = 2] ranks [1, 2]>, [8 ["x"]]>>
module @transfer {
  dist.mesh @a ["x" = 2] ranks [0, 1]
  dist.mesh @b ["x" = 2] ranks [1, 2]
  func.func @model() -> !on_b {
    %x = nn.input "x" : !on_a
    %received = comm.transfer %x : !on_a -> !on_b
    %y = nn.tanh %received : !on_b
    return %y : !on_b
  }
}

// -----

// The loss and the named results are returned; an unnamed result is dropped.
// CHECK-LABEL: module @results
// CHECK:         func.func @rank_0() -> (tensor<f32, @m []>, tensor<f32, @m []> {nn.name = "named"})
// CHECK:           return %0, %2 :
!t = tensor<f32, #dist.layout<#dist.mesh<@m ["x" = 1]>, []>>
module @results {
  dist.mesh @m ["x" = 1]
  func.func @model() -> (!t {nn.name = "loss"}, !t, !t {nn.name = "named"}) {
    %loss = nn.input "x" : !t
    %unnamed = nn.tanh %loss : !t
    %named = nn.exp %loss : !t
    return %loss, %unnamed, %named : !t, !t, !t
  }
}
