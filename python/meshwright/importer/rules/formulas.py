"""Operator overloading for rules that define a value and its derivatives as formulas."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from meshwright.importer.builder import Builder
from meshwright.importer.graph import Number, Value
from meshwright.importer.rules.registry import Rule, check_arguments, register_rule


@dataclass(frozen=True, eq=False)
class Expression:
    """A `Value` whose operators emit nn ops. A number takes the element type of the other operand."""

    builder: Builder
    value: Value

    def wrap_operand(self, operand: "ExpressionOrNumber | Value") -> "Expression":
        if isinstance(operand, Expression):
            return operand
        value = operand if isinstance(operand, Value) else self.builder.emit_constant(operand, self.value.dtype)
        return Expression(self.builder, value)

    def apply_op(self, op: str, *others: "ExpressionOrNumber") -> "Expression":
        return self.wrap_operand(
            self.builder.emit_op(op, self.value, *(self.wrap_operand(other).value for other in others))
        )

    def compare(self, relation: str, other: "ExpressionOrNumber") -> "Expression":
        return self.wrap_operand(self.builder.compare(self.value, relation, self.wrap_operand(other).value))

    def cast(self, dtype: torch.dtype) -> "Expression":
        return self.wrap_operand(self.builder.cast(self.value, dtype))

    def is_nan(self) -> "Expression":
        return self.compare("ne", self)

    def __add__(self, other: "ExpressionOrNumber") -> "Expression":
        return self.apply_op("add", other)

    def __sub__(self, other: "ExpressionOrNumber") -> "Expression":
        return self.apply_op("subtract", other)

    def __mul__(self, other: "ExpressionOrNumber") -> "Expression":
        if isinstance(other, Expression):
            return self.apply_op("multiply", other)
        return self.wrap_operand(self.builder.scale(self.value, other))

    def __truediv__(self, other: "ExpressionOrNumber") -> "Expression":
        return self.apply_op("divide", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Number) -> "Expression":
        return self.wrap_operand(other) - self

    def __rtruediv__(self, other: Number) -> "Expression":
        return self.wrap_operand(other) / self

    def __neg__(self) -> "Expression":
        return self.apply_op("negate")

    def __abs__(self) -> "Expression":
        return self.apply_op("abs")

    def __lt__(self, other: "ExpressionOrNumber") -> "Expression":
        return self.compare("lt", other)

    def __le__(self, other: "ExpressionOrNumber") -> "Expression":
        return self.compare("le", other)

    def __gt__(self, other: "ExpressionOrNumber") -> "Expression":
        return self.compare("gt", other)

    def __ge__(self, other: "ExpressionOrNumber") -> "Expression":
        return self.compare("ge", other)

    def __and__(self, other: "Expression") -> "Expression":
        return self.apply_op("and", other)

    def __or__(self, other: "Expression") -> "Expression":
        return self.apply_op("or", other)

    def __invert__(self) -> "Expression":
        return self.apply_op("not")


ExpressionOrNumber = Expression | Number


def where(condition: Expression, if_true: ExpressionOrNumber, if_false: ExpressionOrNumber) -> Expression:
    """Selects per element. The result is float32 if both branches are numbers."""
    builder = condition.builder
    dtype = next((x.value.dtype for x in (if_true, if_false) if isinstance(x, Expression)), torch.float32)
    branches = [x.value if isinstance(x, Expression) else builder.emit_constant(x, dtype) for x in (if_true, if_false)]
    return condition.wrap_operand(builder.select(condition.value, *branches))


def exp(x: Expression) -> Expression:
    return x.apply_op("exp")


def log(x: Expression) -> Expression:
    return x.apply_op("log")


def sigmoid(x: Expression) -> Expression:
    return x.apply_op("sigmoid")


def attach_surrogate(result: Expression, surrogate: Expression) -> Expression:
    """Returns the value of `result` with the gradient of `surrogate`, whose value is never computed."""
    return result.apply_op("detach", surrogate) if result.value.dtype.is_floating_point else result


def attach_derivatives(result: Expression, *derivatives: tuple[Expression, Expression]) -> Expression:
    """Returns the value of `result`, differentiated by the given (operand, partial derivative) pairs.

    The backward pass multiplies by each derivative and ignores how `result` was computed. Differentiating a
    `select` instead multiplies the unselected branch by zero, which gives NaN where that branch overflows.
    """
    terms = [operand * derivative.apply_op("detach") for operand, derivative in derivatives]
    return attach_surrogate(result, functools.reduce(Expression.__add__, terms))


def register_formula(*names: str, tensor_count: int = 1) -> Callable[[Rule], Rule]:
    """Registers a function of `Expression`s as the import rule of the ATen ops `names`.

    Tensor arguments, and numbers among the first `tensor_count` arguments, are converted to the result's
    element type. As in PyTorch's kernels, half precision is computed in float32 and rounded once.
    """

    def register_function(function: Rule) -> Rule:
        def import_op(builder: Builder, *arguments: Any, **keyword_arguments: Any) -> Value:
            check_arguments(function, *arguments, **keyword_arguments)
            dtype = torch.float32 if builder.dtype.is_floating_point else builder.dtype

            def convert_argument(argument: Any) -> Any:
                return Expression(builder, builder.cast(argument, dtype)) if isinstance(argument, Value) else argument

            tensors = [builder.cast(argument, dtype) for argument in arguments[:tensor_count]]
            positional = map(convert_argument, [*tensors, *arguments[tensor_count:]])
            named = {name: convert_argument(argument) for name, argument in keyword_arguments.items()}
            return builder.cast(function(*positional, **named).value)

        register_rule(*names)(import_op)
        return function

    return register_function
