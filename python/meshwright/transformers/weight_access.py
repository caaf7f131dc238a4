"""Detects uses of a module's weights during training, when the runtime has newer values than the module."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from meshwright.errors import InputError

_METADATA_ATTRIBUTES = ("shape", "dtype", "device", "layout", "ndim", "requires_grad", "is_leaf", "is_meta", "is_cuda")
_METADATA_METHODS = ("size", "dim", "numel", "nelement", "element_size", "is_floating_point", "__hash__", "__len__")
#: These functions neither read nor write the elements of a tensor.
_METADATA_FUNCTIONS = frozenset(
    [getattr(torch.Tensor, name).__get__ for name in _METADATA_ATTRIBUTES]
    + [getattr(torch.Tensor, name) for name in _METADATA_METHODS]
)
_GRADIENT_GETTER = vars(torch._C.TensorBase)["grad"].__get__
#: The implementations of `Module.to` and `Module.zero_grad` read `grad`, but have the same effect if it is None.
_GRADIENT_INDEPENDENT_CALLERS = (torch.nn.Module._apply.__code__, torch.nn.Module.zero_grad.__code__)


class WeightAccessMode(TorchFunctionMode):
    """While it is active, calls `on_access` before each PyTorch function that uses the elements of a watched tensor."""

    def __init__(self, on_access: Callable[[], None]):
        super().__init__()
        self._on_access = on_access
        self._watched_ids: frozenset[int] = frozenset()
        self._is_suspended = False

    def watch_module(self, module: torch.nn.Module) -> None:
        self._watched_ids = frozenset(id(tensor) for tensor in (*module.parameters(), *module.buffers()))

    @contextlib.contextmanager
    def suspend_detection(self) -> Iterator[None]:
        was_suspended, self._is_suspended = self._is_suspended, True
        try:
            yield
        finally:
            self._is_suspended = was_suspended

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self._is_suspended and self._has_weight([*args, *kwargs.values()]):
            if function == _GRADIENT_GETTER and sys._getframe(1).f_code not in _GRADIENT_INDEPENDENT_CALLERS:
                raise InputError(
                    "a callback or an overridden method uses the grad of a parameter, which a compiled step does not "
                    'set; read "grad_norm" from the logs instead'
                )
            if function not in _METADATA_FUNCTIONS:
                self._on_access()
        return function(*args, **kwargs)

    def _has_weight(self, values: Sequence[Any]) -> bool:
        return any(self._has_weight(x) if type(x) in (list, tuple) else id(x) in self._watched_ids for x in values)
