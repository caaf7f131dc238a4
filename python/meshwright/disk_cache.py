"""Runs `meshwright compile`, and caches its programs on disk under a hash of everything that the command reads."""

import contextlib
import functools
import hashlib
import json
import os
import re
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from meshwright import tools
from meshwright.command_inputs import create_input_directory

#: The least recently used entries are deleted while the cache exceeds this size.
_MAX_CACHE_BYTES = 1 << 30
#: The environment variables that `meshwright compile` reads, except those that only set its thread count.
_COMPILER_VARIABLES = ("MESHWRIGHT_VERIFY_IR",)
#: An entry, or the temporary file of a writer that may have been killed.
_FILE_NAME_PATTERN = re.compile(r"[0-9a-f]{64}(\.\w+)?")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def compile_program(files: Mapping[str, str | bytes], arguments: Sequence[str]) -> bytes:
    """Returns the output of `meshwright compile` with `arguments`, in a directory that contains `files`."""
    path = _find_entry_path(files, arguments)
    if path and (program := _read_entry(path)):
        return program
    with create_input_directory(files) as directory:
        tools.run_command("compile", *arguments, "-o", "model.mw", directory=directory)
        program = (directory / "model.mw").read_bytes()
    # The path differs if the compiler was replaced in the meantime.
    if path and path == _find_entry_path(files, arguments):
        with contextlib.suppress(OSError):
            _write_entry(path, program)
            _evict_entries(path.parent)
    return program


def _find_cache_directory() -> Path | None:
    """Follows the runtime's autotuning cache: there is none if neither XDG_CACHE_HOME nor HOME is set."""
    if cache_home := os.environ.get("XDG_CACHE_HOME"):
        return Path(cache_home, "meshwright/programs")
    home = os.environ.get("HOME")
    return Path(home, ".cache/meshwright/programs") if home else None


def _find_entry_path(files: Mapping[str, str | bytes], arguments: Sequence[str]) -> Path | None:
    """Returns None if there is no cache, or if a part of the key is unreadable.

    The compiler does not query the GPU: its target architecture depends only on the strategy.
    """
    if (directory := _find_cache_directory()) is None:
        return None
    try:
        compiler = tools.get_executable_path()
        status = compiler.stat()
        compiler_hash = _hash_file(compiler, (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns))
        cpu_features = _read_cpu_features()
    except OSError:
        return None
    variables = [os.environ.get(name) for name in _COMPILER_VARIABLES]
    contents = {name: x if isinstance(x, str) else [hashlib.sha256(x).hexdigest()] for name, x in files.items()}
    key = json.dumps([compiler_hash, cpu_features, variables, list(arguments), contents])
    return directory / hashlib.sha256(key.encode()).hexdigest()


@functools.lru_cache(maxsize=1)
def _hash_file(path: Path, version: tuple[int, ...]) -> str:
    """`version` invalidates the memoized hash when the file changes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache
def _read_cpu_features() -> str:
    """Returns the CPU flags, which determine the microarchitecture level of the generated code."""
    with Path("/proc/cpuinfo").open(encoding="utf-8") as file:
        for line in file:
            if line.startswith("flags"):
                return line
    raise OSError("/proc/cpuinfo has no flags")


def _compute_checksum(path: Path, program: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + program).digest()


def _read_entry(path: Path) -> bytes | None:
    """Returns None if the entry is missing or corrupt. An entry is a checksum, followed by the program."""
    try:
        contents = path.read_bytes()
    except OSError:
        return None
    checksum, program = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
    if checksum != _compute_checksum(path, program):
        return None
    with contextlib.suppress(OSError):
        _mark_used(path)
    return program


def _mark_used(path: Path) -> None:
    """Sets the modification time explicitly, because the file system's own clock is too coarse to order entries."""
    now = time.time_ns()
    os.utime(path, ns=(now, now))


def _write_entry(path: Path, program: bytes) -> None:
    # A program contains machine code, so other users must not be able to replace it.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary_name = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
    temporary_path = Path(temporary_name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.writelines([_compute_checksum(path, program), program])
        _mark_used(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _evict_entries(directory: Path) -> None:
    statuses = {}
    for path in directory.iterdir():
        if _FILE_NAME_PATTERN.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # Another process may have evicted it.
                statuses[path] = path.stat()
    byte_count = 0
    for path in sorted(statuses, key=lambda path: statuses[path].st_mtime_ns, reverse=True):
        byte_count += statuses[path].st_size
        if byte_count > _MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
