"""Emits nn ops into the importer's graph, with shape inference and local folding of casts, reshapes and transposes."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch

from meshwright.importer.graph import ELEMENT_TYPES, Number, Shape, SourceLocation, UnsupportedError, Value, replace_dim


class Builder:
    """Emits the nn ops for one PyTorch op, whose result has `shape` and `dtype`."""

    def __init__(self, location: SourceLocation, shape: Shape = (), dtype: torch.dtype = torch.float32):
        self.location = location
        self.shape = shape
        self.dtype = dtype
        #: True for an f32 op inside `torch.autocast(enabled=False)`, whose matmuls mixed precision must not round.
        self.keeps_precision: Literal[True] | None = None

    def emit_op(
        self,
        op: str,
        /,
        *operands: Value | None,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        **attributes: object,
    ) -> Value:
        """Emits `op`, omitting operands and attributes that are None.

        `shape` defaults to the broadcast of the operand shapes, and `dtype` to that of the first operand.
        """
        present_operands = tuple(operand for operand in operands if operand is not None)
        if shape is None:
            sizes = itertools.zip_longest(*(reversed(x.shape) for x in present_operands), fillvalue=1)
            shape = [max(aligned_sizes) if min(aligned_sizes) else 0 for aligned_sizes in sizes][::-1]
        present_attributes = {name: value for name, value in attributes.items() if value is not None}
        value = Value(
            op, present_operands, tuple(shape), dtype or present_operands[0].dtype, self.location, present_attributes
        )
        value.has_error = any(operand.has_error for operand in present_operands)
        if value.dtype not in ELEMENT_TYPES:
            value.error = f"tensors of {value.dtype} are not supported; expected one of {list(ELEMENT_TYPES)}"
        elif 0 in value.shape:
            value.error = f"empty tensors are not supported; the result has shape {list(value.shape)}"
        value.has_error |= bool(value.error)
        return value

    def emit_error(self, reason: str, *operands: Value) -> Value:
        """Returns a placeholder for the result. `reason` is reported only if an output depends on it."""
        value = self.emit_op("error", *operands, shape=self.shape, dtype=self.dtype)
        value.error, value.has_error = reason, True
        return value

    def emit_constant(self, number: Number, dtype: torch.dtype, shape: Shape = ()) -> Value:
        """Emits a splat. nn.constant holds a non-NaN float64, so other numbers are computed from two constants."""
        if isinstance(number, complex):
            raise UnsupportedError(f"with the complex number {number}")
        if dtype.is_floating_point:
            if math.isnan(number):
                return self.broadcast(self.emit_op("divide", *[self.emit_constant(0, dtype)] * 2), shape)
            return self.emit_op("constant", shape=shape, dtype=dtype, value=float(number))
        if dtype != torch.bool and not math.isfinite(number):
            raise UnsupportedError(f"with {number} as an integer")
        integer = int(bool(number) if dtype == torch.bool else number)
        if dtype == torch.int32:
            integer = (integer + 2**31) % 2**32 - 2**31
        if float(integer) != integer:
            low_bits = integer % 2**32
            parts = (self.emit_constant(part, dtype) for part in (integer - low_bits, low_bits))
            return self.broadcast(self.emit_op("add", *parts), shape)
        return self.emit_op("constant", shape=shape, dtype=dtype, value=integer)

    def emit_iota(self, shape: Shape, dim: int, dtype: torch.dtype = torch.int64) -> Value:
        return self.emit_op("iota", shape=shape, dtype=dtype, dim=dim % len(shape))

    def cast(self, x: Value | Number, dtype: torch.dtype | None = None) -> Value:
        dtype = dtype or self.dtype
        if not isinstance(x, Value):
            return self.emit_constant(x, dtype)
        if x.dtype == dtype:
            return x
        if x.op == "constant":
            rounded = torch.tensor(x.attributes["value"], dtype=x.dtype, device="cpu").to(dtype)
            return self.emit_constant(rounded.item(), dtype, x.shape)
        return self.emit_op("cast", x, dtype=dtype)

    def scale(self, x: Value, factor: Number) -> Value:
        if factor == 1:
            return x
        if x.dtype.is_floating_point and math.isfinite(factor):
            return self.emit_op("scale", x, by=float(factor))
        return self.emit_op("multiply", x, self.cast(factor, x.dtype))

    def compare(self, x: Value, relation: str, y: Value | Number) -> Value:
        attributes: dict[str, Any] = {"is": relation}
        return self.emit_op("compare", x, self.cast(y, x.dtype), dtype=torch.bool, **attributes)

    def select(self, condition: Value, if_true: Value, if_false: Value | Number) -> Value:
        return self.emit_op("select", condition, if_true, self.cast(if_false, if_true.dtype), dtype=if_true.dtype)

    def check_index(self, indices: Value, limit: int, ignore_index: int | None = None) -> Value:
        """Returns `indices`. An element outside [0, `limit`) that is not `ignore_index` fails the step.

        Constant indices are checked at import time instead.
        """
        if indices.constant_value is None:
            return self.emit_op("check_index", indices, limit=limit, ignore_index=ignore_index)
        for index in indices.constant_value.unique().tolist():
            if not 0 <= index < limit and index != ignore_index:
                raise UnsupportedError(f"with index {index}, which is outside [0, {limit}),")
        return indices

    def check_condition(self, x: Value, condition: Value) -> Value:
        """Returns `x`. A false element of `condition` fails the step, reported as index 1 outside [0, 1)."""
        violations = self.check_index(self.cast(self.emit_op("not", condition), torch.int32), 1)
        return self.select(self.compare(violations, "eq", 0), x, 1)

    def reduce(self, op: str, x: Value, dims: Iterable[int], keepdim: bool = False) -> Value:
        if x.rank == 0:
            return x
        reduced_dims = sorted(dim % x.rank for dim in dims)
        shape = [1 if d in reduced_dims else n for d, n in enumerate(x.shape) if keepdim or d not in reduced_dims]
        return self.emit_op(
            op, x, shape=shape, dims=reduced_dims if len(reduced_dims) < x.rank else None, keepdim=keepdim or None
        )

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        source = x.operands[0] if x.op == "reshape" else x
        for candidate in (x, source):
            if candidate.shape == tuple(shape):
                return candidate
        value = self.emit_op("reshape", source, shape=shape)
        value.reshape_input = x
        return value

    def broadcast(self, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self.emit_op("broadcast", x, shape=shape)

    def transpose(self, x: Value, dims: Iterable[int]) -> Value:
        order = [dim % x.rank for dim in dims] if x.rank else []
        if x.op == "transpose":
            x, order = x.operands[0], [x.attributes["dims"][dim] for dim in order]
        if order == sorted(order):
            return x
        return self.emit_op("transpose", x, shape=[x.shape[dim] for dim in order], dims=order)

    def move_dim(self, x: Value, source: int, target: int) -> Value:
        order = list(range(x.rank))
        order.insert(target % x.rank, order.pop(source))
        return self.transpose(x, order)

    def slice(self, x: Value, dim: int, start: int, end: int) -> Value:
        if (start, end) == (0, x.shape[dim]):
            return x
        shape = replace_dim(x.shape, dim, max(end - start, 0))
        return self.emit_op("slice", x, shape=shape, dim=dim % x.rank, start=start, end=end)

    def concat(self, parts: Iterable[Value], dim: int) -> Value:
        nonempty = [part for part in parts if 0 not in part.shape]
        if not nonempty:
            raise UnsupportedError("of empty tensors")
        if len(nonempty) == 1:
            return nonempty[0]
        shape = replace_dim(nonempty[0].shape, dim, sum(part.shape[dim] for part in nonempty))
        return self.emit_op("concat", *nonempty, shape=shape, dim=dim % len(shape))
