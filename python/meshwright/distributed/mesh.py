"""Defines `ProcessMesh`, a grid of ranks with named axes, and the default mesh."""

import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import numpy.typing

from meshwright.errors import InputError

_IDENTIFIER_PATTERN = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class ProcessMesh:
    """An immutable grid of ranks. `mesh` is a nested list or an array, and `dim_names` names its axes.

    `name` identifies the mesh in strategies, reports and MLIR. By default it is derived from the axes and the ranks.
    """

    def __init__(
        self, mesh: numpy.typing.ArrayLike, dim_names: Sequence[str] | None = None, *, name: str | None = None
    ):
        ranks = _parse_ranks(mesh)
        self._shape: tuple[int, ...] = ranks.shape
        self._ranks: tuple[int, ...] = tuple(ranks.flatten().tolist())
        self._dim_names = tuple(f"d{axis}" for axis in range(ranks.ndim)) if dim_names is None else tuple(dim_names)
        if isinstance(dim_names, str) or not len(self._dim_names) == len(set(self._dim_names)) == ranks.ndim:
            raise InputError(f"dim_names is {dim_names!r}; expected a list of {ranks.ndim} distinct names")
        for identifier in (*self._dim_names, *([] if name is None else [name])):
            if not isinstance(identifier, str) or not _IDENTIFIER_PATTERN.fullmatch(identifier):
                raise InputError(f"the mesh or axis name {identifier!r} is invalid; expected an ASCII identifier")
        self._name = name or self._derive_name()

    @property
    def name(self) -> str:
        return self._name

    @property
    def shape(self) -> list[int]:
        return list(self._shape)

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def dim_names(self) -> list[str]:
        return list(self._dim_names)

    @property
    def process_ids(self) -> list[int]:
        """The ranks, in row-major order."""
        return list(self._ranks)

    @property
    def mesh(self) -> numpy.typing.NDArray[numpy.int64]:
        """The ranks, as an array of `shape`."""
        return numpy.array(self._ranks, dtype=numpy.int64).reshape(self._shape)

    def get_dim_index(self, dim: str | int) -> int:
        """Returns the non-negative index of the axis that has the name or index `dim`."""
        if isinstance(dim, str) and dim in self._dim_names:
            return self._dim_names.index(dim)
        if type(dim) is int and -self.ndim <= dim < self.ndim:
            return dim % self.ndim
        raise InputError(f"{dim!r} is not an axis of {self}; expected one of {self.dim_names}, or its index")

    def get_dim_size(self, dim: str | int) -> int:
        return self._shape[self.get_dim_index(dim)]

    def get_mesh_with_dim(self, dim_name: str, index: int | slice | None = None) -> "ProcessMesh":
        """Returns the mesh with axis `dim_name` moved to the front, or its slice `index` along that axis."""
        axis, names = self.get_dim_index(dim_name), self.dim_names
        names.insert(0, names.pop(axis))
        transposed = ProcessMesh(numpy.moveaxis(self.mesh, axis, 0), names)
        return transposed if index is None else transposed[index]

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> "ProcessMesh":
        """Returns a submesh. An integer index removes its axis, but a single rank keeps the last axis with size 1."""
        indices = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(x, int | numpy.integer | slice) and not isinstance(x, bool) for x in indices):
            raise InputError(f"the mesh index is {index!r}; expected integers or slices, or use get_mesh_with_dim")
        ranks = numpy.atleast_1d(self.mesh[indices])
        removed_axes = {axis for axis, x in enumerate(indices) if not isinstance(x, slice)}
        names = [name for axis, name in enumerate(self._dim_names) if axis not in removed_axes]
        return ProcessMesh(ranks, names or self._dim_names[-1:])

    def __iter__(self) -> Iterator["ProcessMesh"]:
        """Yields the submeshes along the first axis."""
        return (self[index] for index in range(self._shape[0]))

    def __contains__(self, rank: object) -> bool:
        return rank in self._ranks

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessMesh) and self._get_key() == other._get_key()

    def __hash__(self) -> int:
        return hash(self._get_key())

    def __repr__(self) -> str:
        name = "" if self._name == self._derive_name() else f", name={self._name!r}"
        return f"ProcessMesh({self.mesh.tolist()}, dim_names={self.dim_names}{name})"

    def _get_key(self) -> tuple[object, ...]:
        return self._name, self._dim_names, self._shape, self._ranks

    def _derive_name(self) -> str:
        """Returns a name that is equal in every process and every trace, such as `x2_y4` or `x2_from_4`."""
        name = "_".join(f"{axis}{size}" for axis, size in zip(self._dim_names, self._shape, strict=True))
        first_rank = self._ranks[0]
        if first_rank:
            name += f"_from_{first_rank}"
        is_consecutive = self._ranks == tuple(range(first_rank, first_rank + len(self._ranks)))
        return name if is_consecutive else f"{name}_{zlib.crc32(repr(self._ranks).encode()):08x}"


def _parse_ranks(mesh: numpy.typing.ArrayLike) -> numpy.typing.NDArray[Any]:
    message = "mesh is {!r}; expected a non-empty, rectangular list or array of distinct non-negative integers"
    try:
        ranks = numpy.asarray(mesh)
    except ValueError:
        raise InputError(message.format(mesh)) from None
    is_integer_grid = ranks.dtype.kind in "iu" and ranks.ndim > 0 and ranks.size > 0
    if not is_integer_grid or ranks.min() < 0 or numpy.unique(ranks).size != ranks.size:
        raise InputError(message.format(mesh))
    return ranks


_default_mesh: ProcessMesh | None = None


def set_mesh(mesh: ProcessMesh | None) -> None:
    """Sets the mesh that is used where a `mesh` argument is None. `set_mesh(None)` clears it."""
    global _default_mesh
    _default_mesh = None if mesh is None else resolve_mesh(mesh)


def get_mesh() -> ProcessMesh | None:
    """Returns the mesh of the last `set_mesh` call, or None."""
    return _default_mesh


def resolve_mesh(mesh: ProcessMesh | None) -> ProcessMesh:
    """Returns the user's `mesh` argument, or the default mesh if it is None."""
    result = _default_mesh if mesh is None else mesh
    if not isinstance(result, ProcessMesh):
        raise InputError(f"mesh is {mesh!r}; expected a ProcessMesh, or None after a call of set_mesh")
    return result
