"""Import rules for matmuls, normalization layers and softmax, each of which maps to one nn op."""

import functools
import math
from collections.abc import Sequence

import torch

from meshwright.importer.builder import Builder
from meshwright.importer.graph import Number, UnsupportedError, Value
from meshwright.importer.rules.registry import RULES, register_rule


def unflatten_rows(x: Value) -> Value:
    """Undoes `x.view(-1, width)`, so that batch and position remain separate dimensions for a strategy to shard."""
    if x.reshape_input and x.rank == 2 and x.reshape_input.shape[-1:] == x.shape[-1:]:
        return x.reshape_input
    return x


def _is_identity_matrix(x: Value) -> bool:
    if x.op != "cast" or x.rank != 2 or x.shape[0] != x.shape[1] or x.operands[0].attributes.get("is") != "eq":
        return False
    indices = [(index.op, index.shape, index.attributes) for index in x.operands[0].operands]
    return indices == [("iota", x.shape, {"dim": dim}) for dim in (0, 1)]


def _strip_broadcast(x: Value) -> Value:
    return x.operands[0] if x.op == "broadcast" else x


@register_rule("linear")
def import_linear(builder: Builder, x: Value, weight: Value, bias: Value | None = None) -> Value:
    if weight.rank != 2 or (bias and bias.shape != weight.shape[:1]):
        matmul_result = import_matmul(builder, x, builder.transpose(weight, reversed(range(weight.rank))))
        return builder.emit_op("add", matmul_result, bias) if bias else matmul_result
    if bias is None and _is_identity_matrix(x):
        # peft's DoRA obtains the product of its two matrices by applying them to an identity matrix.
        return builder.transpose(weight, [1, 0])
    rows = unflatten_rows(x)
    shape = (*rows.shape[:-1], weight.shape[0])
    y = builder.emit_op("linear", rows, weight, bias, shape=shape, keep_precision=builder.keeps_precision)
    return builder.reshape(y, (*x.shape[:-1], weight.shape[0]))


@register_rule("matmul", "mm", "bmm", "mv", "dot")
def import_matmul(builder: Builder, a: Value, b: Value) -> Value:
    a = builder.reshape(a, (1, *a.shape)) if a.rank == 1 else a
    b = builder.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if a.shape[-1] == 1:
        # Mixed precision must not round the operands of an outer product, such as a rotary embedding's positions.
        product = builder.broadcast(builder.emit_op("multiply", _strip_broadcast(a), _strip_broadcast(b)), shape)
    else:
        product = builder.emit_op("matmul", a, b, shape=shape, keep_precision=builder.keeps_precision)
    return builder.reshape(product, builder.shape)


@register_rule("addmm", "baddbmm")
def import_addmm(builder: Builder, addend: Value, a: Value, b: Value, beta: Number = 1, alpha: Number = 1) -> Value:
    if beta == alpha == 1 and b.rank == 2:
        return import_linear(builder, a, builder.transpose(b, [1, 0]), addend)
    matmul_result = builder.scale(import_matmul(builder, a, b), alpha)
    return builder.emit_op("add", matmul_result, builder.scale(addend, beta)) if beta else matmul_result


@register_rule("conv1d", "conv2d", "conv3d")
def import_patch_convolution(
    builder: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Value:
    """Imports a convolution over non-overlapping patches, such as a ViT patch embedding, as a linear layer."""
    kernel_sizes, output_sizes = weight.shape[2:], builder.shape[2:]
    has_disjoint_patches = tuple(stride) * (len(kernel_sizes) // len(stride)) == kernel_sizes
    is_padded = padding != "valid" and any(padding)
    if not has_disjoint_patches or is_padded or max(dilation) > 1 or groups > 1 or x.rank != weight.rank:
        raise UnsupportedError(
            f"with kernel size {list(kernel_sizes)}, stride {stride}, padding {padding}, dilation {dilation}, "
            f"groups {groups} and an input of rank {x.rank}",
            remedy="expected a batched input, a stride equal to the kernel size, and no padding, dilation or groups",
        )
    for dim, (count, size) in enumerate(zip(output_sizes, kernel_sizes, strict=True), 2):
        x = builder.slice(x, dim, 0, count * size)
    tiled = builder.reshape(
        x, [*x.shape[:2], *(n for pair in zip(output_sizes, kernel_sizes, strict=True) for n in pair)]
    )
    patches = builder.transpose(tiled, [0, *range(2, tiled.rank, 2), *range(1, tiled.rank, 2)])
    width = math.prod(weight.shape[1:])
    rows = builder.reshape(patches, (x.shape[0], *output_sizes, width))
    return builder.move_dim(
        import_linear(builder, rows, builder.reshape(weight, (weight.shape[0], width)), bias), -1, 1
    )


def _emit_normalization(
    op: str, builder: Builder, x: Value, normalized_shape: Sequence[int], *affine: Value | None, eps: float
) -> Value:
    width = math.prod(normalized_shape)
    rows = builder.reshape(x, (*x.shape[: -len(normalized_shape)], width))
    vectors = [builder.reshape(builder.cast(parameter), (width,)) for parameter in affine if parameter]
    return builder.reshape(builder.emit_op(op, builder.cast(rows), *vectors, eps=float(eps)), x.shape)


@register_rule("layer_norm")
def import_layer_norm(
    builder: Builder,
    x: Value,
    normalized_shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    _cudnn: bool = True,
) -> Value:
    if bias and not weight:
        weight = builder.emit_constant(1, x.dtype, bias.shape)
    return _emit_normalization("layer_norm", builder, x, normalized_shape, weight, bias, eps=eps)


@register_rule("rms_norm")
def import_rms_norm(
    builder: Builder,
    x: Value,
    normalized_shape: Sequence[int],
    weight: Value | None = None,
    eps: float | None = None,
) -> Value:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _emit_normalization("rms_norm", builder, x, normalized_shape, weight, eps=eps)


def _import_softmax(op: str, builder: Builder, x: Value, dim: int, _type: object = None) -> Value:
    if x.rank == 0:
        return builder.reshape(builder.emit_op(op, builder.reshape(builder.cast(x), (1,))), ())
    return builder.emit_op(op, builder.cast(x), dim=dim)


RULES.update(
    {prefix + op: functools.partial(_import_softmax, op) for op in ("softmax", "log_softmax") for prefix in ("", "_")}
)


@register_rule("_safe_softmax")
def import_safe_softmax(builder: Builder, x: Value, dim: int, _type: object = None) -> Value:
    """Imports a softmax whose value and gradient are 0 in a row that contains only -inf."""
    x = builder.cast(x)
    is_unmasked = builder.compare(
        builder.reduce("max", builder.emit_op("detach", x), [dim], keepdim=True), "ne", -math.inf
    )
    return builder.select(is_unmasked, _import_softmax("softmax", builder, builder.select(is_unmasked, x, 0), dim), 0)
