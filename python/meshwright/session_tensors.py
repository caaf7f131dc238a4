"""Copies tensors between PyTorch and a session."""

from collections.abc import Mapping

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from meshwright.batches import RUNTIME_DTYPES, create_capsule
from meshwright.lib._runtime import Role, Session, Tensor


def read_tensor(session: Session, role: Role, tensor: Tensor) -> torch.Tensor:
    """Collective. Returns the unsharded value of `tensor`."""
    result = torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype), device="cpu")
    session.read(role, tensor.name, to_dlpack(result))
    return result


def read_tensors(session: Session, role: Role) -> dict[str, torch.Tensor]:
    return {tensor.name: read_tensor(session, role, tensor) for tensor in session.tensors(role)}


def create_capsules(tensors: Mapping[str, torch.Tensor]) -> dict[str, object]:
    return {name: create_capsule(name, tensor) for name, tensor in tensors.items()}


def convert_to_runtime_dtype(value: object) -> torch.Tensor | None:
    """Converts the `state_dict` entry `value` to a runtime dtype. Returns None if no exact conversion exists."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.numel() == 0 or value.is_complex():
        return None
    if value.dtype in RUNTIME_DTYPES:
        return value
    converted = value.to(torch.float32 if value.is_floating_point() else torch.int64)
    return converted if torch.equal(converted.to(value.dtype), value) else None
