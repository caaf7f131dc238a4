"""Traces the Python floats that `forward` receives, so that they can be inputs of the model instead of constants.

`forward` receives a proxy for each float. Arithmetic on it stays on the host, in double precision, as an expression
whose result is an f32 input of the tensor op that uses it. A comparison has its current result, and is recorded as a
guard: the graph is valid for all values that give each guard the same result. Any other use reads the current value,
and marks the float as a constant.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

#: The ops that give the same result for an f32 tensor without dimensions as for a Python float, if their other
#: operands are f32. The names have no leading or trailing underscores.
_COMPARISON_OPS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
_ARITHMETIC_OPS = frozenset(
    {"add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "div", "rdiv", "idiv", "truediv", "itruediv"}
    | {"true_divide", "clamp", "clamp_min", "clamp_max", "clip", "lerp", "masked_fill", "where"}
)
#: Limits the size of an expression, which a loop such as `t += t * c` doubles in each iteration.
_MAX_ARGUMENT_USES = 64


@dataclass(frozen=True)
class Expression:
    """A function of float arguments. An operand is an expression, the name of an argument, or a number."""

    function: Callable[..., Any]
    operands: tuple["Expression | str | float", ...]

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        return self.function(
            *(
                x.evaluate(values) if isinstance(x, Expression) else values[x] if isinstance(x, str) else x
                for x in self.operands
            )
        )

    def iterate_names(self) -> Iterator[str]:
        for operand in self.operands:
            if isinstance(operand, Expression):
                yield from operand.iterate_names()
            elif isinstance(operand, str):
                yield operand


class FloatSignature(NamedTuple):
    """How a model depends on the float arguments."""

    guards: tuple[tuple[Expression, bool], ...] = ()
    inputs: tuple[Expression, ...] = ()

    def compute_inputs(self, values: Mapping[str, Any]) -> dict[str, torch.Tensor] | None:
        """Returns the model's inputs for the arguments `values`, or None if the model is not valid for them."""
        try:
            if any(guard.evaluate(values) != result for guard, result in self.guards):
                return None
            results = [expression.evaluate(values) for expression in self.inputs]
            return {
                _get_input_name(i): torch.tensor(x, dtype=torch.float32, device="cpu") for i, x in enumerate(results)
            }
        except (ArithmeticError, TypeError):  # A power can be complex.
            return None


class FloatTracer:
    """Records the uses of the arguments `values` in all traces of one import.

    The first `input_count` expressions that tensor ops use become inputs, and the others become constants.
    """

    def __init__(self, values: Mapping[str, float], input_count: int):
        self.values = values
        self.input_names = [_get_input_name(index) for index in range(input_count)]
        #: The arguments whose values were read, so that the graph is valid only for `values`.
        self.constant_names: set[str] = set()
        self._guards: dict[Expression, bool] = {}
        self._input_indices: dict[Expression, int] = {}
        self._inputs: list[torch.Tensor] = []

    @property
    def signature(self) -> FloatSignature:
        return FloatSignature(tuple(self._guards.items()), tuple(self._input_indices))

    def create_proxies(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, object]:
        """Starts a trace whose inputs are `tensors`, and returns the proxy for each argument."""
        self._inputs = [tensors[name] for name in self.input_names]
        return {name: _FloatProxy(self, Expression(operator.pos, (name,))) for name in self.values}

    def record_guard(self, expression: Expression) -> bool:
        return self._guards.setdefault(expression, bool(expression.evaluate(self.values)))

    def read_constant(self, expression: Expression) -> Any:
        self.constant_names.update(expression.iterate_names())
        return expression.evaluate(self.values)

    def get_operand(self, expression: Expression) -> torch.Tensor | float:
        index = self._input_indices.setdefault(expression, len(self._input_indices))
        return self._inputs[index] if index < len(self._inputs) else expression.evaluate(self.values)


def _get_input_name(index: int) -> str:
    return f"<float {index}>"


def _define_operator(function: Callable[..., Any], *, is_reflected: bool = False) -> Callable[..., Any]:
    def apply_operator(proxy: "_FloatProxy", *others: Any) -> Any:
        if any(isinstance(x, torch.Tensor) for x in others):
            return NotImplemented  # The tensor's reflected method calls `__torch_function__`.
        operands: tuple[Any, ...] = (*others, proxy) if is_reflected else (proxy, *others)
        if not all(isinstance(x, int | float) for x in others):
            return function(*map(_read_constant, operands))
        tracer = proxy._tracer
        expression = Expression(function, tuple(x._expression if type(x) is _FloatProxy else x for x in operands))
        if function.__name__ in (*_COMPARISON_OPS, "truth"):
            return tracer.record_guard(expression)
        is_float = isinstance(expression.evaluate(tracer.values), float)
        is_small = len(list(expression.iterate_names())) <= _MAX_ARGUMENT_USES
        return _FloatProxy(tracer, expression) if is_float and is_small else tracer.read_constant(expression)

    return apply_operator


def _define_conversion(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda proxy, *arguments: function(_read_constant(proxy), *arguments)


def _read_constant(value: Any) -> Any:
    return value._tracer.read_constant(value._expression) if type(value) is _FloatProxy else value


def _get_operand(value: Any) -> Any:
    return value._tracer.get_operand(value._expression) if type(value) is _FloatProxy else value


def _list_tensors(arguments: object) -> list[torch.Tensor]:
    return [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]


class _FloatProxy:
    """Not a subclass of `float`, whose value functions such as `math.exp` would read without calling a method."""

    __slots__ = ("_expression", "_tracer")

    def __init__(self, tracer: FloatTracer, expression: Expression):
        self._tracer, self._expression = tracer, expression

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance(proxy, float)` true."""
        return float

    __add__, __radd__ = _define_operator(operator.add), _define_operator(operator.add, is_reflected=True)
    __sub__, __rsub__ = _define_operator(operator.sub), _define_operator(operator.sub, is_reflected=True)
    __mul__, __rmul__ = _define_operator(operator.mul), _define_operator(operator.mul, is_reflected=True)
    __truediv__ = _define_operator(operator.truediv)
    __rtruediv__ = _define_operator(operator.truediv, is_reflected=True)
    __pow__, __rpow__ = _define_operator(operator.pow), _define_operator(operator.pow, is_reflected=True)
    __neg__, __pos__ = _define_operator(operator.neg), _define_operator(operator.pos)
    __abs__, __bool__ = _define_operator(operator.abs), _define_operator(operator.truth)
    __lt__, __le__ = _define_operator(operator.lt), _define_operator(operator.le)
    __gt__, __ge__ = _define_operator(operator.gt), _define_operator(operator.ge)
    __eq__, __ne__ = _define_operator(operator.eq), _define_operator(operator.ne)
    __float__, __int__, __round__ = _define_conversion(float), _define_conversion(int), _define_conversion(round)
    __hash__, __repr__, __format__ = _define_conversion(hash), _define_conversion(repr), _define_conversion(format)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(float, name):
            raise AttributeError(f"'float' object has no attribute {name!r}")
        return getattr(_read_constant(self), name)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, arguments = getattr(func, "__name__", ""), (args, kwargs or {})
        operands = _list_tensors(arguments)
        half_dtypes = {x.dtype for x in operands if x.is_floating_point()} - {torch.float32}
        if name.strip("_") not in (_ARITHMETIC_OPS if half_dtypes else _ARITHMETIC_OPS | _COMPARISON_OPS):
            args, kwargs = tree_map(_read_constant, arguments)
            return func(*args, **kwargs)

        args, kwargs = tree_map(_get_operand, arguments)
        if not half_dtypes or len(_list_tensors((args, kwargs))) == len(operands):
            return func(*args, **kwargs)
        # PyTorch computes a half-precision op in f32, without rounding the float, and rounds only the result.
        is_in_place = name.startswith("__i") or name.removesuffix("__").endswith("_")
        if is_in_place or len(half_dtypes) > 1 or any(x.dtype == torch.float32 for x in operands):
            return func(*args, **kwargs)
        args, kwargs = tree_map(lambda x: x.float() if getattr(x, "dtype", None) in half_dtypes else x, (args, kwargs))
        return func(*args, **kwargs).to(*half_dtypes)
