// RUN: split-file %s %t
// DEFINE: %{annotate} = meshwright-opt %t/model.mlir --annotate=strategy=%t
// RUN: %{annotate}/copies.json | FileCheck %s --check-prefixes=COPIES,CONTIGUOUS -DMESH=device
// RUN: %{annotate}/slices.json | FileCheck %s --check-prefixes=SLICES,CONTIGUOUS -DMESH=world
// RUN: %{annotate}/interleaved.json | FileCheck %s --check-prefix=INTERLEAVED
// RUN: %{annotate}/zero-bubble-v.json | FileCheck %s --check-prefix=V-SHAPE

// Without a pipeline axis, the stages are copies of the mesh on higher ranks.
// COPIES:      dist.mesh @device.0 ["x" = 1] ranks [0]
// COPIES-NEXT: dist.mesh @device.1 ["x" = 1] ranks [1]

// With a pipeline axis, the stages are slices of the mesh. An annotation moves to the mesh of its stage.
// SLICES:      dist.mesh @world.0 ["dp" = 2, "pp" = 1] ranks [0, 2]
// SLICES-NEXT: dist.mesh @world.1 ["dp" = 2, "pp" = 1] ranks [1, 3]
// SLICES:      dist.shard {{.*}} on @world.0 [shard(0), replicate]

// Four equal layers are divided evenly. Each parameter is on the stage of its user.
// CONTIGUOUS:      nn.parameter "h.0.weight" {{.*}}@[[MESH]].0
// CONTIGUOUS-NEXT: nn.linear {{.*}}@[[MESH]].0
// CONTIGUOUS-NEXT: nn.parameter "h.1.weight" {{.*}}@[[MESH]].0
// CONTIGUOUS-NEXT: nn.linear {{.*}}@[[MESH]].0
// CONTIGUOUS-NEXT: nn.parameter "h.2.weight" {{.*}}@[[MESH]].1
// CONTIGUOUS-NEXT: nn.linear {{.*}}@[[MESH]].1
// CONTIGUOUS-NEXT: nn.parameter "h.3.weight" {{.*}}@[[MESH]].1
// CONTIGUOUS-NEXT: nn.linear {{.*}}@[[MESH]].1
// CONTIGUOUS-NEXT: nn.sum {{.*}}@[[MESH]].1

// INTERLEAVED: nn.linear {{.*}}@device.0
// INTERLEAVED: nn.linear {{.*}}@device.1
// INTERLEAVED: nn.linear {{.*}}@device.0
// INTERLEAVED: nn.linear {{.*}}@device.1

// V-SHAPE: nn.linear {{.*}}@device.0
// V-SHAPE: nn.linear {{.*}}@device.1
// V-SHAPE: nn.linear {{.*}}@device.1
// V-SHAPE: nn.linear {{.*}}@device.0

//--- model.mlir
!t = tensor<1024x1024xf32>
func.func @layer(%x: !t) -> !t {
  %w = nn.parameter "weight" ones : !t
  %y = nn.linear %x, %w : !t
  return %y : !t
}
func.func @model(%x: !t {nn.name = "x"}) -> tensor<f32> {
  %y = nn.repeat "h" 4 times @layer(%x) : (!t) -> !t
  %loss = nn.sum %y : (!t) -> tensor<f32>
  return %loss : tensor<f32>
}
//--- copies.json
{"pipeline": {"stages": 2}}
//--- slices.json
{
  "meshes": {"world": {"axes": ["dp", "pp"], "shape": [2, 2]}},
  "place": [{"match": "x", "placements": ["shard(0)", "replicate"]}],
  "pipeline": {"stages": 2}
}
//--- interleaved.json
{"pipeline": {"stages": 2, "schedule": "interleaved"}}
//--- zero-bubble-v.json
{"pipeline": {"stages": 2, "schedule": "zero-bubble-v"}}
