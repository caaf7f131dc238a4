"""Derives the `nn.parameter` initializer of each weight from the module."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from meshwright.importer.printer import format_float
from meshwright.importer.replay import copy_to_meta, isolate_initialization, list_initialization_steps

#: The initializer of a weight that a run must load.
EXTERNAL = "external"

_MAX_SAMPLE_COUNT = 1 << 16
#: A normal variable is this many standard deviations from its mean with probability 2e-9.
_MAX_DEVIATIONS = 6


class _Initializer(NamedTuple):
    kind: str
    arguments: tuple[float, ...]

    def __str__(self) -> str:
        if self.kind == "constant" and self.arguments[0] in (0, 1):
            return "ones" if self.arguments[0] else "zeros"
        return f"{self.kind}({', '.join(map(format_float, self.arguments))})"


def derive_initializers(module: torch.nn.Module, weights: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Returns the initializer of each of `weights`, which are parameters and buffers of `module`."""
    return {name: str(initializer or EXTERNAL) for name, initializer in _find_initializers(module, weights).items()}


def sample_initial_values(module: torch.nn.Module, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Samples each of the meta `weights` whose initializer is known, with PyTorch's global generator."""
    values = {}
    for name, initializer in _find_initializers(module, weights).items():
        if initializer is not None:
            dtype = torch.float32 if weights[name].is_floating_point() else weights[name].dtype
            fill = getattr(torch.nn.init, f"{initializer.kind}_")
            values[name] = fill(torch.empty(weights[name].shape, dtype=dtype, device="cpu"), *initializer.arguments)
    return values


def _find_initializers(module: torch.nn.Module, weights: Mapping[str, torch.Tensor]) -> dict[str, _Initializer | None]:
    initializers = {name: _find_constant(tensor) for name, tensor in weights.items()}
    unresolved_names = [name for name, initializer in initializers.items() if initializer is None]
    recorded_initializers = _record_initializers(module) if unresolved_names else {}
    for name in unresolved_names:
        tensor = weights[name]
        candidates: Sequence[_Initializer | None] = list(dict.fromkeys(recorded_initializers.get(id(tensor), [])))
        if not tensor.is_meta:
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            candidates = [x for x in candidates if x and is_parameter and _is_plausible_sample(tensor, x)][:1]
        # All owners of a tied meta weight must agree, because the owner that created the weight is unknown.
        initializers[name] = candidates[0] if len(candidates) == 1 else None
    return initializers


def _create_initializer(kind: str, *arguments: float) -> _Initializer | None:
    is_exact = all(math.isfinite(x) and float(x) == x for x in arguments)
    return _Initializer(kind, tuple(map(float, arguments))) if is_exact else None


def _find_constant(tensor: torch.Tensor) -> _Initializer | None:
    if tensor.is_meta:
        return None
    elements = tensor.detach().flatten()
    is_constant = bool(elements[-1] == elements[0]) and bool((elements == elements[0]).all())
    return _create_initializer("constant", elements[0].item()) if is_constant else None


def _is_plausible_sample(tensor: torch.Tensor, initializer: _Initializer) -> bool:
    """Returns whether the range, mean and variance of `tensor` fit the distribution of `initializer`."""
    if initializer.kind == "constant":
        return False
    elements = tensor.detach().flatten()
    samples = elements[:: (len(elements) // _MAX_SAMPLE_COUNT) | 1].cpu().double()
    mean, standard_deviation = initializer.arguments
    limit = _MAX_DEVIATIONS + 1.0
    if initializer.kind == "uniform":
        low, high = initializer.arguments
        mean, standard_deviation, limit = (low + high) / 2, (high - low) / math.sqrt(12), math.sqrt(3) * 1.01
    z_scores = (samples - mean) / standard_deviation
    tolerance = _MAX_DEVIATIONS / math.sqrt(len(z_scores))
    # The cube root of a chi-squared variable is close to normal (Wilson and Hilferty).
    variance_error = abs(z_scores.square().mean() ** (1 / 3) - 1) / math.sqrt(2 / 9)
    return bool(z_scores.abs().max() <= limit and abs(z_scores.mean()) <= tolerance and variance_error <= tolerance)


def _record_initializers(module: torch.nn.Module) -> dict[int, list[_Initializer | None]]:
    """Returns, by the `id` of each weight of `module`, the initializer that each of its owners applies."""
    replica = copy_to_meta(module)
    recorder = _WriteRecorder()
    for submodule in replica.modules():
        if isinstance(submodule, torch.nn.Embedding) and submodule.padding_idx is not None:
            recorder.padding_rows[_get_storage(submodule.weight)] = submodule.padding_idx
    truncation_patch = mock.patch("torch.nn.init._no_grad_trunc_normal_", _fill_truncated_normal)
    with isolate_initialization("meta"), truncation_patch, _HideMetaDevice(), recorder:
        for owner, step in list_initialization_steps(replica):
            if step is None or not _try_run_step(step):
                recorder.initializers |= {_get_storage(x): None for _, x in _list_weights(owner)}

    replicas = dict(_list_weights(replica))
    recorded_initializers: dict[int, list[_Initializer | None]] = {}
    for name, tensor in _list_weights(module):
        storage = _get_storage(replicas[name]) if name in replicas else None
        # Writes beyond those of the replay come from other code, such as a constructor that zeroes a child's weight.
        is_complete = storage is not None and not (tensor.is_meta and tensor._version > recorder.write_counts[storage])
        recorded_initializers.setdefault(id(tensor), []).append(
            recorder.initializers.get(storage) if is_complete else None
        )
    return recorded_initializers


def _try_run_step(step: Callable[[], object]) -> bool:
    try:
        step()
    except Exception:  # The method may need arguments, or read elements that meta tensors lack.
        return False
    return True


def _list_weights(module: torch.nn.Module) -> Iterable[tuple[str, torch.Tensor]]:
    return [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]


def _get_storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _fill_truncated_normal(
    tensor: torch.Tensor, mean: float, std: float, a: float, b: float, generator: object = None
) -> torch.Tensor:
    """Replaces `trunc_normal_`, whose default bounds of -2 and 2 truncate nothing at the usual `std`."""
    tensor.normal_(mean, std)
    return tensor if min(mean - a, b - mean) >= _MAX_DEVIATIONS * std else tensor.clamp_(a, b)


class _HideMetaDevice(torch.overrides.TorchFunctionMode):
    """Some functions of `torch.nn.init` return early if `is_meta`, which would hide their write."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return False if getattr(func, "__self__", None) is torch.Tensor.is_meta else func(*args, **(kwargs or {}))


class _WriteRecorder(TorchDispatchMode):
    """Records in-place ops by storage without running them. None marks contents that match no initializer."""

    def __init__(self) -> None:
        super().__init__()
        self.initializers: dict[StorageWeakRef | None, _Initializer | None] = {}
        self.write_counts: Counter[StorageWeakRef] = Counter()
        self.padding_rows: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        schema = func._schema
        if not schema.is_mutable or torch.Tag.inplace_view in func.tags:
            return func(*args, **(kwargs or {}))
        values = {x.name: x.default_value for x in schema.arguments} | dict(kwargs or {})
        values |= {x.name: value for x, value in zip(schema.arguments, args, strict=False)}
        (target,) = [values[x.name] for x in schema.arguments if x.alias_info and x.alias_info.is_write]
        storage = _get_storage(target)
        self.write_counts[storage] += 1
        initializer = self._interpret_write(func.overloadpacket.__name__, values, self.initializers.get(storage))
        if target.numel() * target.element_size() == target.untyped_storage().nbytes():
            self.initializers[storage] = initializer
        elif initializer != ("constant", (0.0,)) or not self._is_padding_row(target):
            self.initializers[storage] = None
        return target

    def _is_padding_row(self, view: torch.Tensor) -> bool:
        row = self.padding_rows.get(_get_storage(view))
        return row is not None and view.dim() == 1 and view.storage_offset() == row * view.numel()

    def _interpret_write(self, op: str, values: Mapping[str, Any], current: _Initializer | None) -> _Initializer | None:
        if op == "zero_":
            return _create_initializer("constant", 0)
        if op == "fill_" and not isinstance(values["value"], torch.Tensor):
            return _create_initializer("constant", values["value"])
        if op == "normal_":
            return _create_initializer("normal", values["mean"], values["std"])
        if op == "uniform_":
            return _create_initializer("uniform", values["from"], values["to"])
        if op == "copy_" and values["src"].is_contiguous() and values["src"].shape == values["self"].shape:
            return self.initializers.get(_get_storage(values["src"]))
        if op in ("mul_", "div_") and current and isinstance(values["other"], int | float) and values["other"] > 0:
            factor = values["other"] if op == "mul_" else 1 / values["other"]
            is_rounded = values.get("rounding_mode") is not None
            return None if is_rounded else _create_initializer(current.kind, *(x * factor for x in current.arguments))
        return None
