"""Combines a layer and a loss function into the one module that `meshwright.compile` takes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from meshwright.distributed.batch_layout import BatchLayout
from meshwright.errors import ExportError, InputError
from meshwright.importer.annotations import trace_annotation
from meshwright.padding import CUSTOM_LOSS_ATTRIBUTE

LossFunction = Callable[..., torch.Tensor]

#: Prefixes the names under which the module returns the layer's result.
_OUTPUT_NAME = "output"


@dataclass(frozen=True)
class _LossSettings:
    layout: BatchLayout
    loss_function: LossFunction | None
    returns_own_loss: bool


class _LossMixin(torch.nn.Module):
    """Overrides `__call__` instead of `forward`, so that the layer's hooks see its own arguments and result."""

    _meshwright_loss_settings: _LossSettings

    def __call__(self, /, **batch: Any) -> dict[str, torch.Tensor]:
        settings = self._meshwright_loss_settings
        layout = settings.layout
        omitted_names = [name for name in layout.optional_names if name not in batch]
        mesh_outputs = {}
        for name, annotation in layout.annotations.items():
            if name in omitted_names:
                # All programs of a trainer need the same ranks, so the mesh of an omitted label must stay in use.
                placements = re.sub(r"\w+\(\w+\)", "replicate", annotation.placements)
                replicated = annotation._replace(placements=placements)
                mesh_outputs[f"mesh.{name}"] = trace_annotation(torch.zeros((), device="cpu"), replicated)
            else:
                batch[name] = trace_annotation(batch[name], annotation)
        inputs = {name: batch[name] for name in layout.input_names if name not in omitted_names}
        result = super().__call__(**inputs) if layout.passes_keywords else super().__call__(*inputs.values())
        has_labels = not omitted_names
        results = result if isinstance(result, list | tuple) else [result]
        loss: object
        if has_labels and settings.loss_function is not None:
            loss = settings.loss_function(*results, *(batch[name] for name in layout.label_names))
        elif has_labels and settings.returns_own_loss:
            loss = result.get("loss") if isinstance(result, Mapping) else results[0]
        else:
            loss = torch.zeros((), device="cpu")
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            actual = f"has shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else f"is {loss!r}"
            raise ExportError(f"the loss {actual}; pass a loss to to_static that returns a tensor of one element")
        return {"loss": loss} | _flatten_result(result) | mesh_outputs


def create_loss_module(
    layer: torch.nn.Module, layout: BatchLayout, loss_function: LossFunction | None, returns_own_loss: bool
) -> torch.nn.Module:
    """Returns a module that takes the values of `layout` by name, and returns the loss and the layer's result.

    It is a shallow copy of `layer` with a derived class. A wrapper would add a prefix to every name that strategies and
    checkpoints use. If `returns_own_loss`, the loss is part of the layer's result.
    """
    if isinstance(loss_function, torch.nn.Module):
        layer_parameters = set(layer.parameters())
        for name, parameter in loss_function.named_parameters():
            if parameter.requires_grad and parameter not in layer_parameters:
                raise InputError(f'the loss has the trainable parameter "{name}"; make the loss a submodule of layer')
    layer_class = type(layer)
    class_attributes = {"__module__": layer_class.__module__, "__qualname__": layer_class.__qualname__}
    module: torch.nn.Module = object.__new__(type(layer_class.__name__, (_LossMixin, layer_class), class_attributes))
    vars(module).update(vars(layer), _meshwright_loss_settings=_LossSettings(layout, loss_function, returns_own_loss))
    if loss_function is not None:
        vars(module)[CUSTOM_LOSS_ATTRIBUTE] = True
    return module


def _flatten_result(result: Any) -> dict[str, torch.Tensor]:
    """Names the tensors of `result` "output", or "output.INDEX" in a sequence, or "output:KEY" in a mapping."""
    if isinstance(result, Mapping):
        values = {f"{_OUTPUT_NAME}:{key}": value for key, value in result.items()}
    elif isinstance(result, list | tuple):
        values = {f"{_OUTPUT_NAME}.{index}": value for index, value in enumerate(result)}
    else:
        values = {_OUTPUT_NAME: result}
    return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}


def restore_result(outputs: Mapping[str, torch.Tensor]) -> Any:
    """Returns the tensors of the layer's result, given the named outputs of its loss module."""
    if _OUTPUT_NAME in outputs:
        return outputs[_OUTPUT_NAME]
    prefix_length = len(_OUTPUT_NAME) + 1
    elements = {int(name[prefix_length:]): x for name, x in outputs.items() if name.startswith(f"{_OUTPUT_NAME}.")}
    if elements:
        return tuple(elements.get(index) for index in range(max(elements) + 1))
    return {name[prefix_length:]: x for name, x in outputs.items() if name.startswith(f"{_OUTPUT_NAME}:")}
