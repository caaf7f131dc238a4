"""Tracks which element of a value an expression reads, through broadcasts, slices, transposes and unit dimensions."""

from typing import NamedTuple

import torch

from meshwright.importer.builder import Builder
from meshwright.importer.graph import Shape, Value


class Index(NamedTuple):
    """The coordinate along `axis` of an iteration space plus `offset`, or only `offset` if `axis` is None."""

    axis: int | None
    offset: int = 0


class View(NamedTuple):
    """The element `value[indices]` at each point of an iteration space of shape `space`."""

    value: Value
    indices: tuple[Index, ...]
    space: Shape

    @classmethod
    def from_broadcast(cls, value: Value, space: Shape) -> "View":
        """Returns the view that broadcasts `value` to `space`."""
        axes = range(len(space) - value.rank, len(space))
        return cls(
            value, tuple(Index(axis if n > 1 else None) for axis, n in zip(axes, value.shape, strict=True)), space
        )

    def list_operands(self) -> list["View"]:
        """Returns the views of the operands of `value`, which must be an element-wise op or a broadcast."""
        views = []
        for operand in self.value.operands:
            pairs = zip(self.indices[self.value.rank - operand.rank :], operand.shape, strict=True)
            views.append(View(operand, tuple(index if size > 1 else Index(None) for index, size in pairs), self.space))
        return views

    def find_source(self) -> "View":
        """Returns the view of the same elements before the ops that only rearrange them."""
        view = self
        while operand := view._find_rearranged_operand():
            view = operand
        return view

    def _find_rearranged_operand(self) -> "View | None":
        value, indices = self.value, list(self.indices)
        if value.op == "broadcast":
            return self.list_operands()[0]
        if value.op == "slice":
            axis, offset = indices[value.attributes["dim"]]
            indices[value.attributes["dim"]] = Index(axis, offset + value.attributes["start"])
        elif value.op == "transpose":
            indices = [indices[value.attributes["dims"].index(dim)] for dim in range(value.rank)]
        elif value.op == "reshape" and _squeeze_shape(value.shape) == _squeeze_shape(value.operands[0].shape):
            varying_indices = (index for index, size in zip(self.indices, value.shape, strict=True) if size > 1)
            indices = [next(varying_indices) if size > 1 else Index(None) for size in value.operands[0].shape]
        else:
            return None
        return View(value.operands[0], tuple(indices), self.space)

    def emit_value(self, builder: Builder) -> Value:
        """Returns a value that broadcasts to `space` and has the elements of this view."""
        value = self.value
        for dim, (axis, offset) in enumerate(self.indices):
            value = builder.slice(value, dim, offset, offset + self._get_extent(axis))
        if View.from_broadcast(value, self.space).indices == tuple(Index(axis) for axis, _ in self.indices):
            return value
        return builder.reshape(builder.transpose(value, self._sort_dims()), self._compute_shape())

    def compute_elements(self) -> torch.Tensor:
        """Returns the elements of a constant's view, as a tensor that has the rank of `space` and broadcasts to it."""
        tensor = self.value.constant_value
        assert tensor is not None
        for dim, (axis, offset) in enumerate(self.indices):
            tensor = tensor.narrow(dim, offset, self._get_extent(axis))
        return tensor.permute(self._sort_dims()).reshape(self._compute_shape())

    def _get_extent(self, axis: int | None) -> int:
        return 1 if axis is None else self.space[axis]

    def _sort_dims(self) -> list[int]:
        return sorted(range(self.value.rank), key=lambda dim: self.indices[dim].axis or 0)

    def _compute_shape(self) -> Shape:
        axes = {index.axis for index in self.indices}
        return tuple(size if axis in axes else 1 for axis, size in enumerate(self.space))


def _squeeze_shape(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
