"""Import rules for variances, norms, distances and log-sum-exp, with PyTorch's gradients at singularities."""

import functools
import math

import torch

from meshwright.importer.builder import Builder
from meshwright.importer.graph import Number, UnsupportedError, Value
from meshwright.importer.rules.formulas import Expression, attach_surrogate, exp, log, where
from meshwright.importer.rules.reductions import Dims, list_dims
from meshwright.importer.rules.registry import RULES, register_rule


def _upcast_to_f32(builder: Builder, x: Value) -> Expression:
    return Expression(builder, builder.cast(x, torch.float32))


def _emit_reduction(op: str, x: Expression, dims: Dims, keepdim: bool) -> Expression:
    return x.wrap_operand(x.builder.reduce(op, x.value, list_dims(x.value, dims), keepdim))


def _compute_safe_sqrt(x: Expression) -> Expression:
    """Returns sqrt(`x`) with a gradient of 0 at 0, as PyTorch uses for norms and standard deviations."""
    is_zero = x.compare("eq", 0)
    return where(is_zero, 0, where(is_zero, 1, x).apply_op("sqrt"))


def _import_variance(
    name: str,
    builder: Builder,
    x: Value,
    dims: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: Number | None = None,
) -> Value | list[Value]:
    """Imports the op `name`: var, std, var_mean or std_mean."""
    if isinstance(dims, bool):
        return _import_variance(name, builder, x, None, dims)
    samples = _upcast_to_f32(builder, x)
    mean = _emit_reduction("mean", samples, dims, keepdim=True)
    # The mean of equal elements may have a rounding error. Centering twice makes their deviations exactly 0.
    deviations = samples - mean
    residual = _emit_reduction("mean", deviations, dims, keepdim=True)
    # The deviations sum to 0, so no gradient reaches the mean.
    deviations = attach_surrogate(deviations - where(residual.is_nan(), 0, residual), samples)
    sample_count = math.prod(x.shape[dim] for dim in list_dims(x, dims))
    degrees_of_freedom = max(sample_count - (unbiased if correction is None else correction), 0)
    result = _emit_reduction("sum", deviations.apply_op("square"), dims, keepdim) / degrees_of_freedom
    if name.startswith("std"):
        result = _compute_safe_sqrt(result)
    if name.endswith("_mean"):
        return [builder.cast(result.value), builder.cast(builder.reshape(mean.value, builder.shape))]
    return builder.cast(result.value)


RULES.update({name: functools.partial(_import_variance, name) for name in ("var", "std", "var_mean", "std_mean")})


def _compute_l2_norm(x: Expression, dims: Dims, keepdim: bool) -> Expression:
    if all(x.value.shape[dim] == 1 for dim in list_dims(x.value, dims)):
        return _emit_reduction("sum", abs(x), dims, keepdim)
    return _compute_safe_sqrt(_emit_reduction("sum", x.apply_op("square"), dims, keepdim))


@register_rule("linalg_vector_norm")
def import_vector_norm(
    builder: Builder, x: Value, order: Number = 2, dims: Dims = None, keepdim: bool = False, dtype: object = None
) -> Value:
    if order == 2:
        return builder.cast(_compute_l2_norm(_upcast_to_f32(builder, x), dims, keepdim).value)
    op = {1: "sum", math.inf: "max", -math.inf: "min"}.get(order)
    if op is None:
        raise UnsupportedError(f"of order {order}", remedy="expected order 1, 2, inf or -inf")
    return builder.cast(_emit_reduction(op, abs(_upcast_to_f32(builder, x)), dims, keepdim).value)


@register_rule("linalg_norm")
def import_norm(
    builder: Builder,
    x: Value,
    order: Number | str | None = None,
    dims: Dims = None,
    keepdim: bool = False,
    dtype: object = None,
) -> Value:
    reduced_dims = list_dims(x, dims)
    if order is None or order == "fro":
        return import_vector_norm(builder, x, 2, dims, keepdim)
    if not isinstance(order, str) and len(reduced_dims) < 2:
        return import_vector_norm(builder, x, order, dims, keepdim)
    if isinstance(order, str) or abs(order) not in (1, math.inf):
        raise UnsupportedError(f"of a matrix with order {order}", remedy='expected order "fro", 1, -1, inf or -inf')
    sum_dim, extremum_dim = reduced_dims if abs(order) == 1 else reversed(reduced_dims)
    sums = _emit_reduction("sum", abs(_upcast_to_f32(builder, x)), sum_dim, keepdim=True)
    extremum = _emit_reduction("max" if order > 0 else "min", sums, extremum_dim, keepdim=True)
    return builder.reshape(builder.cast(extremum.value), builder.shape)


@register_rule("renorm")
def import_renorm(builder: Builder, x: Value, order: Number, dim: int, max_norm: float) -> Value:
    dims = [other_dim for other_dim in range(x.rank) if other_dim != dim % x.rank]
    is_scaled = Expression(builder, import_vector_norm(builder, x, order, dims, keepdim=True)) > max_norm
    # Masking keeps the norm of an unscaled slice, which may be NaN, out of the gradient.
    norm = Expression(
        builder, import_vector_norm(builder, builder.select(is_scaled.value, x, 0), order, dims, keepdim=True)
    )
    return (Expression(builder, x) * where(is_scaled, max_norm / (norm + 1e-7), 1)).value


@register_rule("cosine_similarity")
def import_cosine_similarity(builder: Builder, x: Value, y: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    shape = tuple(torch.broadcast_shapes(x.shape, y.shape))

    def normalize_vectors(operand: Value) -> Expression:
        vectors = _upcast_to_f32(builder, builder.broadcast(operand, shape))
        norm = _compute_l2_norm(vectors, dim, keepdim=True)
        # PyTorch clamps the norm to `eps` without affecting the gradient.
        return vectors / attach_surrogate(norm.apply_op("maximum", eps), norm)

    return builder.cast(_emit_reduction("sum", normalize_vectors(x) * normalize_vectors(y), dim, keepdim=False).value)


@register_rule("_euclidean_dist")
def import_euclidean_distance(builder: Builder, x: Value, y: Value) -> Value:
    rows, columns = _upcast_to_f32(builder, x), _upcast_to_f32(builder, builder.move_dim(y, -1, -2))
    dot_products = Expression(builder, builder.emit_op("matmul", rows.value, columns.value, shape=builder.shape))
    squared_norms = _emit_reduction("sum", rows.apply_op("square"), -1, True) + _emit_reduction(
        "sum", columns.apply_op("square"), -2, True
    )
    return builder.cast(_compute_safe_sqrt((squared_norms - dot_products * 2).apply_op("relu")).value)


@register_rule("logsumexp")
def import_logsumexp(builder: Builder, x: Value, dims: Dims, keepdim: bool = False) -> Value:
    scores = _upcast_to_f32(builder, x)
    shift = _emit_reduction("max", scores.apply_op("detach"), dims, keepdim=True)
    shift = where(abs(shift) < math.inf, shift, 0)
    result = log(_emit_reduction("sum", exp(scores - shift), dims, keepdim=True)) + shift
    surrogate = _emit_reduction("sum", scores * exp(scores - result).apply_op("detach"), dims, keepdim=True)
    return builder.cast(builder.reshape(attach_surrogate(result, surrogate).value, builder.shape))


@register_rule("_native_batch_norm_legit_functional")
def import_batch_norm(
    builder: Builder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value,
    running_variance: Value,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Value]:
    """Returns the result, the batch's mean and inverse standard deviation, and the new running statistics."""
    if not training:
        outputs = import_frozen_batch_norm(builder, x, weight, bias, running_mean, running_variance, momentum, eps)
        return [*outputs, running_mean, running_variance]
    dims, sample_count = [0, *range(2, x.rank)], math.prod(x.shape) // x.shape[1]
    x = builder.cast(x, torch.float32)
    mean = builder.reduce("mean", x, dims)
    centered = builder.emit_op("subtract", x, _align_channels(builder, mean, x))
    variance = builder.reduce("mean", builder.emit_op("square", centered), dims)
    result, inverse_deviation = _normalize_channels(builder, centered, variance, weight, bias, eps)
    unbiased_variance = builder.scale(variance, sample_count / max(sample_count - 1, 1))
    averages = [
        builder.emit_op("add", builder.scale(old, 1 - momentum), builder.scale(builder.cast(new, old.dtype), momentum))
        for old, new in [(running_mean, mean), (running_variance, unbiased_variance)]
    ]
    return [result, mean, inverse_deviation, *averages]


@register_rule("_native_batch_norm_legit_no_training")
def import_frozen_batch_norm(
    builder: Builder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value,
    running_variance: Value,
    _momentum: float,
    eps: float,
) -> list[Value]:
    """Returns the result, and the two empty tensors that stand for the batch's statistics."""
    centered = builder.emit_op("subtract", builder.cast(x, torch.float32), _align_channels(builder, running_mean, x))
    result, _ = _normalize_channels(builder, centered, running_variance, weight, bias, eps)
    return [result, *[builder.emit_constant(0, torch.float32, (0,))] * 2]


def _align_channels(builder: Builder, channels: Value, x: Value) -> Value:
    """Returns `channels` in f32, with a shape that broadcasts along dimension 1 of `x`."""
    return builder.reshape(builder.cast(channels, torch.float32), (x.shape[1], *[1] * (x.rank - 2)))


def _normalize_channels(
    builder: Builder, centered: Value, variance: Value, weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, Value]:
    """Returns the result of a batch normalization, and the inverse standard deviation."""
    variance = builder.emit_op("add", builder.cast(variance, torch.float32), builder.cast(eps, torch.float32))
    result, inverse_deviation = centered, builder.emit_op("rsqrt", variance)
    for op, channels in [("multiply", inverse_deviation), ("multiply", weight), ("add", bias)]:
        if channels is not None:
            result = builder.emit_op(op, result, _align_channels(builder, channels, centered))
    return builder.cast(result), inverse_deviation
