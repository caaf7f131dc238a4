"""The import rule for attention. It turns the structure of the mask into attributes, and removes repeated KV heads."""

import math

from meshwright.importer.builder import Builder
from meshwright.importer.graph import Shape, UnsupportedError, Value, replace_dim
from meshwright.importer.masks import MaskStructure, decompose_mask
from meshwright.importer.rules.registry import register_rule


@register_rule("scaled_dot_product_attention")
def import_attention(
    builder: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    p: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if len(builder.shape) > 4:
        raise UnsupportedError(f"with {len(builder.shape)} dimensions", remedy="flatten the batch dimensions into one")
    query, key, value = (builder.reshape(x, (1,) * (4 - x.rank) + x.shape) for x in (query, key, value))
    shape = (1,) * (4 - len(builder.shape)) + builder.shape
    structure = decompose_mask(builder, mask, (*shape[:3], key.shape[2]), causal)
    return builder.reshape(emit_attention(builder, query, key, value, shape, structure, scale, p), builder.shape)


def emit_attention(
    builder: Builder,
    query: Value,
    key: Value,
    value: Value,
    shape: Shape,
    structure: MaskStructure,
    scale: float | None,
    dropout_probability: float,
    soft_cap: float | None = None,
    sinks: Value | None = None,
) -> Value:
    """Emits nn.attention with a result of `shape`. `query`, `key` and `value` have four dimensions."""
    query = builder.broadcast(query, (*shape[:3], query.shape[3]))
    grouped_key, grouped_value = _undo_head_repetition(key), _undo_head_repetition(value)
    if grouped_key.shape[1] == grouped_value.shape[1]:
        key, value = grouped_key, grouped_value
    kv_head_count = max(key.shape[1], value.shape[1])
    key, value = (builder.broadcast(x, (shape[0], kv_head_count, *x.shape[2:])) for x in (key, value))
    if scale is not None and math.isclose(scale, query.shape[3] ** -0.5, rel_tol=1e-9):
        scale = None
    return builder.emit_op(
        "attention",
        *(query, key, value, structure.mask, sinks),
        shape=shape,
        causal=structure.is_causal or None,
        window=structure.window,
        scale=None if scale is None else float(scale),
        p=float(dropout_probability) or None,
        soft_cap=soft_cap,
        has_sinks=sinks is not None or None,
        finite_mask=structure.is_finite or None,
    )


def _undo_head_repetition(x: Value) -> Value:
    """Returns the input of the repetition if `x` repeats each head for a group of query heads, or else `x`."""
    if x.op != "reshape" or x.operands[0].op != "broadcast" or x.operands[0].rank != 5:
        return x
    repeated = x.operands[0]
    unsqueezed = repeated.operands[0]
    if unsqueezed.op != "reshape" or unsqueezed.shape != replace_dim(repeated.shape, 2, 1):
        return x
    kv_heads = unsqueezed.operands[0]
    has_matching_shapes = kv_heads.shape == replace_dim(repeated.shape, 2) == replace_dim(x.shape, 1, repeated.shape[1])
    return kv_heads if has_matching_shapes else x
