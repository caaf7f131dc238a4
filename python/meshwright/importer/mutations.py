"""Detects state that `forward` carries between calls, which the graph of a single call cannot represent.

Assigning an attribute is harmless if every later call computes the same function: a cache of constants, or a value
that is stored and never read. `trace_second_call` checks that on a second call in the same trace.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from meshwright.errors import ExportError
from meshwright.importer.snapshot import Snapshot

NamedTensors = dict[str, torch.Tensor]

#: Prefixes the path of a cached tensor among the results of `trace_second_call`.
CACHE_PREFIX = "cached "
_METADATA_QUERIES = {"size", "dim", "numel", "__len__"}
_METADATA_PROPERTIES = {"shape", "dtype", "device", "ndim"}


def create_mutation_error(path: str) -> ExportError:
    if path in ("random", "numpy.random"):
        return ExportError(f"drawing from {path} in forward is not supported; pass the random values as an input")
    return ExportError(
        f'changing "{path.removeprefix("self.")}" in forward is not supported, because every step runs the graph '
        "of the first call; pass a value that varies as an input tensor"
    )


def trace_first_call(call: Callable[[], NamedTensors], roots: Mapping[str, object]) -> tuple[NamedTensors, list[str]]:
    """Returns the results of `call`, and the paths under `roots` that it changed."""
    before = Snapshot(roots)
    results = call()
    after = Snapshot(roots)
    changes = before.find_changes(after)
    for path in changes:
        if any(isinstance(snapshot.leaves.get(path), torch.nn.Parameter) for snapshot in (before, after)):
            raise create_mutation_error(path)
    return results, changes


def trace_second_call(call: Callable[[], NamedTensors], roots: Mapping[str, object]) -> NamedTensors:
    """Runs `call` twice. Returns the second results, and under `CACHE_PREFIX` the tensors that the first cached."""
    existing_tensors = {id(tensor): tensor for tensor in Snapshot(roots).get_tensors().values()}
    call()
    between_calls = Snapshot(roots)
    assigned_tensors = {path: x for path, x in between_calls.get_tensors().items() if id(x) not in existing_tensors}
    versions = {path: tensor._version for path, tensor in assigned_tensors.items() if not tensor.is_inference()}
    with _ReadRecorder() as recorder:
        results = call()
    after = Snapshot(roots)
    for path in between_calls.find_changes(after):
        is_tensor = isinstance(after.leaves.get(path), torch.Tensor)
        if not is_tensor or path not in assigned_tensors or id(assigned_tensors[path]) in recorder.tensors:
            raise create_mutation_error(path)
    cached_tensors = {path: tensor for path, tensor in assigned_tensors.items() if id(tensor) in recorder.tensors}
    for path, tensor in cached_tensors.items():
        if path in versions and tensor._version != versions[path]:
            raise create_mutation_error(path)
    return results | {CACHE_PREFIX + path: tensor for path, tensor in cached_tensors.items()}


class _ReadRecorder(torch.overrides.TorchFunctionMode):
    """Records the tensors whose elements an op may read."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[int, torch.Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        property_name = getattr(getattr(func, "__self__", None), "__name__", "")
        if getattr(func, "__name__", "") not in _METADATA_QUERIES and property_name not in _METADATA_PROPERTIES:
            self.tensors |= {id(x): x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        return func(*args, **(kwargs or {}))
