"""Implements `Trainer`, which keeps the loop of transformers.Trainer and replaces its calls of the model."""

import contextlib
import functools
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils import _pytree as pytree
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME

from meshwright.command_inputs import JsonArgument, read_json_argument
from meshwright.errors import InputError
from meshwright.transformers.arguments import check_arguments, derive_strategy
from meshwright.transformers.compiled_model import CompiledModel, is_on_meta_device
from meshwright.transformers.lengths import PaddedBatch, round_batch
from meshwright.transformers.loss_module import ITEM_COUNT_INPUT, create_derived_instance, restore_outputs
from meshwright.transformers.optimizer import CompiledOptimizer
from meshwright.transformers.processes import sum_over_processes

#: The subdirectory of a checkpoint with the runtime's sharded state, and the file with the optimizer's options.
_STATE_DIRECTORY_NAME = "meshwright"
_PARAMETER_GROUPS_NAME = "optimizer_groups.pt"
#: The compiled step replaces these methods of transformers.Trainer, so that an override could not take effect.
_REPLACED_METHODS = (
    "training_step",
    "compute_loss_context_manager",
    "autocast_smart_context_manager",
    "_prepare_input",
    "_prepare_context_parallel_inputs",
    "_wrap_model",
    "_clip_grad_norm",
    "_get_grad_norm",
    "_inner_training_loop",
    "_run_epoch",
)
#: `Trainer` implements these methods without calling those of its base classes.
_REIMPLEMENTED_METHODS = (
    "prediction_step",
    "_prepare_inputs",
    "_move_model_to_device",
    "_save_optimizer_and_scheduler",
    "_load_optimizer_and_scheduler",
)


class _WrappedModelMixin:
    """The loop's handle to the model. Accelerate prepares only the model itself, so it adds no DDP and no autocast."""

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The runtime clears its gradients in each step."""


class _ModuleUpdateCallback(transformers.TrainerCallback):
    """Gathers the weights in all processes, so that the user's callbacks can use the model in any one of them."""

    def __init__(self, compiled_model: CompiledModel):
        self._compiled_model = compiled_model

    def on_evaluate(self, *arguments: Any, **keywords: Any) -> None:
        self._compiled_model.update_module()

    on_save = on_epoch_end = on_evaluate


class Trainer(transformers.Trainer):
    """A transformers.Trainer whose model runs as a compiled program.

    `strategy` is the path of a JSON file, or the equivalent mapping. A model on the meta device starts from `load`, a
    checkpoint or a Hugging Face directory, or else from its initializers. The other arguments are the base class's.
    """

    # The base class declares unions that include None. During training, `optimizer` is a `CompiledOptimizer`.
    args: Any
    model: Any
    optimizer: Any
    lr_scheduler: Any

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *arguments: Any,
        strategy: JsonArgument = None,
        load: str | os.PathLike[str] | None = None,
        **keywords: Any,
    ):
        self._strategy = read_json_argument("strategy", strategy)
        self._load = None if load is None else Path(load)
        self._current_compiled_model: CompiledModel | None = None
        self._is_in_training_loop = False
        # Unsupported arguments must be rejected before the base class acts on them.
        if args is not None:
            check_arguments(args)
        super().__init__(model, args, *arguments, **keywords)
        self._check_configuration()

    def _check_configuration(self) -> None:
        check_arguments(self.args)
        derive_strategy(self.args, self.model, self._strategy)
        for name in _REPLACED_METHODS:
            if self._is_overridden(name):
                raise InputError(
                    f"{type(self).__name__} overrides {name}, which a compiled step cannot call; "
                    "override compute_loss, or use a callback"
                )
        classes = type(self).__mro__
        for cls in classes[classes.index(Trainer) + 1 : classes.index(transformers.Trainer)]:
            if names := vars(cls).keys() & _REIMPLEMENTED_METHODS:
                raise InputError(
                    f"meshwright.transformers.Trainer hides {cls.__name__}.{min(names)}; "
                    f"list {cls.__name__} first among the base classes"
                )
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or getattr(self.accelerator, "parallelism_config", None):
            raise InputError("the launcher enables DeepSpeed, FSDP or a parallelism_config; pass a strategy instead")
        devices = set((getattr(self.model, "hf_device_map", None) or {}).values())
        if len(devices) > 1 or "disk" in devices or getattr(self, "is_distributed_loading_by_transformers", False):
            raise InputError("the model has a device_map or a distributed_config; remove it, and pass a strategy")
        if getattr(self.model, "is_quantized", False):
            raise InputError("the model has a quantization_config, which is not supported; remove it")
        if self._load and not is_on_meta_device(self.model):
            raise InputError(f'load is "{self._load}", but the model has weights; create it on the meta device')

    def _is_overridden(self, method_name: str) -> bool:
        owners = (x for x in (self, *type(self).__mro__) if x not in (Trainer, transformers.Trainer))
        return any(method_name in vars(owner) for owner in owners)

    @property
    def _compiled_model(self) -> CompiledModel:
        """`model_init` replaces the model in each call of `train`."""
        current = self._current_compiled_model
        if current is None or current.model is not self.model:
            if current:
                # This frees the runtime now, instead of in the next garbage collection.
                current.restart_from(None)
            current = self._current_compiled_model = CompiledModel(self, self._strategy, self._load)
        return current

    # The module and the batches stay in host memory, and the runtime implements mixed precision.

    def _build_accelerator_args(self, **keywords: Any) -> dict[str, Any]:
        return super()._build_accelerator_args(**keywords) | {"mixed_precision": "no", "device_placement": False}

    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        if not is_on_meta_device(model):
            model.cpu()

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return dict(inputs) or super()._prepare_inputs(inputs)

    def _wrap_model(self, model: torch.nn.Module, training: bool = True, dataloader: Any = None) -> torch.nn.Module:
        if training:
            # This is the only call between the creation of the optimizer and that of its scheduler.
            self.optimizer = CompiledOptimizer(self.optimizer, self._compiled_model)
        wrapped_model = create_derived_instance(self.model, _WrappedModelMixin)
        wrapped_model.__dict__ = vars(self.model)
        return wrapped_model

    # Training

    def _inner_training_loop(self, *arguments: Any, **keywords: Any) -> Any:
        self._check_configuration()
        compiled_model, callbacks = self._compiled_model, self.callback_handler.callbacks
        if keywords.get("resume_from_checkpoint"):
            compiled_model.restart_from(None)
        compiled_model.begin_run()
        with contextlib.ExitStack() as stack:
            has_user_callbacks = any(not type(x).__module__.startswith("transformers.") for x in callbacks)
            if self.args.world_size > 1 and sum_over_processes(has_user_callbacks):
                callbacks.insert(0, _ModuleUpdateCallback(compiled_model))
                stack.callback(self.remove_callback, _ModuleUpdateCallback)
            stack.enter_context(compiled_model.access_mode)
            stack.callback(setattr, self, "_is_in_training_loop", False)
            self._is_in_training_loop = True
            try:
                return super()._inner_training_loop(*arguments, **keywords)
            except BaseException:
                # After an interrupt or an error, the module gets the weights of the last good step.
                if self.args.world_size == 1:
                    with contextlib.suppress(Exception):
                        compiled_model.update_module()
                raise
            finally:
                if isinstance(self.optimizer, CompiledOptimizer):
                    self.optimizer.release_steps()

    def training_step(self, model: torch.nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Any:
        """Adds a batch to the next optimizer step. Returns 0, because the loss is only read when it is logged."""
        if not model.training:
            model.train()
        is_scaled = getattr(self, "loss_is_scaled_for_ga", None)
        if is_scaled is None:
            is_scaled = self.compute_loss_func or (self.model_accepts_loss_kwargs and num_items_in_batch is not None)
        weight = 1 if is_scaled else 1 / self.current_gradient_accumulation_steps
        self.optimizer.add_batch(self._create_batch(self._prepare_inputs(inputs), num_items_in_batch).inputs, weight)
        if num_items_in_batch == 0:
            # A mean over no labels is NaN, for which logging_nan_inf_filter substitutes the running mean.
            self._tr_loss += self.optimizer.take_loss_sum()
            return self._tr_loss.new_full((), math.nan)
        return self._tr_loss.new_zeros(())

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """Sums the counts of the processes on the host, because a collective on the GPU would wait for the device."""
        is_global, self.args.average_tokens_across_devices = self.args.average_tokens_across_devices, False
        try:
            count = super()._get_num_items_in_batch(batch_samples, torch.device("cpu"))
        finally:
            self.args.average_tokens_across_devices = is_global
        return None if count is None else torch.tensor(sum_over_processes(int(count)), device="cpu")

    def _create_batch(self, inputs: Mapping[str, Any], item_count: Any) -> PaddedBatch:
        batch = round_batch(inputs, self)
        if item_count is not None:
            # Without labels, the loss is 0 / 1 and has zero gradients, like PyTorch's 0 / 0.
            batch.inputs[ITEM_COUNT_INPUT] = torch.tensor(float(item_count) or 1, dtype=torch.float32, device="cpu")
        return batch

    def _clip_grad_norm(self, model: torch.nn.Module) -> None:
        """The compiled step clips the gradients."""

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> None:
        """`_maybe_log_save_evaluate` reads the norm if it is logged."""

    def _maybe_log_save_evaluate(self, tr_loss: torch.Tensor, grad_norm: Any, *arguments: Any, **keywords: Any) -> None:
        if self.control.should_log:
            tr_loss += self.optimizer.take_loss_sum()
            grad_norm = self.optimizer.read_grad_norm()
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *arguments, **keywords)

    def _finalize_training(self, *arguments: Any, **keywords: Any) -> Any:
        self._tr_loss += self.optimizer.take_loss_sum()
        self.optimizer.release_steps()
        # From here on, the module owns the weights, also after a callback has called evaluate.
        self._compiled_model.update_module()
        self._is_in_training_loop = False
        with self._compiled_model.access_mode.suspend_detection():
            return super()._finalize_training(*arguments, **keywords)

    # Evaluation

    def evaluation_loop(self, *arguments: Any, **keywords: Any) -> Any:
        if self._is_in_training_loop:
            return super().evaluation_loop(*arguments, **keywords)
        self._compiled_model.begin_run()
        try:
            return super().evaluation_loop(*arguments, **keywords)
        finally:
            self._compiled_model.update_module()

    def prediction_step(
        self,
        model: torch.nn.Module,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> tuple[Any, Any, Any]:
        """Returns the loss of the global batch, and the outputs and labels of this process's part."""
        inputs = self._prepare_inputs(inputs)
        if self.label_names:
            has_loss = all(inputs.get(name) is not None for name in self.label_names)
        else:
            has_loss = self.can_return_loss if inputs.get("return_loss") is None else bool(inputs["return_loss"])
        item_count = self._get_num_items_in_batch([inputs], self.args.device) if has_loss else None
        batch = self._create_batch({name: x for name, x in inputs.items() if x is not None}, item_count)
        self._compiled_model.prepare_programs(batch.inputs, optimizer=None, has_loss=has_loss)
        with self._compiled_model.use_runtime() as runtime:
            if prediction_loss_only and self._compiled_model.has_all_inputs(batch.inputs):
                tensors = {"loss": torch.tensor(runtime.evaluate(batch.inputs))}
            else:
                tensors = runtime.predict(batch.inputs)
        loss = None if not has_loss else torch.tensor(math.nan) if item_count == 0 else tensors["loss"]
        outputs = labels = None
        if not prediction_loss_only:
            if ignore_keys is None:
                ignore_keys = getattr(getattr(self.model, "config", None), "keys_to_ignore_at_inference", [])
            outputs = _unpack_single_element(
                tuple(
                    pytree.tree_map(functools.partial(batch.crop_output, name), output)
                    for name, output in restore_outputs(tensors).items()
                    if name not in ignore_keys
                )
            )
            labels = _unpack_single_element(tuple(inputs[name] for name in self.label_names)) if has_loss else None
        # Accelerate gathers the results of several processes with collectives on their devices.
        device = self.args.device if self.args.world_size > 1 else "cpu"
        return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (loss, outputs, labels))

    # Checkpoints

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves the current weights. All processes must call it during training, or for a model on the meta device."""
        compiled_model = self._compiled_model
        if not compiled_model.is_meta:
            with compiled_model.read_module():
                super().save_model(output_dir, _internal_call)
            return
        if not compiled_model.is_compiled:
            raise InputError("the model is on the meta device and has no weights yet; call train before save_model")
        directory = output_dir or self.args.output_dir
        with compiled_model.use_runtime() as runtime:
            runtime.save_pretrained(directory, overwrite=True)
        if self.args.should_save:
            if processor := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                processor.save_pretrained(directory)
            torch.save(self.args, Path(directory, TRAINING_ARGS_NAME))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        compiled_model = self._compiled_model
        # The runtime's checkpoint would contain the frozen base model of an adapter.
        is_adapter = hasattr(self.model, "peft_config") and not compiled_model.is_meta
        if is_adapter or not compiled_model.has_optimizer(self.optimizer.optimizer):
            files = {OPTIMIZER_NAME: self.optimizer.state_dict()}
        else:
            with compiled_model.use_runtime() as runtime:
                runtime.save(Path(output_dir, _STATE_DIRECTORY_NAME), overwrite=True)
            files = {_PARAMETER_GROUPS_NAME: self.optimizer.optimizer.state_dict() | {"state": {}}}
        if self.args.should_save:
            for name, contents in (files | {SCHEDULER_NAME: self.lr_scheduler.state_dict()}).items():
                torch.save(contents, Path(output_dir, name))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: torch.nn.Module | None = None) -> None:
        if not self._compiled_model.is_meta:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Loads a checkpoint of this class or of transformers.Trainer."""
        assert checkpoint is not None
        paths = [path for name in (OPTIMIZER_NAME, _PARAMETER_GROUPS_NAME) if (path := Path(checkpoint, name)).exists()]
        state = None
        if paths:
            state_dict = torch.load(paths[0], map_location="cpu", weights_only=True)
            self.optimizer.load_state_dict(state_dict | {"state": {}})
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
            state = state_dict["state"]
        self._compiled_model.restart_from(self._find_runtime_weights(checkpoint), self.optimizer.optimizer, state)

    def _load_best_model(self) -> None:
        if not self._compiled_model.is_meta:
            super()._load_best_model()
        elif load := self._find_runtime_weights(str(self.state.best_model_checkpoint)):
            self._compiled_model.reload_weights(load)

    def _find_runtime_weights(self, checkpoint: str) -> Path | None:
        """Returns the path in `checkpoint` that the runtime loads, or None if it takes the module's weights."""
        directory = Path(checkpoint, _STATE_DIRECTORY_NAME)
        if directory.is_dir() and not Path(checkpoint, OPTIMIZER_NAME).exists():
            return directory
        return Path(checkpoint) if self._compiled_model.is_meta else None


def _unpack_single_element(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values
