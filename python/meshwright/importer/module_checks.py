"""Rejects modules with state that a traced graph omits: gradient hooks, aliased or unsupported parameters."""

import itertools
from collections.abc import Mapping

import torch
from torch.nn.modules import module as module_internals

from meshwright.errors import ExportError

_HOOK_REMEDY = "which is not supported; remove it, or express its effect in forward with detach()"


def check_module(module: torch.nn.Module, state: Mapping[str, torch.Tensor]) -> None:
    """Raises `ExportError` unless `module`, whose `state_dict` holds the tensors `state`, can be traced."""
    _check_parameters(module, state)
    _check_gradient_hooks(module)
    check_shared_memory(state)


def check_shared_memory(tensors: Mapping[str, torch.Tensor]) -> None:
    """Rejects a tensor that shares elements with a distinct trainable tensor, whose updates it would not receive."""
    unique_tensors = {id(x): (name, x) for name, x in reversed(list(tensors.items())) if x.layout == torch.strided}
    byte_ranges = sorted((*_get_byte_range(x), name) for name, x in unique_tensors.values() if x.numel())
    for index, (address_space, _, end, name) in enumerate(byte_ranges):
        for other_address_space, other_start, _, other_name in itertools.islice(byte_ranges, index + 1, None):
            if other_address_space != address_space or other_start >= end:
                break
            first, second = tensors[name], tensors[other_name]
            if (first.requires_grad or second.requires_grad) and _have_shared_elements(first, second):
                raise ExportError(
                    f'"{name}" and "{other_name}" are different tensors that share memory, which is not supported; '
                    "assign one Parameter to both names to tie them, or clone one"
                )


def _check_parameters(module: torch.nn.Module, state: Mapping[str, torch.Tensor]) -> None:
    stored_ids = {id(tensor) for tensor in state.values()}
    for name, parameter in module.named_parameters():
        if torch.nn.parameter.is_lazy(parameter):
            raise ExportError(f'"{name}" is uninitialized; call the module once before exporting it')
        if parameter.requires_grad and id(parameter) not in stored_ids:
            raise ExportError(
                f'"{name}" is trained, but a state_dict hook or override replaces or omits it; '
                "remove the hook, or set requires_grad to False"
            )
    for name, tensor in state.items():
        if tensor.requires_grad and tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ExportError(
                f'"{name}" is {tensor.dtype}, but a trained weight must be float32, bfloat16 or float16; '
                "convert the module with float()"
            )


def _check_gradient_hooks(module: torch.nn.Module) -> None:
    if module_internals._global_backward_hooks or module_internals._global_backward_pre_hooks:
        raise ExportError(f"a global module backward hook is registered, {_HOOK_REMEDY}")
    for name, submodule in module.named_modules():
        if submodule._backward_hooks or submodule._backward_pre_hooks:
            raise ExportError(f'module "{name or type(module).__name__}" has a backward hook, {_HOOK_REMEDY}')
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and (parameter._backward_hooks or parameter._post_accumulate_grad_hooks):
            raise ExportError(f'parameter "{name}" has a gradient hook, {_HOOK_REMEDY}')


def _get_byte_range(tensor: torch.Tensor) -> tuple[str, int, int]:
    """Returns the address space of `tensor`, and the byte range from its first to its last element."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    address_space = f"meta {tensor.untyped_storage()._cdata}" if tensor.is_meta else str(tensor.device)
    start = int(tensor.storage_offset()) * tensor.element_size() if tensor.is_meta else tensor.data_ptr()
    return address_space, start, start + extent * tensor.element_size()


def _have_shared_elements(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Requires overlapping byte ranges, with `first` at the lower address. Column slices overlap without sharing."""
    (_, start, first_end), (_, second_start, second_end) = _get_byte_range(first), _get_byte_range(second)
    element_size = first.element_size()
    if start == second_start or element_size != second.element_size():
        return True
    is_used = torch.zeros((max(first_end, second_end) - start) // element_size, dtype=torch.bool, device="cpu")
    is_used.as_strided(first.shape, first.stride()).fill_(True)
    return bool(is_used.as_strided(second.shape, second.stride(), (second_start - start) // element_size).any())
