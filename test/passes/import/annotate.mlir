// RUN: meshwright-opt %s --split-input-file --annotate | FileCheck %s --implicit-check-not=nn.call --implicit-check-not=nn.repeat

// Calls are inlined, arguments become inputs, and parameters are named by their scopes. Without a mesh, the model runs
// on one rank. Training keeps only the loss, and dead ops are erased, but parameters are not.
// CHECK-LABEL: module @inline
// CHECK-SAME:    nn.inputs = ["x", "unused"]
// CHECK-NEXT:  dist.mesh @device ["x" = 1] ranks [0]
// CHECK-NEXT:  func.func @model() -> tensor<f32>
// CHECK-NEXT:    %[[X:.*]] = nn.input "x"
// CHECK-NEXT:    %[[W0:.*]] = nn.parameter "h.0.scale.w"
// CHECK-NEXT:    %[[H0:.*]] = nn.multiply %[[X]], %[[W0]]
// CHECK-NEXT:    %[[W1:.*]] = nn.parameter "h.1.scale.w"
// CHECK-NEXT:    %[[H1:.*]] = nn.multiply %[[H0]], %[[W1]]
// CHECK-NEXT:    nn.parameter "extra.w"
// CHECK-NEXT:    return %[[H1]] :
!t = tensor<f32>
module @inline {
  func.func @scale(%x: !t) -> !t {
    %w = nn.parameter "w" ones : !t
    %y = nn.multiply %x, %w : !t
    return %y : !t
  }
  func.func @layer(%x: !t) -> !t {
    %y = nn.call "scale" @scale(%x) : (!t) -> !t
    return %y : !t
  }
  func.func @model(%x: !t {nn.name = "x"}, %unused: !t {nn.name = "unused"}) -> (!t, !t) {
    %y = nn.repeat "h" 2 times @layer(%x) : (!t) -> !t
    %extra = nn.call "extra" @scale(%unused) : (!t) -> !t
    return %y, %extra : !t, !t
  }
}

// -----

// Parameters with the same name are merged. The only function without callers is the model, whatever its name.
// CHECK-LABEL: module @tied
// CHECK-SAME:    nn.aliases = {head = "w"}, nn.external = ["w"]
// CHECK:         %[[W:.*]] = nn.parameter "w" external
// CHECK-NEXT:    nn.add %[[W]], %[[W]]
module @tied {
  func.func @main() -> tensor<f32> attributes {nn.aliases = {head = "w"}} {
    %a = nn.parameter "w" external : tensor<f32>
    %b = nn.parameter "w" external : tensor<f32>
    %y = nn.add %a, %b : tensor<f32>
    return %y : tensor<f32>
  }
}

// -----

// The strategy's meshes become ops. The last matching rule applies, a rule can match a scope's result or a named op,
// and an annotation in the model takes precedence.
// CHECK-LABEL: module @place
// CHECK-NOT:     meshes
// CHECK-NOT:     nn.warnings
// CHECK-NEXT:  dist.mesh @world ["tp" = 2] ranks [0, 1] micro_batches 2
// CHECK:         %[[X:.*]] = nn.input "x"
// CHECK-NEXT:    dist.shard %[[X]] on @world [replicate] {nn.name = "x"}
// CHECK-NEXT:    %[[W0:.*]] = nn.parameter "h.0.weight"
// CHECK-NEXT:    dist.shard %[[W0]] on @world [shard(0)]
// CHECK-NEXT:    %[[H0:.*]] = nn.linear
// CHECK-NEXT:    dist.shard %[[H0]] on @world [replicate] {nn.name = "h.0"}
// CHECK-NEXT:    %[[W1:.*]] = nn.parameter "h.1.weight"
// CHECK-NEXT:    dist.shard %[[W1]] on @world [shard(1)]
// CHECK-NEXT:    nn.linear
// CHECK-NEXT:    %[[ACT:.*]] = nn.tanh
// CHECK-NEXT:    dist.shard %[[ACT]] on @world [shard(1)] {nn.name = "act"}
// CHECK-NEXT:    nn.sum
// CHECK-LABEL: module @model_annotation
// CHECK:         %[[W:.*]] = nn.parameter "w"
// CHECK-NEXT:    dist.shard %[[W]] on @world [shard(1)] :
// CHECK-NEXT:    nn.sum
!t = tensor<4x4xf32>
module @place attributes {dist.strategy = #dist.strategy<
    meshes = [<@world ["tp" = 2]>], micro_batches = 2,
    place = [<"{x,h.0}" [replicate]>, <"*.weight" [shard(0)]>, <"h.1.weight" on @world [shard(1)]>, <"act" [shard(1)]>]>} {
  func.func @layer(%x: !t) -> !t {
    %w = nn.parameter "weight" ones : !t
    %y = nn.linear %x, %w : !t
    return %y : !t
  }
  func.func @model(%x: !t {nn.name = "x"}) -> tensor<f32> {
    %h = nn.repeat "h" 2 times @layer(%x) : (!t) -> !t
    %y = nn.tanh %h {nn.name = "act"} : !t
    %loss = nn.sum %y : (!t) -> tensor<f32>
    return %loss : tensor<f32>
  }
}

// -----

!t = tensor<4x4xf32>
module @model_annotation attributes {dist.strategy = #dist.strategy<place = [<"w" [shard(0)]>]>} {
  dist.mesh @world ["tp" = 2]
  func.func @model() -> tensor<f32> {
    %w = nn.parameter "w" ones : !t
    %sharded = dist.shard %w on @world [shard(1)] : !t
    %loss = nn.sum %sharded : (!t) -> tensor<f32>
    return %loss : tensor<f32>
  }
}

// -----

// `one_device` removes the model's meshes and annotations, and ignores the strategy's.
// CHECK-LABEL: module @one_device
// CHECK-NEXT:  dist.mesh @device ["x" = 1] ranks [0]{{$}}
// CHECK-NEXT:  func.func
// CHECK-NEXT:    %[[W:.*]] = nn.parameter "w"
// CHECK-NEXT:    nn.sum %[[W]]
!t = tensor<4x4xf32>
module @one_device attributes {dist.options = #dist.options<one_device = true>,
    dist.strategy = #dist.strategy<place = [<"w" [shard(0)]>], micro_batches = 2, pipeline = <stages = 2>>} {
  dist.mesh @world ["tp" = 2]
  func.func @model() -> tensor<f32> {
    %w = nn.parameter "w" ones : !t
    %sharded = dist.shard %w on @world [shard(1)] : !t
    %loss = nn.sum %sharded : (!t) -> tensor<f32>
    return %loss : tensor<f32>
  }
}

// -----

// `frozen` marks the matching parameters, and each dropout gets a distinct stream. An unused mesh axis is a warning.
// CHECK-LABEL: module @training
// CHECK-SAME:    nn.warnings = ["no tensor is sharded along mesh axis \22dp\22, so its 2 ranks
// CHECK:         nn.parameter "weight" ones :
// CHECK-NEXT:    nn.parameter "bias" zeros frozen :
// CHECK:         nn.dropout {{.*}} {p = 2.500000e-01 : f64, stream = 0 : i64}
// CHECK-NEXT:    nn.dropout {{.*}} {p = 2.500000e-01 : f64, stream = 1 : i64}
!t = tensor<f32>
module @training attributes {dist.strategy = #dist.strategy<frozen = ["b*"]>} {
  dist.mesh @world ["dp" = 2]
  func.func @model() -> !t {
    %weight = nn.parameter "weight" ones : !t
    %bias = nn.parameter "bias" zeros : !t
    %0 = nn.add %weight, %bias : !t
    %1 = nn.dropout %0 {p = 0.25} : !t
    %2 = nn.dropout %1 {p = 0.25} : !t
    return %2 : !t
  }
}

// -----

// Evaluation disables dropout and micro-batches, and keeps all results.
// CHECK-LABEL: module @evaluation
// CHECK-NEXT:  dist.mesh @device ["x" = 1] ranks [0]{{$}}
// CHECK:         nn.dropout {{.*}} {p = 0.000000e+00 : f64, stream = 0 : i64}
// CHECK-NEXT:    return %{{.*}}, %{{.*}} :
!t = tensor<f32>
module @evaluation attributes {dist.options = #dist.options<evaluate = true>,
                               dist.strategy = #dist.strategy<micro_batches = 2>} {
  func.func @model() -> (!t, !t {nn.name = "w"}) {
    %w = nn.parameter "w" ones : !t
    %y = nn.dropout %w {p = 0.25} : !t
    return %y, %w : !t, !t
  }
}
