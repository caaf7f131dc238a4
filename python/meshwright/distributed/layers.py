"""Implements `shard_layer`, which places all weights of a module on a mesh."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from meshwright.distributed.mesh import ProcessMesh, resolve_mesh
from meshwright.distributed.tensors import shard_tensor
from meshwright.errors import InputError
from meshwright.importer.annotations import get_annotation

ModuleType = TypeVar("ModuleType", bound=torch.nn.Module)
ShardFunction = Callable[[str, torch.nn.Module, ProcessMesh], object]
ConversionFunction = Callable[[Any, ProcessMesh], Any]


def shard_layer(
    layer: ModuleType,
    process_mesh: ProcessMesh | None,
    shard_fn: ShardFunction | None = None,
    input_fn: ConversionFunction | None = None,
    output_fn: ConversionFunction | None = None,
) -> ModuleType:
    """Annotates `layer` in place, and returns it.

    `shard_fn(name, submodule, mesh)` is called for `layer` and each submodule, and may call `shard_tensor` on their
    weights. Every weight that is then still unannotated is replicated on `process_mesh`. In each call of `layer`,
    `input_fn(inputs, mesh)` replaces the positional arguments, and `output_fn(result, mesh)` replaces the result.
    """
    if not isinstance(layer, torch.nn.Module):
        raise InputError(f"layer is a {type(layer).__name__}; expected a torch.nn.Module")
    mesh = resolve_mesh(process_mesh)
    if shard_fn is not None:
        for name, submodule in list(layer.named_modules()):
            shard_fn(name, submodule, mesh)
    for weight in itertools.chain(layer.parameters(), layer.buffers()):
        if get_annotation(weight) is None:
            shard_tensor(weight, mesh, [])
    if input_fn is not None:
        layer.register_forward_pre_hook(functools.partial(_convert_inputs, input_fn, mesh))
    if output_fn is not None:
        layer.register_forward_hook(functools.partial(_convert_result, output_fn, mesh))
    return layer


def _convert_inputs(input_fn: ConversionFunction, mesh: ProcessMesh, _layer: torch.nn.Module, inputs: Any) -> Any:
    converted = input_fn(inputs, mesh)
    return tuple(converted) if isinstance(converted, list) else converted


def _convert_result(
    output_fn: ConversionFunction, mesh: ProcessMesh, _layer: torch.nn.Module, _inputs: Any, result: Any
) -> Any:
    return output_fn(result, mesh)
