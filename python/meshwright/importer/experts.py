"""Traces the expert layers of transformers without data-dependent shapes, whichever implementation a model selects.

The two ops that replace them exist only in traced graphs. `rules.experts` imports them.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

_library = torch.library.Library("meshwright", "FRAGMENT")
_library.define("grouped_linear(Tensor x, Tensor weight, Tensor groups) -> Tensor")
_library.define(
    "finish_experts(Tensor activation, Tensor product, Tensor x, Tensor experts, Tensor scores, Tensor up, "
    "Tensor down, Tensor? bias) -> Tensor"
)
_library.impl("grouped_linear", lambda x, weight, groups: x.new_empty((*groups.shape, weight.shape[1])), "Meta")
_library.impl("finish_experts", lambda activation, product, x, *_: x.new_empty(x.shape), "Meta")


def _run_experts(module: Any, x: torch.Tensor, experts: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """`x` is [token, width], and `experts` and `scores` are [token, k]."""
    up_name = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = (
        getattr(module, name).transpose(1, 2) if module.is_transposed else getattr(module, name)
        for name in (up_name, "down_proj")
    )
    bias = getattr(module, f"{up_name}_bias") if module.has_bias else None
    product = torch.ops.meshwright.grouped_linear(x[:, None].expand(*experts.shape, -1), up, experts)
    product = (product if bias is None else product + bias[experts]).flatten(0, 1)
    activation = module._apply_gate(product) if module.has_gate else module.act_fn(product)
    if getattr(module, "has_post_expert_norm", False):
        rows = torch.ops.meshwright.grouped_linear(activation, down, experts.flatten())
        rows = rows if bias is None else rows + module.down_proj_bias[experts.flatten()]
        rows = module._apply_post_expert_norm(rows, experts.flatten())
        return torch.sum(rows.unflatten(0, experts.shape) * scores[..., None], 1).to(x.dtype)
    result: torch.Tensor = torch.ops.meshwright.finish_experts(activation, product, x, experts, scores, up, down, bias)
    if bias is None:
        return result
    all_scores = x.new_zeros((len(x), len(down))).scatter_add(1, experts, scores.to(x.dtype))
    return torch.add(result, all_scores @ module.down_proj_bias)


def _count_into_fixed_bins(x: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0) -> torch.Tensor:
    """Replaces `torch.bincount`, whose size depends on data. An element of at least `minlength` fails the step."""
    if minlength == 0:
        return x.bincount(weights)
    terms = torch.ones_like(x, dtype=torch.int64) if weights is None else weights
    return terms.new_zeros(minlength).scatter_add(0, x.long(), terms)


@contextlib.contextmanager
def trace_experts() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("torch.bincount", _count_into_fixed_bins))
        if moe := sys.modules.get("transformers.integrations.moe"):
            stack.enter_context(mock.patch.object(moe.ExpertsInterface, "get_interface", lambda *_: _run_experts))
        yield
