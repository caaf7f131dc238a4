"""Finds the range of distances between key and query that a mask allows, from its expression or its elements.

The distance is the key's index minus the query's. An expression of the distance alone is a step function, whose steps
come from its comparisons. So it is evaluated at a few distances, and the result holds for every sequence length.
"""

import bisect
import functools
import math
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from meshwright.importer.constants import collapse_broadcast_dims
from meshwright.importer.memoization import memoize_by_view
from meshwright.importer.views import Index, View

#: Axes of the attention scores, [batch, head, query, key].
QUERY_AXIS, KEY_AXIS = 2, 3

#: Deeper expressions are not analyzed, which bounds the recursion.
_MAX_DEPTH = 48
#: Maps a dtype to the magnitude up to which it represents the sum of two indices exactly.
_MAX_EXACT_INTEGERS = {torch.int64: 2**61, torch.int32: 2**29, torch.float32: 2**22}
_ELEMENTWISE_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "select": torch.where,
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "negate": torch.neg,
    "log": torch.log,
}


class Band(NamedTuple):
    """The distances from `lower` to `upper`, inclusive. Either may be infinite."""

    lower: float = -math.inf
    upper: float = math.inf

    def intersect(self, other: "Band") -> "Band":
        return Band(max(self.lower, other.lower), min(self.upper, other.upper))


class _StepFunction(NamedTuple):
    """A function of the distance that is `values[0]` below `steps[0]`, and `values[i + 1]` from `steps[i]` on."""

    steps: list[int]
    values: torch.Tensor


class _LinearFunction(NamedTuple):
    """`offset` plus a weighted sum of variables, each the coordinate along an axis or a view of an integer tensor."""

    coefficients: dict[int | View, int]
    offset: int


class BandAnalysis:
    """Analyzes the views of one mask.

    `sequence_masks` are views of nn.sequence_mask ops that also apply to the scores. Where one of those is true, the
    difference of two of its position ids equals the distance.
    """

    def __init__(self, sequence_masks: Collection[View]):
        self._variable_pairs: list[tuple[int | View, int | View]] = [(QUERY_AXIS, KEY_AXIS)]
        for mask in sequence_masks:
            batch, _, *indices = mask.indices
            if set(indices) == {Index(QUERY_AXIS), Index(KEY_AXIS)}:
                query, key = (
                    View(mask.value.operands[0], (batch, Index(x)), mask.space) for x in (QUERY_AXIS, KEY_AXIS)
                )
                self._variable_pairs.append((_skip_widening(query), _skip_widening(key)))
        self._match_step_function = functools.cache(self._compute_step_function)
        self._match_linear_function = functools.cache(self._compute_linear_function)

    def find_band(self, mask: View, excluded_bias: float) -> Band | None:
        """Returns the band outside which `mask` is false or at most `excluded_bias`, if it has no other effect."""
        function = self._match_step_function(mask, 0)
        is_visible = None if function is None else _compute_visibility(function.values, excluded_bias)
        if function is None or is_visible is None:
            return None
        intervals = is_visible.nonzero().flatten().tolist()
        if not intervals or intervals[-1] - intervals[0] >= len(intervals):
            return None
        bounds = [-math.inf, *function.steps, math.inf]
        return Band(bounds[intervals[0]], bounds[intervals[-1] + 1] - 1)

    def _compute_step_function(self, view: View, depth: int) -> _StepFunction | None:
        view = view.find_source()
        value = view.value
        if value.op == "constant":
            return _StepFunction([], torch.tensor([value.attributes["value"]], dtype=value.dtype, device="cpu"))
        function = _ELEMENTWISE_FUNCTIONS.get(value.op)
        if value.op == "cast":
            function = functools.partial(torch.Tensor.to, dtype=value.dtype)
        elif value.op == "scale":
            function = functools.partial(torch.mul, other=value.attributes["by"])
        elif value.op == "compare":
            function = getattr(torch, value.attributes["is"])
            if result := self._match_distance_comparison(function, *view.list_operands()):
                return result
        if function is None or depth > _MAX_DEPTH:
            return None
        operands = []
        for operand_view in view.list_operands():
            if (operand := self._match_step_function(operand_view, depth + 1)) is None:
                return None
            operands.append(operand)
        steps = sorted({step for operand in operands for step in operand.steps})
        samples = [x.values[[0, *(bisect.bisect_right(x.steps, step) for step in steps)]] for x in operands]
        return _StepFunction(steps, function(*samples))

    def _match_distance_comparison(
        self, compare: Callable[..., torch.Tensor], left: View, right: View
    ) -> _StepFunction | None:
        """Matches a comparison of two linear functions, or of the absolute value of one with a constant."""
        sides = [left.find_source(), right.find_source()]
        is_absolute = [side.value.op == "abs" for side in sides]
        first, second = (
            self._match_linear_function(side.list_operands()[0] if side.value.op == "abs" else side, 0)
            for side in sides
        )
        if first is None or second is None or all(is_absolute):
            return None
        if not any(is_absolute):
            first, second = _add_linear_functions(first, second, -1), _LinearFunction({}, 0)
        variable, limit = (second, first) if is_absolute[1] else (first, second)
        sign = self._match_distance(variable)
        if sign is None or limit.coefficients:
            return None
        roots = [sign * (bound - variable.offset) for bound in (limit.offset, -limit.offset)]
        steps = sorted({root + increment for root in roots for increment in (0, 1)})
        samples = sign * torch.tensor([steps[0] - 1, *steps], device="cpu") + variable.offset
        operands = [samples.abs() if any(is_absolute) else samples, torch.full_like(samples, limit.offset)]
        return _StepFunction(steps, compare(*(operands[::-1] if is_absolute[1] else operands)))

    def _match_distance(self, function: _LinearFunction) -> int | None:
        """Returns 1 or -1 if the variable part of `function` is that multiple of the distance."""
        for query, key in self._variable_pairs:
            for sign in (1, -1):
                if function.coefficients == {key: sign, query: -sign}:
                    return sign
        return None

    def _compute_linear_function(self, view: View, depth: int) -> _LinearFunction | None:
        view = _skip_widening(view)
        value, limit = view.value, _MAX_EXACT_INTEGERS.get(view.value.dtype, 0)
        result = None
        if depth > _MAX_DEPTH or max(view.space[QUERY_AXIS:]) > limit:
            return None
        if value.op == "constant":
            number = value.attributes["value"]
            result = _LinearFunction({}, int(number)) if float(number).is_integer() else None
        elif value.op == "iota":
            axis, offset = view.indices[value.attributes["dim"]]
            result = _LinearFunction({} if axis is None else {axis: 1}, offset)
        elif value.op in ("add", "subtract", "negate", "cast"):
            operands = [self._match_linear_function(x, depth + 1) for x in view.list_operands()]
            first, second = [_LinearFunction({}, 0), *operands][-2:]
            # A narrowing cast is exact for coordinates, but not for the elements of an input.
            if first and second and (value.op != "cast" or all(isinstance(x, int) for x in second.coefficients)):
                result = _add_linear_functions(first, second, 1 if value.op in ("add", "cast") else -1)
        if result is None and not value.dtype.is_floating_point:
            return _LinearFunction({view: 1}, 0)
        return result if result and abs(result.offset) <= limit else None


def _skip_widening(view: View) -> View:
    view = view.find_source()
    if view.value.op == "cast" and (view.value.operands[0].dtype, view.value.dtype) == (torch.int32, torch.int64):
        return view.list_operands()[0].find_source()
    return view


def _add_linear_functions(first: _LinearFunction, second: _LinearFunction, factor: int) -> _LinearFunction:
    """Returns `first + factor * second`."""
    coefficients = Counter(first.coefficients)
    coefficients.update({variable: factor * weight for variable, weight in second.coefficients.items()})
    return _LinearFunction(
        {x: weight for x, weight in coefficients.items() if weight}, first.offset + factor * second.offset
    )


def _compute_visibility(mask: torch.Tensor, excluded_bias: float) -> torch.Tensor | None:
    """Returns `mask` as booleans, or None if it adds a bias other than 0 that exceeds `excluded_bias`."""
    if mask.dtype == torch.bool:
        return mask
    is_visible = mask == 0
    return is_visible if (is_visible | (mask <= excluded_bias)).all() else None


@memoize_by_view
def fit_band(
    mask: torch.Tensor, is_negated: bool, query_length: int, key_length: int, excluded_bias: float
) -> Band | None:
    """Like `BandAnalysis.find_band`, for the elements of a 4-D mask. A bound that excludes no element is infinite."""
    mask = collapse_broadcast_dims(mask)
    is_visible = _compute_visibility(~mask if is_negated else mask, excluded_bias)
    if is_visible is None or is_visible.shape[:2] != (1, 1) or not is_visible[0, 0, 0, 0]:
        return None
    if is_visible.all():
        return Band()
    is_visible = is_visible[0, 0].expand(query_length, key_length)
    query_count, key_count = int(is_visible[:, 0].sum()), int(is_visible[0].sum())
    if not torch.equal(is_visible, torch.ones_like(is_visible).tril_(key_count - 1).triu_(1 - query_count)):
        return None
    return Band(
        1 - query_count if query_count < query_length else -math.inf,
        key_count - 1 if key_count < key_length else math.inf,
    )
