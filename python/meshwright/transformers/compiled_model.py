"""Compiles the model of a transformers trainer at its first batch, and keeps the module's weights in sync."""

import contextlib
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

import meshwright
from meshwright.batch_templates import CUSTOM_CODE_ATTRIBUTE
from meshwright.errors import InputError
from meshwright.importer.arguments import is_array
from meshwright.importer.snapshot import Snapshot
from meshwright.padding import CUSTOM_LOSS_ATTRIBUTE
from meshwright.transformers.arguments import derive_strategy
from meshwright.transformers.lengths import can_pad_between_processes, find_standard_model
from meshwright.transformers.loss_module import TracedLoss
from meshwright.transformers.processes import sum_over_processes
from meshwright.transformers.weight_access import WeightAccessMode

#: A warning is logged when the batches have had this many shapes.
_WARNING_SHAPE_COUNT = 32
#: Matches the paths of a `Snapshot` that `eval`, `save_pretrained` or `generate` change, and no program depends on.
_IRRELEVANT_PATH = re.compile(
    r"^(numpy\.)?random$|\.training$|\.generation_config\b|config\.(architectures|dtype|transformers_version)\b"
)


def is_on_meta_device(model: torch.nn.Module) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())


class _ParameterType(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    requires_grad: bool


def _list_parameter_types(model: torch.nn.Module) -> dict[str, _ParameterType]:
    return {name: _ParameterType(x.dtype, x.shape, x.requires_grad) for name, x in model.named_parameters()}


def _list_unique_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Returns the tensors of the `state_dict`, with a tied weight only under its first name."""
    entries: dict[int, tuple[str, torch.Tensor]] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if isinstance(value, torch.Tensor):
            entries.setdefault(id(value), (name, value))
    return {name: tensor.detach() for name, tensor in entries.values()}


class _Compilation:
    """A `meshwright.Trainer` for the model of `trainer`, and everything that its programs depend on."""

    def __init__(
        self,
        trainer: Any,
        batch: Mapping[str, Any],
        strategy: Mapping[str, Any],
        optimizer: torch.optim.Optimizer | None,
        load: Path | None,
        has_loss: bool,
    ):
        model, args = trainer.model, trainer.args
        self.batch, self.optimizer, self.has_loss = batch, optimizer, has_loss
        self._model, self._strategy = model, strategy
        was_training = model.training
        model.train()
        try:
            self.loss = TracedLoss(trainer, [name for name in trainer.label_names if name in batch], has_loss=has_loss)
            if find_standard_model(trainer) is None:
                vars(self.loss.module)[CUSTOM_CODE_ATTRIBUTE] = True
            if not can_pad_between_processes(trainer):
                vars(self.loss.module)[CUSTOM_LOSS_ATTRIBUTE] = True
            self.runtime = meshwright.compile(
                self.loss.module,
                batch,
                strategy,
                optimizer=optimizer,
                device=args.device.type,
                load=load,
                timeout=args.ddp_timeout,
                local_batch=args.world_size > 1,
            )
        finally:
            model.train(was_training)
        self._snapshot = Snapshot({"model": model})
        self.parameter_types = _list_parameter_types(model)

    def is_outdated(self, strategy: Mapping[str, Any]) -> bool:
        """Returns whether `strategy`, the loss or the model has changed in more than the values of its weights."""
        paths = self._snapshot.find_changes(Snapshot({"model": self._model}))
        return (
            strategy != self._strategy
            or self.loss.find_changed_attribute() is not None
            or self.parameter_types != _list_parameter_types(self._model)
            or not all(_IRRELEVANT_PATH.search(path) for path in paths)
        )


class CompiledModel:
    """The compiled form of `trainer.model`. With several processes, all methods are collective.

    Either the runtime or the module owns the weights. `use_runtime` transfers them to the runtime, and `update_module`
    to the module. Outside training, the module owns them, unless it is on the meta device.
    """

    def __init__(self, trainer: Any, strategy: Mapping[str, Any], load: Path | None):
        self.model: torch.nn.Module = trainer.model
        self.is_meta = is_on_meta_device(self.model)
        self.access_mode = WeightAccessMode(self._handle_weight_access)
        self._trainer, self._user_strategy = trainer, strategy
        self._compilation: _Compilation | None = None
        self._shapes: set[tuple[tuple[int, ...], ...]] = set()
        #: The user may have changed the module's weights since the runtime last saw them.
        self._module_owns_weights = True
        #: The runtime has updated the weights since they were copied to the module.
        self._is_module_stale = False
        #: From its first step until it ends, a run keeps one runtime, and thereby its dropout counter and loss scale.
        self._may_recompile = True
        #: What the next compilation starts from, instead of the module's weights and the optimizer's state.
        self._load = load
        self._initial_weights: dict[str, Any] | None = None
        self._initial_optimizer_state: tuple[torch.optim.Optimizer, Any] | None = None

    @property
    def is_compiled(self) -> bool:
        return self._compilation is not None

    def has_optimizer(self, optimizer: torch.optim.Optimizer) -> bool:
        return self._compilation is not None and self._compilation.optimizer is optimizer

    def prepare_programs(
        self, batch: Mapping[str, Any], optimizer: torch.optim.Optimizer | None, has_loss: bool
    ) -> None:
        """Compiles the model, unless its programs can run `batch`, and can update the weights with `optimizer`."""
        self._count_shape(batch)
        if compilation := self._compilation:
            if name := compilation.loss.find_changed_attribute():
                raise InputError(
                    f"self.{name} has changed during training, but compute_loss was traced with its earlier value; "
                    "pass a value that varies as a tensor in the batch"
                )
            if optimizer is None:
                is_usable = batch.keys() <= compilation.batch.keys() and has_loss <= compilation.has_loss
            else:
                is_usable = batch.keys() == compilation.batch.keys() and compilation.optimizer is optimizer
            if is_usable or not self._may_recompile:
                return
            self._release_runtime()
        with self.access_mode.suspend_detection():
            self._compile_model(batch, optimizer, has_loss)

    def has_all_inputs(self, batch: Mapping[str, Any]) -> bool:
        return self._compilation is not None and batch.keys() == self._compilation.batch.keys()

    def begin_run(self) -> None:
        """Starts a training or an evaluation. It compiles again if the user has changed the model or the arguments."""
        self._may_recompile = True
        if not self.is_meta:
            self._load = None
        if self._compilation and sum_over_processes(self._compilation.is_outdated(self._derive_strategy())):
            self._release_runtime()

    def restart_from(
        self, load: Path | None, optimizer: torch.optim.Optimizer | None = None, state: Any = None
    ) -> None:
        """Discards the runtime. The next one starts from `load` or the module, and from the `state` of `optimizer`."""
        self._load = load or self._load
        self._compilation, self._initial_weights = None, None
        self._initial_optimizer_state = (optimizer, state) if optimizer and state else None
        self._module_owns_weights, self._is_module_stale, self._may_recompile = True, False, True

    def reload_weights(self, load: Path) -> None:
        """Replaces the runtime by one that starts from `load`."""
        assert self._compilation
        arguments = self._compilation.batch, self._compilation.optimizer, self._compilation.has_loss
        self.restart_from(load)
        self.prepare_programs(*arguments)

    @contextlib.contextmanager
    def use_runtime(self, *, updates_weights: bool = False) -> Iterator[meshwright.Trainer]:
        """Yields the runtime, with the changes that the user has made to the module's weights."""
        assert self._compilation
        with self.access_mode.suspend_detection():
            if self._module_owns_weights and not self.is_meta:
                self._upload_changed_weights(self._compilation)
            self._module_owns_weights = False
            if updates_weights:
                self._is_module_stale, self._load, self._may_recompile = True, None, False
            yield self._compilation.runtime

    @contextlib.contextmanager
    def read_module(self) -> Iterator[None]:
        """Copies the current weights to the module, unless it is on the meta device, for code that only reads them."""
        with self.access_mode.suspend_detection():
            if self._compilation and self._is_module_stale and not self.is_meta:
                self._download_weights(self._compilation)
                self._is_module_stale = False
            yield

    def update_module(self) -> None:
        """Copies the current weights to the module like `read_module`, for code that may also write them."""
        with self.read_module():
            self._module_owns_weights = True

    def _derive_strategy(self) -> dict[str, Any]:
        return derive_strategy(self._trainer.args, self.model, self._user_strategy)

    def _compile_model(self, batch: Mapping[str, Any], optimizer: torch.optim.Optimizer | None, has_loss: bool) -> None:
        if not self.is_meta:
            self.model.cpu()
        has_saved_state = self._restore_optimizer_state(optimizer)
        compilation = _Compilation(self._trainer, batch, self._derive_strategy(), optimizer, self._load, has_loss)
        if self._initial_weights is not None:
            compilation.runtime.load_state_dict(self._initial_weights)
            self._initial_weights = None
        if optimizer and has_saved_state:
            optimizer.state.clear()
            self._initial_optimizer_state = None
        self._compilation = compilation
        self._module_owns_weights = False
        self.access_mode.watch_module(self.model)

    def _restore_optimizer_state(self, optimizer: torch.optim.Optimizer | None) -> bool:
        """Puts the saved state where `compile` reads it. `load_state_dict` would round it to the module's dtype."""
        if optimizer is None or not self._initial_optimizer_state or self._initial_optimizer_state[0] is not optimizer:
            return False
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        optimizer.state.clear()
        optimizer.state.update({parameters[index]: x for index, x in self._initial_optimizer_state[1].items()})
        return True

    def _release_runtime(self) -> None:
        """Frees the runtime's memory, and keeps its weights and optimizer state for the next compilation."""
        assert self._compilation
        self.update_module()
        runtime, optimizer = self._compilation.runtime, self._compilation.optimizer
        if self.is_meta and self._is_module_stale:
            self._initial_weights = runtime.state_dict()
        if optimizer:
            self._initial_optimizer_state = optimizer, runtime.optimizer_state_dict()["state"]
        self._compilation = None

    def _download_weights(self, compilation: _Compilation) -> None:
        """Copies one tensor at a time, and skips the frozen parameters, such as the base model of an adapter."""
        for name, tensor in _list_unique_tensors(self.model).items():
            if name not in compilation.parameter_types or compilation.parameter_types[name].requires_grad:
                tensor.copy_(compilation.runtime.state_dict([name])[name])

    def _upload_changed_weights(self, compilation: _Compilation) -> None:
        """Keeps the unchanged weights, whose f32 master copies are more precise than a half-precision module."""
        for name, parameter_type in _list_parameter_types(self.model).items():
            if parameter_type != compilation.parameter_types.get(name):
                raise InputError(
                    f'the dtype, shape or requires_grad of "{name}" has changed during training; '
                    "change it between two calls of train"
                )
        self.model.cpu()
        changed = {
            name: tensor
            for name, tensor in _list_unique_tensors(self.model).items()
            if not torch.equal(tensor, compilation.runtime.state_dict([name])[name])
        }
        if sum_over_processes(len(changed)):
            compilation.runtime.load_state_dict(changed, strict=False)

    def _handle_weight_access(self) -> None:
        if self._module_owns_weights or self.is_meta:
            return
        if self._trainer.args.world_size > 1:
            raise InputError(
                "a callback or an overridden method uses the model's weights while they are distributed; "
                "with several processes, use them only in on_evaluate, on_save, on_epoch_end or on_train_end"
            )
        self.update_module()

    def _count_shape(self, batch: Mapping[str, Any]) -> None:
        shapes = tuple(value.shape for value in batch.values() if is_array(value))
        if shapes not in self._shapes and len(self._shapes) < _WARNING_SHAPE_COUNT:
            self._shapes.add(shapes)
            if len(self._shapes) == _WARNING_SHAPE_COUNT:
                logging.getLogger(__name__).warning(
                    "the batches have had %d shapes, and each needs a compilation; "
                    "set the collator's pad_to_multiple_of to reduce their number",
                    _WARNING_SHAPE_COUNT,
                )
