"""Converts between a trainer's state and the flat `state_dict` of a `DistModel`.

A weight has its name in the layer. An optimizer state has the name of its parameter and its key in torch.optim, as in
"linear.weight.exp_avg".
"""

from collections.abc import Mapping
from typing import Any

import torch

from meshwright.errors import InputError
from meshwright.optimizers import Optimizers, list_optimizers
from meshwright.trainer import Trainer


class FlatState:
    """The state of `trainer`, which was compiled from `module` and `optimizer`."""

    def __init__(self, trainer: Trainer, module: torch.nn.Module, optimizer: Optimizers | None):
        self._trainer = trainer
        self._weight_shapes = {name: getattr(value, "shape", None) for name, value in module.state_dict().items()}
        names = {parameter: name for name, parameter in module.named_parameters()}
        #: For each optimizer, the name of the parameter that each index in its `state_dict` refers to.
        self._parameter_names = [
            [names[parameter] for group in x.param_groups for parameter in group["params"]]
            for x in list_optimizers(optimizer)
        ] or [list(names.values())]

    def read_optimizer_state(self) -> dict[str, Any]:
        _, states = self._read_state_dicts()
        return {f"{name}.{key}": value for name, state in states.items() for key, value in state.items()}

    def write_entries(self, entries: Mapping[str, Any]) -> None:
        """Replaces the weights and optimizer states in `entries`, after validating all names and shapes."""
        weights = {name: value for name, value in entries.items() if name in self._weight_shapes}
        state_dicts, states = self._read_state_dicts() if len(weights) < len(entries) else ([], {})
        for name, value in entries.items():
            if name in weights:
                _check_shape(name, value, self._weight_shapes[name])
                continue
            parameter_name, _, key = name.rpartition(".")
            state = states.get(parameter_name, {})
            if key not in state:
                raise InputError(f'"{name}" is neither a weight nor an optimizer state; expected a key of state_dict()')
            # SGD has no momentum buffer before its first step.
            if value is not None or key != "momentum_buffer":
                _check_shape(name, value, torch.Size() if key == "step" else self._weight_shapes[parameter_name])
            state[key] = value
        if state_dicts:
            self._trainer.load_optimizer_state_dict(state_dicts)
        if weights:
            self._trainer.load_state_dict(weights, strict=False)

    def _read_state_dicts(self) -> tuple[list[Any], dict[str, dict[str, Any]]]:
        """Returns the `state_dict` of each optimizer, and the states in them by parameter name."""
        result = self._trainer.optimizer_state_dict()
        state_dicts = result if isinstance(result, list) else [result]
        return state_dicts, {
            names[index]: state
            for names, state_dict in zip(self._parameter_names, state_dicts, strict=True)
            for index, state in state_dict["state"].items()
        }


def _check_shape(name: str, value: object, expected_shape: torch.Size | None) -> None:
    if expected_shape is not None and (not isinstance(value, torch.Tensor) or value.shape != expected_shape):
        actual = f"has shape {list(value.shape)}" if isinstance(value, torch.Tensor) else f"is a {type(value).__name__}"
        raise InputError(f'"{name}" {actual}; expected a tensor of shape {list(expected_shape)}')
