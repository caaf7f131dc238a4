"""Converts the arguments of the Python API to the files that the commands read."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from meshwright.errors import InputError

#: The path of a JSON file, the equivalent mapping, or None for an empty mapping.
JsonArgument = Mapping[str, Any] | str | os.PathLike[str] | None


def read_json_argument(name: str, argument: JsonArgument) -> dict[str, Any]:
    """Returns a deep copy of the mapping that the argument `name` holds or refers to."""
    try:
        if isinstance(argument, str | os.PathLike):
            result = json.loads(Path(argument).read_bytes(), object_pairs_hook=_create_unique_mapping)
        else:
            result = {} if argument is None else json.loads(json.dumps(argument, default=_convert_mapping))
    except (OSError, TypeError, ValueError) as error:
        source = f' "{argument}"' if isinstance(argument, str | os.PathLike) else ""
        raise InputError(f"cannot read the {name}{source} as JSON: {error}") from None
    if not isinstance(result, dict):
        raise InputError(f"the {name} is a {type(result).__name__}; expected a mapping, or the path of a JSON object")
    return result


def _create_unique_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f'the key "{key}" appears twice in one object')
        result[key] = value
    return result


def _convert_mapping(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it contains {value!r}, which is a {type(value).__name__}")
    return dict(value)


@contextlib.contextmanager
def create_input_directory(files: Mapping[str, str | bytes]) -> Iterator[Path]:
    """Yields a temporary directory that contains `files`, which maps each file name to its contents."""
    with tempfile.TemporaryDirectory(prefix="meshwright-") as directory:
        for name, contents in files.items():
            Path(directory, name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        yield Path(directory)
