"""Implements `shard_tensor` and `reshard`, which annotate a tensor with a mesh and placements."""

import inspect
import json
from collections.abc import Sequence
from typing import TypeVar, cast

import torch
from torch._subclasses.fake_tensor import is_fake

from meshwright.distributed.mesh import ProcessMesh, resolve_mesh
from meshwright.distributed.placements import Placement, ShardSpec, normalize_placements
from meshwright.errors import InputError
from meshwright.importer.annotations import Annotation, set_annotation, trace_annotation

TensorType = TypeVar("TensorType", bound=torch.Tensor)


def shard_tensor(data: TensorType, mesh: ProcessMesh | None, placements: Sequence[Placement] | ShardSpec) -> TensorType:
    """Specifies where the parameter or input `data` is stored, or where a value inside `forward` is computed.

    `placements` has a `Placement` per mesh axis, or an axis name or None per tensor dimension. In eager mode, the
    result is `data` itself, with its global shape.
    """
    return _annotate_tensor("shard", data, resolve_mesh(mesh), placements)


def reshard(
    dist_tensor: TensorType, mesh: ProcessMesh | None, placements: Sequence[Placement] | ShardSpec
) -> TensorType:
    """Converts `dist_tensor` to `placements` on `mesh`. Unlike `shard_tensor`, it does not constrain the producer."""
    return _annotate_tensor("reshard", dist_tensor, resolve_mesh(mesh), placements)


def _annotate_tensor(
    op: str, tensor: TensorType, mesh: ProcessMesh, placements: Sequence[Placement] | ShardSpec
) -> TensorType:
    if not isinstance(tensor, torch.Tensor):
        raise InputError(f"the value to {op} is a {type(tensor).__name__}; expected a torch.Tensor")
    if torch.compiler.is_dynamo_compiling():
        return tensor
    axes = ", ".join(f"{json.dumps(name)} = {size}" for name, size in zip(mesh.dim_names, mesh.shape, strict=True))
    placement_text = ", ".join(map(str, normalize_placements(placements, mesh, tensor.shape)))
    annotation = Annotation(op, mesh.name, f"[{axes}] ranks {mesh.process_ids}", f"[{placement_text}]")
    if torch.compiler.is_exporting() or is_fake(tensor):
        return cast(TensorType, trace_annotation(tensor, annotation))
    # An eager call of a module must not annotate its inputs and weights, which would change later traces.
    if not _is_inside_forward():
        set_annotation(tensor, annotation._replace(op="shard"))
    return tensor


def _is_inside_forward() -> bool:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "forward" or frame.f_code is torch.nn.Module._call_impl.__code__:
            return True
    return False
