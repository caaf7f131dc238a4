"""Defines the placements of a tensor along a mesh axis, and validates lists of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from meshwright.distributed.mesh import ProcessMesh
from meshwright.errors import InputError


class Placement:
    """The base class of `Shard`, `Replicate` and `Partial`. `str` gives the syntax of strategies and MLIR."""

    def is_shard(self, dim: int | None = None) -> bool:
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_replicated(self) -> bool:
        return isinstance(self, Replicate)

    def is_partial(self) -> bool:
        return isinstance(self, Partial)


@dataclass(frozen=True)
class Shard(Placement):
    """Each rank along the axis holds a slice of tensor dimension `dim`."""

    dim: int

    def __post_init__(self) -> None:
        if type(self.dim) is not int:
            raise InputError(f"the dim of Shard is {self.dim!r}; expected an integer")

    def get_dim(self) -> int:
        return self.dim

    def __str__(self) -> str:
        return f"shard({self.dim})"


@dataclass(frozen=True)
class Replicate(Placement):
    """Each rank along the axis holds the same values."""

    def __str__(self) -> str:
        return "replicate"


@dataclass(frozen=True)
class Partial(Placement):
    """The tensor is the reduction, by `reduce_type`, of the values that the ranks along the axis hold."""

    reduce_type: Literal["sum", "max", "min"] = "sum"

    def __post_init__(self) -> None:
        if self.reduce_type not in ("sum", "max", "min"):
            raise InputError(f'reduce_type is {self.reduce_type!r}; expected "sum", "max" or "min"')

    def __str__(self) -> str:
        return f"partial({self.reduce_type})"


#: For each tensor dimension: None, the mesh axis that shards it, or several such axes.
ShardSpec = Sequence[str | Sequence[str] | None]


def normalize_placements(
    placements: Sequence[Placement] | ShardSpec, mesh: ProcessMesh, shape: Sequence[int]
) -> list[Placement]:
    """Returns one placement per axis of `mesh`, with non-negative dimensions, for a tensor of `shape`."""
    if not isinstance(placements, list | tuple):
        raise InputError(f"placements is {placements!r}; expected a list")
    result = [x for x in placements if isinstance(x, Placement)]
    if len(result) != len(placements):
        return _convert_shard_spec(placements, mesh, shape)
    if len(result) > mesh.ndim:
        raise InputError(f"placements has {len(result)} entries; expected at most one per axis of {mesh}")
    for axis, placement in enumerate(result):
        if isinstance(placement, Shard):
            if not -len(shape) <= placement.dim < len(shape):
                raise InputError(f"{placement!r} is out of range for a tensor of shape {list(shape)}")
            result[axis] = Shard(placement.dim % len(shape))
    return result + [Replicate()] * (mesh.ndim - len(result))


def _convert_shard_spec(spec: Sequence[Any], mesh: ProcessMesh, shape: Sequence[int]) -> list[Placement]:
    names_by_dim = [x if isinstance(x, list | tuple) else [] if x is None else [x] for x in spec]
    if len(spec) != len(shape) or not all(isinstance(name, str) for names in names_by_dim for name in names):
        raise InputError(
            f"placements is {spec!r}; expected a Shard, Replicate or Partial per mesh axis, or an axis name or None "
            f"per dimension of the tensor, whose shape is {list(shape)}"
        )
    result: list[Placement] = [Replicate()] * mesh.ndim
    for dim, names in enumerate(names_by_dim):
        axes = [mesh.get_dim_index(name) for name in names]
        if axes != sorted(axes):
            raise InputError(f"dimension {dim} lists the axes {list(names)}; expected the order of {mesh.dim_names}")
        for axis in axes:
            if result[axis].is_shard():
                raise InputError(f'placements is {spec!r}; expected the axis "{mesh.dim_names[axis]}" at most once')
            result[axis] = Shard(dim)
    return result
