"""Imports one call of a user-defined optimizer's `step` as an element-wise MLIR function.

`step` runs on a copy of the optimizer, with one tensor that has no elements and records its ops. Every number that
such an op receives becomes a coefficient of the function. The optimizer's Python arithmetic, such as a bias
correction, therefore runs before each step exactly as it is written, and the function stays the same.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_map

from meshwright.importer.builder import Builder
from meshwright.importer.graph import SourceLocation, UnsupportedError, Value, collect_reachable
from meshwright.importer.printer import print_function
from meshwright.importer.rules import RULES, check_arguments, get_op_name

_LOCATION = SourceLocation("optimizer", 1)
#: Element-wise ops that lack PyTorch's pointwise tag.
_UNTAGGED_OPS = {"copy", "_to_copy", "fill", "zero", "ones_like", "full_like", "empty_like", "masked_fill", "rsub"}
_SHAPE_QUERIES = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__"}


@dataclass(slots=True, eq=False)
class _Storage:
    """The current value of a tensor and of its aliases."""

    value: Value
    #: Set if `zeros_like` created the tensor.
    zeros: Value | None = None


class ElementTensor(torch.Tensor):
    """A tensor whose elements all undergo the same ops."""

    recorder: "StepRecorder"
    element: _Storage

    @staticmethod
    def __new__(cls, recorder: "StepRecorder", element: _Storage) -> "ElementTensor":
        tensor: ElementTensor = torch.Tensor._make_wrapper_subclass(cls, recorder.shape, dtype=element.value.dtype)
        tensor.recorder, tensor.element = recorder, element
        return tensor

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        attribute = getattr(getattr(func, "__self__", None), "__name__", "") if name in ("__get__", "__set__") else name
        if attribute in _SHAPE_QUERIES:
            args[0].recorder.reads_shape = True
        if (name, attribute) == ("__set__", "data"):
            if not isinstance(args[1], ElementTensor):
                raise UnsupportedError("assigning an ordinary tensor to .data")
            args[0].element = args[1].element
            return None
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = get_op_name(func)
        operands = [x for argument in args for x in (argument if isinstance(argument, list) else [argument])]
        recorder = next(x.recorder for x in [*operands, *(kwargs or {}).values()] if isinstance(x, ElementTensor))
        with torch._C.DisableTorchFunctionSubclass():
            if not name.startswith("_foreach_"):
                return recorder.record_op(name, args, dict(kwargs or {}))
            name = name.removeprefix("_foreach_")
            if name.rstrip("_") in ("addcmul", "addcdiv") and len(args) == 4:
                args, kwargs = args[:3], {"value": args[3]}
            results = [
                recorder.record_op(name, *_select_list_elements(index, args, kwargs or {}))
                for index in range(len(args[0]))
            ]
            return None if name.endswith("_") else results


def _select_list_elements(index: int, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], Any]:
    def select(argument: Any) -> Any:
        return argument[index] if isinstance(argument, list) else argument

    return [select(x) for x in args], {name: select(x) for name, x in kwargs.items()}


class StepRecorder:
    """Builds the function of one step, for a parameter of `shape`."""

    def __init__(self, shape: Sequence[int]):
        self.shape = tuple(shape)
        self.reads_shape = False
        self.coefficients: list[float] = []
        self._coefficient_values: list[Value] = []
        self._zeros: list[Value] = []
        self._inputs: dict[str, Value] = {}

    def create_input(self, name: str) -> ElementTensor:
        self._inputs[name] = _create_input_value()
        return ElementTensor(self, _Storage(self._inputs[name]))

    def record_op(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> ElementTensor:
        target = args[0] if name.endswith("_") and not name.startswith("__") else kwargs.pop("out", None)
        name = name if name.startswith("__") else name.removesuffix("_")
        if name in ("detach", "alias"):
            return ElementTensor(self, args[0].element)
        if target is not None and not isinstance(target, ElementTensor):
            raise UnsupportedError(f"{name} into an ordinary tensor", remedy="create the state with torch.zeros_like")
        if name == "zeros_like" and kwargs.get("dtype") in (None, torch.float32):
            self._zeros.append(zeros := _create_input_value())
            return ElementTensor(self, _Storage(zeros, zeros))
        value = self._import_op(name, args, kwargs)
        if target is None:
            return ElementTensor(self, _Storage(value))
        target.element.value = Builder(_LOCATION).cast(value, target.dtype)
        return target

    def _import_op(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Value:
        # These forms have no rule that accepts a tensor for their factor.
        if name in ("addcmul", "addcdiv"):
            product = self.record_op("mul" if name == "addcmul" else "div", args[1:], {})
            return self._import_op("add", [args[0], product], {"alpha": kwargs.get("value", 1)})
        if name in ("add", "sub"):
            term = self.record_op("mul", [args[1], kwargs["alpha"]], {}) if "alpha" in kwargs else args[1]
            args, kwargs = [args[0], term], {}
        packet = getattr(torch.ops.aten, name)
        is_pointwise = any(torch.Tag.pointwise in getattr(packet, x).tags for x in packet.overloads())
        if not (is_pointwise or name in _UNTAGGED_OPS) or name not in RULES:
            raise UnsupportedError(name, remedy="expected an element-wise op")
        builder = Builder(_LOCATION, (), _infer_dtype(packet, args, kwargs))
        keeps_numbers = name == "pow" and not isinstance(args[1], torch.Tensor)
        arguments, options = tree_map(lambda x: self._convert_argument(x, keeps_numbers), (list(args), kwargs))
        check_arguments(RULES[name], builder, *arguments, **options)
        result: Value = RULES[name](builder, *arguments, **options)
        return result

    def _convert_argument(self, argument: Any, keeps_numbers: bool) -> Any:
        if isinstance(argument, ElementTensor):
            return argument.element.value
        if isinstance(argument, torch.Tensor) and argument.numel() != 1:
            raise UnsupportedError(
                "an ordinary tensor operand", remedy="derive it from the parameter, as with torch.zeros_like"
            )
        if isinstance(argument, bool) or keeps_numbers or not isinstance(argument, torch.Tensor | int | float):
            return argument
        self.coefficients.append(float(argument))
        self._coefficient_values.append(_create_input_value())
        return self._coefficient_values[-1]

    def format_function(self, name: str, results: Mapping[str, ElementTensor], *, reads_input: bool) -> str:
        """Returns the function that computes `results`. Unless `reads_input`, its coefficients are constants."""
        inputs = dict(self._inputs)
        for key, tensor in results.items():
            # The state starts at 0, so a first step that creates it equals the later steps.
            if key not in inputs and (zeros := tensor.element.zeros) not in inputs.values():
                inputs[key] = zeros or _create_input_value()
        constants = {zeros: 0.0 for zeros in self._zeros if zeros not in inputs.values()}
        if reads_input:
            inputs |= {f"coefficient.{index}": x for index, x in enumerate(self._coefficient_values)}
        else:
            constants |= dict(zip(self._coefficient_values, self.coefficients, strict=True))
        for value, number in constants.items():
            value.op, value.attributes = "constant", {"value": number}
        outputs = {key: Builder(_LOCATION).cast(x.element.value, torch.float32) for key, x in results.items()}
        values = collect_reachable(outputs.values())
        if error := next((value.error for value in values if value.error), None):
            raise UnsupportedError("this step", remedy=error)
        return print_function(name, inputs, outputs, values)


def _create_input_value() -> Value:
    return Builder(_LOCATION).emit_op("input", shape=(), dtype=torch.float32)


def _infer_dtype(packet: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.dtype:
    def create_example(argument: Any) -> Any:
        return torch.ones(1, dtype=argument.dtype, device="cpu") if isinstance(argument, ElementTensor) else argument

    result = packet(*map(create_example, args), **{name: create_example(x) for name, x in kwargs.items()})
    return result.dtype if isinstance(result, torch.Tensor) else torch.float32


@dataclass
class RecordedStep:
    """A copy of an optimizer with one parameter, after one call of `step`."""

    recorder: StepRecorder
    weight: ElementTensor
    optimizer: torch.optim.Optimizer
    #: The optimizer's state for the parameter.
    state: dict[str, Any] = field(default_factory=dict)

    def format_function(self, name: str, *, reads_input: bool) -> str:
        tensors = {key: x for key, x in self.state.items() if isinstance(x, ElementTensor)}
        return self.recorder.format_function(name, {"weight": self.weight} | tensors, reads_input=reads_input)


def record_step(
    optimizer: torch.optim.Optimizer,
    group: Mapping[str, Any],
    parameter: torch.Tensor,
    state: Mapping[str, Any],
    attributes: Mapping[str, Any],
) -> RecordedStep:
    """Runs `step` for `parameter` alone, on a copy of `optimizer` that has `attributes`.

    `state` is the parameter's state before the step. Each `ElementTensor` in it stands for the stored tensor.
    """
    recorder = StepRecorder(parameter.shape)
    weight = recorder.create_input("weight")
    vars(weight).update({name: x for name, x in vars(parameter).items() if name not in vars(weight)})
    weight.requires_grad_()
    weight.grad = recorder.create_input("gradient")
    state = {
        key: recorder.create_input(key) if isinstance(x, ElementTensor) else copy.deepcopy(x)
        for key, x in state.items()
    }
    shadow = object.__new__(type(optimizer))
    vars(shadow).update(vars(optimizer), **attributes)
    shadow.param_groups = [{**group, "params": [weight]}]
    shadow.state = defaultdict(dict, {weight: state})
    with torch.inference_mode(False):
        # A scheduler replaces the instance's `step` with one that is bound to the original.
        type(optimizer).step(shadow)
    return RecordedStep(recorder, weight, shadow, shadow.state[weight])
