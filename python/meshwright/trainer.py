"""Implements `compile` and `Trainer`, which run a compiled module from the user's training loop."""

import contextlib
import copy
import json
import os
import re
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import safetensors
import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from meshwright.batches import Batch, BatchConverter
from meshwright.command_inputs import JsonArgument, read_json_argument
from meshwright.errors import InputError, SaveError
from meshwright.importer.arguments import Inputs
from meshwright.initial_weights import select_initial_weights
from meshwright.lib._runtime import GpuPreloader, Role, Session, Tensor
from meshwright.local_batches import BatchGatherer, LocalBatch
from meshwright.optimizer_state import OptimizerState
from meshwright.optimizers import HYPERPARAMETER_INPUT, OptimizerBinding, Optimizers
from meshwright.planning import plan_for_launcher
from meshwright.pretrained import PretrainedWriter
from meshwright.program_source import PackingSize, create_program_file
from meshwright.programs import EVALUATION, Mode, ProgramSet
from meshwright.reimport import ModuleImporter
from meshwright.session_tensors import convert_to_runtime_dtype, create_capsules, read_tensor, read_tensors
from meshwright.strategies import add_implied_keys

PathLike = str | os.PathLike[str]


@dataclass(slots=True)
class Step:
    """A handle to an enqueued training step. On a GPU, reading a metric blocks until the step completes."""

    #: The 1-based step number, including the steps of a loaded checkpoint.
    number: int
    _session: Session = field(repr=False)

    @property
    def loss(self) -> float:
        return self._session.report(self.number).loss

    @property
    def grad_norm(self) -> float:
        """The global gradient norm, before clipping."""
        return self._session.report(self.number).grad_norm

    @property
    def skipped(self) -> bool:
        """Whether f16 overflowed or an FP8 scale was out of range, so that the weights were not updated."""
        return bool(self._session.report(self.number).skipped)

    @property
    def outputs(self) -> dict[str, float]:
        """The 0-dimensional tensors that `forward` returned by name, except the loss."""
        return dict(self._session.get_outputs(self.number))


class Trainer:
    """A compiled module, created by `compile`. Under a launcher, all ranks must make identical calls."""

    def __init__(
        self,
        session: Session,
        programs: ProgramSet,
        importer: ModuleImporter,
        binding: OptimizerBinding | None,
        host_state: dict[str, Any],
        gatherer: BatchGatherer | None,
    ):
        self._gatherer = gatherer if gatherer and gatherer.process_count > 1 else None
        self._session = session
        self._programs = programs
        self._binding = binding
        self._module, imported = importer.module, importer.first
        self._pretrained_directories: set[Path] = set()
        parameter_names = [
            name
            for name, tensor in imported.state.items()
            if isinstance(tensor, torch.nn.Parameter) and imported.canonical_names[name] == name
        ]
        self._optimizer_state = OptimizerState(session, binding, parameter_names)
        self._converter = BatchConverter(imported.example)
        self._canonical_names = imported.canonical_names
        self._dtypes = {name: tensor.dtype for name, tensor in imported.state.items()}
        #: The entries of the module's `state_dict` that the runtime cannot store. Training never changes them.
        self._host_state = host_state
        self._accumulated_batch: Batch | None = None
        #: The number of steps that were not updates, once it is known.
        self._skipped_count: int | None = None
        weakref.finalize(self, session.wait_for_save)

    @property
    def rank(self) -> int:
        """This process's rank, or 0 if it runs all ranks."""
        return self._session.rank

    @property
    def steps(self) -> int:
        """The number of steps so far, including those of the checkpoint that was loaded."""
        return self._session.steps

    @property
    def strategy(self) -> dict[str, Any]:
        """A copy of the strategy in use, with the keys that `compile` derived or planned, except the optimizer's."""
        return copy.deepcopy(dict(self._programs.strategy))

    @property
    def packing_size(self) -> PackingSize | None:
        """The shape in which the live tokens of the last batch were computed, or None if its padding was computed."""
        return self._programs.packing_size

    def step(self, batch: Inputs) -> Step:
        """Runs forward, backward and the optimizer."""
        inputs = self._prepare_training(self._gather_batch(batch), accumulates=False)
        number = self._session.step(inputs)
        self._programs.commit_selection()
        return self._finish_step(number)

    def accumulate_gradients(self, batch: Inputs, weight: float = 1) -> float:
        """Adds the gradient of `weight` times the loss to the accumulated gradients, and returns the loss."""
        inputs = self._gather_batch(batch)
        with self._share_input_error():
            if isinstance(weight, str) or not hasattr(weight, "__float__"):
                raise InputError(f"weight is a {type(weight).__name__}; expected a number")
        capsules = self._prepare_training(inputs, accumulates=True)
        loss = self._session.accumulate_gradients(capsules, float(weight))
        self._programs.commit_selection()
        self._accumulated_batch = inputs
        return loss

    def apply_gradients(self) -> Step:
        """Reduces, clips, applies and clears the accumulated gradients. The step's loss is the weighted sum."""
        if self._accumulated_batch is None:
            self._session.reject("there are no accumulated gradients; call accumulate_gradients first")
        inputs = self._prepare_training(self._accumulated_batch, accumulates=True)
        hyperparameters = {name: x for name, x in inputs.items() if name == HYPERPARAMETER_INPUT}
        number = self._session.apply_gradients(hyperparameters)
        self._accumulated_batch = None
        return self._finish_step(number)

    def evaluate(self, batch: Inputs) -> float:
        """Returns the loss of the module in `eval()` mode."""
        loss = self._session.evaluate(self._prepare_evaluation(self._convert_batch(batch), needs_outputs=False))
        self._programs.commit_selection()
        return loss

    def predict(self, batch: Inputs) -> dict[str, torch.Tensor]:
        """Runs the forward pass like `evaluate`, and returns all named tensors that `forward` returns.

        `batch` may omit tensors for which `forward` has a default, such as the labels. With `local_batch`, the result
        has this process's samples.
        """
        inputs = self._convert_batch(batch, allows_omissions=True)
        loss = self._session.evaluate(self._prepare_evaluation(inputs, needs_outputs=True))
        outputs = read_tensors(self._session, Role.OUTPUT)
        if self._gatherer:
            outputs = self._gatherer.select_outputs(outputs, self._programs.infer_output_shapes(inputs), self.rank)
        return {"loss": torch.tensor(loss)} | outputs if self._programs.evaluates_loss else outputs

    def gradients(self, batch: Inputs) -> dict[str, torch.Tensor]:
        """Returns the gradients of a step on `batch`, before clipping, without updating the weights."""
        self._session.compute_gradients(self._prepare_training(self._gather_batch(batch), accumulates=False))
        self._programs.commit_selection()
        return read_tensors(self._session, Role.GRADIENT)

    def save(self, checkpoint: PathLike, overwrite: bool = False, *, wait: bool = True) -> None:
        """Saves the weights and the optimizer state, for `load` under any strategy.

        Replacing a checkpoint that this trainer neither loaded nor saved requires `overwrite`. Unless `wait`, training
        continues while a copy of the state is written; a later call commits the checkpoint or raises its `SaveError`.
        """
        # A checkpoint contains the selected program's model and constants, which must not depend on the last batch.
        try:
            self._programs.select_first_program(self._session)
        finally:
            # The selection raises the error of an enqueued step that failed. The last good step is saved regardless.
            self._programs.select_first_program(self._session)
            self._session.save(checkpoint, overwrite, wait)

    def wait_for_save(self) -> None:
        """Waits until the checkpoint of the last `save` is complete."""
        self._session.wait_for_save()

    def save_pretrained(self, directory: PathLike, overwrite: bool = False) -> None:
        """Writes the model, or the adapters of a peft model, for `from_pretrained`. Only rank 0 writes files.

        Replacing weights that this trainer did not save requires `overwrite`.
        """
        path, stored_weights = Path(directory).resolve(), self._find_stored_weights()

        def read_weight(name: str) -> torch.Tensor:
            if name not in stored_weights:
                return self._host_state[name]
            return read_tensor(self._session, Role.WEIGHT, stored_weights[name]).to(self._dtypes[name])

        with self._share_input_error():
            writer = PretrainedWriter(self._module, stored_weights.keys() | self._host_state.keys())
            may_replace = overwrite or self.rank != 0 or path in self._pretrained_directories
            if not may_replace and (files := writer.find_weight_files(path)):
                raise InputError(f"{files[0]} exists; save to another directory, or pass overwrite=True")
        if self.rank != 0:
            for name in writer.weight_names:
                read_weight(name)
        else:
            try:
                writer.write_directory(path, read_weight)
            except InputError:
                raise
            except (OSError, ValueError, safetensors.SafetensorError) as error:
                message = f"cannot write {path}: {error}"
                with contextlib.suppress(InputError):
                    self._session.reject(message)
                raise SaveError(message) from error
        self._pretrained_directories.add(path)
        # This collective call keeps the other ranks from returning before the files exist.
        self._optimizer_state.read_update_count()

    def state_dict(self, names: Iterable[str] | None = None) -> dict[str, Any]:
        """Returns the module's `state_dict`, or only its entries `names`, with the current, unsharded weights."""
        stored_weights, host_state = self._find_stored_weights(), self._host_state
        if names is not None:
            selected_names = set(names)
            if unknown_names := selected_names - stored_weights.keys() - host_state.keys():
                self._session.reject(f'the trainer has no weight "{min(unknown_names)}"')
            stored_weights = {name: x for name, x in stored_weights.items() if name in selected_names}
            host_state = {name: x for name, x in host_state.items() if name in selected_names}
        unique_weights = {weight.name: weight for weight in stored_weights.values()}
        values = {name: read_tensor(self._session, Role.WEIGHT, weight) for name, weight in unique_weights.items()}
        state = {name: values[weight.name].to(self._dtypes[name]) for name, weight in stored_weights.items()}
        return state | copy.deepcopy(host_state)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Replaces the weights, and keeps the optimizer state. If `strict`, every weight must be present."""
        stored_weights = self._find_stored_weights()
        with self._share_input_error():
            weights = _convert_weights(state_dict, stored_weights, self._host_state, strict)
        self._session.write_weights(create_capsules(weights))
        self._host_state |= {name: copy.deepcopy(x) for name, x in state_dict.items() if name in self._host_state}

    def optimizer_state_dict(self) -> Any:
        """Returns the optimizer's unsharded `state_dict`, or a list of them if `compile` received a list."""
        state_dicts = self._optimizer_state.create_state_dicts()
        return state_dicts if self._binding and self._binding.is_sequence else state_dicts[0]

    def load_optimizer_state_dict(self, state_dict: Any) -> None:
        """Replaces the optimizer state and the hyperparameters. `state_dict` is like `optimizer_state_dict()`."""
        state_dicts = state_dict if isinstance(state_dict, list | tuple) else [state_dict]
        with self._share_input_error():
            values, update_count = self._optimizer_state.convert_state_dicts(state_dicts)
        self._session.write_optimizer_state(values, update_count)
        self._skipped_count = None
        self._optimizer_state.restore_hyperparameters(state_dicts)

    def copy_to(self, module: torch.nn.Module) -> None:
        """Copies the weights, one tensor at a time, into `module`, which has the compiled module's structure."""
        state, stored_weights = module.state_dict(keep_vars=True), self._find_stored_weights()
        host_tensors = {name: x for name, x in self._host_state.items() if isinstance(x, torch.Tensor)}
        sources: dict[str, Tensor | torch.Tensor] = {**stored_weights, **host_tensors}
        source_names: dict[int, str] = {}
        for name, source in sources.items():
            target = state.get(name)
            if target is None or target.is_meta or list(target.shape) != list(source.shape):
                raise InputError(
                    f'the module has no memory for "{name}"; expected a tensor of shape {list(source.shape)} '
                    "that is not on the meta device"
                )
            first_name = source_names.setdefault(id(target), name)
            if self._canonical_names.get(first_name) != self._canonical_names.get(name):
                raise InputError(
                    f'the module ties "{first_name}" and "{name}", which were trained as separate weights; '
                    "untie them before calling copy_to"
                )
        for name in source_names.values():
            source = sources[name]
            value = source if isinstance(source, torch.Tensor) else read_tensor(self._session, Role.WEIGHT, source)
            state[name].detach().copy_(value)

    def _find_stored_weights(self) -> dict[str, Tensor]:
        """Maps each `state_dict` name that the session stores to the session's tensor. Tied names share one."""
        weights = {weight.name: weight for weight in self._session.tensors(Role.WEIGHT)}
        return {
            name: weights[first_name] for name, first_name in self._canonical_names.items() if first_name in weights
        }

    def _convert_batch(self, batch: Inputs, *, allows_omissions: bool = False) -> Batch:
        with self._share_input_error():
            return self._converter.convert_batch(batch, allows_omissions=allows_omissions)

    def _gather_batch(self, batch: Inputs) -> Batch:
        return self._gather_parts(self._convert_batch(batch))

    def _gather_parts(self, batch: Batch) -> Batch:
        return self._gatherer.gather_batch(batch, self._session.all_gather) if self._gatherer else batch

    def _prepare_evaluation(self, local_batch: Batch, *, needs_outputs: bool) -> dict[str, object]:
        """Selects the program for the global batch, and returns a DLPack capsule for each of its inputs."""
        batch = self._gather_parts(local_batch)
        tensors = self._programs.select_program(self._session, batch, EVALUATION, needs_outputs=needs_outputs)
        return {name: to_dlpack(tensor) for name, tensor in tensors.items()}

    def _prepare_training(self, global_batch: Batch, *, accumulates: bool) -> dict[str, object]:
        """Like `_prepare_evaluation`, and adds the current hyperparameters."""
        hyperparameters, functions = None, ""
        if self._binding:
            update_count = self._count_updates() if self._binding.custom_updates else 0
            with self._share_input_error():
                hyperparameters, functions = self._binding.prepare_update(update_count)
        tensors = self._programs.select_program(self._session, global_batch, Mode(False, accumulates, functions))
        capsules = {name: to_dlpack(tensor) for name, tensor in tensors.items()}
        if hyperparameters is not None:
            capsules[HYPERPARAMETER_INPUT] = to_dlpack(hyperparameters[: self._programs.hyperparameter_row_count])
        return capsules

    def _count_updates(self) -> int:
        """Waits for the enqueued steps only the first time, or if they may skip their update."""
        if self._skipped_count is None or self._programs.strategy.get("precision") in ("f16", "fp8"):
            update_count = self._optimizer_state.read_update_count()
            self._skipped_count = self.steps - update_count
        return self.steps - self._skipped_count

    def _finish_step(self, number: int) -> Step:
        if self._binding:
            self._binding.mark_stepped()
        return Step(number, self._session)

    @contextlib.contextmanager
    def _share_input_error(self) -> Iterator[None]:
        """Raises an `InputError` collectively, so that ranks with valid arguments raise it too instead of blocking."""
        try:
            yield
            return
        except InputError as error:
            message = str(error)
        self._session.reject(message)


def _convert_weights(
    state_dict: Mapping[str, Any], stored_weights: Mapping[str, Tensor], host_state: Mapping[str, Any], strict: bool
) -> dict[str, torch.Tensor]:
    """Returns the entries of `state_dict` that the session stores, with the session's names and dtypes."""
    if unknown_names := state_dict.keys() - stored_weights.keys() - host_state.keys():
        raise InputError(f'the module has no weight "{min(unknown_names)}"')
    weights: dict[str, torch.Tensor] = {}
    for name, weight in stored_weights.items():
        if name not in state_dict:
            continue
        if not isinstance(state_dict[name], torch.Tensor) or state_dict[name].is_meta:
            raise InputError(f'"{name}" has no values; expected a tensor that is not on the meta device')
        value = state_dict[name].detach().to("cpu", getattr(torch, weight.dtype))
        if list(value.shape) != list(weight.shape):
            raise InputError(f'"{name}" has the shape {list(value.shape)}; expected {list(weight.shape)}')
        first_value = weights.setdefault(weight.name, value)
        if first_value is not value and not torch.equal(first_value, value):
            raise InputError(f'"{name}" is tied to "{weight.name}", but their values differ')
    missing_names = ({x.name for x in stored_weights.values()} - weights.keys()) | (host_state.keys() - state_dict)
    if strict and missing_names:
        raise InputError(f'the state_dict has no "{min(missing_names)}"; pass strict=False to keep that weight')
    return weights


def _adopt_optimizer_state(trainer: Trainer, binding: OptimizerBinding) -> None:
    """Loads the state that the optimizers already have, unless the trainer resumed from a checkpoint."""
    state_dicts = [optimizer.state_dict() for optimizer in binding.optimizers]
    states = [state for state_dict in state_dicts for state in state_dict["state"].values()]
    if trainer.steps > 0:
        if any(state.get("step", 1) for state in states if state):
            raise InputError("the optimizer and the checkpoint both have optimizer state; pass a new optimizer")
    elif states:
        # Adagrad creates its state in its constructor, on the device of the parameters.
        for optimizer, state_dict in zip(binding.optimizers, state_dicts, strict=True):
            for index, state in state_dict["state"].items():
                if "sum" in state and state["sum"].is_meta:
                    initial_value = optimizer.defaults["initial_accumulator_value"]
                    state_dict["state"][index] = {"step": 0, "sum": torch.full(state["sum"].shape, initial_value)}
        trainer.load_optimizer_state_dict(state_dicts)


def compile(
    module: torch.nn.Module,
    inputs: Inputs,
    strategy: JsonArgument = None,
    *,
    optimizer: Optimizers | None = None,
    device: Literal["cpu", "cuda"] = "cpu",
    load: PathLike | None = None,
    timeout: float = 300,
    local_batch: LocalBatch = False,
) -> Trainer:
    """Compiles `module(**inputs)`, which returns the loss, and starts its ranks.

    `strategy` is the path of a JSON file, or the equivalent mapping. Each step reads its hyperparameters from the
    `param_groups` of `optimizer`, if there is one. Training starts from `load`, a checkpoint or a weights file, or else
    from a copy of the module's weights. A rank waits at most `timeout` seconds for a peer.

    With `local_batch`, each process passes its own part of `inputs` and of every batch, and the parts are concatenated
    along dimension 0. Instead of True, it may list for each part the ranks that pass that part.
    """
    preloader = GpuPreloader() if device == "cuda" else None
    settings = read_json_argument("strategy", strategy)
    update_offsets = Session.get_update_offsets(load or "")
    binding = None if optimizer is None else OptimizerBinding(module, optimizer, update_offsets)
    gatherer = None if local_batch is False else BatchGatherer(module, inputs, local_batch, timeout)
    importer = ModuleImporter(module, gatherer.global_example if gatherer else inputs)
    imported = importer.first
    settings = add_implied_keys(settings, imported, optimizer, Path(load) if load else None)
    planned_settings = plan_for_launcher(module, imported, settings, optimizer, device)
    settings = planned_settings or settings
    if update_offsets and not binding and isinstance(optimizer_keys := settings.get("optimizer", {}), dict):
        settings = settings | {"optimizer": {"update_offsets": update_offsets} | optimizer_keys}
    first_mode = Mode(update_functions=binding.prepare_update(0)[1] if binding else "")
    programs = ProgramSet(importer, settings, binding, device, first_mode, timeout)
    weights, host_state = {}, {}
    for name, value in module.state_dict().items():
        if name in imported.training.aliases or (isinstance(value, torch.Tensor) and value.is_meta):
            continue
        if (converted := convert_to_runtime_dtype(value)) is None:
            host_state[name] = copy.deepcopy(value)
        else:
            weights[name] = converted
    with create_program_file(programs.first_program) as program:
        program_names = set(Session.get_weight_names(program))
        initial = select_initial_weights(module, imported, weights, program_names, Path(load) if load else None)
        capsules = create_capsules(initial.values | programs.first_constants)
        session = Session(program, os.fspath(load or ""), timeout, capsules, initial.saved_names)
    del preloader
    programs.read_selected_program(session)
    trainer = Trainer(session, programs, importer, binding, host_state, gatherer)
    if planned_settings and trainer.rank == 0:
        print(f"meshwright: planned the strategy {json.dumps(planned_settings)}", file=sys.stderr)
    if initial.new_names and trainer.rank == 0:
        patterns = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in initial.new_names)
        print(f"meshwright: initialized the weights that {load} lacks: {', '.join(patterns)}", file=sys.stderr)
    if binding:
        _adopt_optimizer_state(trainer, binding)
    return trainer
