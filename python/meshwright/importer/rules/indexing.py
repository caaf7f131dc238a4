"""Import rules for ops that select elements by index."""

import math
from collections.abc import Sequence

import torch

from meshwright.importer.builder import Builder
from meshwright.importer.constants import collapse_broadcast_dims, match_iota
from meshwright.importer.graph import UnsupportedError, Value, replace_dim
from meshwright.importer.rules.registry import register_rule

#: A gather is a reduction over a comparison if that takes at most this many steps per element. It then fuses with the
#: ops that compute its operand.
_MAX_REDUCED_LENGTH = 128


def _match_range(indices: Value, size: int) -> tuple[int, int, tuple[int, ...]] | None:
    """If `indices` is a constant range within [0, `size`), returns its start, end and unbroadcast shape."""
    elements = indices.cheap_constant_value
    if elements is None or indices.dtype == torch.bool or 0 in indices.shape:
        return None
    collapsed = collapse_broadcast_dims(elements)
    if collapsed.numel() > 1 and not match_iota(collapsed):
        return None
    start = int(collapsed.flatten()[0])
    is_in_bounds = start >= 0 and start + collapsed.numel() <= size
    return (start, start + collapsed.numel(), tuple(collapsed.shape)) if is_in_bounds else None


@register_rule("embedding")
def import_embedding(
    builder: Builder,
    table: Value,
    ids: Value,
    padding: int = -1,
    scale_by_frequency: bool = False,
    _sparse: bool = False,
) -> Value:
    if scale_by_frequency:
        raise UnsupportedError("with scale_grad_by_freq=True")
    if padding < 0 and (bounds := _match_range(ids, table.shape[0])):
        start, end, shape = bounds
        rows = builder.reshape(builder.slice(table, 0, start, end), (*shape, table.shape[1]))
        return builder.broadcast(rows, builder.shape)
    return builder.emit_op(
        "embedding",
        # nn.embedding checks its indices at run time.
        ids if ids.cheap_constant_value is None else builder.check_index(ids, table.shape[0]),
        table,
        shape=(*ids.shape, table.shape[1]),
        dtype=table.dtype,
        padding_idx=padding if padding >= 0 else None,
    )


def gather_last_dim(builder: Builder, x: Value, indices: Value) -> Value:
    """Gathers along the last dimension of `x`. `x.shape[:-1]` broadcasts with `indices`; an invalid index gives 0."""
    column = builder.reshape(indices, (*indices.shape, 1))
    is_selected = builder.compare(builder.emit_iota(x.shape[-1:], 0, indices.dtype), "eq", column)
    numeric_x = builder.cast(x, torch.int32) if x.dtype == torch.bool else x
    return builder.cast(builder.reduce("sum", builder.select(is_selected, numeric_x, 0), [-1]), x.dtype)


def select_last_dim(builder: Builder, x: Value, indices: Value) -> Value:
    """Returns the elements `indices` [..., m] of `x` [..., n]. All indices are valid."""
    if min(x.shape[-1], indices.shape[-1]) <= _MAX_REDUCED_LENGTH or x.dtype == torch.bool:
        return gather_last_dim(builder, builder.reshape(x, (*x.shape[:-1], 1, x.shape[-1])), indices)
    column = builder.reshape(x, (*x.shape, 1))
    selected = builder.emit_op("gather", indices, column, shape=(*indices.shape, 1), dtype=x.dtype)
    return builder.reshape(selected, indices.shape)


@register_rule("gather")
def import_gather(builder: Builder, x: Value, dim: int, indices: Value, sparse_grad: bool = False) -> Value:
    x, indices = (builder.reshape(operand, operand.shape or (1,)) for operand in (x, indices))
    dim %= x.rank
    indices = builder.check_index(indices, x.shape[dim])
    for other_dim in sorted(set(range(x.rank)) - {dim}):
        x = builder.slice(x, other_dim, 0, indices.shape[other_dim])
    x = builder.move_dim(x, dim, -1)
    if indices.shape[dim] > _MAX_REDUCED_LENGTH:
        return builder.move_dim(select_last_dim(builder, x, builder.move_dim(indices, dim, -1)), -1, dim)
    rows = builder.reshape(x, (*replace_dim(indices.shape, dim, 1), x.shape[-1]))
    return builder.reshape(gather_last_dim(builder, rows, indices), builder.shape)


@register_rule("index_select")
def import_index_select(builder: Builder, x: Value, dim: int, indices: Value) -> Value:
    if x.rank == 0:
        return import_gather(builder, x, 0, indices)
    dim %= x.rank
    indices = builder.check_index(indices, x.shape[dim])
    # If `indices` is a scalar, indexing removes dimension `dim`.
    index_builder = Builder(builder.location, replace_dim(x.shape, dim, *indices.shape), builder.dtype)
    return builder.reshape(import_index(index_builder, x, [*[None] * dim, indices]), builder.shape)


def _normalize_indices(builder: Builder, indices: Value, size: int) -> Value:
    """Adds `size` to negative indices, and checks that every index is then in [0, `size`)."""
    elements = indices.cheap_constant_value
    for index in [] if elements is None else elements.unique().tolist():
        if not -size <= index < size:
            raise UnsupportedError(f"with index {index}, which is outside [{-size}, {size}),")
    indices = builder.cast(indices, torch.int64)
    is_negative = builder.compare(indices, "lt", 0)
    wrapped_indices = builder.emit_op("add", indices, builder.cast(size, torch.int64))
    indices = builder.select(is_negative, wrapped_indices, indices)
    return builder.check_index(indices, size) if elements is None else indices


def linearize_indices(builder: Builder, x: Value, indices_by_dim: dict[int, Value]) -> Value:
    """Returns the checked row-major indices into the adjacent dimensions `indices_by_dim` of `x`."""
    linear_indices = None
    for dim, dim_indices in indices_by_dim.items():
        dim_indices = _normalize_indices(builder, dim_indices, x.shape[dim])
        if linear_indices is None:
            linear_indices = dim_indices
        else:
            linear_indices = builder.emit_op("add", builder.scale(linear_indices, x.shape[dim]), dim_indices)
    assert linear_indices is not None
    return linear_indices


@register_rule("index")
def import_index(builder: Builder, x: Value, indices: Sequence[Value | None]) -> Value:
    indices_by_dim = {dim: dim_indices for dim, dim_indices in enumerate(indices) if dim_indices is not None}
    dims = list(indices_by_dim)
    if any(dim_indices.dtype == torch.bool for dim_indices in indices_by_dim.values()):
        raise UnsupportedError("with a boolean mask, which makes a shape depend on data,", remedy="use torch.where")
    if dims != list(range(dims[0], dims[-1] + 1)):
        raise UnsupportedError(
            f"with index tensors at the non-adjacent dimensions {dims}", remedy="permute them to be adjacent"
        )
    leading_shape, trailing_shape = x.shape[: dims[0]], x.shape[dims[-1] + 1 :]
    if (sliced := _index_by_ranges(builder, x, indices_by_dim)) is not None:
        return sliced

    linear_indices = linearize_indices(builder, x, indices_by_dim)
    index_count = math.prod(linear_indices.shape)
    row_count = math.prod(x.shape[dim] for dim in dims)
    x = builder.reshape(x, (math.prod(leading_shape), row_count, math.prod(trailing_shape)))
    if not x.dtype.is_floating_point and x.dtype != torch.bool and min(row_count, index_count) > _MAX_REDUCED_LENGTH:
        rows = builder.broadcast(builder.reshape(linear_indices, (index_count,)), (x.shape[0], index_count))
        gathered = builder.emit_op("gather", rows, x, shape=replace_dim(x.shape, 1, index_count), dtype=x.dtype)
        return builder.reshape(gathered, builder.shape)
    if not x.dtype.is_floating_point:
        x = builder.reshape(builder.move_dim(x, 1, -1), (x.shape[0], 1, x.shape[2], row_count))
        index_column = builder.reshape(linear_indices, (index_count, 1))
        return builder.reshape(gather_last_dim(builder, x, index_column), builder.shape)
    table = builder.reshape(builder.move_dim(x, 1, 0), (row_count, x.shape[0] * x.shape[2]))
    gathered = builder.reshape(import_embedding(builder, table, linear_indices), (index_count, x.shape[0], x.shape[2]))
    return builder.reshape(builder.move_dim(gathered, 0, 1), builder.shape)


def _index_by_ranges(builder: Builder, x: Value, indices_by_dim: dict[int, Value]) -> Value | None:
    """Emits slices and a reshape if all indices are constant ranges, as in `x[arange(b)[:, None], arange(n)]`."""
    rank = max(dim_indices.rank for dim_indices in indices_by_dim.values())
    shape = [1] * rank
    leading_shape, trailing_shape = x.shape[: min(indices_by_dim)], x.shape[max(indices_by_dim) + 1 :]
    for dim, dim_indices in indices_by_dim.items():
        bounds = _match_range(dim_indices, x.shape[dim])
        if bounds is None:
            return None
        x = builder.slice(x, dim, bounds[0], bounds[1])
        for axis, size in enumerate(bounds[2], rank - dim_indices.rank):
            if size > 1 and math.prod(shape[axis:]) > 1:
                return None
            shape[axis] *= size
    return builder.broadcast(builder.reshape(x, (*leading_shape, *shape, *trailing_shape)), builder.shape)


@register_rule("take")
def import_take(builder: Builder, x: Value, indices: Value) -> Value:
    return import_index(builder, builder.reshape(x, (math.prod(x.shape),)), [indices])


@register_rule("one_hot")
def import_one_hot(builder: Builder, labels: Value, class_count: int = -1) -> Value:
    if class_count < 0:
        raise UnsupportedError("without num_classes, which makes a shape depend on data,", remedy="pass num_classes")
    column = builder.reshape(builder.check_index(labels, class_count), (*labels.shape, 1))
    return builder.cast(builder.compare(column, "eq", builder.emit_iota((class_count,), 0)))
