"""Import rules for ops that write or add elements at indices. Of several writes to one element, the last wins."""

import math
from collections.abc import Sequence

import torch

from meshwright.importer.builder import Builder
from meshwright.importer.graph import Number, UnsupportedError, Value
from meshwright.importer.rules.indexing import linearize_indices
from meshwright.importer.rules.registry import register_rule


def _scatter_rows(builder: Builder, x: Value, indices: Value, rows: Value, accumulates: bool) -> Value:
    """Writes or adds `rows` [..., m, width] at `indices` [..., m] of `x` [..., n, width]."""
    if x.dtype == torch.bool:
        x, rows = (builder.cast(operand, torch.int32) for operand in (x, rows))
        return builder.cast(_scatter_rows(builder, x, indices, rows, accumulates), torch.bool)
    if accumulates:
        return builder.emit_op("add", x, builder.emit_op("scatter", indices, rows, shape=x.shape, dtype=x.dtype))
    positions = builder.emit_iota((*indices.shape, 1), -2)
    sources = builder.emit_op("scatter", indices, positions, shape=(*x.shape[:-1], 1), dtype=torch.int64, maximum=True)
    is_written = builder.compare(sources, "ge", 0)
    valid_sources = builder.reshape(builder.select(is_written, sources, 0), x.shape[:-1])
    return builder.select(is_written, builder.emit_op("gather", valid_sources, rows, shape=x.shape, dtype=x.dtype), x)


def _scatter_elements(
    builder: Builder, x: Value, dim: int, indices: Value, source: Value | Number, accumulates: bool
) -> Value:
    if 0 in indices.shape:
        return x
    source = builder.cast(source)
    x, indices = (builder.reshape(operand, operand.shape or (1,)) for operand in (x, indices))
    dim %= x.rank
    for source_dim in range(source.rank):
        source = builder.slice(source, source_dim, 0, indices.shape[source_dim])
    source = builder.broadcast(source, indices.shape)
    indices = builder.move_dim(builder.check_index(indices, x.shape[dim]), dim, -1)

    def scatter_into(target: Value, first_dim: int) -> Value:
        """`indices` may cover only the start of each other dimension."""
        if first_dim == indices.rank - 1:
            rows = builder.reshape(builder.move_dim(source, dim, -1), (*indices.shape, 1))
            result = _scatter_rows(builder, builder.reshape(target, (*target.shape, 1)), indices, rows, accumulates)
            return builder.reshape(result, target.shape)
        covered_size = indices.shape[first_dim]
        covered = scatter_into(builder.slice(target, first_dim, 0, covered_size), first_dim + 1)
        return builder.concat(
            [covered, builder.slice(target, first_dim, covered_size, target.shape[first_dim])], first_dim
        )

    return builder.reshape(builder.move_dim(scatter_into(builder.move_dim(x, dim, -1), 0), -1, dim), builder.shape)


@register_rule("scatter")
def import_scatter(
    builder: Builder, x: Value, dim: int, indices: Value, source: Value | Number, reduce: str | None = None
) -> Value:
    if reduce not in (None, "add"):
        raise UnsupportedError(f'with reduce="{reduce}"')
    return _scatter_elements(builder, x, dim, indices, source, reduce == "add")


@register_rule("scatter_add")
def import_scatter_add(builder: Builder, x: Value, dim: int, indices: Value, source: Value) -> Value:
    return _scatter_elements(builder, x, dim, indices, source, accumulates=True)


def _scatter_slices(builder: Builder, x: Value, indices: Value, source: Value, accumulates: bool) -> Value:
    """`indices` select along dimension 0 of `x`, and `source` has a slice for each."""
    count, width = math.prod(indices.shape), math.prod(x.shape[1:])
    table, rows = builder.reshape(x, (x.shape[0], width)), builder.reshape(source, (count, width))
    return builder.reshape(
        _scatter_rows(builder, table, builder.reshape(indices, (count,)), rows, accumulates), x.shape
    )


@register_rule("index_add")
def import_index_add(builder: Builder, x: Value, dim: int, indices: Value, source: Value, alpha: Number = 1) -> Value:
    x, source = (builder.move_dim(builder.reshape(y, y.shape or (1,)), dim, 0) for y in (x, source))
    result = _scatter_slices(builder, x, builder.check_index(indices, x.shape[0]), builder.scale(source, alpha), True)
    return builder.reshape(builder.move_dim(result, 0, dim), builder.shape)


@register_rule("index_put")
def import_index_put(
    builder: Builder, x: Value, indices: Sequence[Value | None], source: Value, accumulate: bool = False
) -> Value:
    indices_by_dim = {dim: y for dim, y in enumerate(indices) if y and y.dtype != torch.bool}
    if len(indices_by_dim) < len(indices):
        raise UnsupportedError(
            "with a slice before an index, or with a boolean mask", remedy="use scatter or torch.where"
        )
    rows, slice_shape = linearize_indices(builder, x, indices_by_dim), x.shape[len(indices) :]
    source = builder.reshape(builder.cast(source), source.shape[max(source.rank - rows.rank - len(slice_shape), 0) :])
    table = builder.reshape(x, (math.prod(x.shape[: len(indices)]), *slice_shape))
    source = builder.broadcast(source, (*rows.shape, *slice_shape))
    return builder.reshape(_scatter_slices(builder, table, rows, source, accumulate), builder.shape)


@register_rule("histc")
def import_histc(builder: Builder, x: Value, bins: int = 100, low: Number = 0, high: Number = 0) -> Value:
    if low >= high:
        raise UnsupportedError("with a range that depends on data", remedy="pass min and max")
    x = builder.cast(builder.reshape(x, (math.prod(x.shape),)), torch.float32)
    is_counted = builder.emit_op("and", builder.compare(x, "ge", low), builder.compare(x, "le", high))
    offsets = builder.scale(builder.emit_op("subtract", x, builder.cast(low, x.dtype)), bins)
    positions = builder.select(is_counted, builder.emit_op("divide", offsets, builder.cast(high - low, x.dtype)), 0)
    indices = builder.cast(builder.emit_op("minimum", positions, builder.cast(bins - 1, x.dtype)), torch.int64)
    zeros = builder.emit_constant(0, builder.dtype, builder.shape)
    return _scatter_slices(builder, zeros, indices, builder.cast(is_counted), accumulates=True)
