"""Implements `local_batch`: concatenates the processes' parts of a batch, and splits the outputs of a prediction."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from meshwright.batches import Batch
from meshwright.errors import InputError
from meshwright.importer.arguments import ExampleArguments, Inputs, is_scalar
from meshwright.lib._runtime import Session
from meshwright.padding import get_padding_config, get_padding_values, pad_batch

#: True if each process has its own part of a batch, or for each part the ranks that pass it.
LocalBatch = bool | Sequence[Sequence[int]]


class _Part(NamedTuple):
    tensors: dict[str, torch.Tensor]
    #: A description of each argument that is not an input.
    constants: dict[str, str]


class BatchGatherer:
    """Collective. Builds the global batch in every process. All processes raise the same errors."""

    def __init__(self, module: torch.nn.Module, inputs: Inputs, local_batch: LocalBatch, timeout: float):
        self._groups = _parse_groups(local_batch)
        self._config = get_padding_config(module)
        example = ExampleArguments(module, inputs)
        self._constants = {name: x.value for name, x in example.arguments.items() if not x.is_tensor}
        leaves = [leaf for argument in example.arguments.values() for leaf in argument.iterate_leaves()]
        scalars = {leaf.name: repr(leaf.value) for leaf in leaves if is_scalar(leaf.value)}
        part = _Part({name: example.get_example_tensor(name) for name in example.tensors}, scalars)
        messages = Session.all_gather_before_start(_encode_part(part), timeout)
        self.process_count = len(messages)
        #: `inputs`, with the parts of all processes.
        self.global_example = inputs
        if self.process_count > 1:
            tensors = self._concatenate_parts(self._decode_parts(messages), Batch({}))
            aliases = {name: tensors[min(name, example.find_alias(name) or name)] for name in tensors}
            self.global_example = example.replace_values(aliases)
        #: For the last batch, each process's message and the parts in order.
        self._messages: list[bytes] = []
        self._parts: list[_Part] = []

    def gather_batch(self, batch: Batch, all_gather: Callable[[bytes], list[bytes]]) -> Batch:
        constants = dict(batch.describe_scalars()) | dict.fromkeys(batch.omitted_arguments, "omitted")
        self._messages = all_gather(_encode_part(_Part(batch.tensors, constants)))
        self._parts = self._decode_parts(self._messages)
        return batch._replace(tensors=self._concatenate_parts(self._parts, batch))

    def select_outputs(
        self, outputs: Mapping[str, torch.Tensor], local_shapes: Mapping[str, Sequence[int]], rank: int
    ) -> dict[str, torch.Tensor]:
        """Returns the samples of `rank` in the `outputs` for the last batch, without the padding that was added.

        `local_shapes` are the shapes of the outputs for that rank's part alone.
        """
        groups = self._get_groups()
        index = next((index for index, group in enumerate(groups) if rank in group), None)
        if index is None:
            index = [self._messages[group[0]] for group in groups].index(self._messages[rank])
        # Both are keyed by the local and the global size of a dimension.
        sample_offsets: dict[tuple[int, int], int] = {}
        lengths: set[tuple[int, int]] = set()
        for name, tensor in self._parts[index].tensors.items():
            shapes = [part.tensors[name].shape for part in self._parts]
            if tensor.dim() > 0:
                sizes = [shape[0] for shape in shapes]
                sample_offsets.setdefault((sizes[index], sum(sizes)), sum(sizes[:index]))
            if tensor.dim() > 1:
                lengths.add((tensor.shape[1], max(shape[1] for shape in shapes)))
        results = {}
        for name, output in outputs.items():
            size_pairs = list(zip(local_shapes[name], output.shape, strict=True))
            sample_dim = next((dim for dim, pair in enumerate(size_pairs) if pair in sample_offsets), None)
            if sample_dim is None and any(local_size != size for local_size, size in size_pairs):
                raise InputError(
                    f'the output "{name}" has the shape {list(output.shape)}, in which no dimension is the batch; '
                    "with local_batch, return it with one row per sample"
                )
            result = output
            for dim, pair in enumerate(size_pairs):
                if dim == sample_dim or pair in lengths:
                    result = result.narrow(dim, sample_offsets[pair] if dim == sample_dim else 0, pair[0])
            results[name] = result.clone(memory_format=torch.contiguous_format)
        return results

    def _get_groups(self) -> list[list[int]]:
        return self._groups or [[rank] for rank in range(self.process_count)]

    def _decode_parts(self, messages: Sequence[bytes]) -> list[_Part]:
        """Returns the part of each group of ranks, and checks that the parts differ only in their tensors' sizes."""
        groups = self._get_groups()
        if (last_rank := max(map(max, groups))) >= len(messages):
            raise InputError(f"local_batch has the rank {last_rank}, but the job has {len(messages)} processes")
        part_messages = [messages[group[0]] for group in groups]
        for rank, message in enumerate(messages):
            source_ranks = [group[0] for group in groups if rank in group] or [group[0] for group in groups]
            if all(message != messages[source_rank] for source_rank in source_ranks):
                raise InputError(
                    f"the batch of rank {rank} differs from that of rank {' or '.join(map(str, source_ranks))}; "
                    f"the batch has {len(groups)} parts, one for each of the groups of ranks {groups}"
                )
        parts = [_decode_part(message) for message in part_messages]
        first = _describe_part(parts[0])
        for group, part in zip(groups, parts, strict=True):
            other = _describe_part(part)
            if name := min({name for name, _ in first.items() ^ other.items()}, default=None):
                raise InputError(
                    f'"{name}" is {first.get(name, "not set")} on rank {groups[0][0]}, but '
                    f"{other.get(name, 'not set')} on rank {group[0]}; with local_batch, only the sizes and elements "
                    "of tensors that have dimensions may differ"
                )
            if all(tensor.numel() == 0 or tensor.dim() == 0 for tensor in part.tensors.values()):
                raise InputError(f"the batch of rank {group[0]} has no samples; expected at least one")
        return parts

    def _concatenate_parts(self, parts: Sequence[_Part], batch: Batch) -> dict[str, torch.Tensor]:
        """`batch` has the scalars and the omitted arguments, which all parts share."""
        tensors = [part.tensors for part in parts]
        if mismatch := self._find_shape_mismatch(tensors):
            try:
                tensors = self._pad_parts(tensors, batch)
            except InputError as error:
                raise InputError(f"{mismatch}, and cannot be padded: {error}") from None
            if mismatch := self._find_shape_mismatch(tensors):
                raise InputError(f"{mismatch}; pad it to the same size in all processes")
        return {name: torch.cat([part[name] for part in tensors]) if x.dim() else x for name, x in tensors[0].items()}

    def _find_shape_mismatch(self, parts: Sequence[Mapping[str, torch.Tensor]]) -> str | None:
        groups = self._get_groups()
        for group, part in zip(groups, parts, strict=True):
            for name, first in parts[0].items():
                if part[name].shape[1:] != first.shape[1:]:
                    return (
                        f'"{name}" has the shape {list(first.shape)} on rank {groups[0][0]}, '
                        f"but {list(part[name].shape)} on rank {group[0]}"
                    )
        return None

    def _pad_parts(self, parts: Sequence[dict[str, torch.Tensor]], batch: Batch) -> list[dict[str, torch.Tensor]]:
        arguments: list[dict[str, Any]] = [
            {
                name: value
                for name, value in (self._constants | dict(batch.scalars) | part).items()
                if name not in batch.omitted_arguments
            }
            for part in parts
        ]
        length = max(x[name].shape[1] for x in arguments for name in get_padding_values(x, self._config))
        padded_parts = [pad_batch(x, length, self._config) for x in arguments]
        return [{name: y.get(name, x[name]) for name in x} for x, y in zip(parts, padded_parts, strict=True)]


def _parse_groups(local_batch: Any) -> list[list[int]] | None:
    if local_batch is True:
        return None
    is_nested = isinstance(local_batch, Sequence) and all(isinstance(x, Sequence) and x for x in local_batch)
    ranks = [rank for group in local_batch for rank in group] if is_nested else []
    if not ranks or any(type(rank) is not int or rank < 0 for rank in ranks) or len(set(ranks)) != len(ranks):
        raise InputError(f"local_batch is {local_batch!r}; expected a bool, or disjoint lists of ranks")
    return [list(group) for group in local_batch]


def _describe_part(part: _Part) -> dict[str, str]:
    """Returns the properties of each argument that must be equal in all parts."""
    return part.constants | {
        name: f"a {tensor.dim()}-dimensional {tensor.dtype}" if tensor.dim() else f"{tensor.item()} ({tensor.dtype})"
        for name, tensor in part.tensors.items()
        if name not in part.constants
    }


def _encode_part(part: _Part) -> bytes:
    """Returns a line of JSON, followed by the elements of each tensor. A meta tensor becomes zeros."""
    tensors = {
        name: torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor.detach().cpu()
        for name, tensor in sorted(part.tensors.items())
    }
    types = {name: (str(x.dtype).removeprefix("torch."), x.shape) for name, x in tensors.items()}
    header = json.dumps([types, part.constants], sort_keys=True)
    # A contiguous tensor with one element may have any stride, which a view of another dtype rejects.
    flat_tensors = [x.contiguous().as_strided([x.numel()], [1]) for x in tensors.values()]
    return b"".join([header.encode(), b"\n", *(x.view(torch.uint8).numpy().data for x in flat_tensors)])


def _decode_part(message: bytes) -> _Part:
    offset = message.index(b"\n") + 1
    types, constants = json.loads(message[:offset])
    tensors = {}
    for name, (dtype, shape) in types.items():
        tensor = tensors[name] = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        tensor.view(-1).view(torch.uint8).numpy().data[:] = memoryview(message)[offset : offset + tensor.nbytes]
        offset += tensor.nbytes
    return _Part(tensors, constants)
