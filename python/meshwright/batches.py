"""Checks a batch against the example arguments, and converts its tensors for the runtime."""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from meshwright.errors import InputError
from meshwright.importer.arguments import (
    Argument,
    ExampleArguments,
    Inputs,
    convert_array,
    get_elements,
    is_array,
    is_scalar,
)

RUNTIME_DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool})


class Batch(NamedTuple):
    #: A dense CPU tensor for each input of the model.
    tensors: dict[str, torch.Tensor]
    #: The arguments that `forward` does not receive. Their tensors are zeros.
    omitted_arguments: tuple[str, ...] = ()
    #: The dotted name and the value of each scalar that differs from the example's, sorted by name.
    scalars: tuple[tuple[str, Any], ...] = ()

    def describe_scalars(self, excluded_names: Collection[str] = ()) -> tuple[tuple[str, str], ...]:
        """Returns a key that, unlike `scalars`, distinguishes 1 from 1.0 and True, and under which NaN equals NaN."""
        return tuple([(name, repr(value)) for name, value in self.scalars if name not in excluded_names])


class BatchConverter:
    """Validates the keys, structure and non-tensor values of a batch. The runtime validates dtypes."""

    def __init__(self, example: ExampleArguments):
        self._arguments = example.arguments
        self._defaults = example.defaults
        self._is_positional = example.is_positional
        self._example_tensors = example.tensors

    def convert_batch(self, batch: Inputs, *, allows_omissions: bool = False) -> Batch:
        """Returns the inputs of the model, or raises `InputError`."""
        tensors: dict[str, torch.Tensor] = {}
        scalars: dict[str, Any] = {}
        values = batch if type(batch) is dict else self._bind_argument_names(batch, allows_omissions)
        for name, value in values.items():
            if allows_omissions and value is None and name in self._arguments and self._arguments[name].is_tensor:
                continue
            argument = self._arguments.get(name)
            if argument is None:
                if name not in self._defaults or not _is_equal(value, self._defaults[name]):
                    raise InputError(
                        f'the batch has "{name}", which the example inputs lacked, so the model does not use it; '
                        "add it to the inputs of compile, or remove it from the batch"
                    )
            elif argument.is_tensor:
                tensors[name] = _convert_tensor(name, value)
            else:
                _convert_argument(argument, value, tensors, scalars)
        sorted_scalars = tuple(sorted(scalars.items())) if scalars else ()
        if len(tensors) == len(self._example_tensors):
            return Batch(tensors, (), sorted_scalars)
        if not allows_omissions or not tensors:
            names = list(self._example_tensors)
            missing_name = next(name for name in names if name not in tensors)
            raise InputError(f'the batch has no "{missing_name}"; expected the inputs {names}')
        return self._fill_omitted_inputs(tensors)._replace(scalars=sorted_scalars)

    def _fill_omitted_inputs(self, tensors: dict[str, torch.Tensor]) -> Batch:
        omitted = [x for x in self._arguments.values() if any(t.name not in tensors for t in x.iterate_tensors())]
        if self._is_positional:
            names = list(self._arguments)
            omitted = list(self._arguments.values())[names.index(omitted[0].name) :]
            if given := [t.name for x in omitted for t in x.iterate_tensors() if t.name in tensors]:
                raise InputError(
                    f'the batch omits "{omitted[0].name}" but has "{given[0]}"; omit only trailing elements'
                )
        # Micro-batches need all inputs to have the same batch size.
        batch_sizes = {self._example_tensors[name].shape[:1]: tensor.shape[:1] for name, tensor in tensors.items()}
        for name, example in self._example_tensors.items():
            if name not in tensors:
                shape = batch_sizes.get(example.shape[:1], example.shape[:1]) + example.shape[1:]
                tensors[name] = torch.zeros(shape, dtype=example.dtype, device="cpu")
        return Batch(tensors, tuple(argument.name for argument in omitted))

    def _bind_argument_names(self, batch: Inputs, allows_omissions: bool) -> Mapping[str, Any]:
        if isinstance(batch, Mapping):
            return batch
        names = list(self._arguments)
        if not self._is_positional or not isinstance(batch, tuple | list):
            expected = "a tuple of" if self._is_positional else "a mapping with the keys"
            raise InputError(f"the batch is a {type(batch).__name__}; expected {expected} {names}, like the example")
        if len(batch) > len(names) or (len(batch) < len(names) and not allows_omissions):
            raise InputError(f"the batch has {len(batch)} elements; expected {len(names)}, for {names}")
        return dict(zip(names, batch, strict=False))


def create_capsule(name: str, value: Any) -> object:
    """Returns a DLPack capsule of `value` as a dense CPU tensor."""
    return to_dlpack(_convert_tensor(name, value))


def convert_example(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Returns an example input as a dense CPU tensor. A meta tensor becomes ones."""
    return _convert_tensor(name, torch.ones_like(tensor, device="cpu") if tensor.is_meta else tensor)


def _convert_tensor(name: str, value: Any) -> torch.Tensor:
    try:
        tensor = value if isinstance(value, torch.Tensor) else convert_array(value)
        if tensor.dtype in RUNTIME_DTYPES:
            if tensor.requires_grad or not tensor.is_cpu:
                tensor = tensor.detach().cpu()
            if tensor.layout != torch.strided or tensor.is_nested:
                raise TypeError(f"its layout is {'nested' if tensor.is_nested else tensor.layout}")
            return tensor.contiguous()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f'"{name}" cannot be converted to a dense CPU tensor: {error}') from None
    raise InputError(f'"{name}" must be float32, bfloat16, float16, int64, int32 or bool, but is {tensor.dtype}')


def _convert_argument(
    argument: Argument, value: Any, tensors: dict[str, torch.Tensor], scalars: dict[str, Any]
) -> None:
    if argument.is_tensor:
        tensors[argument.name] = _convert_tensor(argument.name, value)
    elif argument.children is None:
        if value is argument.value:
            return
        if is_scalar(value) and is_scalar(argument.value):
            if repr(value) != repr(argument.value):
                scalars[argument.name] = value
        elif not _is_equal(value, argument.value):
            actual = "a tensor" if is_array(value) else reprlib.repr(value)
            raise InputError(
                f'"{argument.name}" is {actual}, but the model was compiled with {reprlib.repr(argument.value)}; '
                "a value that varies must be a tensor in the inputs of compile and in every batch, "
                "or else a bool, int, float, str or None in both"
            )
    else:
        elements = get_elements(value)
        if elements is None or elements.keys() != argument.children.keys():
            actual = f"is a {type(value).__name__}" if elements is None else f"has the keys {list(elements)}"
            raise InputError(f'"{argument.name}" {actual}; expected the keys {list(argument.children)} of the example')
        # Iteration order is part of the graph, as in `torch.cat(list(features.values()))`.
        if list(elements) != list(argument.children):
            raise InputError(
                f'"{argument.name}" has the key order {list(elements)}; expected {list(argument.children)}'
            )
        for key, child in argument.children.items():
            _convert_argument(child, elements[key], tensors, scalars)


def _is_equal(value: Any, expected: Any) -> bool:
    """Compares two non-tensor arguments. NaN equals NaN."""
    if is_array(value) or is_array(expected):
        return False
    if isinstance(value, numpy.ndarray) or isinstance(expected, numpy.ndarray):
        return numpy.array_equal(value, expected)
    return bool(value == expected or (value != value and expected != expected))
