"""Import rules for grouped matmuls, and for the ops of `importer.experts`."""

import torch

from meshwright.importer.builder import Builder
from meshwright.importer.graph import UnsupportedError, Value
from meshwright.importer.printer import format_region
from meshwright.importer.rules.registry import register_rule

_POINTWISE_OPS = frozenset(
    """
    abs add and cast compare constant cos detach divide erf exp gelu log maximum minimum multiply negate not or pow relu
    rsqrt scale select sigmoid silu sin softplus sqrt square subtract tanh
    """.split()  # noqa: SIM905
)


@register_rule("meshwright::grouped_linear")
def import_grouped_linear(builder: Builder, x: Value, weight: Value, groups: Value) -> Value:
    groups = builder.check_index(groups, weight.shape[0])
    return builder.emit_op("grouped_linear", x, weight, groups, shape=(*groups.shape, weight.shape[1]))


@register_rule("_grouped_mm")
def import_grouped_mm(builder: Builder, x: Value, matrices: Value, offs: Value | None = None) -> Value:
    if offs is None or (x.rank, matrices.rank) != (2, 3):
        raise UnsupportedError("with these operands", remedy="pass a matrix, a stack of matrices and offs")
    is_after_end = builder.compare(builder.emit_iota((x.shape[0], 1), 0, offs.dtype), "ge", offs)
    groups = builder.reduce("sum", builder.cast(is_after_end, torch.int32), [1])
    return builder.emit_op("grouped_linear", x, builder.transpose(matrices, [0, 2, 1]), groups, shape=builder.shape)


@register_rule("meshwright::finish_experts")
def import_finish_experts(builder: Builder, activation: Value, product: Value, *operands: Value) -> Value:
    """`operands` are those of nn.experts, and `product` is the result of their first linear layer."""
    x, experts, scores, up, down, bias = operands
    scores = builder.cast(scores)
    formula = _ActivationFormula(Builder(builder.location._replace(scopes=())), product, activation)
    if formula.result and len(formula.interleavings) == 1 and experts.shape == scores.shape:
        region = format_region(formula.arguments, formula.result)
        interleaved = formula.interleavings.pop() or None
        return builder.emit_op(
            "experts", x, experts, scores, up, down, bias, shape=x.shape, interleaved=interleaved, region=region
        )
    rows = import_grouped_linear(builder, builder.reshape(activation, (*experts.shape, down.shape[2])), down, experts)
    return builder.reduce("sum", builder.emit_op("multiply", rows, builder.reshape(scores, (*scores.shape, 1))), [1])


def _strip_reshape(value: Value) -> Value:
    return value.operands[0] if value.op == "reshape" else value


class _ActivationFormula:
    """Rewrites `activation` as a function of scalars. `result` is None unless it is element-wise in `product`."""

    def __init__(self, builder: Builder, product: Value, activation: Value):
        self._builder, self._product, self._shape = builder, _strip_reshape(product), activation.shape
        self._scalars: dict[Value, Value | None] = {}
        is_gated = product.shape[1] == 2 * activation.shape[1]
        self.arguments = [builder.emit_op("input", shape=(), dtype=torch.float32) for _ in range(1 + is_gated)]
        #: For each use of a part of `product`, whether it is the even or the odd columns.
        self.interleavings: set[bool] = set()
        self.result = self._convert_value(activation) if activation.dtype == torch.float32 else None

    def _convert_value(self, value: Value) -> Value | None:
        if value not in self._scalars:
            self._scalars[value] = self._emit_scalar(value)
        return self._scalars[value]

    def _emit_scalar(self, value: Value) -> Value | None:
        if value.shape == self._shape and (part := self._match_part(value)):
            self.interleavings.add(part[1])
            return self.arguments[part[0]]
        if value.op == "broadcast" and value.operands[0].rank == 0:
            return self._convert_value(value.operands[0])
        if value.op not in _POINTWISE_OPS or value.has_error:
            return None
        operands = [self._convert_value(operand) for operand in value.operands]
        if not all(operands):
            return None
        return self._builder.emit_op(value.op, *operands, shape=(), dtype=value.dtype, **value.attributes)

    def _match_part(self, value: Value) -> tuple[int, bool] | None:
        """Returns the index of the argument that `value` is, and whether the arguments are interleaved."""
        (row_count, width), source = self._shape, _strip_reshape(value)
        if source is self._product:
            return 0, False
        if source.op == "split_result":
            split, part = source.operands[0], source.attributes["index"]
            is_half = split.attributes == {"dim": 1, "sizes": [width, width]}
            return (part, False) if is_half and self._is_product(split.operands[0], row_count, 2 * width) else None
        if source.op != "slice":
            return None
        start, dim = source.attributes["start"], source.attributes["dim"]
        if dim == 1 and start in (0, width) and self._is_product(source.operands[0], row_count, 2 * width):
            return start // width, False
        return (start, True) if dim == 2 and self._is_product(source.operands[0], row_count, width, 2) else None

    def _is_product(self, value: Value, *shape: int) -> bool:
        return value.shape == shape and _strip_reshape(value) is self._product
