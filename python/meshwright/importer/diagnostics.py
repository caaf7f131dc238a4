"""Creates `ExportError`s that point to a line of the user's code while a module is traced."""

import contextlib
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from meshwright.errors import ExportError

#: Stack frames in these directories are not user code.
TORCH_DIRECTORY = f"{Path(torch.__file__).parent}/"
PACKAGE_DIRECTORY = f"{Path(__file__).parent}/"


def create_unsupported_error(
    feature: str, remedy: str, frames: Iterable[traceback.FrameSummary] | None = None
) -> ExportError:
    """Returns an error for `feature` at the innermost user frame of `frames`, which defaults to the current stack."""
    internal_prefixes = (TORCH_DIRECTORY, PACKAGE_DIRECTORY, "<")
    user_frames = [x for x in frames or traceback.extract_stack() if not x.filename.startswith(internal_prefixes)]
    location = f"{user_frames[-1].filename}:{user_frames[-1].lineno}: " if user_frames else ""
    return ExportError(f"{location}{feature} is not supported; {remedy}")


@contextlib.contextmanager
def reject_data_dependence() -> Iterator[None]:
    """Converts the errors that PyTorch raises for a data-dependent branch or shape to an `ExportError`."""
    try:
        yield
    except (DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode) as error:
        cause = str(error).partition("\n")[0]
        raise create_unsupported_error(
            "a branch on a tensor's elements, or a shape that depends on them,",
            f"use torch.where or a mask (PyTorch reports: {cause})",
            traceback.extract_tb(error.__traceback__),
        ) from None
