"""Decomposes an attention mask into the attributes `causal` and `window` of nn.attention, and a remaining mask."""

import functools
import math
from typing import NamedTuple

import torch

from meshwright.importer.bands import KEY_AXIS, QUERY_AXIS, Band, BandAnalysis, fit_band
from meshwright.importer.builder import Builder
from meshwright.importer.constants import collapse_broadcast_dims
from meshwright.importer.graph import Shape, Value
from meshwright.importer.views import View

#: A mask is split into at most this many terms, because shared subexpressions can multiply their number.
_MAX_TERM_COUNT = 32
#: The bias with which transformers excludes a key. It absorbs the score, so a query without keys averages all values.
FINITE_MINIMUM = torch.finfo(torch.float32).min
#: A bias of at most this magnitude cannot lower a score to the level of an excluded one.
_MAX_BOUNDED_BIAS = 1e5


class MaskStructure(NamedTuple):
    is_causal: bool
    #: A query sees a key only if their indices differ by less than this.
    window: int | None
    mask: Value | None
    #: Whether `is_causal`, `window` and a boolean `mask` add FINITE_MINIMUM to a score instead of excluding it.
    #: Beside a floating-point `mask`, it also tells the compiler that a query may have only such scores.
    is_finite: bool = False
    #: Whether FINITE_MINIMUM may be added to all scores of a query.
    may_mask_all_keys: bool = False


class _Term(NamedTuple):
    """A bias that is added to the scores, or a boolean that must be true (false if `is_negated`) for a visible key."""

    view: View
    is_negated: bool = False


def decompose_mask(builder: Builder, mask: Value | None, score_shape: Shape, is_causal: bool) -> MaskStructure:
    """Returns the equivalent of `mask` and `is_causal` for scores of `score_shape`, [batch, head, query, key]."""
    initial_band = Band(upper=0) if is_causal else Band()
    if mask is None:
        return MaskStructure(is_causal, None, None)
    root = View.from_broadcast(mask, score_shape)
    if mask.dtype.is_floating_point:
        # The smallest finite bias excludes a key only if the query sees another one, such as that at distance 0.
        band = _find_band(builder, BandAnalysis([]), _Term(root), torch.finfo(mask.dtype).min)
        if band and score_shape[QUERY_AXIS] + band.lower <= score_shape[KEY_AXIS]:
            band = band.intersect(initial_band)
            if _enclose_band(band) == band:
                return _create_structure(band, None)

    terms = _split_terms(builder, [_Term(root)])
    band, remaining_terms = _extract_band(builder, terms, initial_band)
    if len(remaining_terms) == len(terms) and any(term.view.value.dtype.is_floating_point for term in terms):
        return _create_structure(band, _skip_broadcasts(root).value)
    return _create_structure(band, _emit_mask(builder, remaining_terms))


def decompose_additive_mask(
    builder: Builder, mask: Value | None, score_shape: Shape, *, has_sinks: bool = False
) -> MaskStructure:
    """Like `decompose_mask`, but also decomposes a term `where(condition, 0, FINITE_MINIMUM)` of `mask`."""
    terms = _split_terms(builder, [_Term(View.from_broadcast(mask, score_shape))]) if mask else []
    terms = [term for term in terms if not _is_zero_bias(term)]
    matches = [_match_finite_condition(term) for term in terms]
    conditions = [condition for condition in matches if condition]
    other_terms = [term for term, condition in zip(terms, matches, strict=True) if not condition]
    if conditions and has_sinks:
        # Every query sees its sink, so an excluded key always has probability 0.
        band, remaining_terms = _extract_band(builder, _split_terms(builder, conditions + other_terms), Band())
        return _create_structure(band, _emit_mask(builder, remaining_terms))
    if len(conditions) != 1 or any(term.view.value.dtype == torch.bool for term in other_terms):
        structure = decompose_mask(builder, mask, score_shape, False)
        is_single_bias = structure == MaskStructure(False, None, structure.mask)
        return structure._replace(is_finite=bool(conditions and structure.mask and is_single_bias))

    band, remaining_terms = _extract_band(builder, _split_terms(builder, conditions), Band())
    remaining_mask, bias = _emit_mask(builder, remaining_terms), _emit_mask(builder, other_terms)
    query_length, key_length = score_shape[QUERY_AXIS:]
    if remaining_mask:
        has_visible_keys = remaining_mask.op == "sequence_mask" and remaining_mask.shape[2:] == score_shape[2:]
    else:
        has_visible_keys = query_length + band.lower <= key_length
    if bias and remaining_mask:
        # In one mask beside `causal` or `window`, a key that both exclude would get FINITE_MINIMUM twice.
        return MaskStructure(False, None, mask, is_finite=not has_visible_keys, may_mask_all_keys=not has_visible_keys)
    has_bounded_bias = all(_is_learned_bias(x.view) or is_bounded_constant(x.view.value) for x in other_terms)
    return _create_structure(band, remaining_mask or bias)._replace(
        is_finite=not (has_visible_keys and has_bounded_bias), may_mask_all_keys=not has_visible_keys
    )


def is_bounded_constant(bias: Value) -> bool:
    """Returns whether `bias` is known to exclude no key."""
    bias = View.from_broadcast(bias, bias.shape).find_source().value if not bias.is_constant else bias
    elements = bias.cheap_constant_value
    return elements is not None and bool(collapse_broadcast_dims(elements).abs().max() <= _MAX_BOUNDED_BIAS)


def _is_learned_bias(view: View) -> bool:
    """Matches T5's position bias, for example. Training keeps its elements far above FINITE_MINIMUM."""
    value = view.find_source().value
    is_lookup = value.op == "embedding"
    weights = [x for x in (value.operands if is_lookup else [value]) if x.op == "parameter" and not x.is_constant]
    return any(is_lookup or not weight.attributes["frozen"] for weight in weights)


def _is_zero_bias(term: _Term) -> bool:
    """T5 adds such a bias in its cross-attention."""
    value = term.view.find_source().value
    return value.op == "constant" and value.dtype.is_floating_point and value.attributes["value"] == 0


def _match_finite_condition(term: _Term) -> _Term | None:
    """Returns the condition for a visible key if `term` selects between 0 and FINITE_MINIMUM."""
    source = term.view.find_source()
    if source.value.op != "select" or source.value.dtype != torch.float32:
        return None
    condition, *branches = source.list_operands()
    constants = [branch.find_source().value for branch in branches]
    numbers = [x.attributes["value"] for x in constants if x.op == "constant"]
    return _Term(condition, numbers[0] != 0) if sorted(numbers) == [FINITE_MINIMUM, 0] else None


def _extract_band(builder: Builder, terms: list[_Term], initial_band: Band) -> tuple[Band, list[_Term]]:
    """Returns the band that `causal` and `window` can express, and the terms that it does not imply."""
    sources = [term.view.find_source() for term in terms if not term.is_negated]
    analysis = BandAnalysis([source for source in sources if source.value.op == "sequence_mask"])
    bands = [_find_band(builder, analysis, term, -math.inf) for term in terms]
    band = _enclose_band(functools.reduce(Band.intersect, filter(None, bands), initial_band))
    return band, [term for term, x in zip(terms, bands, strict=True) if x is None or band.intersect(x) != band]


def _enclose_band(band: Band) -> Band:
    """Returns the smallest band that contains `band` and that `causal` and `window` can express."""
    radius = max(-band.lower, band.upper, 0)
    return Band(-radius, 0 if band.upper <= 0 else radius)


def _create_structure(band: Band, mask: Value | None) -> MaskStructure:
    return MaskStructure(band.upper == 0, None if math.isinf(band.lower) else int(1 - band.lower), mask)


def _find_band(builder: Builder, analysis: BandAnalysis, term: _Term, excluded_bias: float) -> Band | None:
    view = term.view
    negation = view._replace(value=builder.emit_op("not", view.value)) if term.is_negated else view
    if band := analysis.find_band(negation, excluded_bias):
        return band
    if view.value.cheap_constant_value is None:
        return None
    return fit_band(
        view.compute_elements(), term.is_negated, view.space[QUERY_AXIS], view.space[KEY_AXIS], excluded_bias
    )


def _split_terms(builder: Builder, initial_terms: list[_Term]) -> list[_Term]:
    """Returns terms that together have the effect of `initial_terms`."""
    terms: list[_Term] = []
    stack = initial_terms[::-1]
    while stack:
        term = stack.pop()
        parts = _split_term(builder, term) if len(terms) + len(stack) < _MAX_TERM_COUNT else None
        if parts is None:
            terms.append(term._replace(view=_skip_broadcasts(term.view)))
        else:
            stack += reversed(parts)
    return terms


def _split_term(builder: Builder, term: _Term) -> list[_Term] | None:
    source = term.view.find_source()
    value = source.value
    if value.op == "reshape" and (distributed := _distribute_reshape(builder, value)):
        return [term._replace(view=source._replace(value=distributed))]
    if value.op == "not":
        return [_Term(source.list_operands()[0], not term.is_negated)]
    if value.op == ("or" if term.is_negated else "and") or (value.op == "add" and value.dtype.is_floating_point):
        return [_Term(operand, term.is_negated) for operand in source.list_operands()]
    if factors := _match_nonzero_product(source, term.is_negated):
        return [_Term(x._replace(value=builder.compare(x.value, "ne", 0))) for x in factors]
    if value.op != "select":
        return None
    condition, if_true, if_false = source.list_operands()
    excluded_value = term.is_negated if value.dtype == torch.bool else -math.inf
    for excluded, other in ((if_false, if_true), (if_true, if_false)):
        constant = excluded.find_source().value
        if constant.op == "constant" and constant.attributes["value"] == excluded_value:
            return [_Term(condition, excluded is if_true), _Term(other, term.is_negated)]
    return None


def _distribute_reshape(builder: Builder, reshape: Value) -> Value | None:
    """Moves a reshape of the leading dimensions of a sum to its operands. nn.MultiheadAttention builds such a mask."""
    total = reshape.operands[0]
    if total.op != "add" or total.rank < 3 or total.shape[-2:] != reshape.shape[-2:]:
        return None
    operands = []
    for operand in total.operands:
        matrix_shape = (1, 1, *operand.shape)[-2:]
        if math.prod(operand.shape[:-2]) == 1:
            operands.append(builder.reshape(operand, matrix_shape))
        else:
            matrices = builder.broadcast(operand, (*total.shape[:-2], *matrix_shape))
            operands.append(builder.reshape(matrices, (*reshape.shape[:-2], *matrix_shape)))
    return builder.broadcast(builder.emit_op("add", *operands), reshape.shape)


def _match_nonzero_product(view: View, is_negated: bool) -> list[View] | None:
    """Returns the factors if the term tests that a product of integer-valued masks is not 0."""
    value = view.value
    if value.op == "compare" and value.attributes["is"] == ("eq" if is_negated else "ne"):
        if value.operands[1].op != "constant" or value.operands[1].attributes["value"] != 0:
            return None
    elif value.op != "cast" or value.dtype != torch.bool or is_negated:
        return None
    product = view.list_operands()[0].find_source()
    if product.value.op != "multiply":
        return None
    factors = [_skip_integer_cast(factor) for factor in product.list_operands()]
    return factors if all(map(_has_integer_elements, factors)) else None


def _skip_integer_cast(view: View) -> View:
    """Skips a conversion of integers or booleans to floating point, which keeps exactly the zeros."""
    value = view.value
    is_conversion = (
        value.op == "cast" and value.dtype.is_floating_point and not value.operands[0].dtype.is_floating_point
    )
    return view.list_operands()[0] if is_conversion else view


def _has_integer_elements(view: View) -> bool:
    value = view.find_source().value
    if value.op == "select":
        return all(x.op == "constant" and x.attributes["value"] in (0, 1) for x in value.operands[1:])
    return not (value.operands[0] if value.op == "cast" else value).dtype.is_floating_point


def _skip_broadcasts(view: View) -> View:
    while view.value.op == "broadcast" and view.value.operands[0].is_constant == view.value.is_constant:
        (view,) = view.list_operands()
    return view


def _emit_mask(builder: Builder, terms: list[_Term]) -> Value | None:
    conditions: list[Value] = []
    biases: list[Value] = []
    for term in terms:
        value = term.view.value
        if term.is_negated and value.attributes.get("is") == "eq":
            value = builder.compare(value.operands[0], "ne", value.operands[1])
        elif term.is_negated:
            value = builder.emit_op("not", value)
        (conditions if value.dtype == torch.bool else biases).append(
            term.view._replace(value=value).emit_value(builder)
        )
    condition = functools.reduce(functools.partial(builder.emit_op, "and"), conditions) if conditions else None
    bias = functools.reduce(functools.partial(builder.emit_op, "add"), biases) if biases else None
    return builder.select(condition, bias, -math.inf) if condition and bias else condition or bias
