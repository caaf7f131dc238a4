"""Matches attention that is written with matmuls and a softmax, such as transformers' eager implementation:

scores = soft_cap * tanh(query @ key.mT * scale / soft_cap) + mask
result = dropout(softmax(cat([scores, sinks], -1))[..., :-1]) @ value
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from meshwright.importer.graph import Shape, Value
from meshwright.importer.patterns import match_pattern
from meshwright.importer.views import View

#: Longer chains of ops on the scores are not matched, which bounds the recursion.
_MAX_DEPTH = 12
#: The forms in which `amax` and the values of `max` are imported.
_MAXIMUM = ("max", "x")
_INDEXED_MAXIMUM = ("sum", ("select", ("compare", "indices", ("reshape", ("argmax", "x"))), "x", 0.0))


class Operand(NamedTuple):
    """An operand of an op whose result has the leading dimensions `batch_shape`."""

    value: Value
    batch_shape: Shape


class Fill(NamedTuple):
    """Replaces the scores by `number` where `condition` equals `fills_if`."""

    condition: Operand
    fills_if: bool
    number: float


class Scores(NamedTuple):
    """The scaled and capped product of `query` and `transposed_key`, with `biases` added and then `fills` applied."""

    query: Operand
    transposed_key: Operand
    #: The ops that compute the scores from the operands, starting with the matmul.
    ops: tuple[Value, ...]
    scale: float = 1
    soft_cap: float | None = None
    biases: tuple[Operand, ...] = ()
    fills: tuple[Fill, ...] = ()


class AttentionMatch(NamedTuple):
    scores: Scores
    value: Operand
    sinks: Operand | None
    dropout_probability: float
    #: The ops that become unnecessary, including `scores.ops` but not the product with `value`.
    ops: tuple[Value, ...]

    def list_operands(self) -> list[Operand]:
        scores, sinks = self.scores, [self.sinks] if self.sinks else []
        conditions = [fill.condition for fill in scores.fills]
        return [scores.query, scores.transposed_key, self.value, *scores.biases, *conditions, *sinks]


def match_attention(product: Value) -> Iterator[AttentionMatch]:
    """Yields each way to read `product` as the attention probabilities times the values."""
    if not _is_batched_matmul(product) or product.operands[0].shape[:-2] != product.shape[:-2]:
        return
    x, value = product.operands
    ops: dict[str, Value] = {}
    x, reshapes = _skip_batch_reshapes(x)
    while x.op not in ops and (x.op == "dropout" or _drops_last_column(x)):
        ops[x.op] = x
        x, more_reshapes = _skip_batch_reshapes(x.operands[0])
        reshapes += more_reshapes
    if x.op != "softmax" or x.attributes["dim"] % x.rank != x.rank - 1:
        return
    logits, shift_ops = _skip_maximum_subtraction(x.operands[0])
    matched_ops, sinks = (*reshapes, *ops.values(), x, *shift_ops), None
    if "slice" in ops:
        if logits.op != "concat" or [part.shape[-1] for part in logits.operands] != [logits.shape[-1] - 1, 1]:
            return
        matched_ops += (logits,)
        logits, sinks = logits.operands[0], Operand(logits.operands[1], logits.shape[:-2])
    probability = ops["dropout"].attributes["p"] if "dropout" in ops else 0
    for scores in _match_scores(logits, 0):
        yield AttentionMatch(scores, Operand(value, product.shape[:-2]), sinks, probability, matched_ops + scores.ops)


def get_scalar(value: Value) -> float | None:
    """Returns the number in every element of `value`, if it is a splat."""
    source = View.from_broadcast(value, value.shape).find_source().value
    return float(source.attributes["value"]) if source.op == "constant" else None


def _is_batched_matmul(value: Value) -> bool:
    """A product with one matrix is a linear layer, whose dimensions a strategy may shard."""
    return value.op == "matmul" and value.dtype == torch.float32 and all(x.rank > 2 for x in value.operands)


def _skip_batch_reshapes(value: Value) -> tuple[Value, list[Value]]:
    """Returns the same matrices before ops that only regroup the leading dimensions, and those ops."""
    source, ops = value, list[Value]()
    result = (source, ops)
    while _keeps_element_order(source):
        source, ops = source.operands[0], [*ops, source]
        if source.shape[-2:] == value.shape[-2:]:
            result = (source, ops)
    return result


def _keeps_element_order(value: Value) -> bool:
    """einsum transposes dimensions of size 1."""
    if value.op != "transpose":
        return value.op == "reshape"
    dims = [dim for dim, size in zip(value.attributes["dims"], value.shape, strict=True) if size > 1]
    return dims == sorted(dims)


def _drops_last_column(value: Value) -> bool:
    if value.op != "slice":
        return False
    return value.attributes == {"dim": value.rank - 1, "start": 0, "end": value.operands[0].shape[-1] - 1}


def _skip_maximum_subtraction(logits: Value) -> tuple[Value, list[Value]]:
    """Returns `x` and the skipped ops if `logits` is `x` minus its row maximum, which a softmax subtracts anyway."""
    if logits.op != "subtract":
        return logits, []
    x, maximum = logits.operands
    if maximum.shape != (*x.shape[:-1], 1):
        return logits, []
    ops, worklist = [logits], [maximum]
    maximum = maximum.operands[0] if maximum.op == "detach" else maximum
    sources = [x, *(source for source in maximum.operands if source.op == "detach" and source.operands == (x,))]
    patterns = (_MAXIMUM, _INDEXED_MAXIMUM)
    if not any(any(match_pattern(pattern, maximum, {"x": source})) for pattern in patterns for source in sources):
        return logits, []
    while worklist:
        if (value := worklist.pop()) is not x and value.operands and value not in ops:
            ops.append(value)
            worklist += value.operands
    return x, ops


def _match_scores(value: Value, depth: int) -> Iterator[Scores]:
    value, reshapes = _skip_batch_reshapes(value)
    if _is_batched_matmul(value):
        query, transposed_key = (Operand(x, value.shape[:-2]) for x in value.operands)
        yield Scores(query, transposed_key, (value, *reversed(reshapes)))
    if depth == _MAX_DEPTH or value.op not in ("scale", "multiply", "divide", "tanh", "add", "select"):
        return
    for index, operand in enumerate(value.operands):
        if operand.shape == value.shape:
            for scores in _match_scores(operand, depth + 1):
                if extended := _apply_op(scores, value, index):
                    yield extended._replace(ops=(*scores.ops, value, *reversed(reshapes)))


def _apply_op(scores: Scores, value: Value, index: int) -> Scores | None:
    """Returns the result of `value`, whose operand `index` is `scores`, or None if `Scores` cannot express it."""
    batch_shape = value.shape[:-2]
    if value.op == "scale":
        return _scale_scores(scores, value.attributes["by"])
    if value.op == "tanh":
        return None if scores.soft_cap or scores.biases or scores.fills else scores._replace(soft_cap=1.0)
    if value.op == "select":
        number = get_scalar(value.operands[3 - index])
        if number is None:
            return None
        return scores._replace(fills=(*scores.fills, Fill(Operand(value.operands[0], batch_shape), index == 2, number)))
    other = value.operands[1 - index]
    if value.op == "add":
        if any(fill.number != -math.inf for fill in scores.fills):
            return None
        return scores._replace(biases=(*scores.biases, Operand(other, batch_shape)))
    number = get_scalar(other)
    if not number or (value.op == "divide" and index == 1):
        return None
    return _scale_scores(scores, 1 / number if value.op == "divide" else number)


def _scale_scores(scores: Scores, factor: float) -> Scores | None:
    if scores.biases or not 0 < factor < math.inf:
        return None
    return scores._replace(
        scale=scores.scale * factor,
        soft_cap=scores.soft_cap and scores.soft_cap * factor,
        fills=tuple(fill._replace(number=fill.number * factor) for fill in scores.fills),
    )
