"""Widens the half-precision tensors of a bf16 or f16 module to f32, so that the strategy selects the compute type.

The module is traced in its own dtypes, which keeps casts such as `x.to(torch.bfloat16)` consistent with its weights.
"""

from collections import Counter
from typing import Any, Literal

import torch

Precision = Literal["bf16", "f16"]

_PRECISIONS: dict[torch.dtype, Precision] = {torch.bfloat16: "bf16", torch.float16: "f16"}


class Widening:
    """Replaces each half-precision dtype that a parameter of `module` has by float32."""

    def __init__(self, module: torch.nn.Module):
        element_counts: Counter[torch.dtype] = Counter()
        for parameter in module.parameters():
            if parameter.is_floating_point():
                element_counts[parameter.dtype] += parameter.numel()
        self.dtypes = element_counts.keys() & _PRECISIONS.keys()
        #: The dtype of most parameter elements, if it is a half-precision one.
        self.precision = _PRECISIONS.get(element_counts.most_common(1)[0][0]) if element_counts else None
        self._minimums = {torch.finfo(dtype).min for dtype in self.dtypes}

    def widen_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if dtype in self.dtypes else dtype

    def widen_argument(self, argument: Any) -> Any:
        """Widens an op's dtype argument, and `torch.finfo(dtype).min`, with which masks exclude an element."""
        if isinstance(argument, torch.dtype):
            return self.widen_dtype(argument)
        return (
            torch.finfo(torch.float32).min if isinstance(argument, float) and argument in self._minimums else argument
        )

    def widen_constant(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype not in self.dtypes:
            return tensor
        return tensor.float().masked_fill(tensor == torch.finfo(tensor.dtype).min, torch.finfo(torch.float32).min)
