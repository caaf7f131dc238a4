"""Import rules for logarithms and exponentials that have no nn op, with PyTorch's backward formulas."""

import math

from meshwright.importer.rules.formulas import (
    Expression,
    attach_derivatives,
    exp,
    log,
    register_formula,
    sigmoid,
    where,
)


@register_formula("log1p")
def import_log1p(x: Expression) -> Expression:
    # The factor x / (one_plus_x - 1) compensates for the rounding error of 1 + x.
    one_plus_x = 1 + x
    compensated = where(one_plus_x.compare("eq", 1), x, log(one_plus_x) * (x / (one_plus_x - 1)))
    return attach_derivatives(where(x > 1, log(one_plus_x), compensated), (x, 1 / one_plus_x))


@register_formula("expm1")
def import_expm1(x: Expression) -> Expression:
    # Unlike exp(x) - 1, this product has no cancellation near 0.
    return attach_derivatives((x * 0.5).apply_op("tanh") * (exp(x) + 1), (x, exp(x)))


@register_formula("log2")
def import_log2(x: Expression) -> Expression:
    return log(x) / math.log(2)


@register_formula("log10")
def import_log10(x: Expression) -> Expression:
    return log(x) / math.log(10)


def _multiply_logarithm(x: Expression, logarithm: Expression, argument: Expression) -> Expression:
    """Returns x * `logarithm`, where `logarithm` is log(`argument`), or 0 where x is 0."""
    is_zero = x.compare("eq", 0)
    result = where(is_zero & ~argument.is_nan(), 0, x * logarithm)
    return attach_derivatives(result, (where(is_zero & (argument <= 0), 0, x), logarithm), (argument, x / argument))


@register_formula("xlogy", tensor_count=2)
def import_xlogy(x: Expression, y: Expression) -> Expression:
    return _multiply_logarithm(x, log(y), y)


@register_formula("special_xlog1py", tensor_count=2)
def import_xlog1py(x: Expression, y: Expression) -> Expression:
    return _multiply_logarithm(x, import_log1p(y), 1 + y)


@register_formula("special_entr")
def import_entr(x: Expression) -> Expression:
    result = where(x < 0, -math.inf, where(x.compare("eq", 0), 0, -x * log(x)))
    return attach_derivatives(result, (x, -1 - log(x)))


@register_formula("logit")
def import_logit(x: Expression, eps: float | None = None) -> Expression:
    if eps is not None and eps >= 0:
        low = x.wrap_operand(eps)
        x = where(x < low, low, where(x > 1 - low, 1 - low, x))
    return attach_derivatives(log(x / (1 - x)), (x, 1 / (x * (1 - x))))


def _compute_logaddexp(x: Expression, y: Expression, log_base: float) -> Expression:
    # Subtracting equal infinities would give NaN.
    difference = where(x.compare("eq", y), 0, x - y) * log_base
    result = x.apply_op("maximum", y) + import_log1p(exp(-abs(difference))) * (1 / log_base)
    return attach_derivatives(result, (x, sigmoid(difference)), (y, sigmoid(-difference)))


@register_formula("logaddexp", tensor_count=2)
def import_logaddexp(x: Expression, y: Expression) -> Expression:
    return _compute_logaddexp(x, y, 1)


@register_formula("logaddexp2", tensor_count=2)
def import_logaddexp2(x: Expression, y: Expression) -> Expression:
    return _compute_logaddexp(x, y, math.log(2))
