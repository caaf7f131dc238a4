"""Combines a model and a trainer's `compute_loss` into the one module that `meshwright.compile` takes."""

import collections
import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from meshwright.errors import ExportError
from meshwright.importer.snapshot import Snapshot

#: The input with the number of labels in all batches of a step.
ITEM_COUNT_INPUT = "num_items_in_batch"

#: These attributes of a trainer change in place between steps, so that a trace must not read them.
_VARYING_ATTRIBUTES = frozenset({"state", "control", "optimizer", "lr_scheduler", "callback_handler"})
_OUTPUT_PREFIX = "output."


def create_derived_instance(instance: Any, mixin: type) -> Any:
    """Returns an object without attributes, whose class derives from `mixin` and the class of `instance`."""
    base = type(instance)
    class_attributes = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return object.__new__(type(base.__name__, (mixin, base), class_attributes))


class TracedLoss:
    """The module `self.module`, which returns `trainer.compute_loss` of a global batch and the model's outputs.

    It is a shallow copy of `trainer.model` with a derived class, so that its weights and scopes keep their names. For a
    batch that lacks one of `label_names`, or if not `has_loss`, it only calls the model.
    """

    def __init__(self, trainer: Any, label_names: list[str], *, has_loss: bool):
        self._trainer = trainer
        #: The attributes of the trainer that the traces have read. The compiled programs contain their values.
        self._read_attributes: dict[str, Any] = {}
        model_class = type(trainer.model)

        def call_module(module: torch.nn.Module, /, **batch: Any) -> dict[str, Any]:
            model = object.__new__(model_class)
            model.__dict__ = vars(module)
            item_count = batch.pop(ITEM_COUNT_INPUT, None)
            with _disable_checkpointing(model):
                if has_loss and all(name in batch for name in label_names):
                    with self._create_trainer_view(model) as view:
                        result = view.compute_loss(model, batch, return_outputs=True, num_items_in_batch=item_count)
                    # An override that is only meant for training may ignore return_outputs.
                    loss, outputs = result if isinstance(result, tuple) else (result, {})
                    outputs = outputs[1:] if isinstance(outputs, tuple | list) else outputs
                else:
                    loss, outputs = torch.zeros((), device="cpu"), model(**batch)
            return {"loss": loss} | _flatten_outputs(outputs)

        mixin = type("LossMixin", (), {"__call__": call_module})
        self.module: torch.nn.Module = create_derived_instance(trainer.model, mixin)
        vars(self.module).update(vars(trainer.model))

    def find_changed_attribute(self) -> str | None:
        """Returns the name of an attribute of the trainer that has another value than `compute_loss` read."""
        for name, traced_value in self._read_attributes.items():
            value = getattr(self._trainer, name, None)
            if value is not traced_value and not (isinstance(value, int | float | str) and value == traced_value):
                return name
        return None

    @contextlib.contextmanager
    def _create_trainer_view(self, model: torch.nn.Module) -> Iterator[Any]:
        """Yields a read-only view of the trainer, which rejects the side effects that a trace would drop."""
        trainer, read_attributes = self._trainer, self._read_attributes
        snapshots: dict[str, Snapshot] = {}
        # With this flag, compute_loss would multiply the loss by the number of processes to undo DDP's averaging.
        args = copy.copy(trainer.args)
        args.average_tokens_across_devices = False
        replacements = {"args": args, "model": model, "model_wrapped": model}

        class ViewMixin:
            def __getattribute__(self, name: str) -> Any:
                if name in _VARYING_ATTRIBUTES:
                    raise _create_side_effect_error(f"uses self.{name}")
                if name in replacements:
                    return replacements[name]
                if name not in vars(trainer):
                    return super().__getattribute__(name)
                value = read_attributes[name] = vars(trainer)[name]
                if isinstance(value, list | dict | set | collections.deque) and name not in snapshots:
                    snapshots[name] = Snapshot({name: value})
                return value

            def __setattr__(self, name: str, value: Any) -> None:
                raise _create_side_effect_error(f"assigns self.{name}")

        yield create_derived_instance(trainer, ViewMixin)
        for name, snapshot in snapshots.items():
            if snapshot.find_changes(Snapshot({name: vars(trainer)[name]})):
                snapshot.restore_state()
                raise _create_side_effect_error(f"modifies self.{name}")


def _create_side_effect_error(action: str) -> ExportError:
    return ExportError(
        f"compute_loss {action}, but it is traced once instead of running in each step; "
        "pass a value that varies as a tensor in the batch, and log from a callback"
    )


@contextlib.contextmanager
def _disable_checkpointing(model: torch.nn.Module) -> Iterator[None]:
    """The strategy's `recompute` replaces torch.utils.checkpoint, which cannot be traced."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if flag := vars(module).get("gradient_checkpointing"):
                stack.callback(setattr, module, "gradient_checkpointing", flag)
                vars(module)["gradient_checkpointing"] = False
        yield


def _flatten_outputs(outputs: Any) -> dict[str, torch.Tensor]:
    """Names each tensor of `outputs` by its key or index, followed by its index if it is in a tuple."""
    if not isinstance(outputs, Mapping):
        outputs = dict(enumerate(outputs if isinstance(outputs, tuple | list) else [outputs]))
    tensors: dict[str, Any] = {}
    for key, value in outputs.items():
        if isinstance(value, tuple | list):
            tensors |= {f"{_OUTPUT_PREFIX}{key}:{index}": element for index, element in enumerate(value)}
        elif key != "loss":
            tensors[f"{_OUTPUT_PREFIX}{key}"] = value
    return {name: value for name, value in tensors.items() if isinstance(value, torch.Tensor)}


def restore_outputs(tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Returns the model's outputs other than the loss, given the named outputs of `TracedLoss.module`."""
    outputs: dict[str, Any] = {}
    for name, tensor in tensors.items():
        if name.startswith(_OUTPUT_PREFIX):
            key, _, index = name.removeprefix(_OUTPUT_PREFIX).partition(":")
            outputs[key] = (*outputs.get(key, ()), tensor) if index else tensor
    return outputs
