"""Records the Python state that is reachable from a module, to detect and undo changes made during tracing."""

import collections
import contextlib
import dis
import functools
import itertools
import random
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch

_CONTAINER_TYPES = (collections.OrderedDict, dict, list, tuple, set, collections.deque)
_SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
#: The globals, closures and class attributes of these packages hold caches and loggers, not model state.
_LIBRARY_PACKAGES = sys.stdlib_module_names | {"torch", "numpy", "transformers", "peft", "meshwright"}
#: Traversal limits for a module that refers to a data set: the nesting depth of non-module objects, the size of an
#: array, and the total length of long containers. Beyond that total, only a container's length is recorded.
_MAX_DEPTH = 6
_MAX_ARRAY_SIZE = 10_000
_MAX_LONG_CONTAINER_ELEMENTS = 100_000
_MAX_SHORT_CONTAINER_LENGTH = 16


class Snapshot:
    """The state of the attributes, containers, random generators, globals and closures reachable from `roots`."""

    def __init__(self, roots: Mapping[str, object]):
        #: Scalars, tensors and opaque objects, by a path such as `self.block.counts[0]`.
        self.leaves: dict[str, Any] = {}
        self._visited: dict[int, object] = {}
        self._undo_actions: list[Callable[[], object]] = []
        self._remaining_element_count = _MAX_LONG_CONTAINER_ELEMENTS
        generators = {"random": random.random.__self__, "numpy.random": numpy.random.random.__self__}  # type: ignore[attr-defined]
        for path, root in {**roots, **generators}.items():
            self._visit_value(path, root, 0)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, torch.Tensor)}

    def find_changes(self, later: "Snapshot") -> list[str]:
        """Returns the paths whose leaves were added, removed or replaced in `later`."""
        missing = object()
        paths = self.leaves | later.leaves
        return [x for x in paths if not _is_same(self.leaves.get(x, missing), later.leaves.get(x, missing))]

    def restore_state(self) -> None:
        for undo in self._undo_actions:
            undo()

    def _visit_value(self, path: str, value: Any, depth: int) -> None:
        if type(value) in _SCALAR_TYPES or isinstance(value, torch.Tensor):
            self.leaves[path] = value
            return
        if id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if isinstance(value, _CONTAINER_TYPES):
            self._visit_container(path, value, depth)
        elif isinstance(value, torch.nn.Module):
            self._visit_module(path, value)
        elif depth < _MAX_DEPTH:
            self._visit_object(path, value, depth + 1)

    def _visit_module(self, path: str, module: torch.nn.Module) -> None:
        for name, value in self._save_contents(vars(module)):
            if name in ("_modules", "_parameters", "_buffers"):
                self._visit_attributes(path, value, 0)
            else:
                self._visit_value(f"{path}.{name}", value, 0)
        self._visit_value(type(module).__name__, type(module), 0)

    def _visit_attributes(self, path: str, attributes: dict[str, Any], depth: int) -> None:
        for name, value in self._save_contents(attributes):
            self._visit_value(f"{path}.{name}", value, depth)

    def _visit_container(self, path: str, container: Any, depth: int) -> None:
        if length := _get_base_type(container).__len__(container):
            self.leaves[f"len({path})"] = length
        if length > _MAX_SHORT_CONTAINER_LENGTH:
            if length > self._remaining_element_count:
                return
            self._remaining_element_count -= length
        for key, element in self._save_contents(container):
            self._visit_value(f"{path}[{key!r}]", element, depth + 1)

    def _visit_object(self, path: str, value: Any, depth: int) -> None:
        if isinstance(value, types.FunctionType):
            self._visit_function(path, value, depth)
        elif isinstance(value, types.MethodType):
            self._visit_value(path, value.__func__, depth)
            self._visit_value(f"{path}.__self__", value.__self__, depth)
        elif isinstance(value, functools.partial):
            self._visit_value(path, (value.func, value.args, value.keywords), depth)
        elif isinstance(value, functools._lru_cache_wrapper):
            self._undo_actions.append(functools.partial(_clear_changed_cache, value, value.cache_info().misses))
        elif isinstance(value, type):
            self._visit_class(value, depth)
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._save_state(path, value.getstate, value.setstate)
        elif isinstance(value, numpy.random.RandomState):
            self._save_state(path, value.get_state, value.set_state)
        elif isinstance(value, numpy.random.Generator):
            generator = value.bit_generator
            self._save_state(path, lambda: generator.state, functools.partial(setattr, generator, "state"))
        elif isinstance(value, numpy.ndarray):
            if value.flags.writeable and value.size <= _MAX_ARRAY_SIZE:
                self._save_state(path, value.copy, functools.partial(numpy.copyto, value))
        elif isinstance(value, itertools.count | numpy.generic):
            self.leaves[path] = repr(value)
        elif hasattr(value, "__dict__") and _has_model_state(value):
            self._visit_attributes(path, vars(value), depth)
            self._visit_value(type(value).__name__, type(value), depth)

    def _visit_class(self, cls: type, depth: int) -> None:
        for base in cls.__mro__:
            if _is_library(base.__module__):
                continue
            for name, value in list(vars(base).items()):
                if name == "__call__" or not name.startswith("__"):
                    self._undo_actions.append(functools.partial(_restore_attribute, base, name, value))
                    self._visit_value(f"{base.__name__}.{name}", value, depth)

    def _visit_function(self, path: str, function: types.FunctionType, depth: int) -> None:
        self.leaves[path] = function.__code__
        self._visit_value(f"{path}.__wrapped__", getattr(function, "__wrapped__", None), depth)
        if _is_library(function.__globals__.get("__name__", "")):
            return
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is empty.
                self._undo_actions.append(functools.partial(setattr, cell, "cell_contents", cell.cell_contents))
                self._visit_value(f"{function.__name__}.{name}", cell.cell_contents, depth)
        for name in _list_global_names(function.__code__):
            if name in function.__globals__:
                value = function.__globals__[name]
                self._undo_actions.append(functools.partial(function.__globals__.__setitem__, name, value))
                self._visit_value(f"{function.__module__}.{name}", value, depth)

    def _save_contents(self, container: Any) -> list[tuple[Any, Any]]:
        items = _list_items(container)
        if not isinstance(container, tuple):
            self._undo_actions.append(functools.partial(_restore_contents, container, items))
        return items

    def _save_state(self, path: str, get_state: Callable[[], Any], set_state: Callable[[Any], object]) -> None:
        state = get_state()
        with numpy.printoptions(threshold=sys.maxsize, floatmode="unique"):
            self.leaves[path] = state.tobytes() if isinstance(state, numpy.ndarray) else repr(state)
        self._undo_actions.append(functools.partial(set_state, state))


def _is_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARY_PACKAGES


def _has_model_state(value: object) -> bool:
    """Excludes Python modules and the standard library's loggers, locks and queues, which other threads change."""
    is_standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    return not is_standard or type(value).__name__ in ("SimpleNamespace", "Namespace")


def _is_same(first: object, second: object) -> bool:
    if first is second:
        return True
    return type(first) is type(second) and not isinstance(first, torch.Tensor) and first == second


def _clear_changed_cache(function: Any, miss_count: int) -> None:
    """An entry that a trace added may hold its fake tensors, which no later trace or eager call can use."""
    if function.cache_info().misses != miss_count:
        function.cache_clear()


def _restore_attribute(cls: type, name: str, value: object) -> None:
    if vars(cls).get(name) is not value:
        setattr(cls, name, value)


def _get_base_type(container: object) -> Any:
    """Returns the standard type whose methods bypass a subclass's, which may be lazy or read-only."""
    if type(container) in _CONTAINER_TYPES:
        return type(container)
    return next(base for base in _CONTAINER_TYPES if isinstance(container, base))


def _list_items(container: Any) -> list[tuple[Any, Any]]:
    base = _get_base_type(container)
    return list(base.items(container) if isinstance(container, dict) else enumerate(base.__iter__(container)))


def _restore_contents(container: Any, saved: list[tuple[Any, Any]]) -> None:
    current = _list_items(container)
    if len(current) == len(saved) and all(x[1] is y[1] and x[0] == y[0] for x, y in zip(current, saved, strict=True)):
        return
    base = _get_base_type(container)
    base.clear(container)
    for key, value in saved:
        if isinstance(container, dict):
            base.__setitem__(container, key, value)
        else:
            (base.add if base is set else base.append)(container, value)


@functools.lru_cache(maxsize=1024)
def _list_global_names(code: types.CodeType) -> list[str]:
    names = [x.argval for x in dis.get_instructions(code) if x.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    return names + [name for x in code.co_consts if isinstance(x, types.CodeType) for name in _list_global_names(x)]
