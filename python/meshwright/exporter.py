"""Implements `export`, which writes a PyTorch module as an MLIR model and a safetensors file."""

import contextlib
import logging
import os
import stat
import tempfile
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch

from meshwright.errors import ExportError
from meshwright.importer import ImportedModule, MlirModel, import_model
from meshwright.importer.arguments import Inputs
from meshwright.importer.printer import HEADER_SUFFIX

_WEIGHTS_FILE = "weights.safetensors"
_EVALUATION_FILE = "evaluate.mlir"

_logger = logging.getLogger(__name__)


def export(module: torch.nn.Module, inputs: Inputs, directory: str | os.PathLike[str]) -> None:
    """Writes `model.mlir` and `weights.safetensors` for `module(**inputs)`, which returns the loss.

    Tensors in `inputs` determine only shapes and dtypes; other values become constants of the model. No weights are
    written for a module on the meta device. If `module.eval()` changes more than dropout, the model in evaluation
    mode is written to `evaluate.mlir`. A bf16 or f16 module gives an f32 model, and its weights keep their dtype.
    """
    imported = import_model(module, inputs)
    write_model_files(imported, Path(directory))
    if imported.precision:
        _logger.warning(
            "%(module)s was exported in f32; to compute in %(precision)s like the module, "
            'set "precision": "%(precision)s" in the strategy',
            {"module": type(module).__name__, "precision": imported.precision},
        )


def write_model_files(imported: ImportedModule, output_directory: Path) -> None:
    """Writes the files of `export`."""
    constants = dict(imported.training.constants)
    if isinstance(imported.evaluation, MlirModel):
        constants |= imported.evaluation.constants
    files: dict[str, str | Mapping[str, torch.Tensor]] = {}
    if any(tensor.is_meta for tensor in imported.state.values()):
        _check_stored_constants(output_directory / _WEIGHTS_FILE, constants)
    else:
        files[_WEIGHTS_FILE] = imported.state | constants
    if text := _get_evaluation_text(imported, output_directory / _EVALUATION_FILE):
        files[_EVALUATION_FILE] = text
    _replace_files(output_directory, files | {"model.mlir": imported.training.text})


def _get_evaluation_text(imported: ImportedModule, path: Path) -> str | None:
    """Returns the text for `path`, or None if the module needs no evaluation model and `path` holds no stale one."""
    is_exported = False
    if path.is_file():
        with path.open(encoding="utf-8", errors="replace") as file:
            is_exported = file.readline().rstrip().endswith(HEADER_SUFFIX)
    if imported.evaluation is None:
        return imported.training.text if is_exported else None
    if path.exists() and not is_exported:
        raise ExportError(f"export would replace {path}, which it did not write; move it, or use another directory")
    if isinstance(imported.evaluation, MlirModel):
        return imported.evaluation.text
    lines = [f"An error instead of a model{HEADER_SUFFIX}", *str(imported.evaluation).splitlines()]
    return "".join(f"// {line}\n" for line in lines)


def _check_stored_constants(path: Path, constants: Mapping[str, torch.Tensor]) -> None:
    """Rejects a weights file from which the new model would load the constants of another model."""
    if not constants or not path.is_file():
        return
    with contextlib.suppress(safetensors.SafetensorError), safetensors.safe_open(path, "pt") as file:
        for name in constants.keys() & file.keys():
            if not torch.equal(file.get_tensor(name), constants[name]):
                raise ExportError(f'{path} holds other values for the constant "{name}"; export to another directory')


def _replace_files(directory: Path, files: Mapping[str, str | Mapping[str, torch.Tensor]]) -> None:
    """Writes all files before it renames any. A symbolic link is replaced, so its target stays unchanged."""
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=directory) as temporary_directory:
        for name, content in files.items():
            temporary_path, destination = Path(temporary_directory, name), directory / name
            if destination.exists() and not (destination.is_file() and os.access(destination, os.W_OK)):
                raise ExportError(
                    f"cannot replace {destination}, which is not a writable file; "
                    "change its permissions, or export to another directory"
                )
            temporary_path.touch()
            mode = stat.S_IMODE((destination if destination.exists() else temporary_path).stat().st_mode)
            if isinstance(content, str):
                temporary_path.write_text(content, encoding="utf-8")
            else:
                safetensors.torch.save_file(_separate_storages(content), temporary_path, metadata={"format": "pt"})
            sync_path(temporary_path)
            temporary_path.chmod(mode)
        for name in files:
            Path(temporary_directory, name).replace(directory / name)
    sync_path(directory)


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _separate_storages(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Clones tensors that share a storage: safetensors has no aliases, so a tied weight is stored under each name."""
    storages = set()
    result = {}
    for name, tensor in tensors.items():
        contiguous_tensor = tensor.detach().cpu().contiguous()
        storage = contiguous_tensor.untyped_storage().data_ptr()
        result[name] = contiguous_tensor.clone() if storage in storages else contiguous_tensor
        storages.add(storage)
    return result
