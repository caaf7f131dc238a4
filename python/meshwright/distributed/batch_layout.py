"""Maps the batches of a loader, and the arguments of a `DistModel` call, to named inputs and labels."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from meshwright.errors import InputError
from meshwright.importer.annotations import Annotation, get_annotation

#: Keys that hold labels even if `forward` has a parameter of that name, as Hugging Face models do.
_LABEL_KEYS = ("label", "labels")


class BatchLayout:
    """The structure of `example`, a batch for `layer`. An element that is a list or a tuple counts as several values.

    In a mapping whose keys name the parameters of `forward`, the other keys are labels. In any other batch, the last
    element holds the labels: if `has_loss`, unless `forward` requires it; otherwise, only if `forward` rejects it.
    """

    def __init__(self, layer: torch.nn.Module, example: Any, has_loss: bool):
        signature = inspect.signature(layer.forward)
        elements = _list_elements(example)
        values = _flatten_elements(elements)
        input_count, leading_count = len(values), len(_flatten_elements(elements[:-1]))
        may_be_label = has_loss or not _accepts_arguments(signature, *values)
        if may_be_label and leading_count and _accepts_arguments(signature, *values[:leading_count]):
            input_count = leading_count
        self._is_mapping = isinstance(example, Mapping)
        if self._is_mapping:
            names = [name for key, element in example.items() for name in _create_element_names(key, element)]
        else:
            names = _create_input_names(signature, input_count)
            label_name = "label" if "label" not in names else "loss_label"
            names += _create_element_names(label_name, elements[-1]) if input_count < len(values) else []
        keywords = _select_keywords(signature, names, has_loss) if self._is_mapping else []
        #: Whether `forward` takes the inputs by name. Otherwise it takes them in order.
        self.passes_keywords = bool(keywords)
        self._names = names
        self.input_names = keywords or names[:input_count]
        self.label_names = [name for name in names if name not in self.input_names]
        if not self.passes_keywords and not _accepts_arguments(signature, *self.input_names):
            raise InputError(f"the loader yields the inputs {self.input_names}, which do not match forward{signature}")
        #: The placements of the example's tensors, by name. They apply to every batch.
        self.annotations: dict[str, Annotation] = {
            name: annotation for name, x in zip(names, values, strict=True) if (annotation := get_annotation(x))
        }
        # A layer that computes its own loss takes the labels as optional inputs.
        optional_inputs = [name for name in keywords if name in _LABEL_KEYS]
        #: The values that a prediction may omit.
        self.optional_names = self.label_names + optional_inputs

    def bind_arguments(
        self, arguments: Sequence[Any], keyword_arguments: Mapping[str, Any], requires_labels: bool
    ) -> dict[str, Any]:
        """Returns the values by name. `arguments` may be one entire batch."""
        if self._is_mapping and len(arguments) == 1 and isinstance(arguments[0], Mapping):
            keyword_arguments = {**arguments[0], **keyword_arguments}
            arguments = []
        elif len(arguments) == 1 and isinstance(arguments[0], list | tuple):
            arguments = arguments[0]
        names, values = self._names, _flatten_elements(arguments)
        items = [*zip(names, values, strict=False)]
        for key, element in keyword_arguments.items():
            items += zip(_create_element_names(key, element), _flatten_elements([element]), strict=True)
        batch = dict(items)
        has_labels = requires_labels or batch.keys() == set(names)
        expected_names = [name for name in names if has_labels or name not in self.optional_names]
        if len(values) > len(names) or len(items) != len(expected_names) or batch.keys() != set(expected_names):
            raise InputError(
                f"the call has {len(values)} positional values and the keywords {list(keyword_arguments)}; "
                f"expected the values {expected_names}, as in the loader's batches"
            )
        return {name: self._remove_annotation(name, batch[name]) for name in expected_names}

    def _remove_annotation(self, name: str, value: Any) -> Any:
        """The compiled module applies `annotations` itself, so that its graph is the same for unannotated tensors."""
        annotation = get_annotation(value)
        if annotation is None:
            return value
        if annotation != self.annotations.get(name):
            raise InputError(
                f'"{name}" has the placements {annotation.placements} on mesh "{annotation.mesh_name}"; '
                "expected those of the loader's first batch, or an unannotated tensor"
            )
        return value.detach()


def _list_elements(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        return list(batch.values())
    return list(batch) if isinstance(batch, list | tuple) else [batch]


def _flatten_elements(elements: Sequence[Any]) -> list[Any]:
    return [value for element in elements for value in (element if isinstance(element, list | tuple) else [element])]


def _create_element_names(name: str, element: Any) -> list[str]:
    return [f"{name}.{index}" for index in range(len(element))] if isinstance(element, list | tuple) else [name]


def _create_input_names(signature: inspect.Signature, count: int) -> list[str]:
    names = [x.name for x in signature.parameters.values() if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return [names[index] if index < len(names) else f"input.{index}" for index in range(count)]


def _select_keywords(signature: inspect.Signature, names: Sequence[str], has_loss: bool) -> list[str]:
    """Returns the `names` that are keyword arguments of `forward`, or an empty list if they do not suffice."""
    if not has_loss and _accepts_arguments(signature, **dict.fromkeys(names)):
        return list(names)
    keywords = [name for name in names if name in signature.parameters and name not in _LABEL_KEYS]
    return keywords if _accepts_arguments(signature, **dict.fromkeys(keywords)) else []


def _accepts_arguments(signature: inspect.Signature, /, *arguments: Any, **keyword_arguments: Any) -> bool:
    try:
        signature.bind(*arguments, **keyword_arguments)
    except TypeError:
        return False
    return True
