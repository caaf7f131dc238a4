"""Import rules for losses that compare each element with a target, with PyTorch's backward formulas."""

from meshwright.importer.rules.activations import import_log_sigmoid
from meshwright.importer.rules.formulas import Expression, attach_derivatives, log, register_formula, sigmoid, where
from meshwright.importer.rules.logarithms import import_log1p

#: Indexed by ATen's `reduction` argument.
REDUCTIONS = ("none", "mean", "sum")

#: PyTorch's lower bounds in binary cross-entropy: of a logarithm, and of the derivative's denominator.
_MIN_LOGARITHM = -100
_MIN_DENOMINATOR = 1e-12


def reduce_losses(losses: Expression, reduction: int) -> Expression:
    kind = REDUCTIONS[reduction]
    if kind == "none":
        return losses
    return losses.wrap_operand(losses.builder.reduce(kind, losses.value, range(losses.value.rank)))


def _compute_huber(error: Expression, delta: float, slope: float) -> Expression:
    """Returns a loss that is quadratic where abs(`error`) < `delta`, and linear with `slope` elsewhere."""
    if delta == 0:
        return abs(error) * slope
    clamped = where(error < -delta, -delta, where(error > delta, delta, error))
    derivative = clamped * (slope / delta)
    return attach_derivatives(derivative * (error - clamped * 0.5), (error, derivative))


@register_formula("smooth_l1_loss")
def import_smooth_l1_loss(x: Expression, target: Expression, reduction: int = 1, beta: float = 1) -> Expression:
    return reduce_losses(_compute_huber(x - target, beta, 1), reduction)


@register_formula("huber_loss")
def import_huber_loss(x: Expression, target: Expression, reduction: int = 1, delta: float = 1) -> Expression:
    return reduce_losses(_compute_huber(x - target, delta, delta), reduction)


@register_formula("binary_cross_entropy")
def import_binary_cross_entropy(
    x: Expression, target: Expression, weight: Expression | None = None, reduction: int = 1
) -> Expression:
    is_valid = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
    x = x.wrap_operand(x.builder.check_condition(x.value, is_valid.value))
    log_true, log_false = log(x), import_log1p(-x)
    losses = attach_derivatives(
        (target - 1) * log_false.apply_op("maximum", _MIN_LOGARITHM)
        - target * log_true.apply_op("maximum", _MIN_LOGARITHM),
        (x, (x - target) / (x * (1 - x)).apply_op("maximum", _MIN_DENOMINATOR)),
        (target, log_false - log_true),
    )
    return reduce_losses(losses * weight if weight else losses, reduction)


@register_formula("binary_cross_entropy_with_logits")
def import_binary_cross_entropy_with_logits(
    x: Expression,
    target: Expression,
    weight: Expression | None = None,
    pos_weight: Expression | None = None,
    reduction: int = 1,
) -> Expression:
    log_true = import_log_sigmoid(x)
    if pos_weight:
        factor = (pos_weight - 1) * target + 1
        result = (1 - target) * x - factor * log_true
        derivatives = factor * sigmoid(x) - pos_weight * target, import_log_sigmoid(-x) - pos_weight * log_true
    else:
        result = (1 - target) * x - log_true
        derivatives = sigmoid(x) - target, -x
    losses = attach_derivatives(result, (x, derivatives[0]), (target, derivatives[1]))
    return reduce_losses(losses * weight if weight else losses, reduction)
