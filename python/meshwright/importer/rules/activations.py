"""Import rules for activations that have no nn op, with PyTorch's gradients at saturation and at breakpoints."""

from meshwright.importer.rules.formulas import (
    Expression,
    attach_derivatives,
    attach_surrogate,
    register_formula,
    sigmoid,
    where,
)
from meshwright.importer.rules.logarithms import import_expm1


@register_formula("leaky_relu")
def import_leaky_relu(x: Expression, slope: float = 0.01) -> Expression:
    return where(x > 0, x, x * slope)


@register_formula("_prelu_kernel")
def import_prelu(x: Expression, slope: Expression) -> Expression:
    return where(x > 0, x, where(x > 0, 0, x) * slope)


@register_formula("elu")
def import_elu(x: Expression, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Expression:
    return where(x > 0, x, import_expm1(where(x > 0, 0, x) * input_scale) * alpha) * scale


@register_formula("celu")
def import_celu(x: Expression, alpha: float = 1) -> Expression:
    return import_elu(x, alpha, 1, 1 / alpha)


@register_formula("hardtanh")
def import_hardtanh(x: Expression, low: float = -1, high: float = 1) -> Expression:
    return where(x <= low, low, where(x >= high, high, x))


@register_formula("hardsigmoid")
def import_hardsigmoid(x: Expression) -> Expression:
    return import_hardtanh(x, -3, 3) / 6 + 0.5


@register_formula("hardswish")
def import_hardswish(x: Expression) -> Expression:
    derivative = where(abs(x) >= 3, 1, x / 3 + 0.5).apply_op("detach")
    return attach_surrogate(x * import_hardsigmoid(x), where(x <= -3, 0, x * derivative))


@register_formula("hardshrink")
def import_hardshrink(x: Expression, threshold: float = 0.5) -> Expression:
    return where(abs(x) <= threshold, 0, x)


@register_formula("softshrink")
def import_softshrink(x: Expression, threshold: float = 0.5) -> Expression:
    return where(abs(x) <= threshold, 0, x - where(x > 0, threshold, -threshold))


@register_formula("softplus")
def import_softplus(x: Expression, beta: float = 1, threshold: float = 20) -> Expression:
    scaled = x * beta
    return where(scaled > threshold, x, scaled.apply_op("softplus") / beta)


@register_formula("log_sigmoid")
def import_log_sigmoid(x: Expression) -> Expression:
    return -(-x).apply_op("softplus")


@register_formula("mish")
def import_mish(x: Expression) -> Expression:
    gate = x.apply_op("softplus").apply_op("tanh")
    return attach_derivatives(x * gate, (x, gate + x * sigmoid(x) * (1 - gate * gate)))
