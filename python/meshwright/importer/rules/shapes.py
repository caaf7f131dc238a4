"""Import rules for data-movement ops: reshapes, transposes, slices, concatenation and padding."""

import itertools
import math
from collections.abc import Sequence

from meshwright.importer.builder import Builder
from meshwright.importer.graph import Number, UnsupportedError, Value, replace_dim
from meshwright.importer.rules.registry import register_rule


@register_rule("view", "view_as", "_unsafe_view", "reshape", "reshape_as")
@register_rule("flatten", "unflatten", "squeeze", "unsqueeze")
def import_reshape(builder: Builder, x: Value, *_: object) -> Value:
    return builder.reshape(x, builder.shape)


@register_rule("expand", "expand_as", "broadcast_to")
def import_expand(builder: Builder, x: Value, *_: object, **__: object) -> Value:
    return builder.broadcast(x, builder.shape)


@register_rule("permute")
def import_permute(builder: Builder, x: Value, dims: Sequence[int]) -> Value:
    return builder.transpose(x, dims)


@register_rule("transpose", "swapaxes", "mT")
def import_transpose(builder: Builder, x: Value, first: int = -2, second: int = -1) -> Value:
    if x.rank == 0:
        return x
    dims = list(range(x.rank))
    dims[first], dims[second] = dims[second], dims[first]
    return builder.transpose(x, dims)


@register_rule("t", "numpy_T")
def import_reversed_transpose(builder: Builder, x: Value) -> Value:
    return builder.transpose(x, reversed(range(x.rank)))


@register_rule("slice")
def import_slice(
    builder: Builder,
    x: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    if any(isinstance(bound, Value) for bound in (start, end)):
        raise UnsupportedError("with bounds that depend on data", remedy="use constant bounds, or a mask")
    dim %= x.rank
    selected = range(x.shape[dim])[start:end:step]
    if step == 1 or len(selected) < 2:
        return builder.slice(x, dim, selected.start, selected.start + len(selected))
    # Reshape `dim` into rows of `step` elements; the selected elements then form one column.
    first = min(selected.start, max(x.shape[dim] - len(selected) * step, 0))
    last = min(first + len(selected) * step, x.shape[dim])
    padding = builder.emit_constant(0, x.dtype, replace_dim(x.shape, dim, first + len(selected) * step - last))
    rows = builder.concat([builder.slice(x, dim, first, last), padding], dim)
    rows = builder.reshape(rows, replace_dim(x.shape, dim, len(selected), step))
    return builder.reshape(
        builder.slice(rows, dim + 1, selected.start - first, selected.start - first + 1), builder.shape
    )


@register_rule("select")
def import_select(builder: Builder, x: Value, dim: int, index: int | Value) -> Value:
    if isinstance(index, Value):
        raise UnsupportedError("with an index that depends on data", remedy="use index_select with an index tensor")
    index %= x.shape[dim]
    return builder.reshape(builder.slice(x, dim, index, index + 1), builder.shape)


@register_rule("slice_scatter")
def import_slice_scatter(
    builder: Builder,
    x: Value,
    source: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    if step != 1:
        raise UnsupportedError(f"with step {step}", remedy="expected step 1")
    selected = range(x.shape[dim])[start:end]
    if not selected:
        return x
    before, after = builder.slice(x, dim, 0, selected.start), builder.slice(x, dim, selected.stop, x.shape[dim])
    # A tensor that is filled from left to right is one concatenation.
    if x.op == "concat" and x.attributes["dim"] == dim % x.rank:
        leading_parts = x.operands[:-1]
        if sum(part.shape[dim] for part in leading_parts) == selected.start:
            return builder.concat([*leading_parts, builder.cast(source), after], dim)
    return builder.concat([before, builder.cast(source), after], dim)


@register_rule("select_scatter")
def import_select_scatter(builder: Builder, x: Value, source: Value, dim: int, index: int) -> Value:
    index %= x.shape[dim]
    return import_slice_scatter(
        builder, x, builder.reshape(source, replace_dim(x.shape, dim, 1)), dim, index, index + 1
    )


@register_rule("split", "split_with_sizes")
def import_split(builder: Builder, x: Value, sizes: int | Sequence[int], dim: int = 0) -> list[Value]:
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[dim] - start) for start in range(0, x.shape[dim], sizes)]
    if len(sizes) == 1 or 0 in sizes:
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [builder.slice(x, dim, start, end) for start, end in bounds]
    split_op = builder.emit_op("split", x, dim=dim % x.rank, sizes=list(sizes))
    return [
        builder.emit_op("split_result", split_op, shape=replace_dim(x.shape, dim, size), index=result_index)
        for result_index, size in enumerate(sizes)
    ]


@register_rule("chunk")
def import_chunk(builder: Builder, x: Value, _chunks: int, dim: int = 0) -> list[Value]:
    return import_split(builder, x, builder.shape[dim], dim)


@register_rule("unbind")
def import_unbind(builder: Builder, x: Value, dim: int = 0) -> list[Value]:
    return [builder.reshape(part, builder.shape) for part in import_split(builder, x, 1, dim)]


@register_rule("cat", "concat")
def import_concat(builder: Builder, parts: Sequence[Value], dim: int = 0) -> Value:
    return builder.concat([builder.cast(part) for part in parts], dim)


@register_rule("stack")
def import_stack(builder: Builder, parts: Sequence[Value], dim: int = 0) -> Value:
    return import_concat(builder, [builder.reshape(part, replace_dim(builder.shape, dim, 1)) for part in parts], dim)


@register_rule("constant_pad_nd")
def import_constant_pad(builder: Builder, x: Value, widths: Sequence[int], fill_value: Number = 0) -> Value:
    for pair_index, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        dim = x.rank - 1 - pair_index
        first, last = (
            builder.emit_constant(fill_value, x.dtype, replace_dim(x.shape, dim, max(width, 0)))
            for width in (before, after)
        )
        cropped = builder.slice(x, dim, max(-before, 0), x.shape[dim] + min(after, 0))
        x = builder.concat([first, cropped, last], dim)
    return x


@register_rule("pad")
def import_pad(
    builder: Builder, x: Value, widths: Sequence[int], mode: str = "constant", value: Number | None = None
) -> Value:
    if mode != "constant":
        raise UnsupportedError(f'with mode "{mode}"', remedy='expected mode "constant"')
    return import_constant_pad(builder, x, widths, value or 0)


@register_rule("repeat")
def import_repeat(builder: Builder, x: Value, counts: Sequence[int]) -> Value:
    x = builder.reshape(x, (1,) * (len(counts) - x.rank) + x.shape)
    for dim, count in enumerate(counts):
        shape, size = x.shape, x.shape[dim]
        copies = builder.reshape(x, replace_dim(shape, dim, 1, size))
        copies = builder.broadcast(copies, replace_dim(shape, dim, count, size))
        x = builder.reshape(copies, replace_dim(shape, dim, count * size))
    return x


@register_rule("repeat_interleave")
def import_repeat_interleave(
    builder: Builder, x: Value, count: int | Value | None = None, dim: int | None = None, output_size: object = None
) -> Value:
    if not isinstance(count, int):
        raise UnsupportedError("with a tensor of counts", remedy="pass one count")
    x, dim = (builder.reshape(x, (math.prod(x.shape),)), 0) if dim is None else (x, dim)
    column = builder.reshape(x, replace_dim(x.shape, dim, x.shape[dim], 1))
    return builder.reshape(builder.broadcast(column, replace_dim(x.shape, dim, x.shape[dim], count)), builder.shape)
