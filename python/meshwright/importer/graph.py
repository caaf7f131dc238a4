"""The importer's intermediate representation: a dataflow graph of nn ops, in which each `Value` is one op."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

Shape = tuple[int, ...]
Number = bool | int | float

ELEMENT_TYPES = {
    torch.float32: "f32",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.bool: "i1",
}
#: Among a graph's outputs, prefixes the name of a frozen weight that `forward` replaces.
ASSIGNMENT_PREFIX = "\0assign "
#: A symbolic constant of at most this many elements is folded where its elements can simplify the model.
MAX_EVALUATED_ELEMENTS = 2**20


class UnsupportedError(Exception):
    """Raised by a rule that cannot import an op.

    `condition` follows the op's name in the message: "with a step" gives "slice_scatter with a step is not supported".
    """

    def __init__(self, condition: str = "", *, remedy: str = ""):
        super().__init__(condition)
        self.remedy = remedy

    def format_message(self, op_description: str) -> str:
        message = " ".join(filter(None, [op_description, str(self), "is not supported"]))
        return f"{message}; {self.remedy}" if self.remedy else message


class ModuleScope(NamedTuple):
    """One call of a submodule."""

    call_id: str
    path: str
    class_name: str


class SourceLocation(NamedTuple):
    """The source line that created an op, and the submodule calls that were active."""

    file: str = ""
    line: int = 0
    code: str = ""
    #: Outermost first; each scope's `path` extends that of the previous scope.
    scopes: tuple[ModuleScope, ...] = ()


class DeferredFold(NamedTuple):
    """Computes the elements of a constant from those of `operands`."""

    compute_elements: Callable[[], torch.Tensor]
    operands: tuple["Value", ...]


@dataclass(eq=False, repr=False)
class Value:
    """An op and its result. Each result of a "split" op is a separate "split_result" op that uses the split."""

    op: str
    operands: tuple["Value", ...]
    shape: Shape
    dtype: torch.dtype
    location: SourceLocation
    attributes: dict[str, Any]
    #: The reason why this op cannot be exported, or "".
    error: str = ""
    #: Whether this op or any transitive operand cannot be exported.
    has_error: bool = False
    #: Set for a constant that stays symbolic: its elements are computed only if `constant_value` is read.
    deferred_fold: DeferredFold | None = None
    _elements: torch.Tensor | None = None
    #: For a reshape, its input before consecutive reshapes were folded; `operands[0]` is the input of the first.
    reshape_input: "Value | None" = None
    creation_index: int = field(default_factory=itertools.count().__next__)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        """Whether the elements depend on no input or weight. Unlike `constant_value`, this computes nothing."""
        return self._elements is not None or self.deferred_fold is not None

    @property
    def constant_value(self) -> torch.Tensor | None:
        """The elements, if `is_constant`."""
        # A long chain of deferred folds would exceed the recursion limit.
        stack = [self]
        while stack:
            value = stack[-1]
            if value._elements is not None or value.deferred_fold is None:
                stack.pop()
            elif pending := [x for x in value.deferred_fold.operands if x._elements is None]:
                stack += pending
            else:
                value._elements = value.deferred_fold.compute_elements()
        return self._elements

    @constant_value.setter
    def constant_value(self, elements: torch.Tensor | None) -> None:
        self._elements = elements

    @property
    def cheap_constant_value(self) -> torch.Tensor | None:
        """`constant_value`, or None if this is or depends on a large symbolic constant."""
        visited, worklist = {self}, [self]
        while worklist:
            value = worklist.pop()
            if value.deferred_fold:
                if math.prod(value.shape) > MAX_EVALUATED_ELEMENTS:
                    return None
                worklist += set(value.deferred_fold.operands) - visited
                visited.update(value.deferred_fold.operands)
        return self.constant_value


def collect_reachable(roots: Iterable[Value]) -> list[Value]:
    """Returns `roots` and their transitive operands, in creation order."""
    visited = set(roots)
    worklist = list(visited)
    while worklist:
        unvisited = set(worklist.pop().operands) - visited
        visited |= unvisited
        worklist += unvisited
    return sorted(visited, key=lambda value: value.creation_index)


def replace_dim(shape: Shape, dim: int, *sizes: int) -> Shape:
    """Returns `shape` with dimension `dim` replaced by `sizes`."""
    dim %= len(shape)
    return (*shape[:dim], *sizes, *shape[dim + 1 :])
