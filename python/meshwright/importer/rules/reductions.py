"""Import rules for reductions, differences and cumulative sums."""

import functools
import math
from collections.abc import Sequence

import torch

from meshwright.importer.builder import Builder
from meshwright.importer.graph import Value, replace_dim
from meshwright.importer.rules.elementwise import emit_elementwise_extremum
from meshwright.importer.rules.registry import RULES, register_rule

Dims = int | Sequence[int] | None


def list_dims(x: Value, dims: Dims) -> Sequence[int]:
    """Returns the dimensions of `x` that the ATen argument `dims` selects; None and [] select all."""
    if x.rank == 0:
        return []
    return [dims] if isinstance(dims, int) else dims or range(x.rank)


def _import_reduction(
    op: str, builder: Builder, x: Value, dims: Dims = None, keepdim: bool = False, dtype: object = None
) -> Value:
    # For booleans, "any" is the maximum and "all" is the minimum.
    numeric_x = builder.cast(builder.cast(x), torch.int32 if builder.dtype == torch.bool else builder.dtype)
    return builder.cast(builder.reduce(op, numeric_x, list_dims(x, dims), keepdim))


def _import_logical_reduction(op: str, builder: Builder, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    # Unlike the other reductions, any and all reduce no dimension for an empty list.
    return (
        builder.cast(x) if isinstance(dims, Sequence) and not dims else _import_reduction(op, builder, x, dims, keepdim)
    )


def _import_argmax_or_argmin(
    op: str, builder: Builder, x: Value, dim: int | None = None, _keepdim: bool = False
) -> Value:
    if dim is None or x.rank == 0:
        x, dim = builder.reshape(x, (math.prod(x.shape),)), 0
    if x.dtype == torch.bool:
        x = builder.cast(x, torch.int32)
    if op == "min":
        # Negating the smallest integer would overflow.
        x = (
            builder.emit_op("negate", x)
            if x.dtype.is_floating_point
            else builder.emit_op("subtract", builder.cast(-1, x.dtype), x)
        )
    indices = builder.emit_op("argmax", x, shape=replace_dim(x.shape, dim), dtype=torch.int64, dim=dim)
    return builder.reshape(indices, builder.shape)


def _import_max_or_min(
    op: str, builder: Builder, x: Value, dim_or_other: Value | int | None = None, keepdim: bool = False
) -> Value | list[Value]:
    if isinstance(dim_or_other, Value):
        return emit_elementwise_extremum(f"{op}imum", builder, x, dim_or_other)
    if dim_or_other is None:
        return _import_reduction(op, builder, x)
    dim = dim_or_other
    indices = _import_argmax_or_argmin(op, builder, x, dim)
    if x.rank == 0:
        return [x, indices]
    # Among tied elements, the first receives the entire gradient.
    is_selected = builder.compare(
        builder.emit_iota(x.shape, dim), "eq", builder.reshape(indices, replace_dim(x.shape, dim, 1))
    )
    return [_import_reduction("sum", builder, builder.select(is_selected, x, 0), dim, keepdim), indices]


_NN_REDUCTION_OPS = {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}
RULES.update({name: functools.partial(_import_reduction, op) for name, op in _NN_REDUCTION_OPS.items()})
RULES.update(
    any=functools.partial(_import_logical_reduction, "max"), all=functools.partial(_import_logical_reduction, "min")
)
RULES.update({f"arg{op}": functools.partial(_import_argmax_or_argmin, op) for op in ("max", "min")})
RULES.update({op: functools.partial(_import_max_or_min, op) for op in ("max", "min")})


@register_rule("diff")
def import_diff(
    builder: Builder, x: Value, n: int = 1, dim: int = -1, prepend: Value | None = None, append: Value | None = None
) -> Value:
    if n == 0:
        return x
    x = builder.concat([builder.cast(part) for part in (prepend, x, append) if part], dim)
    for _ in range(n):
        later, earlier = builder.slice(x, dim, 1, x.shape[dim]), builder.slice(x, dim, 0, x.shape[dim] - 1)
        is_boolean = x.dtype == torch.bool
        x = builder.compare(later, "ne", earlier) if is_boolean else builder.emit_op("subtract", later, earlier)
    return x


@register_rule("cumsum")
def import_cumsum(builder: Builder, x: Value, dim: int, dtype: object = None) -> Value:
    if x.rank == 0:
        return builder.cast(x)
    return builder.move_dim(builder.emit_op("cumsum", builder.move_dim(builder.cast(x), dim, -1)), -1, dim)
