// Declares the passes, in pipeline order.

#ifndef MESHWRIGHT_PASSES_PASSES_TD
#define MESHWRIGHT_PASSES_PASSES_TD

include "mlir/Pass/PassBase.td"

class Phase<string flag, string summaryText> : Pass<flag, "::mlir::ModuleOp"> {
  let summary = summaryText;
}

def AnnotatePass : Phase<"annotate",
    "Inlines a model and applies a strategy to it"> {
  let description = [{
    Produces the step function, which has no arguments and no calls:

    - Inlines `nn.call` and `nn.repeat`, qualifies parameter names with their
      scopes, and turns arguments into `nn.input` ops.
    - Declares the strategy's meshes, and turns its `place` rules into `dist.shard`.
    - Marks `frozen` parameters, gives each dropout a random stream and, when
      training, keeps only the loss.
    - Records the valid range of each index input, and inserts `nn.check_index`
      for computed indices.
    - With `pipeline.stages`, partitions the ops into stages of similar cost.

    Later passes read the strategy from the module attribute `dist.strategy`, and
    the device and mode from `dist.options`.
  }];
  let options = [
    Option<"strategy", "strategy", "std::string", "",
           "Path of a strategy file, which replaces dist.strategy">,
    Option<"device", "device", "std::string", "",
           "cpu or cuda, which replaces the device in dist.options">,
  ];
}

def CompactTokensPass : Phase<"compact-tokens",
    "Rewrites a step to compute only the live tokens of a padded batch"> {
  let description = [{
    The loss must be one cross-entropy, which depends on the batch only through
    ops that treat each token separately, and through attention. The batch and
    token dimensions become the rows and slots of packed inputs:

    - Attention reads each token's range of keys.
    - Rotary embeddings, position tables and dropout read its original position.
    - The output projection and the loss run on the labeled tokens.

    Without `size`, the pass does nothing. It fails with the first op that
    prevents compaction.
  }];
  let options = [
    ListOption<"size", "size", "int64_t", "The rows, the slots per row, and the labels per row">,
    Option<"dense", "dense", "bool", "false", "Each row is one whole sample without masked keys">,
  ];
}

def FuseAdaptersPass : Phase<"fuse-adapters",
    "Fuses low-rank adapters with their linear layers"> {
  let description = [{
    Replaces `linear(x, w) + scale(linear(linear(x, a), b))` with
    `nn.adapted_linear`, unless an intermediate value has another user or an
    annotation. Adapters that share an input get adjacent parameters.
  }];
}

def CountExpertTokensPass : Phase<"count-expert-tokens",
    "Adds the number of tokens of each expert to the step's outputs"> {
  let description = [{
    With `count_expert_tokens`, appends the result `tokens_per_expert.N` for the
    N-th `nn.experts` of a training step.
  }];
}

def ExpandPass : Phase<"expand",
    "Decomposes composite ops into simpler ones"> {
  let description = [{
    Decomposes each op that may need communication between its steps:
    `nn.cross_entropy`, so that its classes can stay sharded, and an `nn.max` or
    `nn.min` that needs a gradient. The new ops inherit the pipeline stage.
  }];
}

def MixPrecisionPass : Phase<"mix-precision",
    "Runs matmuls and attention in half precision"> {
  let description = [{
    With `precision` set to `bf16`, `f16` or `fp8`, f32 matmuls and attention get
    half-precision operands and results. Data movement ops propagate it, and all
    other ops get f32 operands. The cast of a weight is hoisted to its parameter,
    of which the runtime keeps a half-precision copy. With
    `memory.round_frozen_weights`, a frozen matrix itself gets that type, and so
    do the sums of a frozen embedding with other half-precision values.
  }];
}

def SelectFp8Pass : Phase<"select-fp8",
    "Chooses the linear layers that compute in FP8"> {
  let description = [{
    With `precision` set to `fp8`, sets `fp8_slots` on each bf16 linear layer of a
    training step whose weight is a parameter, unless `fp8.exclude` or
    `fp8.min_width` rules it out. Layers with the same input get the same slots.
  }];
}

def CompletePass : Phase<"complete",
    "Propagates shardings and gives every value a layout"> {
  let description = [{
    Assigns each op to the mesh of its annotation, or else of its parameter or
    operands. A forward sweep selects for each op the sharding of its rule with
    the lowest communication cost. A backward sweep shards each op further along
    the axes that all its users shard. With `micro_batches`, the batch is also
    sharded along the `micro_batch` axis.

    Annotations are removed, and a `dist.convert` is inserted wherever a value's
    layout differs from the one that its user requires. The pass fails if
    `micro_batches` exceeds the batch size, or if an op requires the full batch of
    a value that depends on a parameter.
  }];
}

def DifferentiatePass : Phase<"differentiate",
    "Appends the backward pass and the optimizer updates"> {
  let description = [{
    Reverse-mode differentiation of the first result. Appends an `nn.*_grad` op
    for each op between a trainable parameter and the loss, and an update op for
    each such parameter. Does nothing when compiling for evaluation.

    The gradient of a sharded value has the same sharding, and that of a partial
    value is replicated. The gradient of an operand that is replicated along an
    axis that its op uses is a partial sum.
  }];
}

def RecomputePass : Phase<"recompute",
    "Applies activation checkpointing to the selected scopes"> {
  let description = [{
    Clones the forward ops of each scope that matches a `recompute` pattern to just
    before the first gradient op that needs them. If nested scopes match, the
    outermost is the checkpoint. A value from another mesh is saved, not
    transferred again.
  }];
}

def GradientSyncPass : Phase<"gradient-sync",
    "Reduces each parameter's gradient along its partial axes"> {
  let description = [{
    Inserts a `comm.all_reduce` for each partial mesh axis after the op that
    computes the gradient. With `gradient_sync.average`, also divides by the size
    of the axis. With `zero.dim`, stores each parameter sharded along that
    dimension, and gathers it for its users.
  }];
}

def ReshardPass : Phase<"reshard",
    "Replaces each `dist.convert` with local ops and collectives"> {
  let description = [{
    Selects the cheapest sequence of the ops below. The cost of a collective is a
    fixed latency plus the maximum number of bytes that a rank receives.

    | From | To | Op |
    |---|---|---|
    | replicated | sharded | `dist.slice` |
    | replicated or sharded | partial sum | `dist.make_partial` |
    | sharded | replicated | `comm.all_gather` |
    | sharded | sharded differently | `comm.all_to_all` or `comm.permute` |
    | partial | replicated | `comm.all_reduce` |
    | partial | sharded | `comm.reduce_scatter` |
    | one mesh | another mesh | `comm.transfer` |
  }];
}

def SchedulePass : Phase<"schedule",
    "Assigns each op to a pipeline stage and phase"> {
  let description = [{
    A stage is one visit of the forward pass to a mesh. Each op gets an
    `exec.fragment_id` such as `["backward", 1]`. The phases are `prologue`,
    `forward`, `send forward`, `backward`, `send backward` and `weights`.

    Collectives and input-dependent ops that are invariant across micro-batches
    move to the prologue. Under a zero-bubble schedule, the weight gradient of
    each matmul moves to `weights`.
  }];
}

def BucketPass : Phase<"bucket",
    "Assigns parameters to flat buckets"> {
  let description = [{
    Parameters share a bucket if they agree in mesh, replication, element type and
    optimizer settings, up to `gradient_sync.bucket_bytes`. Their all-reduces are
    removed; `--zero` emits one reduction for each bucket.
  }];
}

def ShareWeightsPass : Phase<"share-weights",
    "Stores the weights of an evaluation as a training program stores them"> {
  let description = [{
    For training, records the type, the layout and the bucket of each parameter in
    the module attribute `nn.weight_layout`. An evaluation that has this attribute
    adopts those buckets, and can then read the training program's weights in
    place. If it needs a weight in another form, the attribute is removed.
  }];
}

def PartitionPass : Phase<"partition",
    "Creates a function with local shapes for each class of ranks"> {
  let description = [{
    Ranks are in one class if they belong to the same meshes, and their shards and
    messages have equal shapes in every micro-batch. A function lists its ranks in
    `dist.ranks`. A `comm.transfer` becomes `comm.send` or `comm.recv` on ranks
    that are in only one of its meshes. Each `comm` op gets a channel ID,
    `comm.id`, that all ranks share.
  }];
  let options = [
    Option<"rank", "rank", "int64_t", "-1", "Create only this rank's function">,
  ];
}

def LowerToExecPass : Phase<"lower-to-exec",
    "Lowers each rank's step to primitives on flat tensors"> {
  let description = [{
    Parameters become `exec.bucket`s, each distinct optimizer setting becomes an
    `exec.update_rule`, and the step ends in an `exec.optimizer_step`.
  }];
}

def ZeroPass : Phase<"zero",
    "Gives each bucket its buffers and collectives, for the ZeRO stage"> {
  let description = [{
    At stage 0, every rank stores the whole bucket and all-reduces its gradient.
    From stage 1 on, a rank stores one shard of the weights and the optimizer
    state, reduce-scatters the gradient and all-gathers the weights. From stage
    2 on, it reduces each micro-batch's gradient at once, and accumulates only
    its shard. Stage 3 differs in how often `--lower-to-exec` reads the weights.
    With `zero.offload`, the master weights and the state are on the host.
  }];
}

def ScaleLossPass : Phase<"scale-loss", "Adds dynamic loss scaling to an f16 step"> {
  let description = [{
    The backward pass's seed is multiplied by the scale, and the gradients are
    divided by it. An overflow skips the update and halves the scale.
  }];
}

def ClipGradientsPass : Phase<"clip-gradients",
    "Scales the gradients so that their global norm is at most `clip_norm`"> {
  let description = [{
    It runs after `--scale-loss`, so that it sees the unscaled norm.
  }];
}

def LowerUpdatePass : Phase<"lower-update",
    "Lowers `exec.optimizer_step` to primitives"> {
  let description = [{
    It inlines each update rule, and adds the learning rate schedule, the checks
    that fail a step, the metrics and the counters.
  }];
}

def ChunkLargeMatmulsPass : Phase<"chunk-large-matmuls",
    "Computes a very large matmul and its users one chunk of rows at a time"> {
  let description = [{
    Applies to a matmul whose result exceeds `memory.tile_bytes` and whose users
    are row-wise, such as the logits of a cross-entropy and its gradient. The
    weight gradient accumulates over the chunks in f32. Does nothing in
    deterministic mode.
  }];
}

def RematerializeElementwisePass : Phase<"rematerialize-elementwise",
    "Recomputes large element-wise results in the backward pass"> {
  let description = [{
    Applies to a result larger than `memory.recompute_bytes` that only matmuls
    read, such as an activation, if the backward pass reads its operands anyway.
    The weight gradient's matmul sinks below those reads, so that the
    recomputation fuses into an existing kernel.
  }];
}

def TransposeFp8OperandsPass : Phase<"transpose-fp8-operands",
    "Makes the contracted dimension of each FP8 matmul operand contiguous"> {
  let description = [{
    Tensor cores read FP8 in no other layout. The transposed copy of an activation
    or a gradient follows its definition, so that one kernel can store both layouts.
    The copy of a weight precedes its matmul.
  }];
}

def FusePass : Phase<"fuse",
    "Fuses primitives into kernels, and replaces tensors with buffers"> {
  let description = [{
    Inlines inexpensive element-wise ops and views into their users, and groups
    the remaining values into kernels. Each fragment becomes an `exec.fragment` of
    launches. Library calls read views through strides where they can, and
    identical kernels share one `exec.kernel`.
  }];
}

def AssignStreamsPass : Phase<"assign-streams",
    "Moves launches that are off the critical path to other streams"> {
  let description = [{
    Matmuls and the launches between them stay on the compute stream.
    Communication, copies, host kernels, small kernels and launches that no matmul
    depends on get other streams, where they overlap with the matmuls.
  }];
}

def FuseGemmEpiloguePass : Phase<"fuse-gemm-epilogue",
    "Pairs a GEMM with the element-wise kernel that reads its result"> {
  let description = [{
    Moves both launches into an `exec.fused_gemm`, and adds the GEMM's operands to
    the kernel's. A Hopper GPU can run the pair as one kernel; other GPUs run the
    launches in order. Does nothing for the CPU, for `sm_80`, or in deterministic
    mode.
  }];
}

def PlanMemoryPass : Phase<"plan-memory",
    "Assigns each buffer an offset in the device or host arena"> {
  let description = [{
    Buffers with disjoint live ranges share memory, and a `reusable` result
    overwrites an operand that dies at its launch. Buffers that each micro-batch
    needs are grouped into frames, whose offsets are recorded in each task.
  }];
}

def GenerateKernelsPass : Phase<"generate-kernels",
    "Compiles each kernel to PTX, or to vector code for the host"> {
  let description = [{
    Compiles the `exec.kernel` ops in parallel and sets their `code`. The epilogue
    of a fused GEMM also gets `fusedCode`, for sm_90a.
  }];
}

def VerifyPhasePass : Phase<"verify-phase",
    "Checks the invariants that hold after a phase of the pipeline"> {
  let description = [{
    Each op's own verifier checks it against its operands. This pass checks
    which ops may be present, and which of their attributes must be set.

    | `after` | Requires |
    |---|---|
    | `complete` | Every value has a layout, and no annotation remains. |
    | `reshard` | That, and no `dist.convert` remains. |
    | `partition` | That, and no rank is in two functions. |
    | `lower-to-exec` | Only `exec` ops remain, and each function has one schedule. |
    | `lower-update` | That, and no bucket or optimizer op remains. |
    | `plan-memory` | Only launches on buffers remain. Each buffer has an offset, and each launch matches its kernel. |
  }];
  let options = [
    Option<"after", "after", "std::string", "", "The pass that ended the phase">,
  ];
}

#endif // MESHWRIGHT_PASSES_PASSES_TD
