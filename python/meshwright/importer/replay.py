"""Replays a module's initialization methods on a copy, to recover the values that meta tensors do not store."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

#: A submodule, and a call that initializes it or its descendants; the call is None if the method is unknown.
InitializationStep = tuple[torch.nn.Module, Callable[[], object] | None]


def copy_to_meta(module: torch.nn.Module) -> torch.nn.Module:
    """Copies the module tree with new meta tensors. Tied weights become separate tensors."""
    result = object.__new__(type(module))
    attributes = {name: x.copy() if isinstance(x, dict | list | set) else x for name, x in vars(module).items()}
    attributes |= {name: _create_meta_tensor(x) for name, x in attributes.items() if isinstance(x, torch.Tensor)}
    attributes["_modules"] = {name: x if x is None else copy_to_meta(x) for name, x in module._modules.items()}
    attributes["_buffers"] = {name: x if x is None else _create_meta_tensor(x) for name, x in module._buffers.items()}
    attributes["_parameters"] = {
        name: x if x is None else torch.nn.Parameter(_create_meta_tensor(x), x.requires_grad)
        for name, x in module._parameters.items()
    }
    vars(result).update(attributes)
    return result


def list_initialization_steps(module: torch.nn.Module) -> list[InitializationStep]:
    """Lists the calls in the order of construction: `reset_parameters`, `_init_weights`, then peft's adapters."""
    reset_steps: list[InitializationStep] = []
    override_steps: list[InitializationStep] = []
    adapter_steps: list[InitializationStep] = []

    def collect_steps(
        submodule: torch.nn.Module, init_weights: Callable[..., object] | None, configs: Mapping[str, Any]
    ) -> None:
        own_method = _get_method(submodule, "_init_weights")
        takes_module = own_method is not None and bool(inspect.signature(own_method).parameters)
        init_weights = own_method if takes_module else init_weights
        configs = vars(submodule).get("peft_config", configs)
        # peft's `modules_to_save` are copies of a module of the base model, and have its initial values.
        adapter_names = set(getattr(type(submodule), "adapter_layer_names", ())) - {"modules_to_save"}
        for name, child in submodule.named_children():
            collect_steps(child, None if name in adapter_names else init_weights, configs)
        if reset := _get_reset_method(submodule):
            reset_steps.append((submodule, reset))
        if own_method and not takes_module:
            override_steps.append((submodule, own_method))
        if adapter_names:
            adapter_steps.extend(_list_adapter_steps(submodule, configs))
        elif init_weights:
            override_steps.append((submodule, partial(init_weights, submodule)))

    collect_steps(module, None, {})
    return reset_steps + override_steps + adapter_steps


def recompute_buffer(module: torch.nn.Module, target: str) -> torch.Tensor | None:
    """Returns the initial values of the meta buffer `target`, or None unless initialization is deterministic."""
    path, _, name = target.rpartition(".")

    def initialize_buffer(fill_value: int) -> torch.Tensor:
        for key, buffer in owner.named_buffers(recurse=False, remove_duplicate=False):
            owner._buffers[key] = torch.full_like(buffer, fill_value, device="cpu")
        for step in steps:
            step()
        return owner.get_buffer(name)

    try:
        original = module.get_submodule(path)
    except AttributeError:
        return None
    if name not in original._buffers:
        return None
    owner = copy_to_meta(original)
    steps = [reset] if (reset := _get_reset_method(owner)) else []
    parts = path.split(".")
    ancestors = [owner, *(module.get_submodule(".".join(parts[:count])) for count in reversed(range(len(parts))))]
    for ancestor in ancestors:
        if (init_weights := _get_method(ancestor, "_init_weights")) is None:
            continue
        if inspect.signature(init_weights).parameters:
            steps.append(partial(init_weights, owner))
        elif ancestor is owner:
            steps.append(init_weights)
        break
    with isolate_initialization("cpu"):
        # Equal results for two fill values show that the steps overwrite the buffer deterministically.
        first, second = initialize_buffer(0), initialize_buffer(1)
    return first if not first.is_meta and torch.equal(first, second) else None


@contextlib.contextmanager
def isolate_initialization(device: str) -> Iterator[None]:
    """Creates tensors on `device`, and restores the state of PyTorch's random generator afterwards."""
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device(device):
        yield


def _get_method(module: torch.nn.Module, name: str) -> Callable[..., object] | None:
    """Returns the method `name` of `module`, ignoring those that a wrapper's `__getattr__` forwards."""
    return getattr(module, name) if hasattr(type(module), name) else None


def _get_reset_method(module: torch.nn.Module) -> Callable[..., object] | None:
    return _get_method(module, "reset_parameters") or _get_method(module, "_reset_parameters")


def _create_meta_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _list_adapter_steps(layer: Any, configs: Mapping[str, Any]) -> Iterator[InitializationStep]:
    if not configs or not hasattr(type(layer), "reset_lora_parameters"):
        yield from ((child, None) for name, child in layer.named_children() if name in layer.adapter_layer_names)
        return
    for adapter in layer.r:
        method = configs[adapter].init_lora_weights
        # The other methods, such as PiSSA, read and change the base weight.
        is_known = method in (True, False, "gaussian")
        yield layer, partial(layer.reset_lora_parameters, adapter, method) if is_known else None
