"""Makes a trace preserve the gradients of eager PyTorch, and rejects the calls for which it cannot."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn
from unittest import mock

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_map_only

from meshwright.errors import ExportError
from meshwright.importer.diagnostics import PACKAGE_DIRECTORY, TORCH_DIRECTORY, create_unsupported_error

_ASSIGNMENT_METHODS = {"__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}
_DEVICE_TRANSFERS = {"to", "type_as", "copy_", "__setitem__"}
_DROPOUT_NAMES = {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "dropout2d", "dropout3d"}
_REMOVE_HOOK = "express the hook's effect in forward with detach()"
_RETURN_LOSS = "return the loss, which Meshwright differentiates"
#: Maps a function to the feature and the remedy in its error message.
_UNSUPPORTED_CALLS: dict[object, tuple[str, str]] = {
    torch.Tensor.register_hook: ("a gradient hook", _REMOVE_HOOK),
    torch.Tensor.register_post_accumulate_grad_hook: ("a gradient hook", _REMOVE_HOOK),
    torch.Tensor.backward: ("calling backward() in forward", _RETURN_LOSS),
    torch.autograd.backward: ("calling backward() in forward", _RETURN_LOSS),
    torch.autograd.grad: ("calling torch.autograd.grad in forward", _RETURN_LOSS),
}
_USE_OUT_OF_PLACE_OP = "use an out-of-place op"


class _AutogradGuard(torch.overrides.TorchFunctionMode):
    """Intercepts autograd features that a traced graph drops.

    `no_grad`, `.data` and a temporarily frozen parameter are rewritten to `detach`, which the graph preserves. Hooks,
    custom backward functions and in-place writes that bypass autograd are rejected.
    """

    def __init__(self) -> None:
        super().__init__()
        #: Storages of tensors that require a gradient: all that were seen, and those that an op has consumed.
        self._differentiable_storages: set[StorageWeakRef] = set()
        self._consumed_storages: set[StorageWeakRef] = set()
        #: Differentiable storages that were written through a detached alias, with the error for any later use.
        self._overwritten_storages: dict[StorageWeakRef, ExportError] = {}
        #: The parameters whose `requires_grad` forward has inverted, by `id`, with the error if it is not restored.
        #: The flag of the tensor itself never changes, because the tracers read it.
        self.toggled_parameters: dict[int, ExportError] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        property_name = getattr(getattr(func, "__self__", None), "__name__", "")
        if "requires_grad" in (name.removesuffix("_"), property_name) and isinstance(args[0], torch.nn.Parameter):
            return self._access_requires_grad(name, *args, **kwargs)
        if name == "__get__" and property_name == "data":
            func, name = torch.Tensor.detach, "detach"
        elif name == "__get__":
            result = func(*args)
            is_user_code = not sys._getframe(1).f_code.co_filename.startswith((TORCH_DIRECTORY, PACKAGE_DIRECTORY))
            return _HookGuard(result) if property_name == "grad_fn" and result and is_user_code else result
        _check_call(func, name, property_name, args, kwargs)
        if _is_inactive_dropout(name, args, kwargs):
            return args[0]

        # Other modes would intercept each query of a tensor's metadata, which is slow.
        with torch._C.DisableTorchFunction():
            tensors = _list_dense_tensors((args, kwargs))
            mixes_devices = len({x.device.type == "meta" for x in tensors}) > 1
            storages = self._track_differentiable_storages(tensors)
            needs_detach = bool(storages) and not torch.is_grad_enabled()
            frozen_ids = self._find_frozen_parameters(tensors)
            detached = [x for x in tensors if needs_detach or id(x) in frozen_ids or not x.requires_grad]
            aliases = [(x, x._version) for x in detached if _get_storage(x) in self._differentiable_storages]
        if mixes_devices and name not in _DEVICE_TRANSFERS:
            # A module on the meta device keeps its constants on the CPU, and PyTorch rejects ops that mix the two.
            args, kwargs = tree_map_only(torch.Tensor, _move_to_meta, (args, kwargs))
        if needs_detach:
            _check_call_without_grad(name, args)
            result = _call_detached(func, args, kwargs, lambda x: x.requires_grad)
        elif frozen_ids:
            result = _call_detached(func, args, kwargs, lambda x: id(x) in frozen_ids)
        else:
            result = func(*args, **kwargs)

        with torch._C.DisableTorchFunction():
            outputs = _list_dense_tensors(result) if storages else []
            if any(x.requires_grad for x in outputs):
                self._consumed_storages |= storages - {_get_storage(x) for x in outputs}
            for alias, version in aliases:
                if alias._version != version:
                    self._record_alias_write(_get_storage(alias))
        return result

    def _access_requires_grad(self, name: str, parameter: torch.Tensor, requires_grad: bool = True) -> object:
        """Reads or sets the flag of `parameter` as forward sees it. peft's `disable_adapter` clears and restores it."""
        if name == "__get__":
            return parameter.requires_grad != (id(parameter) in self.toggled_parameters)
        if requires_grad == parameter.requires_grad:
            self.toggled_parameters.pop(id(parameter), None)
        elif id(parameter) not in self.toggled_parameters:
            self.toggled_parameters[id(parameter)] = create_unsupported_error(
                "changing a parameter's requires_grad in forward", "set it before exporting"
            )
        return None if name == "__set__" else parameter

    def _find_frozen_parameters(self, tensors: Iterable[torch.Tensor]) -> set[int]:
        """Returns the ids of the trained parameters among `tensors` that forward has frozen."""
        toggled = [x for x in tensors if id(x) in self.toggled_parameters]
        for parameter in toggled:
            if not parameter.requires_grad and torch.is_grad_enabled():
                raise self.toggled_parameters[id(parameter)]
        return {id(x) for x in toggled if x.requires_grad}

    def _track_differentiable_storages(self, tensors: Iterable[torch.Tensor]) -> set[StorageWeakRef]:
        storages = set()
        for tensor in tensors:
            if tensor.requires_grad:
                storages.add(storage := _get_storage(tensor))
                if storage in self._overwritten_storages:
                    raise self._overwritten_storages[storage]
                if isinstance(tensor, torch.nn.Parameter):
                    self._consumed_storages.add(storage)
        self._differentiable_storages |= storages
        return storages

    def _record_alias_write(self, storage: StorageWeakRef) -> None:
        """Allows the write only if the differentiable tensor has no other use, as in `f(x).detach().div_(2)`."""
        self._overwritten_storages[storage] = create_unsupported_error(
            "changing a tensor that has a gradient through .data, detach() or no_grad", _USE_OUT_OF_PLACE_OP
        )
        if storage in self._consumed_storages:
            raise self._overwritten_storages[storage]


class _HookGuard:
    """Wraps a `grad_fn`, on which hooks can be registered without a call that `_AutogradGuard` sees."""

    def __init__(self, node: object):
        self._node = node

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)

    @property
    def next_functions(self) -> tuple[tuple[object, int], ...]:
        return tuple((node and _HookGuard(node), index) for node, index in self.__getattr__("next_functions"))

    def register_hook(self, hook: object) -> NoReturn:
        raise create_unsupported_error("a gradient hook", _REMOVE_HOOK)

    register_prehook = register_hook


def _is_inactive_dropout(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Returns whether eager mode would return `args[0]` itself, which the tracers replace by a copy."""
    if name not in _DROPOUT_NAMES or not args:
        return False
    options = dict(zip(("p", "training"), args[1:], strict=False)) | dict(kwargs)
    probability, is_training = options.get("p"), options.get("training", options.get("train", True))
    return isinstance(probability, int | float) and (probability == 0 or (not is_training and 0 <= probability <= 1))


def _call_detached(
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    should_detach: Callable[[torch.Tensor], bool],
) -> Any:
    """Calls `func` with detached operands. An op that returns its operand, such as `x.float()`, keeps its gradient."""
    pairs: list[tuple[torch.Tensor, torch.Tensor]] = []

    def detach_operand(tensor: torch.Tensor) -> torch.Tensor:
        pairs.append((tensor, tensor.detach() if should_detach(tensor) else tensor))
        return pairs[-1][1]

    args, kwargs = tree_map_only(torch.Tensor, detach_operand, (args, kwargs))
    result = func(*args, **kwargs)
    return next((original for original, detached in pairs if detached is result), result)


def _check_call(func: object, name: str, property_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    if func in _UNSUPPORTED_CALLS:
        raise create_unsupported_error(*_UNSUPPORTED_CALLS[func])
    if name == "__set__" and property_name in ("data", "grad"):
        raise create_unsupported_error(f"assigning to a tensor's .{property_name}", "compute a new tensor instead")
    # The tracer runs some in-place ops on a real tensor, which is neither a weight nor created by forward.
    if _is_write(name, args) and not is_fake(args[0]) and name not in ("__set__", "requires_grad_"):
        raise create_unsupported_error("changing a tensor that outlives the call of forward", _USE_OUT_OF_PLACE_OP)


def _check_call_without_grad(name: str, args: Sequence[Any]) -> None:
    # Only the forward of an autograd.Function disables both reverse-mode and forward-mode gradients.
    if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
        raise create_unsupported_error("a torch.autograd.Function", "express it with differentiable ops and detach()")
    if _is_write(name, args) and args[0].requires_grad:
        raise create_unsupported_error("changing a tensor that has a gradient under no_grad", _USE_OUT_OF_PLACE_OP)


def _is_write(name: str, args: Sequence[Any]) -> bool:
    is_in_place = name in _ASSIGNMENT_METHODS or (name.endswith("_") and not name.endswith("__"))
    return is_in_place and bool(args) and isinstance(args[0], torch.Tensor)


def _list_dense_tensors(tree: object) -> list[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        return [tree] if tree.layout == torch.strided else []
    elements = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list | tuple) else ()
    return [tensor for element in elements for tensor in _list_dense_tensors(element)]


def _move_to_meta(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_meta or tensor.dim() == 0 else tensor.to("meta")


def _get_storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


@contextlib.contextmanager
def preserve_eager_semantics() -> Iterator[None]:
    """Makes the `forward` call that is traced in this context behave as in eager mode, or raise `ExportError`."""
    # nn.Transformer reads a mask's elements only to compute an optional is_causal hint.
    causal_hint_patch = mock.patch(
        "torch.nn.modules.transformer._detect_is_causal_mask", lambda mask, is_causal=None, size=None: bool(is_causal)
    )
    # A NumPy array in the example reaches forward as a tensor.
    from_numpy = torch.from_numpy
    numpy_patch = mock.patch("torch.from_numpy", lambda x: x if isinstance(x, torch.Tensor) else from_numpy(x))
    with causal_hint_patch, numpy_patch, _AutogradGuard() as guard:
        yield
    for error in guard.toggled_parameters.values():
        raise error
