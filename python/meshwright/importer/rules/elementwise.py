"""Import rules for element-wise arithmetic, comparisons, selections and conversions."""

import functools
import math

import torch

from meshwright.importer.builder import Builder
from meshwright.importer.graph import Number, UnsupportedError, Value
from meshwright.importer.patterns import fuse_pattern
from meshwright.importer.rules import formulas
from meshwright.importer.rules.formulas import Expression, attach_derivatives, attach_surrogate, register_formula
from meshwright.importer.rules.registry import RULES, register_rule
from meshwright.importer.rules.rounding import divide_with_remainder
from meshwright.importer.sequence_masks import fuse_sequence_mask

Operand = Value | Number


def _emit_promoted_op(op: str, builder: Builder, *operands: Operand) -> Value:
    """Emits `op` on `operands` after casting them to the result's dtype."""
    return builder.emit_op(op, *(builder.cast(x) for x in operands))


def _import_logical_op(op: str, builder: Builder, *operands: Operand) -> Value:
    if builder.dtype != torch.bool:
        raise UnsupportedError(f"on {builder.dtype}", remedy="convert the operands to torch.bool")
    return _emit_promoted_op(op, builder, *operands)


def _import_comparison(relation: str, builder: Builder, x: Value, y: Operand) -> Value:
    def create_meta_tensor(operand: Value) -> torch.Tensor:
        return torch.empty(operand.shape, dtype=operand.dtype, device="meta")

    dtype = torch.result_type(create_meta_tensor(x), create_meta_tensor(y) if isinstance(y, Value) else y)
    return fuse_sequence_mask(builder, builder.compare(builder.cast(x, dtype), relation, y))


_IDENTICALLY_NAMED_OPS = "abs cos erf exp log relu rsqrt sigmoid silu sin sqrt square tanh"
RULES.update({name: functools.partial(_emit_promoted_op, name) for name in _IDENTICALLY_NAMED_OPS.split()})
RULES["neg"] = functools.partial(_emit_promoted_op, "negate")
RULES.update({name: functools.partial(_import_comparison, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")})
RULES.update(
    {
        name: functools.partial(_import_logical_op, op)
        for op in ("and", "or", "not")
        for name in (f"logical_{op}", f"bitwise_{op}", f"__{op}__")
    }
)


@register_rule("alias", "clone", "contiguous", "lift_fresh_copy", "to", "_to_copy", "type_as")
def import_conversion(builder: Builder, x: Value, *_: object, **__: object) -> Value:
    return builder.cast(x)


@register_rule("copy")
def import_copy(builder: Builder, _target: Value, source: Value, _non_blocking: bool = False) -> Value:
    return builder.broadcast(builder.cast(source), builder.shape)


@register_rule("detach", "detach_")
def import_detach(builder: Builder, x: Value) -> Value:
    return builder.emit_op("detach", x) if x.dtype.is_floating_point and not x.is_constant else x


@register_rule("fill", "full_like")
def import_fill(builder: Builder, _like: Value | None, fill_value: Operand, **_: object) -> Value:
    if isinstance(fill_value, Value):
        return builder.broadcast(builder.cast(fill_value), builder.shape)
    value = builder.emit_constant(fill_value, builder.dtype, builder.shape)
    value.constant_value = torch.full((), fill_value, dtype=builder.dtype).expand(builder.shape)
    return value


@register_rule("new_full")
def import_new_full(builder: Builder, like: Value, _size: list[int], fill_value: Number, **_: object) -> Value:
    return import_fill(builder, like, fill_value)


@register_rule("zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty", "empty_permuted")
def import_zeros(builder: Builder, *_: object, **__: object) -> Value:
    return import_fill(builder, None, 0)


@register_rule("ones_like", "new_ones")
def import_ones(builder: Builder, *_: object, **__: object) -> Value:
    return import_fill(builder, None, 1)


@register_rule("add")
def import_add(builder: Builder, x: Operand, y: Operand, alpha: Number = 1) -> Value:
    if builder.dtype == torch.bool:
        return _emit_promoted_op("or", builder, x, y if alpha else False)
    return fuse_pattern(builder, builder.emit_op("add", builder.cast(x), builder.scale(builder.cast(y), alpha)))


@register_rule("sub")
def import_subtract(builder: Builder, x: Operand, y: Operand, alpha: Number = 1) -> Value:
    return builder.emit_op("subtract", builder.cast(x), builder.scale(builder.cast(y), alpha))


@register_rule("rsub")
def import_rsub(builder: Builder, x: Operand, y: Operand, alpha: Number = 1) -> Value:
    return import_subtract(builder, y, x, alpha)


@register_rule("mul")
def import_multiply(builder: Builder, x: Operand, y: Operand) -> Value:
    if builder.dtype == torch.bool:
        return _emit_promoted_op("and", builder, x, y)
    if not isinstance(y, Value):
        return builder.scale(builder.cast(x), y)
    return fuse_pattern(builder, _emit_promoted_op("multiply", builder, x, y))


@register_rule("div", "true_divide")
def import_divide(builder: Builder, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        return divide_with_remainder(builder, x, y, rounding_mode)[0]
    return _emit_promoted_op("divide", builder, x, y)


@register_rule("reciprocal")
def import_reciprocal(builder: Builder, x: Value) -> Value:
    return import_divide(builder, 1, x)


@register_rule("pow")
def import_power(builder: Builder, x: Operand, exponent: Operand) -> Value:
    if isinstance(exponent, Value) or not builder.dtype.is_floating_point:
        raise UnsupportedError(
            "of integers, or with a tensor of exponents,", remedy="use a float base and a scalar exponent"
        )
    if exponent == 2:
        return _emit_promoted_op("square", builder, x)
    x = builder.cast(x)
    if exponent == 0:
        return builder.emit_constant(1, builder.dtype, builder.shape)
    if not math.isfinite(exponent):
        raise UnsupportedError(f"with exponent {exponent}")
    if exponent % 1 and abs(exponent) != 0.5:
        # A fractional power of -inf equals that of +inf, whereas that of any other negative number is NaN.
        base = Expression(builder, x)
        x = attach_surrogate(formulas.where(base > -math.inf, base, abs(base)), base).value
    return builder.emit_op("pow", x, exponent=float(exponent))


@register_formula("sinc")
def import_sinc(x: Expression) -> Expression:
    angle, is_zero = x * math.pi, x.compare("eq", 0)
    result = angle.apply_op("sin") / angle
    derivative = (angle * angle.apply_op("cos") - angle.apply_op("sin")) / (angle * x)
    return attach_derivatives(formulas.where(is_zero, 1, result), (formulas.where(is_zero, 0, x), derivative))


def emit_elementwise_extremum(op: str, builder: Builder, x: Operand, y: Operand) -> Value:
    """Emits `op`, "maximum" or "minimum". The unselected operand's gradient is 0 even if the result's is infinite."""
    if builder.dtype == torch.bool:
        return _emit_promoted_op("or" if op == "maximum" else "and", builder, x, y)
    lhs, rhs = Expression(builder, builder.cast(x)), Expression(builder, builder.cast(y))
    relation = "lt" if op == "maximum" else "gt"
    selected_sum = formulas.where(lhs.compare(relation, rhs), 0, lhs) + formulas.where(
        rhs.compare(relation, lhs), 0, rhs
    )
    gradient_fraction = formulas.where(lhs.compare("eq", rhs), lhs.wrap_operand(0.5), 1)
    return attach_surrogate(lhs.apply_op(op, rhs), selected_sum * gradient_fraction).value


RULES.update({op: functools.partial(emit_elementwise_extremum, op) for op in ("maximum", "minimum")})


@register_rule("gelu")
def import_gelu(builder: Builder, x: Value, approximate: str = "none") -> Value:
    return builder.emit_op("gelu", x, approximate=None if approximate == "none" else approximate)


@register_rule("sign")
def import_sign(builder: Builder, x: Value) -> Value:
    return import_subtract(builder, builder.compare(x, "gt", 0), builder.compare(x, "lt", 0))


@register_rule("isinf")
def import_isinf(builder: Builder, x: Value) -> Value:
    return builder.compare(builder.emit_op("abs", builder.cast(x, torch.float32)), "eq", math.inf)


@register_rule("isnan")
def import_isnan(builder: Builder, x: Value) -> Value:
    return builder.compare(x, "ne", x)


@register_rule("dropout")
def import_dropout(builder: Builder, x: Value, p: float, train: bool | None) -> Value:
    if p == 0 or train is False:
        return x
    return builder.scale(x, 0) if p == 1 else builder.emit_op("dropout", x, p=float(p))


@register_rule("native_dropout")
def import_native_dropout(builder: Builder, x: Value, p: float, train: bool | None) -> list[Value]:
    mask = Builder(builder.location, builder.shape, torch.bool).emit_error(
        "the mask of native_dropout is not supported"
    )
    return [import_dropout(builder, x, p, train), mask]


@register_rule("where")
def import_where(builder: Builder, condition: Value, if_true: Operand, if_false: Operand) -> Value:
    return builder.select(builder.cast(condition, torch.bool), builder.cast(if_true), if_false)


@register_rule("masked_fill")
def import_masked_fill(builder: Builder, x: Value, mask: Value, fill_value: Operand) -> Value:
    return import_where(builder, mask, fill_value, x)


@register_formula("clamp", "clip", "clamp_min")
def import_clamp(
    x: Expression, low: formulas.ExpressionOrNumber | None = None, high: formulas.ExpressionOrNumber | None = None
) -> Expression:
    # Unlike maximum and minimum, clamp propagates the entire gradient to an element that equals a bound.
    result = surrogate = x
    if low is not None:
        low = x.wrap_operand(low)
        result = x.apply_op("maximum", low)
        is_clamped = x < low if high is None else (x < low) & (low < high)
        surrogate = formulas.where(x >= low, x, formulas.where(is_clamped, low, 0))
    if high is not None:
        high = x.wrap_operand(high)
        result = result.apply_op("minimum", high)
        is_clamped = x > high if low is None else (x > high) | (high < low)
        surrogate = formulas.where(is_clamped, high, formulas.where(x <= high, surrogate, 0))
    return attach_surrogate(result, surrogate)


@register_formula("clamp_max")
def import_clamp_max(x: Expression, high: formulas.ExpressionOrNumber) -> Expression:
    return import_clamp(x, None, high)


@register_rule("eye")
def import_eye(builder: Builder, *_: object, **__: object) -> Value:
    return builder.cast(builder.compare(builder.emit_iota(builder.shape, 0), "eq", builder.emit_iota(builder.shape, 1)))


def _import_triangular_mask(relation: str, builder: Builder, x: Value, diagonal: int = 0) -> Value:
    offset = builder.emit_op("subtract", builder.emit_iota(x.shape[-2:], 1), builder.emit_iota(x.shape[-2:], 0))
    return builder.select(builder.compare(offset, relation, diagonal), x, 0)


RULES.update(
    tril=functools.partial(_import_triangular_mask, "le"), triu=functools.partial(_import_triangular_mask, "ge")
)
