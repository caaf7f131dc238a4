// The strategy and the compile options as module attributes. Parameters have
// the names and defaults of the keys in docs/reference/strategy.md. A parameter that has
// its default value is not printed.

#ifndef MESHWRIGHT_DIALECTS_DIST_STRATEGYATTRS_TD
#define MESHWRIGHT_DIALECTS_DIST_STRATEGYATTRS_TD

include "dialects/dist/Dist.td"
include "dialects/dist/DistEnums.td"

//===----------------------------------------------------------------------===//
// Parameter kinds
//===----------------------------------------------------------------------===//

class Dist_IntParameter<int value>
    : DefaultValuedParameter<"int64_t", !cast<string>(value)>;

class Dist_BoolParameter : DefaultValuedParameter<"bool", "false">;

class Dist_FloatParameter<string value> : APFloatParameter<""> {
  let defaultValue = "::llvm::APFloat(" # value # ")";
  let parser = "parseDouble($_parser)";
  let printer = "printDouble($_printer, $_self)";
}

class Dist_StringParameter<string value>
    : StringRefParameter<"", "\"" # value # "\""> {
  let printer = "$_printer.printString($_self)";
}

class Dist_EnumParameter<EnumInfo info, string value>
    : DefaultValuedParameter<info.className, info.className # "::" # value>;

class Dist_ListParameter<string element> : OptionalArrayRefParameter<element> {
  let parser = "parseList<" # element # ">($_parser)";
  let printer = "printList($_printer, $_self)";
}

// An attribute that is written `<key = value, ...>`, with the keys in any order.
class Dist_StructAttr<string name, string attrMnemonic>
    : AttrDef<Dist_Dialect, name> {
  let mnemonic = attrMnemonic;
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
}

//===----------------------------------------------------------------------===//
// Sections of a strategy
//===----------------------------------------------------------------------===//

def Dist_PlaceRuleAttr : AttrDef<Dist_Dialect, "PlaceRule"> {
  let mnemonic = "place";
  let summary = "Placements for the values whose names match a glob";
  let description = [{
    `#dist.place<"*.weight" on @world [replicate, shard(0)]>`. The mesh may be
    omitted if the module has only one.
  }];
  let parameters = (ins "::mlir::StringAttr":$match,
                        OptionalParameter<"::mlir::FlatSymbolRefAttr">:$mesh,
                        "::mlir::ArrayAttr":$placements);
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
}

def Dist_AdafactorAttr : Dist_StructAttr<"Adafactor", "adafactor"> {
  let summary = "The hyperparameters that only Adafactor has";
  let parameters = (ins Dist_FloatParameter<"-0.8">:$beta2_decay,
                        Dist_FloatParameter<"1e-3">:$eps2,
                        Dist_FloatParameter<"1.0">:$d);
}

def Dist_MuonAttr : Dist_StructAttr<"Muon", "muon"> {
  let summary = "The hyperparameters that only Muon has";
  let description = "`a`, `b` and `c` are the `ns_coefficients`.";
  let parameters = (ins Dist_FloatParameter<"3.4445">:$a,
                        Dist_FloatParameter<"-4.775">:$b,
                        Dist_FloatParameter<"2.0315">:$c,
                        Dist_IntParameter<5>:$ns_steps,
                        Dist_EnumParameter<Dist_LrAdjustmentKind, "Original">:$adjust_lr_fn);
}

defvar Dist_Hyperparameters = (ins
  Dist_EnumParameter<Dist_OptimizerKind, "Sgd">:$type,
  Dist_FloatParameter<"1e-3">:$lr,
  Dist_FloatParameter<"0.0">:$weight_decay,
  Dist_FloatParameter<"0.0">:$momentum,
  Dist_FloatParameter<"0.0">:$dampening,
  Dist_BoolParameter<>:$nesterov,
  Dist_FloatParameter<"0.9">:$beta1,
  Dist_FloatParameter<"0.999">:$beta2,
  Dist_FloatParameter<"1e-8">:$eps,
  Dist_FloatParameter<"0.99">:$alpha,
  Dist_FloatParameter<"0.0">:$lr_decay,
  Dist_BoolParameter<>:$amsgrad,
  Dist_BoolParameter<>:$centered,
  OptionalParameter<"std::optional<int64_t>">:$input_row,
  OptionalParameter<"AdafactorAttr">:$adafactor,
  OptionalParameter<"MuonAttr">:$muon,
  Dist_StringParameter<"">:$function);

def Dist_ParameterGroupAttr
    : Dist_StructAttr<"ParameterGroup", "parameter_group"> {
  let summary = "Hyperparameters for the parameters whose names match a glob";
  let description = [{
    `#dist.parameter_group<match = "*.bias", lr = 0.01>`. Unlike a group in a
    strategy file, it inherits no values from the optimizer.
  }];
  let parameters = !con((ins "::mlir::StringAttr":$match), Dist_Hyperparameters);
}

def Dist_LrScheduleAttr : Dist_StructAttr<"LrSchedule", "lr_schedule"> {
  let summary = "Learning rate warm-up and decay";
  let parameters = (ins
    Dist_IntParameter<0>:$warmup_steps,
    Dist_EnumParameter<Dist_DecayKind, "None">:$decay,
    Dist_IntParameter<0>:$total_steps,
    Dist_FloatParameter<"0.0">:$final_ratio);
}

def Dist_OptimizerAttr : Dist_StructAttr<"Optimizer", "optimizer"> {
  let summary = "The optimizer and its hyperparameters";
  let description = [{
    `#dist.optimizer<type = adamw, lr = 0.0001, weight_decay = 0.01>`. Defaults
    do not depend on `type`. A `clip_norm` of 0 disables gradient clipping.
  }];
  let parameters = !con(
    Dist_Hyperparameters,
    (ins Dist_FloatParameter<"0.0">:$clip_norm,
         Dist_ListParameter<"ParameterGroupAttr">:$groups,
         OptionalParameter<"LrScheduleAttr">:$schedule,
         OptionalParameter<"::mlir::DictionaryAttr">:$update_offsets));
}

def Dist_LossScaleAttr : Dist_StructAttr<"LossScale", "loss_scale"> {
  let summary = "Dynamic loss scaling for f16";
  let parameters = (ins Dist_FloatParameter<"65536.0">:$initial,
                        Dist_IntParameter<2000>:$growth_interval);
}

def Dist_Fp8Attr : Dist_StructAttr<"Fp8", "fp8"> {
  let summary = "Selects the linear layers that compute in FP8";
  let parameters = (ins Dist_ListParameter<"::mlir::StringAttr">:$exclude,
                        Dist_IntParameter<768>:$min_width);
}

def Dist_GradientSyncAttr : Dist_StructAttr<"GradientSync", "gradient_sync"> {
  let summary = "Gradient averaging and the bucket size";
  let parameters = (ins Dist_BoolParameter<>:$average,
                        Dist_IntParameter<!shl(32, 20)>:$bucket_bytes);
}

def Dist_ZeroAttr : Dist_StructAttr<"Zero", "zero"> {
  let summary = "ZeRO sharding of optimizer state, gradients and weights";
  let parameters = (ins Dist_IntParameter<0>:$stage,
                        Dist_StringParameter<"dp">:$axis,
                        OptionalParameter<"std::optional<int64_t>">:$dim,
                        Dist_BoolParameter<>:$offload);
}

def Dist_MemoryAttr : Dist_StructAttr<"Memory", "memory"> {
  let summary = "Settings of the optimizations that save memory";
  let parameters = (ins Dist_IntParameter<!shl(16, 20)>:$recompute_bytes,
                        Dist_IntParameter<!shl(384, 20)>:$tile_bytes,
                        Dist_IntParameter<!shl(512, 20)>:$mask_bytes,
                        Dist_BoolParameter<>:$round_frozen_weights);
}

def Dist_PipelineAttr : Dist_StructAttr<"Pipeline", "pipeline"> {
  let summary = "Pipeline stages and their schedule";
  let description = [{
    `#dist.pipeline<schedule = interleaved, stages = 4, chunks = 2>`. `chunks`
    must be 2 for `"zero-bubble-v"`, and 1 for the other schedules except
    `interleaved`.
  }];
  let parameters = (ins
    Dist_EnumParameter<Dist_ScheduleKind, "OneForwardOneBackward">:$schedule,
    Dist_IntParameter<1>:$stages,
    Dist_IntParameter<1>:$chunks,
    Dist_StringParameter<"pp">:$axis);
}

//===----------------------------------------------------------------------===//
// Module attributes
//===----------------------------------------------------------------------===//

def Dist_StrategyAttr : Dist_StructAttr<"Strategy", "strategy"> {
  let summary = "A parsed strategy file: the module attribute `dist.strategy`";
  let description = [{
    ```mlir
    module attributes {dist.strategy = #dist.strategy<
        precision = bf16, micro_batches = 4, zero = <stage = 2>,
        optimizer = <type = adam, lr = 0.0001>>} {...}
    ```

    `file` is the location of errors about the strategy. `--annotate` replaces
    `meshes` with `dist.mesh` ops.
  }];
  let parameters = (ins
    Dist_StringParameter<"strategy">:$file,
    Dist_ListParameter<"MeshAttr">:$meshes,
    Dist_ListParameter<"PlaceRuleAttr">:$place,
    Dist_ListParameter<"::mlir::StringAttr">:$frozen,
    Dist_ListParameter<"::mlir::StringAttr">:$constants,
    Dist_ListParameter<"::mlir::StringAttr">:$recompute,
    OptionalParameter<"OptimizerAttr">:$optimizer,
    Dist_EnumParameter<Dist_PrecisionKind, "F32">:$precision,
    OptionalParameter<"LossScaleAttr">:$loss_scale,
    OptionalParameter<"Fp8Attr">:$fp8,
    OptionalParameter<"GradientSyncAttr">:$gradient_sync,
    OptionalParameter<"ZeroAttr">:$zero,
    OptionalParameter<"MemoryAttr">:$memory,
    Dist_IntParameter<1>:$micro_batches,
    OptionalParameter<"PipelineAttr">:$pipeline,
    Dist_EnumParameter<Dist_GpuArchitectureKind, "Sm90">:$gpu_architecture,
    Dist_BoolParameter<>:$deterministic,
    Dist_IntParameter<0>:$seed,
    DefaultValuedParameter<"bool", "true">:$compact_tokens,
    Dist_BoolParameter<>:$statistics_per_micro_batch,
    Dist_BoolParameter<>:$count_expert_tokens);
}

def Dist_CompileOptionsAttr : Dist_StructAttr<"CompileOptions", "options"> {
  let summary = "The device and the mode: the module attribute `dist.options`";
  let description = [{
    `#dist.options<device = cuda, evaluate = true>`. `evaluate` compiles only the
    forward pass. `one_device` ignores all placements and parallelism.
    `accumulate` separates the update from the batches whose gradients it applies.
  }];
  let parameters = (ins Dist_EnumParameter<Dist_DeviceKind, "Cpu">:$device,
                        Dist_BoolParameter<>:$evaluate,
                        Dist_BoolParameter<>:$one_device,
                        Dist_BoolParameter<>:$accumulate);
  let genVerifyDecl = 0;
}

#endif // MESHWRIGHT_DIALECTS_DIST_STRATEGYATTRS_TD
