"""Implements `shard_dataloader`, which annotates the tensors of each batch."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map

from meshwright.distributed.mesh import ProcessMesh, resolve_mesh
from meshwright.distributed.placements import Replicate, Shard
from meshwright.distributed.tensors import shard_tensor
from meshwright.errors import InputError
from meshwright.importer.arguments import convert_array, is_array
from meshwright.local_batches import LocalBatch

ShardDim = str | int | None


class ShardDataloader:
    """The result of `shard_dataloader`: an iterable over annotated batches."""

    def __init__(
        self,
        dataloader: Iterable[Any],
        meshes: ProcessMesh | Sequence[ProcessMesh] | None,
        input_keys: Sequence[str] | None = None,
        shard_dims: ShardDim | Sequence[ShardDim] = None,
        is_dataset_splitted: bool = False,
    ):
        if not isinstance(dataloader, Iterable) or isinstance(dataloader, Iterator):
            raise InputError(f"dataloader is a {type(dataloader).__name__}; expected a DataLoader or a list of batches")
        self.dataloader = dataloader
        self.meshes = [resolve_mesh(mesh) for mesh in (meshes if isinstance(meshes, Sequence) else [meshes])]
        if not self.meshes:
            raise InputError("meshes is empty; expected one mesh, or one per element of a batch")
        if isinstance(input_keys, str):
            raise InputError(f"input_keys is {input_keys!r}; expected a list of the keys of a batch")
        self._input_keys = None if input_keys is None else list(input_keys)
        dims: Sequence[ShardDim] = (
            [shard_dims] * len(self.meshes) if isinstance(shard_dims, str | int | None) else shard_dims
        )
        if len(dims) != len(self.meshes):
            raise InputError(f"shard_dims has {len(dims)} entries; expected {len(self.meshes)}, one per mesh")
        #: For each mesh, the axis that shards dimension 0, or None.
        self._axes = [None if x is None else mesh.get_dim_index(x) for mesh, x in zip(self.meshes, dims, strict=True)]
        #: The argument of `meshwright.compile` for this loader's batches.
        self.local_batch: LocalBatch = self._list_rank_groups() if is_dataset_splitted else False

    def __len__(self) -> int:
        return len(self.dataloader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return map(self._annotate_batch, self.dataloader)

    def __call__(self) -> Iterator[Any]:
        """Returns an iterator, as PaddlePaddle's loaders do."""
        return iter(self)

    def _list_rank_groups(self) -> list[list[int]]:
        """Returns, for each index along the axis `shard_dims`, the ranks at that index in any mesh."""
        sizes = [None if axis is None else mesh.shape[axis] for mesh, axis in zip(self.meshes, self._axes, strict=True)]
        if sizes[0] is None or len(set(sizes)) > 1:
            raise InputError(
                f"the axes shard_dims have the sizes {sizes}; "
                "is_dataset_splitted=True needs an axis of the same size in each mesh"
            )
        groups: list[set[int]] = [set() for _ in range(sizes[0])]
        for mesh, axis in zip(self.meshes, self._axes, strict=True):
            for index, group in enumerate(groups):
                group.update(mesh.mesh.take([index], axis).ravel().tolist())
        if sum(map(len, groups)) != len(set().union(*groups)):
            raise InputError(
                "a rank has different indices along shard_dims in two meshes; "
                "with is_dataset_splitted=True, a process loads one part"
            )
        return [sorted(group) for group in groups]

    def _annotate_batch(self, batch: Any) -> Any:
        if self._input_keys is not None and (not isinstance(batch, Mapping) or set(batch) != set(self._input_keys)):
            actual = f"has the keys {list(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
            raise InputError(f"the batch {actual}; expected a mapping with the input_keys {self._input_keys}")
        if isinstance(batch, Mapping):
            keys = self._input_keys or list(batch)
            return dict(zip(keys, self._annotate_elements([batch[key] for key in keys]), strict=True))
        if isinstance(batch, list | tuple):
            elements = self._annotate_elements(batch)
            return batch._make(elements) if hasattr(batch, "_make") else type(batch)(elements)
        return self._annotate_elements([batch])[0]

    def _annotate_elements(self, elements: Sequence[Any]) -> list[Any]:
        if len(self.meshes) not in (1, len(elements)):
            raise InputError(
                f"meshes has {len(self.meshes)} entries, but the batch has {len(elements)} elements; "
                "expected one mesh, or one per element"
            )
        return [
            tree_map(functools.partial(self._annotate_value, index % len(self.meshes)), element)
            for index, element in enumerate(elements)
        ]

    def _annotate_value(self, mesh_index: int, value: Any) -> Any:
        if not is_array(value):
            return value
        # Annotate a view, because the data set may own the tensor, or yield it as both input and label.
        tensor = value.view_as(value) if isinstance(value, torch.Tensor) else convert_array(value)
        mesh, axis = self.meshes[mesh_index], self._axes[mesh_index]
        placements = [] if axis is None or tensor.dim() == 0 else [*[Replicate()] * axis, Shard(0)]
        return shard_tensor(tensor, mesh, placements)


def shard_dataloader(
    dataloader: Iterable[Any],
    meshes: ProcessMesh | Sequence[ProcessMesh] | None,
    input_keys: Sequence[str] | None = None,
    shard_dims: ShardDim | Sequence[ShardDim] = None,
    is_dataset_splitted: bool = False,
) -> ShardDataloader:
    """Returns a loader whose batches are on `meshes`, with dimension 0 sharded along the mesh axis `shard_dims`.

    `meshes` is one mesh, or one per element of a batch; `shard_dims` is one axis, or one per mesh. The elements of a
    mapping are in the order of `input_keys`, if given. If `is_dataset_splitted`, each process loads only the samples
    for its index along `shard_dims`. Otherwise every process loads those of all ranks.
    """
    return ShardDataloader(dataloader, meshes, input_keys, shard_dims, is_dataset_splitted)
