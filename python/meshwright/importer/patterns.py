"""Matches the decomposed forms of GELU, RMS norm and rotary embedding, and replaces each by one op."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from meshwright.importer.builder import Builder
from meshwright.importer.constants import collapse_broadcast_dims
from meshwright.importer.graph import Value
from meshwright.importer.memoization import memoize_by_view

#: A variable name, which binds one value; a float constant; or a tuple of an op name and its operand patterns.
#: In "scale" and "pow" tuples, the last element is the factor or the exponent.
Pattern = str | float | tuple[Any, ...]
Bindings = dict[str, Value]

_GELU_POLYNOMIAL = ("add", "x", ("scale", ("pow", "x", 3.0), 0.044715))
_GELU_TANH_TERM = ("add", ("tanh", ("scale", _GELU_POLYNOMIAL, math.sqrt(2 / math.pi))), 1.0)
_GELU = ("multiply", ("scale", "x", 0.5), _GELU_TANH_TERM)
_RMS_NORM = ("multiply", "x", ("rsqrt", ("add", "mean", "eps")))
_ROTARY = (
    "add",
    ("multiply", "x", "cos"),
    ("multiply", ("concat", ("negate", "second"), "first"), "sin"),
)


def fuse_pattern(builder: Builder, value: Value) -> Value:
    """Returns one op that is equivalent to the pattern rooted at `value`, or else `value`."""
    for bindings in match_pattern(_GELU, value, {}):
        if bindings["x"].shape == value.shape:
            return builder.emit_op("gelu", bindings["x"], approximate="tanh")
    for bindings in match_pattern(_RMS_NORM, value, {}):
        if _is_mean_square(**bindings):
            return builder.emit_op("rms_norm", bindings["x"], eps=bindings["eps"].attributes["value"])
    for bindings in match_pattern(("multiply", "norm", "weight"), value, {}):
        norm, weight = bindings["norm"], bindings["weight"]
        if norm.op == "rms_norm" and len(norm.operands) == 1 and weight.shape == norm.shape[-1:]:
            return builder.emit_op("rms_norm", norm.operands[0], weight, **norm.attributes)
    for bindings in match_pattern(_ROTARY, value, {}):
        if bindings["x"].shape == value.shape and (base := _find_rotary_base(**bindings)):
            return builder.emit_op("rotary", bindings["x"], base=base)
    return value


def match_pattern(pattern: Pattern, value: Value, bindings: Bindings) -> Iterator[Bindings]:
    """Yields each extension of `bindings` under which `value` matches `pattern`."""
    if isinstance(pattern, str):
        if bindings.get(pattern, value) is value:
            yield bindings | {pattern: value}
    elif isinstance(pattern, float):
        if value.op == "constant" and value.attributes["value"] == pattern:
            yield bindings
    elif value.op == pattern[0] and value.op in ("scale", "pow"):
        if math.isclose(value.attributes["by" if value.op == "scale" else "exponent"], pattern[2], rel_tol=1e-8):
            yield from match_pattern(pattern[1], value.operands[0], bindings)
    elif value.op == pattern[0] and len(value.operands) == len(pattern) - 1:
        is_commutative = value.op in ("add", "multiply")
        for operands in itertools.permutations(value.operands) if is_commutative else [value.operands]:
            partial_matches = [bindings]
            for operand_pattern, operand in zip(pattern[1:], operands, strict=True):
                partial_matches = [
                    extended
                    for partial_match in partial_matches
                    for extended in match_pattern(operand_pattern, operand, partial_match)
                ]
            yield from partial_matches


def _is_mean_square(x: Value, mean: Value, eps: Value) -> bool:
    return (
        any(match_pattern(("mean", ("square", "x")), mean, {"x": x}))
        and mean.attributes == {"dims": [x.rank - 1], "keepdim": True}
        and (eps.op, eps.shape) == ("constant", ())
    )


def _find_rotary_base(x: Value, first: Value, second: Value, cos: Value, sin: Value) -> float | None:
    """Returns the base if `first` and `second` are the halves of `x`, and `cos` and `sin` are unscaled tables."""
    if x.rank < 2 or cos.constant_value is None or sin.constant_value is None:
        return None
    half_dim = x.shape[-1] // 2
    for part, start in ((first, 0), (second, half_dim)):
        bounds = {"dim": x.rank - 1, "start": start, "end": start + half_dim}
        if (part.op, part.operands, part.attributes) != ("slice", (x,), bounds):
            return None
    tables = [collapse_broadcast_dims(cos.constant_value), collapse_broadcast_dims(sin.constant_value)]
    if half_dim < 2 or any(t.shape[-2:] != x.shape[-2:] or t.shape[:-2].numel() > 1 for t in tables):
        return None
    return _fit_rotary_base(*tables)


@memoize_by_view
def _fit_rotary_base(cos: torch.Tensor, sin: torch.Tensor) -> float | None:
    """Returns the base that gives these tables, whose last dimensions are the position and the feature, or None."""
    position_count, half_dim = cos.shape[-2], cos.shape[-1] // 2
    cosines, sines = (table.reshape(cos.shape[-2:]).double() for table in (cos, sin))
    min_frequency = math.atan2(sines[1, -1], cosines[1, -1]) if position_count > 1 else 0
    if min_frequency <= 0:
        return None
    base = float(f"{min_frequency ** (half_dim / (1 - half_dim)):.5g}")
    frequencies = base ** (-torch.arange(half_dim, dtype=torch.float64) / half_dim)
    angles = torch.outer(torch.arange(position_count), frequencies.repeat(2))
    # The tolerance allows for the model's angles being rounded to f32.
    errors = torch.maximum((cosines - angles.cos()).abs(), (sines - angles.sin()).abs())
    return base if (errors <= 1e-6 * (1 + angles)).all() else None
