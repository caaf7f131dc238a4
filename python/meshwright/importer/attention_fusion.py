"""Replaces attention that is written with matmuls and a softmax by nn.attention, in an imported graph.

Unlike `patterns`, this runs on the complete graph, because the scores and the probabilities must have no other use.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from meshwright.importer.attention_patterns import AttentionMatch, Operand, Scores, match_attention
from meshwright.importer.builder import Builder
from meshwright.importer.graph import Shape, Value
from meshwright.importer.masks import FINITE_MINIMUM, MaskStructure, decompose_additive_mask, is_bounded_constant
from meshwright.importer.memoization import enable_memoization
from meshwright.importer.rules.attention import emit_attention
from meshwright.importer.views import View

#: A key whose score is replaced by at most this has probability 0, unless its query has no other keys.
_MAX_FILL_VALUE = -1e6
_HEAD_AXIS = 1


def fuse_attention(values: Sequence[Value], outputs: dict[str, Value]) -> None:
    """Rewrites the graph of `values`, which are in creation order, and updates its `outputs`."""
    users = defaultdict[Value, list[Value | None]](list, {output: [None] for output in outputs.values()})
    for value in values:
        for operand in value.operands:
            users[operand].append(value)
    replacements: dict[Value, Value] = {}
    #: The values in their new creation order, in which the ops that replace a value have its position.
    schedule: dict[Value, None] = {}
    with enable_memoization():
        for value in values:
            value.operands = tuple(replacements.get(x, x) for x in value.operands)
            result = value
            for match in match_attention(value):
                is_private = {user for op in match.ops for user in users[op]} <= {value, *match.ops}
                if not is_private or any(x.value in match.ops for x in match.list_operands()):
                    continue
                builder = Builder(value.location)
                if attention := _emit_match(builder, match):
                    result = replacements[value] = builder.reshape(attention, value.shape)
                    break
            _schedule_value(schedule, result)
    if replacements:
        outputs.update({name: replacements.get(value, value) for name, value in outputs.items()})
        for index, value in enumerate(schedule):
            value.creation_index = index


def _schedule_value(schedule: dict[Value, None], value: Value) -> None:
    for operand in value.operands:
        if operand not in schedule:
            _schedule_value(schedule, operand)
    schedule[value] = None


def _emit_match(builder: Builder, match: AttentionMatch) -> Value | None:
    """Returns None if nn.attention cannot express the shapes, the sinks or the mask."""
    scores = match.scores
    # Some models merge the batch and head dimensions for the matmuls, and separate them for the mask.
    matrix_shape = scores.ops[0].shape[-2:]
    batch_shapes = [op.shape[:-2] for op in scores.ops if op.rank in (3, 4) and op.shape[-2:] == matrix_shape]
    if not batch_shapes:
        return None
    batch_shape = (*max(reversed(batch_shapes), key=len), 1)[:2]
    score_shape = (*batch_shape, *matrix_shape)
    sinks = match.sinks and _emit_sinks(builder, match.sinks, score_shape)
    structure = _decompose_masks(builder, scores, score_shape, has_sinks=sinks is not None)
    if structure is None or (match.sinks and not sinks):
        return None
    key_operand = scores.transposed_key._replace(value=builder.move_dim(scores.transposed_key.value, -1, -2))
    query, key, value = (_reshape_batch(builder, x, batch_shape) for x in (scores.query, key_operand, match.value))
    if structure.may_mask_all_keys and any(math.isfinite(fill.number) for fill in scores.fills):
        # Replaced scores have no gradient, unlike those to which a mask is added. That matters only for a query
        # without keys, whose output does not depend on the query. Zeroing it removes the gradients of query and key.
        is_visible = builder.cast(_emit_visibility(builder, scores, batch_shape), torch.int32)
        query = builder.select(
            builder.compare(builder.reduce("max", is_visible, [-1], keepdim=True), "ne", 0), query, 0
        )
    shape = (*score_shape[:3], value.shape[3])
    return emit_attention(
        builder, query, key, value, shape, structure, scores.scale, match.dropout_probability, scores.soft_cap, sinks
    )


def _reshape_batch(builder: Builder, operand: Operand, batch_shape: Shape) -> Value:
    """Returns `operand` with four dimensions, of which the first two broadcast to `batch_shape`."""
    x = operand.value
    matrix_shape = (1, 1, *x.shape)[-2:]
    if operand.batch_shape == batch_shape or math.prod(x.shape[:-2]) == 1:
        return builder.reshape(x, (1, 1, 1, 1, *x.shape)[-4:])
    return builder.reshape(builder.broadcast(x, (*operand.batch_shape, *matrix_shape)), (*batch_shape, *matrix_shape))


def _emit_sinks(builder: Builder, sinks: Operand, score_shape: Shape) -> Value | None:
    """Returns one logit per head, or None if `sinks` also vary along another dimension."""
    view = View.from_broadcast(_reshape_batch(builder, sinks, score_shape[:2]), score_shape).find_source()
    if any(index.axis not in (None, _HEAD_AXIS) for index in view.indices):
        return None
    logits = view.emit_value(builder)
    return builder.broadcast(builder.reshape(logits, (math.prod(logits.shape),)), (score_shape[_HEAD_AXIS],))


def _emit_visibility(builder: Builder, scores: Scores, batch_shape: Shape) -> Value:
    """Returns the mask that is true for the scores that no fill replaces."""
    conditions = []
    for fill in scores.fills:
        condition = _reshape_batch(builder, fill.condition, batch_shape)
        conditions.append(builder.emit_op("not", condition) if fill.fills_if else condition)
    return functools.reduce(functools.partial(builder.emit_op, "and"), conditions)


def _decompose_masks(builder: Builder, scores: Scores, score_shape: Shape, *, has_sinks: bool) -> MaskStructure | None:
    terms = [_reshape_batch(builder, bias, score_shape[:2]) for bias in scores.biases]
    if scores.fills:
        number, *other_numbers = {fill.number for fill in scores.fills}
        # A bias could lower the other scores to a finite `number`.
        if (
            other_numbers
            or number > _MAX_FILL_VALUE
            or (number > -math.inf and not all(map(is_bounded_constant, terms)))
        ):
            return None
        is_visible, zero = _emit_visibility(builder, scores, score_shape[:2]), builder.emit_constant(0, torch.float32)
        terms.append(builder.select(is_visible, zero, FINITE_MINIMUM if number > -math.inf else number))
    mask = functools.reduce(functools.partial(builder.emit_op, "add"), terms) if terms else None
    return decompose_additive_mask(builder, mask, score_shape, has_sinks=has_sinks)
