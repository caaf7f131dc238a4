"""Matches the mask that keeps packed sequences apart, and replaces it by nn.sequence_mask.

transformers numbers the sequences of each row, and compares the number of the query with that of the key:

    sequence_ids = (torch.diff(position_ids, prepend=...) != 1).cumsum(-1)
    mask = sequence_ids[:, None, :, None] == sequence_ids[:, None, None, :]
"""

import torch

from meshwright.importer.builder import Builder
from meshwright.importer.graph import Value
from meshwright.importer.patterns import match_pattern
from meshwright.importer.views import Index, View

_STEP_IS_NOT_ONE = ("compare", ("subtract", "later", "earlier"), 1.0)


def fuse_sequence_mask(builder: Builder, comparison: Value) -> Value:
    """Returns an nn.sequence_mask that equals `comparison`, or else `comparison`."""
    if comparison.attributes["is"] not in ("eq", "ne") or comparison.is_constant:
        return comparison
    first, second = (x.find_source() for x in View.from_broadcast(comparison, comparison.shape).list_operands())
    positions = _match_sequence_ids(first.value) if first.value is second.value else None
    if positions is None or first.indices[0] != second.indices[0]:
        return comparison
    batch_size, length = positions.shape
    indices = (first.indices[0], Index(None), *sorted((first.indices[1], second.indices[1]), key=lambda x: x.axis or 0))
    if indices[2].axis == indices[3].axis:
        return comparison
    # Equal rows have equal masks.
    if positions.op == "broadcast" and positions.operands[0].shape == (1, length):
        positions, batch_size, indices = positions.operands[0], 1, (Index(None), *indices[1:])
    mask = builder.emit_op(
        "sequence_mask", builder.cast(positions, torch.int64), shape=(batch_size, 1, length, length), dtype=torch.bool
    )
    mask = builder.broadcast(View(mask, indices, comparison.shape).emit_value(builder), comparison.shape)
    return mask if comparison.attributes["is"] == "eq" else builder.emit_op("not", mask)


def _match_sequence_ids(value: Value) -> Value | None:
    """Returns `position_ids` if `value` counts, along each row, the positions that do not follow their predecessor."""
    if value.rank != 2 or value.is_constant or value.dtype != torch.int64:
        return None
    for bindings in match_pattern(("cumsum", ("cast", "flags")), value, {}):
        if bindings["flags"].attributes == {"is": "ne"}:
            differences = match_pattern(_STEP_IS_NOT_ONE, bindings["flags"], {})
            return next((_match_difference(x["later"], x["earlier"]) for x in differences), None)
    return None


def _match_difference(later: Value, earlier: Value) -> Value | None:
    """Returns the integer matrix `x` if `later` is `x` and `earlier` is `x` shifted right by one column.

    The column that is shifted in adds the same number to all sequence ids of a row, so it is irrelevant.
    """
    if later.rank != 2 or later.dtype.is_floating_point or (later.op, earlier.op) != ("slice", "slice"):
        return None
    extended, length = later.operands[0], later.shape[1]
    bounds = [{"dim": 1, "start": start, "end": start + length} for start in (1, 0)]
    if earlier.operands != (extended,) or [later.attributes, earlier.attributes] != bounds or extended.op != "concat":
        return None
    shapes = [x.shape for x in extended.operands]
    return extended.operands[1] if shapes == [(later.shape[0], 1), later.shape] else None
