"""Compiles one model and strategy, for its own input shapes or for packed batches."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from meshwright.disk_cache import compile_program
from meshwright.errors import InputError
from meshwright.lib._runtime import PackingSelector
from meshwright.session_tensors import create_capsules


class PackingSize(NamedTuple):
    """The shape in which a program computes the live tokens of a batch."""

    row_count: int
    row_length: int
    #: The number of labels per row.
    label_count: int
    #: Whether each row is one whole sample without padding.
    is_dense: bool


class ProgramSource:
    """The input files and the arguments of `meshwright compile`, and the programs that it has returned for them."""

    def __init__(
        self,
        files: Mapping[str, str | bytes],
        arguments: Sequence[str],
        constants: dict[str, torch.Tensor],
        *,
        has_loss: bool,
        may_pack: bool,
    ):
        self._files, self._arguments, self._may_pack = files, arguments, may_pack
        self.constants = constants
        #: False if the module returned no loss, so that the program's loss is a placeholder.
        self.has_loss = has_loss
        #: The start of the message of a compile error.
        self.error_prefix = ""
        self._programs: dict[PackingSize | None, bytes] = {}

    @property
    def byte_count(self) -> int:
        return sum(map(len, self._programs.values())) + sum(tensor.nbytes for tensor in self.constants.values())

    @functools.cached_property
    def selector(self) -> PackingSelector | None:
        """None if the compiler cannot prove that padding has no effect."""
        if self._may_pack:
            with contextlib.suppress(InputError):
                return PackingSelector(compile_program(self._files, [*self._arguments, "--describe-packing"]))
        return None

    def select_size(self, tensors: Mapping[str, torch.Tensor]) -> PackingSize | None:
        """Returns None if the batch `tensors` should run unpacked."""
        size = self.selector.select_size(create_capsules(tensors)) if self.selector else None
        return PackingSize(*size) if size else None

    def compile_program(self, size: PackingSize | None) -> bytes:
        if size not in self._programs:
            options = ["--pack", ",".join(map(str, size[:3])), *["--dense"] * size.is_dense] if size else []
            try:
                self._programs[size] = compile_program(self._files, [*self._arguments, *options])
            except InputError as error:
                raise InputError(f"{self.error_prefix}{error}") from None
        return self._programs[size]


@contextlib.contextmanager
def create_program_file(program: bytes) -> Iterator[Path]:
    """Yields the path of a temporary file that contains `program`."""
    with tempfile.TemporaryDirectory(prefix="meshwright-") as directory:
        path = Path(directory, "model.mw")
        path.write_bytes(program)
        yield path
