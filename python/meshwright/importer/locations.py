"""Maps FX nodes to source lines and submodule paths of the user's module."""

import contextlib
import functools
import inspect
import itertools
import linecache
import re
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from meshwright.importer.diagnostics import PACKAGE_DIRECTORY, TORCH_DIRECTORY
from meshwright.importer.graph import ModuleScope, SourceLocation

_FRAME_PATTERN = re.compile(r'File "(.*)", line (\d+), in .*\n?(?: {4}(.*))?')
#: The tracer's root module holds the user's module under this path.
_ROOT_PREFIX = "module."
_TRACER_FILES = PACKAGE_DIRECTORY, "<eval_with_key>"


class _ForwardStack:
    """A faster `CapturedTraceback`. FX symbolizes the entire stack for each node, but keeps only `forward` frames."""

    @classmethod
    def extract(cls) -> "_ForwardStack":
        return cls()

    def summary(self) -> traceback.StackSummary:
        stack = traceback.StackSummary()
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_code.co_name == "forward":
                stack.insert(0, traceback.FrameSummary(frame.f_code.co_filename, frame.f_lineno, "forward"))
        return stack


def record_forward_frames() -> contextlib.AbstractContextManager[object]:
    """Returns a context in which FX captures the stack of each node with `_ForwardStack`."""
    return mock.patch("torch.fx.proxy.CapturedTraceback", _ForwardStack, create=True)


class LocationTracker:
    """Computes the location that `get_node_location` finds after torch.export, for an op that runs under `root`."""

    def __init__(self, root: torch.nn.Module, default: SourceLocation):
        self._default = default
        self._scopes: tuple[ModuleScope, ...] = ()
        self._call_ids = itertools.count()
        #: By the `id` of a module, which has several paths if it is shared.
        self._paths: dict[int, list[str]] = {}
        for path, module in root.named_modules(remove_duplicate=False):
            if path.startswith(_ROOT_PREFIX):
                self._paths.setdefault(id(module), []).append(remove_root_prefix(path))
        #: Whether a shared module was called, and the path through which it was accessed is unknown.
        self.is_ambiguous = False

    @contextlib.contextmanager
    def track_calls(self) -> Iterator[None]:
        call_module = torch.nn.Module.__call__

        def call_in_scope(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            outer_scopes = self._scopes
            prefix = f"{outer_scopes[-1].path}." if outer_scopes else ""
            paths = [path for path in self._paths.get(id(module), ()) if path.startswith(prefix)]
            self.is_ambiguous |= len(paths) > 1
            if paths:
                self._scopes += (ModuleScope(str(next(self._call_ids)), paths[0], type(module).__name__),)
            try:
                return call_module(module, *args, **kwargs)
            finally:
                self._scopes = outer_scopes

        with mock.patch.object(torch.nn.Module, "__call__", call_in_scope):
            yield

    def get_current_location(self) -> SourceLocation:
        position = None
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_code.co_name == "forward" and not frame.f_code.co_filename.startswith(_TRACER_FILES):
                is_user_frame = not frame.f_code.co_filename.startswith(TORCH_DIRECTORY)
                if is_user_frame or not position:
                    position = frame.f_code.co_filename, frame.f_lineno
                if is_user_frame:
                    break
        if not position:
            return self._default._replace(scopes=self._scopes)
        return SourceLocation(*position, linecache.getline(*position).strip(), self._scopes)


def get_node_location(node: torch.fx.Node, default: SourceLocation) -> SourceLocation:
    """Returns the innermost source line of `node`, preferring lines outside PyTorch, or the line of `default`."""
    if isinstance(location := node.meta.get("location"), SourceLocation):
        return location
    file, line, code = _find_user_frame(node.meta.get("stack_trace") or "") or default[:3]
    scopes: list[ModuleScope] = []
    for call_id, (path, module_class) in node.meta.get("nn_module_stack", {}).items():
        if path.startswith(_ROOT_PREFIX + (f"{scopes[-1].path}." if scopes else "")):
            scopes.append(ModuleScope(call_id, remove_root_prefix(path), str(module_class).rpartition(".")[2]))
    return SourceLocation(file, int(line), code.strip(), tuple(scopes))


def remove_root_prefix(target: str) -> str:
    """Converts a path in the graph to a path in the user's module."""
    return target.removeprefix(_ROOT_PREFIX)


@functools.lru_cache(maxsize=1024)
def _find_user_frame(stack_trace: str) -> tuple[str, str, str] | None:
    """Returns the file, line number and code of the innermost frame, preferring frames outside PyTorch."""
    frames = _FRAME_PATTERN.findall(stack_trace)
    frames = [frame for frame in frames if not frame[0].startswith(_TRACER_FILES)]
    frames = [frame for frame in frames if not frame[0].startswith(TORCH_DIRECTORY)] or frames
    return frames[-1] if frames else None
