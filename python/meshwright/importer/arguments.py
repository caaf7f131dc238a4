"""Separates the example arguments of `forward` into tensors, which become inputs, and constants."""

import copy
import dataclasses
import enum
import inspect
import types
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy
import torch

from meshwright.errors import ExportError
from meshwright.importer.annotations import get_annotation, set_annotation
from meshwright.importer.floats import FloatTracer

Inputs = Mapping[str, Any] | Sequence[Any]


@dataclasses.dataclass(frozen=True, slots=True)
class Argument:
    """An argument, or an element of one: a tensor, a container of `children`, or a constant."""

    #: The keys from the top level to this element, joined with dots.
    name: str
    #: The example value. A tensor is replaced by a meta tensor of the same shape and dtype.
    value: Any
    is_tensor: bool = False
    children: Mapping[Any, "Argument"] | None = None

    def iterate_leaves(self) -> Iterator["Argument"]:
        if self.children is None:
            yield self
        for child in (self.children or {}).values():
            yield from child.iterate_leaves()

    def iterate_tensors(self) -> Iterator["Argument"]:
        return (leaf for leaf in self.iterate_leaves() if leaf.is_tensor)

    def substitute_values(self, values: Mapping[str, Any]) -> Any:
        """Returns the example's value with `values`, which has all tensors and any scalars, by dotted name."""
        if self.children is None:
            return values[self.name] if self.is_tensor else values.get(self.name, self.value)
        # Dicts and lists are always copied, because forward may consume them, as with `options.pop("scale")`.
        is_copied = type(self.value) in (dict, list) or any(leaf.name in values for leaf in self.iterate_leaves())
        if not is_copied and self._has_example_scalars(self.value):
            return self.value
        elements = {key: child.substitute_values(values) for key, child in self.children.items()}
        return _replace_elements(self.value, elements)

    def _has_example_scalars(self, value: Any) -> bool:
        """Returns false if the user has assigned to a scalar in the example's container `value`."""
        if self.children is None:
            return value is self.value or not is_scalar(self.value)
        elements = get_elements(value) or {}
        return all(child._has_example_scalars(elements.get(key)) for key, child in self.children.items())


class ExampleArguments:
    """The arguments with which a module is traced: keyword arguments, or a tuple or list of positional ones.

    `forward` does not receive the `omitted_arguments`, and then need not return a loss. Their tensors remain inputs of
    the model, so that a strategy's rules for them still apply. `float_tracer` replaces some floats by further inputs.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        inputs: Inputs,
        omitted_arguments: Collection[str] = (),
        float_tracer: FloatTracer | None = None,
    ):
        self.omitted_arguments = omitted_arguments
        self._float_tracer = float_tracer
        #: Whether `call_module` has added a loss of 0 to the module's result.
        self.has_placeholder_loss = False
        parameters = inspect.signature(module.forward).parameters
        self.defaults = {name: x.default for name, x in parameters.items() if x.default is not x.empty}
        self.is_positional = isinstance(inputs, tuple | list)
        if isinstance(inputs, tuple | list):
            inputs = dict(zip(_get_positional_names(parameters, len(inputs)), inputs, strict=True))
        if not isinstance(inputs, Mapping):
            raise ExportError(
                f"inputs is a {type(inputs).__name__}; expected a mapping of forward's keyword arguments, "
                "or a tuple of its positional arguments"
            )
        self._arrays: dict[str, torch.Tensor | numpy.ndarray] = {}
        self.arguments = {name: self._parse_argument(name, value, ()) for name, value in inputs.items()}
        leaves = [leaf for argument in self.arguments.values() for leaf in argument.iterate_leaves()]
        for name, count in Counter(leaf.name for leaf in leaves).items():
            if count > 1:
                raise ExportError(f'{count} values in inputs have the dotted name "{name}"; rename a key')
        self.tensors: dict[str, torch.Tensor] = {leaf.name: leaf.value for leaf in leaves if leaf.is_tensor}
        for name in float_tracer.input_names if float_tracer else ():
            self.tensors[name] = torch.empty((), dtype=torch.float32, device="meta")
        self.numpy_names = [name for name, x in self._arrays.items() if isinstance(x, numpy.ndarray)]
        #: The placements of the inputs that were passed to `shard_tensor` outside `forward`.
        self.annotations = {name: annotation for name, x in self._arrays.items() if (annotation := get_annotation(x))}

    def call_module(self, module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> Any:
        """Calls `module` with `tensors`, in the order of `self.tensors`, in place of the example tensors."""
        leaves: dict[str, Any] = dict(zip(self.tensors, tensors, strict=True))
        if self._float_tracer:
            leaves |= self._float_tracer.create_proxies(leaves)
        values = {
            name: argument.substitute_values(leaves)
            for name, argument in self.arguments.items()
            if name not in self.omitted_arguments
        }
        result = module(*values.values()) if self.is_positional else module(**values)
        if not self.omitted_arguments or (isinstance(result, Mapping) and result.get("loss") is not None):
            return result
        self.has_placeholder_loss = True
        if isinstance(result, tuple | list):
            result = {f"output.{index}": value for index, value in enumerate(result)}
        return {
            **(result if isinstance(result, Mapping) else {"output": result}),
            "loss": torch.zeros((), device="cpu"),
        }

    def replace_values(self, leaves: Mapping[str, Any]) -> Inputs:
        """Returns the example's inputs with `leaves`, whose tensors take over the example tensors' annotations."""
        leaves = dict(leaves)
        for name, annotation in self.annotations.items():
            leaves[name] = leaves[name].detach()
            set_annotation(leaves[name], annotation)
        values = {name: argument.substitute_values(leaves) for name, argument in self.arguments.items()}
        return tuple(values.values()) if self.is_positional else values

    def get_example_tensor(self, name: str) -> torch.Tensor:
        """Returns the example's elements for input `name`."""
        array = self._arrays[name]
        return array if isinstance(array, torch.Tensor) else convert_array(array)

    def find_alias(self, name: str) -> str | None:
        """Returns the name of another input that is the same object as input `name` in the example, or None."""
        return next((other for other, x in self._arrays.items() if x is self._arrays[name] and other != name), None)

    def _parse_argument(self, name: str, value: Any, ancestors: tuple[int, ...]) -> Argument:
        if is_array(value):
            self._arrays[name] = value
            dtype = value.dtype if isinstance(value, torch.Tensor) else convert_array(value.flat[:0]).dtype
            return Argument(name, torch.empty(value.shape, dtype=dtype, device="meta"), is_tensor=True)
        elements = None if id(value) in ancestors else get_elements(value)
        if elements is None:
            return Argument(name, copy.copy(value) if isinstance(value, set | bytearray | numpy.ndarray) else value)
        ancestors = (*ancestors, id(value))
        children = {key: self._parse_argument(f"{name}.{key}", x, ancestors) for key, x in elements.items()}
        return Argument(name, value, children=children)


def is_array(value: object) -> bool:
    """Returns whether `value` is a tensor or a numeric NumPy array."""
    return isinstance(value, torch.Tensor) or (isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc")


def is_scalar(value: object) -> bool:
    """Returns whether `value` is an immutable constant that may differ between batches."""
    return isinstance(value, int | float | str | None | enum.Enum | numpy.number | numpy.bool_)


def convert_array(array: Any) -> torch.Tensor:
    """Converts a NumPy array of any strides and byte order, a number or a list of numbers to a CPU tensor."""
    if isinstance(array, numpy.ndarray):
        flags = array.flags
        if not (flags.c_contiguous and flags.writeable and array.dtype.isnative):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(array)
    return torch.as_tensor(array, device="cpu")


def get_elements(value: Any) -> Mapping[Any, Any] | None:
    """Returns the items of a container or the attributes of an object, or None for any other value."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if callable(value) or is_array(value) or isinstance(value, enum.Enum | types.ModuleType):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return getattr(value, "__dict__", None) or None


def _replace_elements(container: Any, elements: dict[Any, Any]) -> Any:
    """Returns a copy of `container` whose items or attributes are `elements`."""
    if isinstance(container, tuple) and hasattr(container, "_make"):
        return container._make(elements.values())
    if isinstance(container, tuple | list):
        return type(container)(elements.values())
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return elements
    # A shallow copy of a mapping class other than dict may share its items with the original.
    is_wrapper = isinstance(container, Mapping) and not isinstance(container, dict)
    result = copy.deepcopy(container, {id(x): x for x in container.values()}) if is_wrapper else copy.copy(container)
    for key, element in elements.items():
        if isinstance(result, MutableMapping):
            result[key] = element
        else:
            object.__setattr__(result, key, element)
    return result


def _get_positional_names(parameters: Mapping[str, inspect.Parameter], count: int) -> list[str]:
    names = []
    for name, parameter in parameters.items():
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            names.append(name)
        elif parameter.kind == parameter.VAR_POSITIONAL:
            names += [f"{name}.{index}" for index in range(count)]
    if len(names) < count:
        raise ExportError(f"inputs has {count} positional arguments, but forward takes at most {len(names)}")
    return names[:count]
