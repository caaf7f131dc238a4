"""Checks that the C++ and TableGen includes follow the one-way dependencies between source directories.

    support <- program <- {dialects <- passes <- planner, runtime} <- {tools, python}

An arrow points from a layer to one that it may include. Only passes/ and runtime/ may include kernels/, which itself
may include only support/. Tests, benchmarks and third-party headers belong to no layer, and are not checked.
"""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

_SOURCE_SUFFIXES = (".h", ".cpp", ".cu", ".cuh", ".inc", ".td")
#: Matches C++ `#include "path"` and `#include <path>`, and TableGen `include "path"`.
_INCLUDE_PATTERN = re.compile(r'\s*(?:#\s*)?include\s*["<]([^">]+)[">]')

_BASE = {"support", "program"}
_DIALECTS = {"dialects/dist", "dialects/comm", "dialects/exec", "dialects/nn", "dialects"}
_RUNTIME = {"runtime/ranks", "runtime/core", "runtime/io", "runtime/cpu", "runtime/cuda", "runtime/session", "runtime"}
_LIBRARIES = _BASE | _DIALECTS | _RUNTIME | {"passes", "planner"}

#: Maps each layer to the other layers that it may include. A file is in the layer of its innermost listed directory.
ALLOWED_DEPENDENCIES: dict[str, set[str]] = {
    "support": set(),
    "program": {"support"},
    "kernels": {"support"},
    "dialects/dist": _BASE,
    "dialects/comm": _BASE | {"dialects/dist"},
    "dialects/exec": _BASE | {"dialects/dist"},
    "dialects/nn": _BASE | {"dialects/dist", "dialects/comm", "dialects/exec"},
    "dialects": _BASE | _DIALECTS,
    "passes": _BASE | _DIALECTS | {"kernels"},
    "planner": _BASE | _DIALECTS | {"passes"},
    "runtime/ranks": _BASE | {"kernels"},
    "runtime/core": _BASE | {"kernels", "runtime/ranks"},
    "runtime/io": _BASE | {"kernels", "runtime/ranks", "runtime/core"},
    "runtime/cpu": _BASE | {"kernels", "runtime/ranks", "runtime/core"},
    "runtime/cuda": _BASE | {"kernels", "runtime/ranks", "runtime/core"},
    "runtime/session": _BASE | _RUNTIME | {"kernels"},
    "runtime": _BASE | _RUNTIME | {"kernels"},
    "tools": _LIBRARIES,
    "python": _LIBRARIES,
}


def find_layer(path: str) -> str | None:
    """Returns the layer of `path`, which is relative to the repository root, or None if it has none."""
    return next((str(parent) for parent in PurePosixPath(path).parents if str(parent) in ALLOWED_DEPENDENCIES), None)


def find_violations(root: Path, files: Iterable[str]) -> list[str]:
    """Returns an error message for each disallowed include in `files`, which are relative to `root`."""
    violations = []
    for file in files:
        layer = find_layer(file)
        if layer is None or not file.endswith(_SOURCE_SUFFIXES):
            continue
        allowed_layers = ALLOWED_DEPENDENCIES[layer] | {layer}
        for line_number, line in enumerate((root / file).read_text().splitlines(), 1):
            if not (match := _INCLUDE_PATTERN.match(line)):
                continue
            included_layer = find_layer(_resolve_include(root, file, match[1]))
            if included_layer is not None and included_layer not in allowed_layers:
                violations.append(
                    f'{file}:{line_number}: error: {layer}/ includes "{match[1]}" from {included_layer}/; expected '
                    f"only {', '.join(sorted(allowed_layers))}. Move the shared code to a lower layer."
                )
    return violations


def _resolve_include(root: Path, file: str, include: str) -> str:
    """Returns `include` relative to `root`. Like the compiler, it first searches the directory of `file`."""
    sibling = ((root / file).parent / include).resolve()
    if sibling.is_file() and sibling.is_relative_to(root.resolve()):
        return sibling.relative_to(root.resolve()).as_posix()
    return include
