"""Translates torch.optim optimizers to a strategy, and reads their hyperparameters before each step."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch.optim import optimizer as optimizer_internals

from meshwright.custom_optimizers import CustomUpdate
from meshwright.errors import InputError

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]

#: The name and the columns of the input that program/Hyperparameters.h defines.
HYPERPARAMETER_INPUT = "optimizer.hyperparameters"
_COLUMNS = ("lr", "weight_decay", "momentum", "dampening", "beta1", "beta2", "eps", "alpha", "lr_decay")

#: For each optimizer class, its type in a strategy and the keys of a parameter group that the strategy shares.
_OPTIMIZER_TYPES: dict[type, tuple[str, tuple[str, ...]]] = {
    torch.optim.SGD: ("sgd", ("momentum", "dampening", "nesterov")),
    torch.optim.Adam: ("adam", ("betas", "eps", "amsgrad")),
    torch.optim.AdamW: ("adamw", ("betas", "eps", "amsgrad")),
    torch.optim.RMSprop: ("rmsprop", ("alpha", "eps", "momentum", "centered")),
    torch.optim.Adagrad: ("adagrad", ("lr_decay", "eps")),
    torch.optim.Adafactor: ("adafactor", ("eps", "eps2", "beta2_decay", "d")),
    torch.optim.Muon: ("muon", ("momentum", "nesterov", "eps", "ns_coefficients", "ns_steps", "adjust_lr_fn")),
}
#: The options whose truth value selects the update's formula or state, which a compiled program cannot change.
_STRUCTURAL_KEYS = ("momentum", "nesterov", "amsgrad", "centered", "decoupled_weight_decay", "maximize")
#: The options whose values are constants of a compiled program.
_CONSTANT_KEYS = ("eps2", "beta2_decay", "d", "ns_coefficients", "ns_steps", "adjust_lr_fn")
#: The input rows for the coefficients of each user-defined update. A row holds 18.
_CUSTOM_ROW_COUNT = 8
#: The keys of a strategy's "optimizer" that have no equivalent in a torch.optim object.
_INDEPENDENT_KEYS = {"clip_norm", "schedule", "update_offsets"}


def escape_glob(name: str) -> str:
    """Returns a strategy pattern that matches only `name`."""
    return re.sub(r"[][*?{}\\]", r"\\\g<0>", name)


def list_optimizers(optimizer: Optimizers | None) -> list[Any]:
    return list(optimizer) if isinstance(optimizer, list | tuple) else [] if optimizer is None else [optimizer]


@dataclass
class _Partition:
    """Parameters of one group that have the same update, and their first row of the hyperparameter input."""

    group_index: int
    names: list[str]
    row: int
    custom_update: CustomUpdate | None = None
    update_offset: int = 0

    @property
    def function_name(self) -> str:
        return f"optimizer.{self.row}"


class OptimizerBinding:
    """Relates the parameter groups of `optimizers` to the parameter names of `module`.

    `update_offsets` has the number of earlier updates during which a parameter was frozen.
    """

    def __init__(
        self, module: torch.nn.Module, optimizers: Optimizers, update_offsets: Mapping[str, int] | None = None
    ):
        self.is_sequence = isinstance(optimizers, list | tuple)
        self.optimizers = list_optimizers(optimizers)
        if not self.optimizers:
            raise InputError("optimizer is an empty sequence; expected at least one torch.optim.Optimizer")
        for optimizer in self.optimizers:
            _check_optimizer(optimizer)
        names = {id(x): name for name, x in reversed(module.state_dict(keep_vars=True).items())}
        groups = self._list_groups()
        #: For each group of each optimizer, the names of its parameters.
        self.group_names = [[_get_parameter_name(names, x) for x in group["params"]] for group in groups]
        optimized_names: set[str] = set()
        for name in (name for group in self.group_names for name in group):
            if name in optimized_names:
                raise InputError(f'"{name}" is in the optimizer\'s param_groups twice; expected one entry')
            optimized_names.add(name)
        trainable_names = (names.get(id(x)) for x in module.parameters() if x.requires_grad)
        self._omitted_names = [name for name in trainable_names if name and name not in optimized_names]
        self._owners = [optimizer for optimizer in self.optimizers for _ in optimizer.param_groups]
        self._structures = [_get_structure(x, group) for x, group in zip(self._owners, groups, strict=True)]
        self.update_offsets = dict(update_offsets or self._find_update_offsets())
        self._partitions: list[_Partition] = []
        self._row_count = 0
        for index, group in enumerate(groups):
            self._add_partitions(index, group)
        #: The update of each parameter that has a user-defined optimizer.
        self.custom_updates = {name: x.custom_update for x in self._partitions if x.custom_update for name in x.names}
        self._rows: list[list[float]] = []
        self._tensor = torch.empty(0)

    def _find_update_offsets(self) -> dict[str, int]:
        """Returns by how many steps the state of each parameter trails that of the others."""
        step_counts = {
            name: int(optimizer.state.get(parameter, {}).get("step", 0))
            for optimizer, group, names in zip(self._owners, self._list_groups(), self.group_names, strict=True)
            for parameter, name in zip(group["params"], names, strict=True)
            if any("step" in state for state in optimizer.state.values())
        }
        update_count = max(step_counts.values(), default=0)
        return {name: update_count - count for name, count in step_counts.items() if count < update_count}

    def _add_partitions(self, index: int, group: Mapping[str, Any]) -> None:
        optimizer, names = self._owners[index], self.group_names[index]
        if type(optimizer) in _OPTIMIZER_TYPES:
            self._partitions.append(_Partition(index, names, self._row_count))
            self._row_count += 1
            return
        own_index = index - self._owners.index(optimizer)
        reads_shape = bool(names) and CustomUpdate(optimizer, own_index, group["params"][0]).reads_shape
        partitions: dict[object, _Partition] = {}
        for name, parameter in zip(names, group["params"], strict=True):
            offset = self.update_offsets.get(name, 0)
            attributes = [(key, x) for key, x in vars(parameter).items() if isinstance(x, int | float | str)]
            key = (offset, *attributes, parameter.shape if reads_shape else None)
            if key not in partitions:
                update = CustomUpdate(optimizer, own_index, parameter)
                partitions[key] = _Partition(index, [], self._row_count, update, offset)
                self._row_count += _CUSTOM_ROW_COUNT
            partitions[key].names.append(name)
        self._partitions += partitions.values()

    def extend_strategy(
        self, strategy: Mapping[str, Any], parameter_names: Collection[str], *, reads_input: bool
    ) -> dict[str, Any]:
        """Returns `strategy` with the optimizers, for a model that has the parameters `parameter_names`.

        If `reads_input`, each step takes the hyperparameters as an input. Otherwise, they keep their current values.
        """
        given, frozen = strategy.get("optimizer", {}), strategy.get("frozen", [])
        if not isinstance(given, Mapping) or not isinstance(frozen, list):
            raise InputError('expected a mapping for "optimizer" and a list for "frozen" in the strategy')
        if conflicts := sorted(given.keys() - _INDEPENDENT_KEYS):
            raise InputError(
                f'the strategy sets "optimizer.{conflicts[0]}", which the optimizer argument determines; remove one'
            )
        if self.custom_updates and "schedule" in given:
            raise InputError('"optimizer.schedule" cannot scale a user-defined optimizer; use a torch scheduler')
        settings = [self._describe_partition(x, reads_input) for x in self._partitions]
        members = [[name for name in x.names if name in parameter_names] for x in self._partitions]
        default = max(range(len(members)), key=lambda index: len(members[index]))
        groups = [
            {"match": escape_glob(name)} | settings[index]
            for index, names in enumerate(members)
            for name in names
            if index != default
        ]
        omitted = [escape_glob(name) for name in self._omitted_names if name in parameter_names]
        offsets = {"update_offsets": self.update_offsets} if self.update_offsets and reads_input else {}
        optimizer = {**offsets, **given, **settings[default], "groups": groups}
        return {**strategy, "optimizer": optimizer, "frozen": frozen + omitted}

    def _describe_partition(self, partition: _Partition, reads_input: bool) -> dict[str, Any]:
        index = partition.group_index
        settings = (
            {"type": "custom", "function": partition.function_name}
            if partition.custom_update
            else _describe_group(self._owners[index], self._list_groups()[index])
        )
        return settings | ({"input_row": partition.row} if reads_input else {})

    def format_constant_functions(self) -> str:
        """Returns the functions for a strategy that does not read the input, with the coefficients of a second step."""
        return "".join(
            x.custom_update.record_function(x.function_name, 1, 0, reads_input=False).text
            for x in self._partitions
            if x.custom_update
        )

    def prepare_update(self, update_count: int) -> tuple[torch.Tensor, str]:
        """Returns the value of `HYPERPARAMETER_INPUT` for the next update, and the functions that the model needs.

        The value may have more rows than a program reads. Only user-defined optimizers need `update_count`.
        """
        for optimizer in self.optimizers:
            _check_hooks(optimizer)
        groups = self._list_groups()
        self.check_structure(groups)
        rows = [
            [0.0] * len(_COLUMNS) if x.custom_update else _read_row(self._owners[x.group_index], groups[x.group_index])
            for x in self._partitions
        ]
        if rows != self._rows:
            values = numpy.zeros((self._row_count, len(_COLUMNS)))
            for partition, row in zip(self._partitions, rows, strict=True):
                _check_row(partition.group_index, row)
                values[partition.row] = row
            high = values.astype(numpy.float32)
            self._tensor = torch.from_numpy(numpy.stack([high, (values - high).astype(numpy.float32)], axis=-1))
            self._rows = rows
        return self._tensor, "".join(self._record_function(x, update_count) for x in self._partitions)

    def _record_function(self, partition: _Partition, update_count: int) -> str:
        """Writes the coefficients of a user-defined update to its rows, and returns its text."""
        if partition.custom_update is None:
            return ""
        function = partition.custom_update.record_function(
            partition.function_name, update_count, partition.update_offset, reads_input=True
        )
        elements = self._tensor[partition.row : partition.row + _CUSTOM_ROW_COUNT].view(-1)
        if len(function.coefficients) > len(elements) or any(map(math.isnan, function.coefficients)):
            raise InputError(
                f"the update of parameter group {partition.group_index} uses the numbers {function.coefficients}; "
                f"expected at most {len(elements)}, and no NaN"
            )
        elements[: len(function.coefficients)] = torch.tensor(function.coefficients, device="cpu")
        return function.text

    def mark_stepped(self) -> None:
        """Prevents the warning of a scheduler whose optimizer's `step` has not been called."""
        for optimizer in self.optimizers:
            optimizer._opt_called = True

    def check_structure(self, groups: Sequence[Mapping[str, Any]]) -> None:
        """Raises `InputError` if `groups` need another program than the compiled groups."""
        if len(groups) != len(self._structures):
            raise InputError(
                f"the optimizer has {len(groups)} parameter groups, but was compiled with {len(self._structures)}"
            )
        for index, (group, expected) in enumerate(zip(groups, self._structures, strict=True)):
            if (structure := _get_structure(self._owners[index], group)) != expected:
                key = next(key for key in expected if structure[key] != expected[key])
                change = (
                    f"has {structure[key]} parameters"
                    if key == "params"
                    else f"has {key}={group.get(key, structure[key])}"
                )
                raise InputError(
                    f"parameter group {index} {change}, which differs from the compiled optimizer; "
                    "configure the optimizer and create its scheduler before calling compile"
                )

    def _list_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]


def _check_optimizer(optimizer: Any) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"optimizer is a {type(optimizer).__name__}; expected a torch.optim.Optimizer")
    _check_hooks(optimizer)
    if type(optimizer) not in _OPTIMIZER_TYPES:
        return
    for index, group in enumerate(optimizer.param_groups):
        if group.get("maximize"):
            raise InputError(f"parameter group {index} has maximize=True, which is not supported; negate the loss")
        _check_row(index, _read_row(optimizer, group))


def _check_hooks(optimizer: Any) -> None:
    if (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or optimizer_internals._global_optimizer_pre_hooks
        or optimizer_internals._global_optimizer_post_hooks
    ):
        raise InputError(f"{type(optimizer).__name__} has a step hook, which a compiled step cannot call; remove it")


def _get_parameter_name(names: Mapping[int, str], parameter: torch.Tensor) -> str:
    if id(parameter) not in names:
        raise InputError(
            f"the optimizer has a tensor of shape {list(parameter.shape)} that is not in the module's state_dict; "
            "create the optimizer from the parameters of the module that you compile"
        )
    return names[id(parameter)]


def _get_options(optimizer: torch.optim.Optimizer, group: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the options of `group` with the keys and defaults of a strategy."""
    if isinstance(optimizer, torch.optim.Adafactor):
        eps, eps2 = group["eps"]
        return {**group, "eps": torch.finfo(torch.float32).eps if eps is None else eps, "eps2": eps2}
    if isinstance(optimizer, torch.optim.Muon):
        coefficients = [float(x) for x in group["ns_coefficients"]]
        return {**group, "ns_coefficients": coefficients, "adjust_lr_fn": group["adjust_lr_fn"] or "original"}
    return group


def _get_structure(optimizer: torch.optim.Optimizer, group: Mapping[str, Any]) -> dict[str, Any]:
    structure = {"params": len(group["params"])}
    if type(optimizer) not in _OPTIMIZER_TYPES:
        return structure
    options = _get_options(optimizer, group)
    flags = {key: bool(options.get(key)) for key in _STRUCTURAL_KEYS}
    return structure | flags | {key: options.get(key) for key in _CONSTANT_KEYS}


def _describe_group(optimizer: torch.optim.Optimizer, group: Mapping[str, Any]) -> dict[str, Any]:
    type_name, keys = _OPTIMIZER_TYPES[type(optimizer)]
    if "decoupled_weight_decay" in group:
        type_name = "adamw" if group["decoupled_weight_decay"] else "adam"
    options = _get_options(optimizer, group)
    settings: dict[str, Any] = {"type": type_name}
    for key in ("lr", "weight_decay", *keys):
        if key == "betas":
            settings[key] = [float(beta) for beta in options[key]]
        elif key in _CONSTANT_KEYS:
            settings[key] = options[key]
        else:
            settings[key] = float(options[key]) if key in _COLUMNS else bool(options[key])
    return settings


def _read_row(optimizer: torch.optim.Optimizer, group: Mapping[str, Any]) -> list[float]:
    beta1, beta2 = group.get("betas", (0, 0))
    values = {**_get_options(optimizer, group), "beta1": beta1, "beta2": beta2}
    return [float(values.get(column, 0)) for column in _COLUMNS]


def _check_row(group_index: int, row: Sequence[float]) -> None:
    for column, value in zip(_COLUMNS, row, strict=True):
        limit = 1 if column in ("beta1", "beta2") else math.inf
        if not 0 <= value < limit:
            raise InputError(f"parameter group {group_index} has {column}={value}; expected a number in [0, {limit})")
