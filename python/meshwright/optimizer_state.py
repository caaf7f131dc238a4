"""Converts between a session's optimizer state and the `state_dict` format of torch.optim."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from meshwright.batches import create_capsule
from meshwright.errors import InputError
from meshwright.lib._runtime import Role, Session, Tensor
from meshwright.optimizers import OptimizerBinding
from meshwright.session_tensors import read_tensor

#: SGD and Muon have only this state, and do not count their steps.
_SGD_STATE_KEY = "momentum_buffer"


class OptimizerState:
    """The optimizer state of `session`. Without a `binding`, one group holds the parameters `parameter_names`."""

    def __init__(self, session: Session, binding: OptimizerBinding | None, parameter_names: list[str]):
        self._session = session
        self._binding = binding
        self._parameter_names = parameter_names

    def create_state_dicts(self) -> list[dict[str, Any]]:
        """Returns a `state_dict` for each optimizer."""
        tensors, update_count = self._list_tensors(), self.read_update_count()
        results = []
        for groups in self._list_groups():
            states, packed_groups, index = {}, [], 0
            for options, names in groups:
                counters = dict.fromkeys(self._list_group_counters(names), update_count)
                indices = list(range(index, index + len(names)))
                packed_groups.append(copy.deepcopy(options) | counters | {"params": indices})
                for name in names:
                    if name in tensors:
                        states[index] = self._read_state(name, tensors[name], options, update_count)
                    index += 1
            results.append({"state": states, "param_groups": packed_groups})
        return results

    def convert_state_dicts(self, state_dicts: Sequence[Any]) -> tuple[dict[str, object], int]:
        """Returns the arguments of `Session.write_optimizer_state`, or raises `InputError`."""
        states = self._index_states_by_name(state_dicts)
        values: dict[str, object] = {}
        step_counts: dict[str, int] = {}
        has_state = False
        for name, tensors in self._list_tensors().items():
            state = {key: value for key, value in states.get(name, {}).items() if value is not None}
            host_keys = self._create_host_state(name, tensors, 1).keys() | {"step"}
            if state and state.keys() - host_keys != tensors.keys():
                raise InputError(f'the optimizer state of "{name}" has {sorted(state)}; expected {sorted(tensors)}')
            if counter := self._find_counter_key(name, tensors):
                step_counts[name] = int(state.get(counter, 0)) + _get_update_offset(tensors)
            has_state |= bool(state)
            for key, tensor in tensors.items():
                value = torch.as_tensor(state[key], dtype=torch.float32) if state else torch.zeros(tensor.shape)
                values[tensor.name] = create_capsule(tensor.name, value)
        if len(set(step_counts.values())) > 1:
            first, last = min(step_counts, key=step_counts.__getitem__), max(step_counts, key=step_counts.__getitem__)
            raise InputError(
                f'"{first}" is at step {step_counts[first]}, but "{last}" is at step {step_counts[last]}; '
                "for different step counts, load the state into the optimizer before calling compile"
            )
        if step_counts:
            return values, next(iter(step_counts.values()))
        saved_groups = [group for state_dict in state_dicts for group in state_dict["param_groups"]]
        for group, names in zip(saved_groups, self._binding.group_names if self._binding else [], strict=False):
            for key in self._list_group_counters(names):
                return values, int(group.get(key, 0))
        update_count = self.read_update_count()
        return values, max(update_count, 1) if has_state else 0 if values else update_count

    def restore_hyperparameters(self, state_dicts: Sequence[Mapping[str, Any]]) -> None:
        """Copies the options of the saved parameter groups into the optimizers, as their `load_state_dict` does."""
        for optimizer, state_dict in zip(self._binding.optimizers if self._binding else [], state_dicts, strict=False):
            for group, saved_group in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
                group.update(copy.deepcopy(_get_options(saved_group)))

    def _index_states_by_name(self, state_dicts: Sequence[Any]) -> dict[str, Mapping[str, Any]]:
        optimizers = self._list_groups()
        if len(state_dicts) != len(optimizers):
            raise InputError(f"there are {len(state_dicts)} optimizer states; expected {len(optimizers)}")
        states, merged_groups = {}, []
        for groups, state_dict in zip(optimizers, state_dicts, strict=True):
            if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
                raise InputError('expected an optimizer\'s state_dict, which has the keys "state" and "param_groups"')
            sizes = [len(group["params"]) for group in state_dict["param_groups"]]
            if sizes != (expected_sizes := [len(names) for _, names in groups]):
                raise InputError(f"the saved parameter groups have the sizes {sizes}; expected {expected_sizes}")
            for (options, names), saved_group in zip(groups, state_dict["param_groups"], strict=True):
                merged_groups.append(options | saved_group)
                for name, index in zip(names, saved_group["params"], strict=True):
                    states[name] = state_dict["state"].get(index, {})
        if self._binding:
            self._binding.check_structure(merged_groups)
        return states

    def _list_groups(self) -> list[list[tuple[dict[str, Any], list[str]]]]:
        """Returns the options and the parameter names of each group of each optimizer."""
        if self._binding is None:
            return [[({}, self._parameter_names)]]
        self._binding.check_structure([group for x in self._binding.optimizers for group in x.param_groups])
        names = iter(self._binding.group_names)
        return [[(_get_options(group), next(names)) for group in x.param_groups] for x in self._binding.optimizers]

    def _list_tensors(self) -> dict[str, dict[str, Tensor]]:
        """Returns the session's state tensors, by parameter name and by key in torch.optim."""
        tensors: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for tensor in self._session.tensors(Role.OPTIMIZER_STATE):
            key, _, parameter_name = tensor.name.partition("/")
            tensors[parameter_name][key] = tensor
        return dict(tensors)

    def _read_state(
        self, name: str, tensors: Mapping[str, Tensor], options: Mapping[str, Any], update_count: int
    ) -> dict[str, Any]:
        state = {key: read_tensor(self._session, Role.OPTIMIZER_STATE, tensor) for key, tensor in tensors.items()}
        if host_state := self._create_host_state(name, tensors, update_count - _get_update_offset(tensors)):
            return host_state | state
        # The first step of SGD does not dampen the gradient, which a buffer of zeros cannot express.
        return {_SGD_STATE_KEY: None} if update_count == 0 and options.get("dampening") else state

    def _create_host_state(self, name: str, tensors: Mapping[str, Tensor], step_count: int) -> dict[str, Any]:
        """Returns the entries of the state of the parameter `name` besides `tensors`."""
        if self._binding and (update := self._binding.custom_updates.get(name)):
            return update.create_host_state(step_count)
        if tensors.keys() == {_SGD_STATE_KEY}:
            return {}
        return {"step": torch.tensor(float(step_count), dtype=torch.float32, device="cpu")}

    def _find_counter_key(self, name: str, tensors: Mapping[str, Tensor]) -> str | None:
        if self._binding and (update := self._binding.custom_updates.get(name)):
            return next(iter(update.state_counters), None)
        return next(iter(self._create_host_state(name, tensors, 0)), None)

    def _list_group_counters(self, names: Sequence[str]) -> Sequence[str]:
        update = self._binding.custom_updates.get(names[0]) if self._binding and names else None
        return update.group_counters if update else ()

    def read_update_count(self) -> int:
        counter = next(tensor for tensor in self._session.tensors(Role.COUNTER) if tensor.name == "updates")
        return int(read_tensor(self._session, Role.COUNTER, counter))


def _get_update_offset(tensors: Mapping[str, Tensor]) -> int:
    return next(iter(tensors.values())).update_offset


def _get_options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}
