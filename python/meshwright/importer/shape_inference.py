"""Infers the metadata of an op's results with fake tensors, once for each distinct op and operand metadata."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._mode_utils import no_dispatch

_SCALAR_TYPES = frozenset(
    {type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format}
)


class TensorMetadata(NamedTuple):
    """The properties of a dense tensor that determine the metadata of an op's results, except `requires_grad`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    storage_offset: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> "TensorMetadata":
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_complex():
            raise NotImplementedError(f"a tensor of {tensor.dtype} with layout {tensor.layout}")
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype, tensor.device)

    def create_meta_tensor(self, storage: torch.UntypedStorage | None) -> torch.Tensor:
        """Returns a tensor on the meta device, which is a view of `storage` unless that is None."""
        with no_dispatch():
            tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
            if storage is not None or self.storage_offset:
                storage = tensor.untyped_storage() if storage is None else storage
                tensor.set_(storage, self.storage_offset, self.shape, self.strides)
        return tensor


class InferredResult(NamedTuple):
    metadata: TensorMetadata
    requires_grad: bool
    #: The index of the tensor operand whose storage the result shares, or None.
    base_index: int | None
    #: Whether the result is that operand itself, as for `x.to(x.dtype)`.
    is_operand: bool


#: The structure of an op's return value: nothing, one tensor, or a sequence of tensors.
InferredResults = InferredResult | list[InferredResult] | None


class ShapeInference:
    """Runs ops on fake tensors, with the dispatch keys that were active when this object was created."""

    def __init__(self) -> None:
        self._results: dict[Hashable, InferredResults] = {}
        self._dispatch_keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()

    def infer_results(
        self,
        op: torch._ops.OpOverload,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        operands: Sequence[torch.Tensor],
        operand_key: Hashable,
    ) -> InferredResults:
        """`operands` lists the tensors in `args` and `kwargs`. `operand_key` identifies their metadata and aliasing."""
        argument_key = _create_key((args, tuple(kwargs.items())))
        key = op, argument_key, operand_key, torch.is_grad_enabled(), torch.get_default_dtype()
        # The fake kernel of an op from another library may depend on more than its arguments.
        if key not in self._results or op.namespace != "aten":
            with torch._C._ForceDispatchKeyGuard(*self._dispatch_keys), enable_python_dispatcher():
                result = op(*args, **kwargs)
            self._results[key] = _describe_results(result, operands)
        return self._results[key]


def _create_key(argument: Any) -> Hashable:
    """Distinguishes the values that Python considers equal, such as 1, 1.0 and True."""
    if type(argument) in _SCALAR_TYPES:
        return type(argument).__name__, argument
    if isinstance(argument, list | tuple):
        return tuple(map(_create_key, argument))
    if isinstance(argument, torch.Tensor):
        return torch.Tensor
    raise NotImplementedError(f"an argument of type {type(argument).__name__}")


def _describe_results(results: object, operands: Sequence[torch.Tensor]) -> InferredResults:
    if results is None:
        return None
    if not isinstance(results, list | tuple):
        return _describe_result(results, operands)
    descriptions = [_describe_result(result, operands) for result in results]
    new_storages = [_get_storage_id(x) for x, y in zip(results, descriptions, strict=True) if y.base_index is None]
    if len(set(new_storages)) < len(new_storages):
        raise NotImplementedError("results that share a new storage")
    return descriptions


def _describe_result(result: object, operands: Sequence[torch.Tensor]) -> InferredResult:
    if not isinstance(result, torch.Tensor):
        raise NotImplementedError(f"a result of type {type(result).__name__}")
    identical_indices = [index for index, x in enumerate(operands) if x is result]
    alias_indices = [index for index, x in enumerate(operands) if _get_storage_id(x) == _get_storage_id(result)]
    base_index = next(iter(identical_indices + alias_indices), None)
    return InferredResult(TensorMetadata.from_tensor(result), result.requires_grad, base_index, bool(identical_indices))


def _get_storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
