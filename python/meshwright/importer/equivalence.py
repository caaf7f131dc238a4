"""Checks two imported graphs for structural equivalence."""

import torch

from meshwright.importer.fx_importer import FxImporter
from meshwright.importer.graph import Value


def are_equivalent(first: FxImporter, second: FxImporter, *, ignore_dropout: bool = False) -> bool:
    """Returns whether `second` computes each output of `first` by the same ops. Folded constants compare by value."""
    if not first.outputs.keys() <= second.outputs.keys():
        return False
    visited_pairs = set(zip(first.inputs.values(), second.inputs.values(), strict=True))
    worklist = [(value, second.outputs[name]) for name, value in first.outputs.items()]
    while worklist:
        left, right = (_skip_dropout(value) if ignore_dropout else value for value in worklist.pop())
        if (left, right) in visited_pairs:
            continue
        visited_pairs.add((left, right))
        if (left.shape, left.dtype) != (right.shape, right.dtype):
            return False
        if left.is_constant and right.is_constant and not (left.deferred_fold and right.deferred_fold):
            assert left.constant_value is not None and right.constant_value is not None
            if not torch.allclose(left.constant_value, right.constant_value, rtol=0, atol=0, equal_nan=True):
                return False
        elif left.op == "input" or _get_signature(left, ignore_dropout) != _get_signature(right, ignore_dropout):
            return False
        else:
            worklist += zip(left.operands, right.operands, strict=True)
    return True


def _skip_dropout(value: Value) -> Value:
    while value.op == "dropout":
        value = value.operands[0]
    return value


def _get_signature(value: Value, ignore_dropout: bool) -> tuple[object, ...]:
    ignored_attributes = {"init", "p"} if ignore_dropout and value.op == "attention" else {"init"}
    return (
        value.op,
        len(value.operands),
        {name: x for name, x in value.attributes.items() if name not in ignored_attributes},
    )
