"""Writes trained weights as a directory that `from_pretrained` of transformers or peft loads."""

import copy
import importlib
import json
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from meshwright.errors import InputError
from meshwright.exporter import sync_path

#: Limits the size of a weights file, and thereby the host memory for writing it. A larger tensor gets its own file.
_MAX_SHARD_BYTES = 2 << 30
_WEIGHT_FILE_PATTERNS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")


class PretrainedWriter:
    """Saves `module`, a model of transformers or peft, with other values for the weights `available_names`."""

    def __init__(self, module: Any, available_names: Collection[str]):
        if not hasattr(module, "save_pretrained") or not hasattr(module, "config"):
            raise InputError(
                f"{type(module).__name__} is not a model of transformers or peft; save the result of state_dict instead"
            )
        self._module = module
        self._state = module.state_dict(keep_vars=True)
        self._is_adapter = hasattr(module, "peft_config")
        names = self._list_adapter_names() if self._is_adapter else self._list_model_names()
        #: The weights that `write_directory` reads, in order.
        self.weight_names = [name for name in names if name in available_names]

    def find_weight_files(self, directory: Path) -> list[Path]:
        """Returns the weights files in `directory` that `write_directory` would replace or delete."""
        patterns = (
            ["adapter_model.safetensors", *(f"{name}/adapter_model.safetensors" for name in self._module.peft_config)]
            if self._is_adapter
            else _WEIGHT_FILE_PATTERNS
        )
        return [path for pattern in patterns for path in directory.glob(pattern)]

    def write_directory(self, directory: Path, read_weight: Callable[[str], torch.Tensor]) -> None:
        """Writes all files before it replaces any."""
        directory.mkdir(parents=True, exist_ok=True)
        stale_files = set(self.find_weight_files(directory))
        with tempfile.TemporaryDirectory(prefix=".save-", dir=directory) as staging_name:
            staging_directory = Path(staging_name)
            if self._is_adapter:
                weights = {name: read_weight(name) for name in self.weight_names}
                self._module.save_pretrained(staging_name, state_dict=self._state | weights)
                if (directory / "README.md").exists():
                    (staging_directory / "README.md").unlink(missing_ok=True)
            else:
                self._write_model(staging_directory, read_weight)
            files = [path for path in staging_directory.rglob("*") if path.is_file()]
            for path in files:
                sync_path(path)
            for path in files:
                destination = directory / path.relative_to(staging_directory)
                destination.parent.mkdir(parents=True, exist_ok=True)
                stale_files.discard(path.replace(destination))
        for path in stale_files:
            path.unlink()
        sync_path(directory)

    def _list_adapter_names(self) -> list[str]:
        select_tensors = importlib.import_module("peft").get_peft_model_state_dict
        selections = [select_tensors(self._module, dict(self._state), name) for name in self._module.peft_config]
        selected_ids = {id(tensor) for selection in selections for tensor in selection.values()}
        return [name for name, x in self._state.items() if id(x) in selected_ids or getattr(x, "requires_grad", False)]

    def _list_model_names(self) -> list[str]:
        """Omits the names that `from_pretrained` ties to another weight."""
        is_tied = getattr(self._module.config, "tie_word_embeddings", False)
        aliases = (self._module._tied_weights_keys or ()) if is_tied else ()
        tensors = {name: x for name, x in self._state.items() if isinstance(x, torch.Tensor)}
        stored_ids = {id(tensor) for name, tensor in tensors.items() if name not in aliases}
        return [name for name, tensor in tensors.items() if name not in aliases or id(tensor) not in stored_ids]

    def _write_model(self, directory: Path, read_weight: Callable[[str], torch.Tensor]) -> None:
        config = copy.deepcopy(self._module.config)
        config.architectures, config.dtype = [type(self._module).__name__], self._module.dtype
        config.save_pretrained(directory)
        if self._module.can_generate():
            self._module.generation_config.save_pretrained(directory)
        shards = self._split_into_shards()
        file_names = [f"model-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))]
        if len(shards) == 1:
            file_names = ["model.safetensors"]
        else:
            index = {
                "metadata": {"total_size": sum(self._state[name].nbytes for name in self.weight_names)},
                "weight_map": {name: file for file, names in zip(file_names, shards, strict=True) for name in names},
            }
            (directory / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
        for file_name, names in zip(file_names, shards, strict=True):
            safetensors.torch.save_file({x: read_weight(x) for x in names}, directory / file_name, {"format": "pt"})

    def _split_into_shards(self) -> list[list[str]]:
        shards: list[list[str]] = [[]]
        shard_bytes = 0
        for name in self.weight_names:
            if shards[-1] and shard_bytes + self._state[name].nbytes > _MAX_SHARD_BYTES:
                shards.append([])
                shard_bytes = 0
            shards[-1].append(name)
            shard_bytes += self._state[name].nbytes
        return shards
