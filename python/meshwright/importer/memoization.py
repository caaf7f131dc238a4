"""Caches functions of constant tensors during one import, because every layer inspects the same masks and tables."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

#: Maps a call to its result and its arguments. Holding the arguments prevents the reuse of their addresses.
_calls: ContextVar[dict[Hashable, tuple[Any, object]] | None] = ContextVar("calls", default=None)


@contextlib.contextmanager
def enable_memoization() -> Iterator[None]:
    """Caches the calls of `memoize_by_view` functions in this context, in which no constant may be modified."""
    token = _calls.set({})
    try:
        yield
    finally:
        _calls.reset(token)


def memoize_by_view(function: Function) -> Function:
    """Decorates a pure function with positional arguments. Two tensors are equal if they view the same elements."""

    @functools.wraps(function)
    def call_function(*arguments: Any) -> Any:
        if (calls := _calls.get()) is None:
            return function(*arguments)
        key = function, *(_identify_view(x) if isinstance(x, torch.Tensor) else x for x in arguments)
        if key not in calls:
            calls[key] = function(*arguments), arguments
        return calls[key][0]

    return cast(Function, call_function)


def _identify_view(tensor: torch.Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
