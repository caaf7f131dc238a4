// RUN: split-file %s %t
// DEFINE: %{annotate} = meshwright-opt %t/model.mlir --annotate
// RUN: %{annotate}=strategy=%t/empty.json | FileCheck %s --check-prefix=EMPTY
// RUN: %{annotate}=strategy=%t/one-key-each.json | FileCheck %s --check-prefix=DEFAULTS
// RUN: %{annotate}=strategy=%t/optimizer.json | FileCheck %s --check-prefix=OPTIMIZER
// RUN: %{annotate}=device=cuda | FileCheck %s --check-prefix=DEVICE
// RUN: not %{annotate}=device=tpu 2>&1 | FileCheck %s --check-prefix=BAD-DEVICE
// RUN: not %{annotate}=strategy=%t/absent.json 2>&1 | FileCheck %s --check-prefix=ABSENT

// The `strategy` option replaces the module's strategy, and keeps its options.
// EMPTY: dist.options = #dist.options<evaluate = true>, dist.strategy = #dist.strategy<file = "{{.*}}empty.json">

// Only the given keys are printed, so the attribute's defaults equal those of a strategy file.
// DEFAULTS: one-key-each.json", optimizer = <type = adam, schedule = <warmup_steps = 3>>, precision = f16,
// DEFAULTS-SAME: loss_scale = <growth_interval = 5>, gradient_sync = <average = true>, zero = <offload = true>,
// DEFAULTS-SAME: memory = <mask_bytes = 0>, pipeline = <schedule = gpipe>>

// AdamW's default weight decay is made explicit, and a group inherits the optimizer's values.
// OPTIMIZER: optimizer = <type = adamw, lr = 0.5, weight_decay = 0.01, beta1 = 0.25, beta2 = 0.75, clip_norm = 2.0,
// OPTIMIZER-SAME: groups = [<match = "w", type = adamw, lr = 0.5, beta1 = 0.25, beta2 = 0.75>]>

// The `device` option changes only the device.
// DEVICE: dist.options = #dist.options<device = cuda, evaluate = true>, dist.strategy = #dist.strategy<seed = 1>

// BAD-DEVICE: error: device is "tpu"; expected cpu or cuda
// ABSENT: absent.json:0:0: error: cannot read the strategy file

//--- model.mlir
module attributes {dist.options = #dist.options<evaluate = true>, dist.strategy = #dist.strategy<seed = 1>} {
  func.func @model() -> tensor<f32> {
    %w = nn.parameter "w" ones : tensor<f32>
    return %w : tensor<f32>
  }
}
//--- empty.json
{}
//--- one-key-each.json
{
  "optimizer": {"type": "adam", "schedule": {"warmup_steps": 3}},
  "precision": "f16",
  "loss_scale": {"growth_interval": 5},
  "gradient_sync": {"average": true},
  "zero": {"offload": true},
  "memory": {"mask_bytes": 0},
  "pipeline": {"schedule": "gpipe"}
}
//--- optimizer.json
{
  "optimizer": {
    "type": "adamw", "lr": 0.5, "betas": [0.25, 0.75], "clip_norm": 2,
    "groups": [{"match": "w", "weight_decay": 0}]
  }
}
