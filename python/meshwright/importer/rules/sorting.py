"""Import rules for sorts and top-k. Equal elements keep their order, which PyTorch leaves unspecified."""

import torch

from meshwright.importer.builder import Builder
from meshwright.importer.graph import Value
from meshwright.importer.rules.indexing import select_last_dim
from meshwright.importer.rules.registry import register_rule


def _emit_sort(builder: Builder, x: Value, dim: int, descending: bool, count: int | None = None) -> list[Value]:
    rows = builder.move_dim(builder.reshape(x, x.shape or (1,)), dim, -1)
    keys = builder.cast(rows, torch.int32) if x.dtype == torch.bool else rows
    shape = (*rows.shape[:-1], rows.shape[-1] if count is None else count)
    indices = builder.emit_op("argsort", keys, shape=shape, dtype=torch.int64, descending=descending, count=count)
    results = select_last_dim(builder, rows, indices), indices
    return [builder.reshape(builder.move_dim(result, -1, dim), builder.shape) for result in results]


@register_rule("sort")
def import_sort(
    builder: Builder, x: Value, dim: int = -1, descending: bool = False, stable: object = None
) -> list[Value]:
    return _emit_sort(builder, x, dim, descending)


@register_rule("argsort")
def import_argsort(builder: Builder, x: Value, dim: int = -1, descending: bool = False, stable: object = None) -> Value:
    return _emit_sort(builder, x, dim, descending)[1]


@register_rule("topk")
def import_topk(
    builder: Builder, x: Value, k: int, dim: int = -1, largest: bool = True, _sorted: bool = True
) -> list[Value]:
    return _emit_sort(builder, x, dim, largest, k)
