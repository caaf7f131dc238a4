"""Import rules for linear interpolation.

They emit weighted sums, because PyTorch's decompositions subtract the operands, which gives NaN for infinities.
"""

from collections.abc import Sequence

import torch

from meshwright.importer.builder import Builder
from meshwright.importer.graph import UnsupportedError, Value, replace_dim
from meshwright.importer.rules.formulas import (
    Expression,
    ExpressionOrNumber,
    attach_derivatives,
    register_formula,
    where,
)
from meshwright.importer.rules.indexing import import_index_select
from meshwright.importer.rules.registry import register_rule


@register_formula("lerp")
def import_lerp(start: Expression, end: Expression, weight: ExpressionOrNumber) -> Expression:
    weight, difference = start.wrap_operand(weight), end - start
    # Interpolating from the nearer endpoint is exact at weights 0 and 1.
    result = where(abs(weight) < 0.5, start + weight * difference, end - (1 - weight) * difference)
    return attach_derivatives(result, (start, 1 - weight), (end, weight), (weight, difference))


@register_rule("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
def import_upsample_linear(
    builder: Builder, x: Value, _size: Sequence[int] | None, align_corners: bool, scales: Sequence[float] | None = None
) -> Value:
    if isinstance(scales, float):
        raise UnsupportedError(f"with the scalar scale {scales}", remedy="call torch.nn.functional.interpolate")
    result = builder.cast(x, torch.float32)
    for dim in reversed(range(2, x.rank)):
        input_size, output_size = x.shape[dim], builder.shape[dim]
        positions = Expression(builder, builder.emit_iota((output_size,), 0, torch.float32))
        if input_size == output_size:
            continue
        if align_corners:
            positions = positions * ((input_size - 1) / max(output_size - 1, 1))
        else:
            step = 1 / scales[dim - 2] if scales else input_size / output_size
            positions = ((positions + 0.5) * step - 0.5).apply_op("maximum", 0)
        lower = positions.cast(torch.int64).apply_op("minimum", input_size - 1)
        upper = (lower + 1).apply_op("minimum", input_size - 1)
        fractions = (positions - lower.cast(torch.float32)).value
        weight = Expression(builder, builder.reshape(fractions, replace_dim((1,) * x.rank, dim, output_size)))
        row_builder = Builder(builder.location, replace_dim(result.shape, dim, output_size))
        first, second = (
            Expression(builder, import_index_select(row_builder, result, dim, neighbor.value))
            for neighbor in (lower, upper)
        )
        result = (first * (1 - weight) + second * weight).value
    return builder.cast(result)
