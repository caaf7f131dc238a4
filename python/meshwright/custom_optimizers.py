"""Translates a parameter group of a user-defined, element-wise optimizer to functions in MLIR."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from meshwright.errors import InputError
from meshwright.importer.graph import UnsupportedError
from meshwright.importer.optimizer_steps import ElementTensor, record_step

#: The attributes of an optimizer that `record_step` replaces.
_BASE_ATTRIBUTES = {"state", "param_groups"}


@dataclass(frozen=True)
class UpdateFunction:
    text: str
    coefficients: list[float]


class CustomUpdate:
    """The update of `parameter`, and of the other parameters of its group that the optimizer cannot distinguish.

    Besides its tensors, the optimizer may keep only constants and step counters: in the parameter's state, in the
    group, or in its own attributes. Any step can therefore be recorded from the number of earlier updates alone.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, group_index: int, parameter: torch.Tensor):
        self._optimizer, self._group_index, self._parameter = optimizer, group_index, parameter
        group, attributes = optimizer.param_groups[group_index], _get_attributes(optimizer)
        with self._convert_errors():
            if any(isinstance(x, torch.nn.Parameter) for x in _list_elements(attributes)):
                raise UnsupportedError("an attribute that lists parameters", remedy="use parameter groups")
            first = record_step(optimizer, group, parameter, {}, {})
            first_group, first_attributes = first.optimizer.param_groups[0], _get_attributes(first.optimizer)
            second = record_step(optimizer, first_group, parameter, first.state, first_attributes)
            self._state = first.state
            #: The keys of the step counters in the parameter's state, and in the group.
            self.state_counters = _find_counters(first.state, second.state)
            self.group_counters = _find_counters(first_group, second.optimizer.param_groups[0])
            self._attribute_counters = _find_counters(first_attributes, _get_attributes(second.optimizer))
            counts = [first_group[key] for key in self.group_counters]
            counts += [first_attributes[key] for key in self._attribute_counters]
            if not optimizer.state and any(count != 1 for count in counts):
                raise UnsupportedError("a step counter that does not start at 0")
        self.reads_shape = first.recorder.reads_shape or second.recorder.reads_shape

    def create_host_state(self, update_count: int) -> dict[str, Any]:
        """Returns the entries of the parameter's state that are not stored tensors."""
        return {key: x for key, x in self._create_state(update_count).items() if not isinstance(x, ElementTensor)}

    def record_function(self, name: str, update_count: int, offset: int, *, reads_input: bool) -> UpdateFunction:
        """Returns the update that follows `update_count` others, of which the first `offset` skipped the parameter."""
        group = self._optimizer.param_groups[self._group_index] | dict.fromkeys(self.group_counters, update_count)
        state = self._create_state(update_count - offset) if update_count > offset else {}
        with self._convert_errors():
            step = record_step(
                self._optimizer, group, self._parameter, state, dict.fromkeys(self._attribute_counters, update_count)
            )
            if step.recorder.reads_shape and not self.reads_shape:
                raise UnsupportedError("reading the parameter's shape only in later steps")
            return UpdateFunction(step.format_function(name, reads_input=reads_input), step.recorder.coefficients)

    def _create_state(self, update_count: int) -> dict[str, Any]:
        return self._state | {key: self._state[key] + (update_count - 1) for key in self.state_counters}

    @contextlib.contextmanager
    def _convert_errors(self) -> Iterator[None]:
        prefix = f"cannot compile {type(self._optimizer).__name__}.step"
        try:
            yield
        except UnsupportedError as error:
            raise InputError(f"{prefix}: {error.format_message('')}") from error
        except Exception as error:  # The user's code may raise any exception.
            raise InputError(f"{prefix}, which must update each element independently: {error!r}") from error


def _get_attributes(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return {name: value for name, value in vars(optimizer).items() if name not in _BASE_ATTRIBUTES}


def _list_elements(container: object) -> list[Any]:
    return [x for leaf in tree_leaves(container) for x in (leaf if isinstance(leaf, set | frozenset) else [leaf])]


def _find_counters(first: Mapping[str, Any], second: Mapping[str, Any]) -> Sequence[str]:
    """Returns the keys whose values grow by 1 in the second step. No other value may change."""
    counters = []
    for key, value in second.items():
        previous = first.get(key)
        if (
            key == "params"
            or value is previous
            or isinstance(value, ElementTensor) & isinstance(previous, ElementTensor)
        ):
            continue
        numbers: list[Any] = [x.item() if type(x) is torch.Tensor and x.numel() == 1 else x for x in (previous, value)]
        if any(isinstance(x, torch.Tensor) for x in numbers):
            raise UnsupportedError(f'the tensor "{key}"', remedy="create it in the first step with torch.zeros_like")
        if numbers[0] == numbers[1]:
            continue
        if not all(isinstance(x, int | float) for x in numbers) or numbers[1] - numbers[0] != 1:
            raise UnsupportedError(f'changing "{key}" in each step', remedy="compute it from a step counter")
        counters.append(key)
    return counters
