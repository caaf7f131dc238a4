"""Rejects the `TrainingArguments` that a compiled model cannot honor, and translates the others to a strategy."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from meshwright.clusters import get_job_size
from meshwright.errors import InputError
from meshwright.optimizers import escape_glob

#: The fields that accept any value, or that `check_arguments` restricts. Every other field must have its default.
SUPPORTED_FIELDS = frozenset(
    """
    accelerator_config activation_checkpointing activation_checkpointing_kwargs adam_beta1 adam_beta2 adam_epsilon
    average_tokens_across_devices batch_eval_metrics bf16 bf16_full_eval data_seed dataloader_drop_last
    dataloader_in_order dataloader_multiprocessing_context dataloader_num_workers dataloader_persistent_workers
    dataloader_pin_memory dataloader_prefetch_factor ddp_backend ddp_broadcast_buffers ddp_bucket_cap_mb
    ddp_find_unused_parameters ddp_static_graph ddp_timeout disable_tqdm do_eval do_predict do_train
    enable_jit_checkpoint eval_accumulation_steps eval_delay eval_do_concat_batches eval_on_start eval_steps
    eval_strategy eval_use_gather_object fp16 fp16_full_eval full_determinism gradient_accumulation_steps
    gradient_checkpointing gradient_checkpointing_kwargs greater_is_better hub_always_push hub_model_id
    hub_private_repo hub_revision hub_strategy hub_token ignore_data_skip include_for_metrics
    include_num_input_tokens_seen label_names label_smoothing_factor learning_rate length_column_name
    load_best_model_at_end local_rank log_level log_level_replica log_on_each_node logging_first_step
    logging_nan_inf_filter logging_steps logging_strategy lr_scheduler_kwargs lr_scheduler_type max_grad_norm max_steps
    metric_for_best_model num_train_epochs optim optim_args output_dir per_device_eval_batch_size
    per_device_train_batch_size prediction_loss_only project push_to_hub remove_unused_columns report_to
    restore_callback_states_from_checkpoint resume_from_checkpoint run_name save_on_each_node save_only_model
    save_steps save_strategy save_total_limit seed skip_memory_metrics tf32 trackio_bucket_id trackio_space_id
    trackio_static_space_id train_sampling_strategy use_cache use_cpu warmup_steps weight_decay
    """.split()  # noqa: SIM905
)
_SHARDING_REMEDY = 'pass strategy={"zero": {"stage": 3}}, or another strategy, instead'
_COMPILATION_REMEDY = "remove it, because Meshwright compiles the model with its own kernels"
#: The remedy for each field that is known to be unsupported.
UNSUPPORTED_FIELDS = {
    "auto_find_batch_size": "set per_device_train_batch_size; meshwright.explain reports the memory of a batch",
    "debug": "remove it, because the model's hooks do not run in each step",
    "deepspeed": _SHARDING_REMEDY,
    "fsdp": _SHARDING_REMEDY,
    "fsdp_config": _SHARDING_REMEDY,
    "liger_kernel_config": _COMPILATION_REMEDY,
    "neftune_noise_alpha": "remove it, because a compiled model has no random numbers other than dropout",
    "optim_target_modules": "remove it, because no supported optimizer uses it",
    "parallelism_config": "define the meshes in strategy instead",
    "torch_compile": _COMPILATION_REMEDY,
    "torch_compile_backend": _COMPILATION_REMEDY,
    "torch_compile_mode": _COMPILATION_REMEDY,
    "torch_empty_cache_steps": "remove it, because a compiled step does not use PyTorch's allocator",
    "use_liger_kernel": _COMPILATION_REMEDY,
}
_OPTIMIZER_NAMES = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")
#: These `gradient_checkpointing_kwargs` select layers, or details of PyTorch's implementation that change no result.
_CHECKPOINTING_KEYS = ("every_n_layers", "use_reentrant", "preserve_rng_state", "determinism_check", "early_stop")
_PRECISIONS = {"bf16": "bf16", "fp16": "f16"}


def check_arguments(args: Any) -> None:
    """Raises `InputError` for the first of the `TrainingArguments` `args` that cannot be honored."""

    def reject_field(name: str, remedy: str, condition: str = "") -> None:
        value = getattr(args, name)
        raise InputError(f"{name}={getattr(value, 'value', value)!r} is not supported{condition}; {remedy}")

    for field in dataclasses.fields(transformers.TrainingArguments):
        value = getattr(args, field.name)
        default = field.default_factory() if callable(field.default_factory) else field.default
        if field.name not in SUPPORTED_FIELDS and value != default and (value or default):
            reject_field(field.name, UNSUPPORTED_FIELDS.get(field.name, "remove it"))
    if getattr(args, "predict_with_generate", False):
        reject_field("predict_with_generate", "call model.generate after training")
    if args.optim not in _OPTIMIZER_NAMES:
        reject_field("optim", f"use one of {', '.join(_OPTIMIZER_NAMES)}, or pass a torch.optim object in optimizers")
    for key, value in (args.gradient_checkpointing_kwargs or {}).items():
        if key not in _CHECKPOINTING_KEYS and value:
            reject_field("gradient_checkpointing_kwargs", f'remove "{key}"')
    if args.accelerator_config.dispatch_batches:
        raise InputError(
            "accelerator_config.dispatch_batches=True is not supported; each process reads its own batches"
        )
    if args.mixed_precision not in ("no", *_PRECISIONS):
        reject_field("mixed_precision", "set the precision in strategy instead")
    if args.device.type not in ("cpu", "cuda"):
        raise InputError(f'the device is "{args.device}"; expected a CUDA device, or use_cpu=True')
    if args.device.type == "cuda" and not args.skip_memory_metrics:
        reject_field("skip_memory_metrics", "those metrics cover only PyTorch's allocator", " on a GPU")
    if args.n_gpu > 1:
        raise InputError(
            f"n_gpu is {args.n_gpu}, but a process runs one GPU; "
            f"launch with torchrun --nproc-per-node {args.n_gpu}, or select one GPU with CUDA_VISIBLE_DEVICES"
        )
    process_count, local_process_count = get_job_size()
    if args.world_size != process_count:
        raise InputError(
            f"the launcher started {process_count} processes, but TrainingArguments has world_size={args.world_size}; "
            "launch with torchrun, and set use_cpu=True if there is no GPU"
        )
    if process_count > 1 and not args.average_tokens_across_devices:
        reject_field("average_tokens_across_devices", "the loss is that of the global batch", " with several processes")
    if process_count > 1 and args.enable_jit_checkpoint:
        reject_field("enable_jit_checkpoint", "all processes must save in the same step", " with several processes")
    if process_count > local_process_count and args.save_on_each_node:
        reject_field("save_on_each_node", "put output_dir on a shared file system")


def derive_strategy(args: Any, model: torch.nn.Module, strategy: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `strategy` with the keys that `args` and the checkpointed layers of `model` imply."""
    result = dict(strategy)

    def set_key(path: str, value: object, field_name: str) -> None:
        section_name, _, key = path.rpartition(".")
        section = result
        if section_name:
            if not isinstance(result.get(section_name, {}), Mapping):
                raise InputError(f'"{section_name}" is {result[section_name]!r} in the strategy; expected a mapping')
            section = result[section_name] = dict(result.get(section_name, {}))
        if section.get(key, value) != value:
            raise InputError(
                f'"{path}" is {section[key]!r} in the strategy, but {field_name} is {getattr(args, field_name)!r}; '
                f"set only {field_name}"
            )
        if value is not None:
            section[key] = value

    set_key("seed", args.seed, "seed")
    set_key("optimizer.clip_norm", args.max_grad_norm if args.max_grad_norm > 0 else None, "max_grad_norm")
    set_key("optimizer.schedule", None, "lr_scheduler_type")
    if args.full_determinism:
        set_key("deterministic", True, "full_determinism")
    if args.ddp_bucket_cap_mb is not None:
        set_key("gradient_sync.bucket_bytes", args.ddp_bucket_cap_mb << 20, "ddp_bucket_cap_mb")
    has_half_weights = any(x.dtype in (torch.bfloat16, torch.float16) for x in model.parameters())
    if args.mixed_precision in _PRECISIONS:
        set_key("precision", _PRECISIONS[args.mixed_precision], args.mixed_precision)
    elif args.tf32 and not has_half_weights:
        set_key("precision", "tf32", "tf32")
    for name, precision in _PRECISIONS.items():
        if getattr(args, f"{name}_full_eval") and result.get("precision") != precision:
            raise InputError(f"{name}_full_eval=True needs {name}=True, because evaluation uses the training precision")
    if patterns := [escape_glob(name) for name in _list_checkpointed_layers(model)]:
        result["recompute"] = [*result.get("recompute", []), *patterns]
    return result


def _list_checkpointed_layers(model: torch.nn.Module) -> list[str]:
    """Returns the names of the layers for which `gradient_checkpointing_enable` has set the flag."""
    modules = {name: x for name, x in model.named_modules() if vars(x).get("gradient_checkpointing")}
    names = [name for name, x in modules.items() if isinstance(x, transformers.GradientCheckpointingLayer)]
    if modules and not names:
        raise InputError(
            f"gradient_checkpointing is enabled, but {type(model).__name__} has no GradientCheckpointingLayer; "
            'disable it, and list the layers under "recompute" in strategy'
        )
    return names
