"""Constant folding of values that depend on no input or weight, such as masks and positions."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch.fx.node import map_aggregate

from meshwright.importer.builder import Builder
from meshwright.importer.graph import ELEMENT_TYPES, MAX_EVALUATED_ELEMENTS, UnsupportedError, Value
from meshwright.importer.memoization import memoize_by_view

#: A constant of at most this many elements is written into the model instead of the weights file.
_MAX_INLINE_ELEMENTS = 128

#: A larger element-wise result is stored as a broadcast, so its strides differ from those in eager PyTorch.
_MAX_DENSE_ELEMENTS = 4096

_UNTAGGED_POINTWISE_OPS = {"to", "_to_copy", "__and__", "__or__", "where", "masked_fill", "contiguous"}

_DIAGONAL_OPS = {"tril", "triu", "eye"}
#: Map an op that fills a tensor to its value, or to the index of the argument that holds the value.
_FILL_VALUES = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FILL_ARGUMENT_INDICES = {"full": 1, "full_like": 1, "new_full": 2}


@memoize_by_view
def collapse_broadcast_dims(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the smallest tensor of the same rank that broadcasts to `tensor`."""
    for dim, size in enumerate(tensor.shape):
        if size > 1 and tensor.stride(dim) == 0:
            tensor = tensor.narrow(dim, 0, 1)
    for dim, size in enumerate(tensor.shape):
        if size > 1 and torch.equal(tensor, tensor.narrow(dim, 0, 1).expand_as(tensor)):
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def _is_pointwise(name: str, op: Any) -> bool:
    return name in _UNTAGGED_POINTWISE_OPS or torch.Tag.pointwise in op.tags


def should_defer_fold(builder: Builder, name: str, op: Any, operands: Sequence[Value]) -> bool:
    """Returns whether an op on constants should stay symbolic, because its result may relate pairs of positions.

    Such a result is quadratic in the sequence length, and only its expression shows a window that exceeds that length.
    """
    if symbolic_operands := [x for x in operands if x.deferred_fold]:
        is_matrix = sum(size > 1 for size in builder.shape) > 1
        return is_matrix or any(math.prod(x.shape) > MAX_EVALUATED_ELEMENTS for x in symbolic_operands)
    if name in _DIAGONAL_OPS:
        return True
    # The product of positions and frequencies is linear in the length, and `patterns` reads its cosines and sines.
    if len(operands) < 2 or not _is_pointwise(name, op) or (name in ("mul", "div") and builder.dtype.is_floating_point):
        return False
    shapes = [collapse_broadcast_dims(x.constant_value).shape for x in operands if x.constant_value is not None]
    return bool(torch.broadcast_shapes(*shapes).numel() > max(shape.numel() for shape in shapes))


def fold_op(
    builder: Builder, name: str, op: Any, arguments: Sequence[Any], keyword_arguments: Mapping[str, Any]
) -> torch.Tensor | Sequence[torch.Tensor]:
    """Evaluates `op` on the CPU, or raises `UnsupportedError`. A large broadcast result is not materialized."""
    is_large = math.prod(builder.shape) > _MAX_DENSE_ELEMENTS
    if is_large and (name in _FILL_VALUES or name in _FILL_ARGUMENT_INDICES):
        number = _FILL_VALUES[name] if name in _FILL_VALUES else arguments[_FILL_ARGUMENT_INDICES[name]]
        return torch.full((), number, dtype=builder.dtype, device="cpu").expand(builder.shape)
    keeps_broadcast = is_large and _is_pointwise(name, op)

    def get_concrete_argument(argument: Any) -> Any:
        if isinstance(argument, Value) and argument.constant_value is not None:
            return collapse_broadcast_dims(argument.constant_value) if keeps_broadcast else argument.constant_value
        return torch.device("cpu") if isinstance(argument, torch.device) else argument

    positional, named = map_aggregate((tuple(arguments), dict(keyword_arguments)), get_concrete_argument)
    if name.startswith("as_strided") and 0 in positional[0].stride():
        raise UnsupportedError("of a broadcast constant", remedy="call contiguous() on the constant first")
    if name in ("view", "_unsafe_view", "view_as", "view_as_complex"):
        # The trace has shown that the view is valid, but a stored broadcast may lack the strides for it.
        with contextlib.suppress(RuntimeError):
            return cast(torch.Tensor, op(*positional, **named))
        positional = (positional[0].contiguous(), *positional[1:])
    try:
        result: torch.Tensor | Sequence[torch.Tensor] = op(*positional, **named)
    except (RuntimeError, IndexError, ValueError) as error:
        raise UnsupportedError(f"of constants ({error})") from error
    if not isinstance(result, torch.Tensor):
        return result
    if result.layout != torch.strided:
        raise UnsupportedError(f"with layout {result.layout}")
    return result.expand(builder.shape) if keeps_broadcast else result


def match_iota(tensor: torch.Tensor) -> tuple[int, int] | None:
    """Returns (dim, start) if `tensor` is start, start + 1, ... along dim and constant along the others."""
    collapsed = collapse_broadcast_dims(tensor)
    varying_dims = [dim for dim, size in enumerate(collapsed.shape) if size > 1]
    if len(varying_dims) != 1 or collapsed.dtype == torch.bool:
        return None
    numbers = collapsed.flatten().tolist()
    # The sum of an iota and `start` must be exact in the element type.
    limit = 2 / torch.finfo(collapsed.dtype).eps if collapsed.is_floating_point() else 2**63
    if not abs(numbers[0]) < limit or len(numbers) > limit:
        return None
    start = int(numbers[0])
    return (varying_dims[0], start) if numbers == list(range(start, start + len(numbers))) else None


def emit_constant_tensor(
    builder: Builder, tensor: torch.Tensor, name: str, emit_computation: Callable[[], Value] | None = None
) -> Value:
    """Emits `tensor` in the first applicable form: splat, iota, `emit_computation()`, literals, parameter `name`."""
    if tensor.dtype not in ELEMENT_TYPES:
        # Further folding may still give a supported type, as view_as_real does for complex numbers.
        value: Value | None = _emit_parameter(builder, tensor, name)
    else:
        value = _emit_splat_or_iota(builder, tensor)
    if value is None and emit_computation is not None:
        value = emit_computation()
    if value is None or value.has_error:
        value = _emit_literals(builder, tensor) or _emit_parameter(builder, tensor, name)
    value.constant_value = tensor
    return value


def _emit_splat_or_iota(builder: Builder, tensor: torch.Tensor) -> Value | None:
    shape, collapsed = tuple(tensor.shape), collapse_broadcast_dims(tensor)
    if collapsed.numel() == 1:
        return builder.emit_constant(collapsed.item(), tensor.dtype, shape)
    if collapsed.numel() > 1 and (match := match_iota(collapsed)):
        dim, start = match
        iota = builder.emit_iota(shape, dim, tensor.dtype)
        return builder.emit_op("add", iota, builder.cast(start, tensor.dtype)) if start else iota
    return None


def _emit_literals(builder: Builder, tensor: torch.Tensor) -> Value | None:
    """Emits a small `tensor` as a concatenation of splats, one per run of equal elements. Returns None if large."""
    if (
        tensor.dtype not in ELEMENT_TYPES
        or not 0 < (collapsed := collapse_broadcast_dims(tensor)).numel() <= _MAX_INLINE_ELEMENTS
    ):
        return None
    numbers, counts = collapsed.flatten().unique_consecutive(return_counts=True)
    runs = zip(numbers.tolist(), counts.tolist(), strict=True)
    flat = builder.concat([builder.emit_constant(number, tensor.dtype, (count,)) for number, count in runs], 0)
    return builder.broadcast(builder.reshape(flat, collapsed.shape), tuple(tensor.shape))


def _emit_parameter(builder: Builder, tensor: torch.Tensor, name: str) -> Value:
    return builder.emit_op("parameter", shape=tensor.shape, dtype=tensor.dtype, name=name, init="zeros", frozen=True)
