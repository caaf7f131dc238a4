// RUN: meshwright-opt %s --split-input-file | meshwright-opt --split-input-file | FileCheck %s

// A parameter that has its default value is not printed.
// CHECK: module attributes {dist.options = #dist.options<>, dist.strategy = #dist.strategy<zero = <>>}
module attributes {
  dist.options = #dist.options<device = cpu, evaluate = false>,
  dist.strategy = #dist.strategy<precision = f32, micro_batches = 1, zero = <stage = 0, axis = "dp">>
} {}

// -----

// Keys may be in any order, and a section may have its dialect prefix.
// CHECK:      dist.options = #dist.options<device = cuda, evaluate = true, one_device = true>
// CHECK-SAME: #dist.strategy<precision = bf16, zero = <stage = 2, dim = 0>, seed = 7>
module attributes {
  dist.options = #dist.options<one_device = true, evaluate = true, device = cuda>,
  dist.strategy = #dist.strategy<seed = 7, zero = #dist.zero<dim = 0, stage = 2>, precision = bf16>
} {}

// -----

// Every key round-trips, and numbers keep all of their digits.
// CHECK:      #world = #dist.mesh<@world ["dp" = 2, "tp" = 2] ranks [0, 1, 2, 3]>
// CHECK:      file = "a\22b.json", meshes = [#world],
// CHECK-SAME: place = [<"x" [shard(0), replicate]>, <"*.weight" on @world [replicate, partial(max)]>],
// CHECK-SAME: frozen = ["*.bias"], recompute = ["h.{0,1}", "head"],
// CHECK-SAME: optimizer = <type = adamw, lr = 0.30000000000000004, weight_decay = 0.01, momentum = 0.5,
// CHECK-SAME: dampening = 0.25, nesterov = true, beta1 = 0.8, beta2 = 0.95, eps = 1.0e-30, clip_norm = 1.0,
// CHECK-SAME: groups = [<match = "*.bias", lr = 0.5>],
// CHECK-SAME: schedule = <warmup_steps = 10, decay = cosine, total_steps = 100, final_ratio = 0.1>>,
// CHECK-SAME: precision = f16, loss_scale = <initial = 8.0, growth_interval = 3>,
// CHECK-SAME: gradient_sync = <average = true, bucket_bytes = 1>,
// CHECK-SAME: zero = <stage = 3, axis = "tp", dim = 1, offload = true>,
// CHECK-SAME: memory = <recompute_bytes = 1, tile_bytes = 2, mask_bytes = 0>, micro_batches = 4,
// CHECK-SAME: pipeline = <schedule = "zero-bubble-v", stages = 2, chunks = 2, axis = "stage">,
// CHECK-SAME: deterministic = true, seed = 9007199254740992>
module attributes {dist.strategy = #dist.strategy<
  file = "a\"b.json",
  meshes = [<@world ["dp" = 2, "tp" = 2]>],
  place = [<"x" [shard(0), replicate]>, <"*.weight" on @world [replicate, partial(max)]>],
  frozen = ["*.bias"], recompute = ["h.{0,1}", "head"],
  optimizer = <type = adamw, lr = 0.30000000000000004, weight_decay = 0.01, momentum = 0.5, dampening = 0.25,
               nesterov = true, beta1 = 0.8, beta2 = 0.95, eps = 1.0e-30, clip_norm = 1.0,
               groups = [<match = "*.bias", lr = 0.5>],
               schedule = <warmup_steps = 10, decay = cosine, total_steps = 100, final_ratio = 0.1>>,
  precision = f16, loss_scale = <initial = 8.0, growth_interval = 3>,
  gradient_sync = <average = true, bucket_bytes = 1>,
  zero = <stage = 3, axis = "tp", dim = 1, offload = true>,
  memory = <recompute_bytes = 1, tile_bytes = 2, mask_bytes = 0>, micro_batches = 4,
  pipeline = <schedule = "zero-bubble-v", stages = 2, chunks = 2, axis = "stage">,
  deterministic = true, seed = 9007199254740992>
} {}
