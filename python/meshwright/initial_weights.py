"""Determines where each initial weight of a session comes from: the module, `load`, or an initializer."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import torch

from meshwright.errors import InputError
from meshwright.importer import ImportedModule
from meshwright.importer.initializers import sample_initial_values
from meshwright.lib._runtime import group_expert_weights

#: The components that peft and torch.compile insert into the name of a weight.
_WRAPPER_PATTERN = re.compile(r"(?<![^.])(base_layer|original_module|_orig_mod)\.")
#: peft trains a copy of each of its `modules_to_save`.
_COPY_PATTERN = re.compile(r"(?<=\.)modules_to_save\.[^.]+\.")


@dataclass
class InitialWeights:
    #: The values for the weights that `load` lacks.
    values: dict[str, torch.Tensor]
    #: Maps a weight's name in the module to its key in the Hugging Face directory.
    saved_names: dict[str, str] = field(default_factory=dict)
    #: The weights that the loss uses, and that the Hugging Face directory lacks.
    new_names: list[str] = field(default_factory=list)


def select_initial_weights(
    module: torch.nn.Module,
    imported: ImportedModule,
    module_values: Mapping[str, torch.Tensor],
    program_names: Collection[str],
    load: Path | None,
) -> InitialWeights:
    """`module_values` are the weights that are not on the meta device, and `program_names` those that the loss uses."""
    required_names = [name for name in imported.state if name in program_names]
    if load is None:
        for name in required_names:
            if name in imported.training.external_names and name not in module_values:
                raise InputError(
                    f'"{name}" is on the meta device and its initializer is unknown; '
                    "pass a checkpoint or a weights file as load"
                )
        return InitialWeights(dict(module_values))

    # Other than a head or an adapter, a required weight has no fallback, so that a file of another model is an error.
    result = InitialWeights({name: x for name, x in module_values.items() if name not in program_names})
    paths, keys = list(_find_pretrained_models(module)), _read_directory_keys(load)
    if len(paths) != 1 or not keys:
        return result
    keys = list(group_expert_weights(set(keys), set(imported.state)))
    result.saved_names = _match_keys(module.get_submodule(paths[0]), paths[0], imported, keys)
    loaded_names = {imported.canonical_names[name] for name in result.saved_names}
    adapter_prefixes = tuple(_list_adapter_prefixes(module))
    backbone_ids = _collect_backbone_ids(module.get_submodule(paths[0]))
    result.new_names = [
        name
        for name in required_names
        if name not in loaded_names
        and (name.startswith(adapter_prefixes) or id(imported.state[name]) not in backbone_ids)
    ]

    meta_weights = {name: imported.state[name] for name in result.new_names if name not in module_values}
    values = {**module_values, **sample_initial_values(module, meta_weights)}
    for name in result.new_names:
        if name not in values:
            raise InputError(
                f'{load} has no weight "{name}", which is on the meta device and whose initializer is unknown; '
                "create that weight on the CPU"
            )
        result.values[name] = values[name]
    return result


def _find_pretrained_models(module: torch.nn.Module, path: str = "") -> Iterator[str]:
    """Yields the paths of the outermost transformers models in `module`."""
    if hasattr(type(module), "base_model_prefix"):
        yield path
        return
    for name, child in module.named_children():
        yield from _find_pretrained_models(child, f"{path}.{name}" if path else name)


def _read_directory_keys(directory: Path) -> list[str]:
    """Returns no keys for a path other than a Hugging Face directory. The runtime reports any invalid file."""
    try:
        if (directory / "index.json").exists():
            return []
        if (directory / "model.safetensors").exists():
            with safetensors.safe_open(directory / "model.safetensors", "pt") as file:
                return list(file.keys())
        return list(json.loads((directory / "model.safetensors.index.json").read_bytes())["weight_map"].keys())
    except (OSError, ValueError, LookupError, TypeError, AttributeError, safetensors.SafetensorError):
        return []


def _match_keys(model: torch.nn.Module, path: str, imported: ImportedModule, keys: Collection[str]) -> dict[str, str]:
    """Maps names in the `state_dict` to `keys`. `path` is that of the transformers `model` in the module."""
    keys_by_name = {_normalize_key(key): key for key in keys}
    model_prefix, base_prefix = f"{path}." if path else "", f"{model.base_model_prefix}."
    saved_names, keys_by_weight = {}, defaultdict[str, list[str]](list)
    for name, canonical_name in imported.canonical_names.items():
        candidates = [_normalize_key(name)]
        if name.startswith(model_prefix):
            own_name = _WRAPPER_PATTERN.sub("", name.removeprefix(model_prefix))
            candidates += [own_name, own_name.removeprefix(base_prefix), base_prefix + own_name]
        if key := next((keys_by_name[x] for x in candidates if x in keys_by_name), None):
            saved_names[name] = key
            keys_by_weight[canonical_name].append(key)
    for name, tensor in imported.state.items():
        original_name = imported.canonical_names.get(_COPY_PATTERN.sub("original_module.", name), "")
        if _COPY_PATTERN.search(name) and original_name in keys_by_weight:
            # A copy that differs from its original holds the trained values of an adapter.
            original = imported.state[original_name]
            if tensor.is_meta or (not original.is_meta and torch.equal(tensor, original)):
                saved_names.setdefault(name, keys_by_weight[original_name][0])
    return saved_names


def _normalize_key(key: str) -> str:
    """Removes the prefixes of DistributedDataParallel and torch.compile, and the TensorFlow names of old BERT files."""
    key = key.replace("_orig_mod.", "").removeprefix("module.")
    return key.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def _list_adapter_prefixes(module: torch.nn.Module) -> Iterator[str]:
    for path, layer in module.named_modules():
        yield from (f"{path}.{name}." for name in getattr(type(layer), "adapter_layer_names", ()))


def _collect_backbone_ids(model: Any) -> set[int]:
    """Omits BERT's pooler, which belongs to the base model but which only some heads use and save."""
    state = model.base_model.state_dict(keep_vars=True)
    return {id(tensor) for name, tensor in state.items() if not name.startswith("pooler.")}
