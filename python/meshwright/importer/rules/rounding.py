"""Import rules for rounding to integers, and for division with a rounded quotient."""

import math

import torch

from meshwright.importer.builder import Builder
from meshwright.importer.graph import Number, UnsupportedError, Value
from meshwright.importer.rules.formulas import Expression, attach_surrogate, register_formula, where
from meshwright.importer.rules.registry import register_rule

#: Every float32 of at least this magnitude is an integer.
_MIN_INTEGRAL_FLOAT = 2.0**23


@register_formula("trunc")
def import_trunc(x: Expression) -> Expression:
    if not x.value.dtype.is_floating_point:
        return x
    magnitude = abs(x).cast(torch.int32).cast(x.value.dtype)
    return where(abs(x) < _MIN_INTEGRAL_FLOAT, where(x < 0, -magnitude, magnitude), x).apply_op("detach")


@register_formula("floor")
def import_floor(x: Expression) -> Expression:
    truncated = import_trunc(x)
    return where(truncated > x, truncated - 1, truncated)


@register_formula("ceil")
def import_ceil(x: Expression) -> Expression:
    truncated = import_trunc(x)
    return where(truncated < x, truncated + 1, truncated)


@register_formula("frac")
def import_frac(x: Expression) -> Expression:
    return x - import_trunc(x)


def _have_opposite_signs(x: Expression, y: Expression) -> Expression:
    return ((x < 0) & (y > 0)) | ((x > 0) & (y < 0))


def _divide_integers(x: Expression, divisor: Expression, rounding_mode: str) -> tuple[Expression, Expression]:
    """Returns the exact quotient and remainder by long division, since nn.divide takes only floats.

    Each iteration estimates the remaining quotient in float32, which gives at least 21 more bits. One
    iteration beyond those that the bit width requires ensures abs(remainder) < abs(divisor).
    """
    dtype = x.value.dtype
    quotient, remainder = x.wrap_operand(0), x
    for _ in range(math.ceil((torch.iinfo(dtype).bits - 1) / 21) + 1):
        estimate = (remainder.cast(torch.float32) / divisor.cast(torch.float32)).cast(dtype)
        quotient, remainder = quotient + estimate, remainder - estimate * divisor
    has_wrong_sign = _have_opposite_signs(remainder, divisor if rounding_mode == "floor" else x)
    correction = where(has_wrong_sign, where(_have_opposite_signs(remainder, divisor), x.wrap_operand(-1), 1), 0)
    return quotient + correction, remainder - correction * divisor


def _divide_floats(x: Expression, divisor: Number, rounding_mode: str) -> tuple[Expression, Expression]:
    """Returns the quotient and remainder, which are exact because `divisor` is a power of two."""
    quotient = import_trunc(x / divisor)
    remainder = where(abs(x) >= abs(divisor) * 2 * _MIN_INTEGRAL_FLOAT, x * 0, x - quotient * divisor)
    if rounding_mode == "floor":
        has_wrong_sign = _have_opposite_signs(remainder, x.wrap_operand(divisor))
        quotient = where(remainder.is_nan(), math.nan, where(has_wrong_sign, quotient - 1, quotient))
        remainder = where(has_wrong_sign, remainder + divisor, remainder)
    return quotient, attach_surrogate(remainder, x)


def divide_with_remainder(
    builder: Builder, x: Value | Number, y: Value | Number, rounding_mode: str
) -> tuple[Value, Value]:
    """Returns the quotient, rounded by `rounding_mode` ("floor" or "trunc"), and the remainder."""
    y = builder.cast(y)
    constant_divisor = y.attributes["value"] if y.op == "constant" else None
    if builder.dtype.is_floating_point:
        if constant_divisor is None or abs(math.frexp(constant_divisor)[0]) != 0.5:
            raise UnsupportedError("of floats by a divisor that is not a constant power of two")
        quotient, remainder = _divide_floats(
            Expression(builder, builder.cast(x, torch.float32)), constant_divisor, rounding_mode
        )
    else:
        if constant_divisor == 0:
            raise UnsupportedError("of integers by zero")
        if constant_divisor is None:
            y = builder.check_condition(y, builder.compare(y, "ne", 0))
        quotient, remainder = _divide_integers(
            Expression(builder, builder.cast(x)), Expression(builder, y), rounding_mode
        )
    return builder.broadcast(builder.cast(quotient.value), builder.shape), builder.broadcast(
        builder.cast(remainder.value), builder.shape
    )


@register_rule("floor_divide")
def import_floor_divide(builder: Builder, x: Value | Number, y: Value | Number) -> Value:
    return divide_with_remainder(builder, x, y, "floor")[0]


@register_rule("remainder")
def import_remainder(builder: Builder, x: Value | Number, y: Value | Number) -> Value:
    return divide_with_remainder(builder, x, y, "floor")[1]


@register_rule("fmod")
def import_fmod(builder: Builder, x: Value | Number, y: Value | Number) -> Value:
    return divide_with_remainder(builder, x, y, "trunc")[1]
