"""The registry that maps ATen op names to import rules."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from meshwright.importer.graph import UnsupportedError

Rule = TypeVar("Rule", bound=Callable[..., Any])

#: Maps the name of an ATen op to the rule for all its overloads.
RULES: dict[str, Callable[..., Any]] = {}

_get_signature = functools.cache(inspect.signature)


def register_rule(*names: str) -> Callable[[Rule], Rule]:
    """Returns a decorator that registers a function as the import rule of the ATen ops `names`."""

    def register_function(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register_function


def check_arguments(rule: Callable[..., Any], /, *arguments: Any, **keyword_arguments: Any) -> None:
    """Raises `UnsupportedError` if `rule` does not accept the arguments, as for an overload that it does not cover."""
    try:
        _get_signature(rule).bind(*arguments, **keyword_arguments)
    except TypeError as error:
        raise UnsupportedError(f"with these arguments ({error})") from None


def get_op_name(op: object) -> str:
    """Returns a name such as "add", or "library::add" for an op from outside PyTorch."""
    if isinstance(op, torch._ops.OpOverload):
        return str(op._schema.name).removeprefix("aten::")
    return str(getattr(op, "__name__", op))
