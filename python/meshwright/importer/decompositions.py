"""Selects the PyTorch decompositions that the importer applies.

Meshwright differentiates the decomposed graph. Eager PyTorch does the same for a CompositeImplicitAutograd
op, so those decompositions give PyTorch's gradient. Any other op has a backward formula of its own, which can
differ from the derivative of its decomposition: softplus overflows to NaN, and hardswish differs at -3 and 3.
Such an op is decomposed only if it is listed here. Otherwise it needs an import rule, or it is rejected.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from meshwright.importer.rules import RULES, get_op_name

#: Ops whose results have no gradient.
_NON_DIFFERENTIABLE_OPS = """
    arange count_nonzero eye hann_window heaviside isin isneginf isposinf linspace logspace ones zeros
"""

#: Ops that are linear in each operand, so that the decomposition determines the gradient.
_MULTILINEAR_OPS = """
    _chunk_cat _reshape_alias _unsafe_index _unsafe_masked_index _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d addcmul addr affine_grid_generator alias_copy block_diag
    channel_shuffle deg2rad diag_embed expand_copy im2col linalg_cross native_dropout_backward pixel_shuffle
    pixel_unshuffle rad2deg reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d roll split_with_sizes_copy squeeze_copy t_copy transpose_copy unsafe_split
    unsafe_split_with_sizes unsqueeze_copy upsample_nearest1d upsample_nearest2d upsample_nearest3d vdot
"""

#: Nonlinear ops for which the tests show that the two gradients agree at extreme values.
_VERIFIED_OPS = """
    _weight_norm_interface addcdiv aminmax glu mse_loss nan_to_num nansum norm sgn soft_margin_loss threshold
"""

#: Unsupported composite ops. Their decompositions contain an op with a side effect, which adds a graph input.
_FACTORIZATION_OPS = frozenset(
    ("linalg_cholesky", "linalg_inv", "linalg_ldl_factor", "linalg_lu_factor", "linalg_solve", "linalg_tensorinv")
)

_DECOMPOSABLE_OPS = frozenset((_NON_DIFFERENTIABLE_OPS + _MULTILINEAR_OPS + _VERIFIED_OPS).split())


def _is_decomposable(op: torch._ops.OperatorBase) -> bool:
    name = get_op_name(op)
    if name in RULES or name in _FACTORIZATION_OPS:
        return False
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")
    return is_composite or name in _DECOMPOSABLE_OPS


def build_decomposition_table() -> dict[torch._ops.OperatorBase, Callable[..., Any]]:
    """Returns the default decompositions that preserve the gradient, except for ops that have an import rule."""
    table = torch.export.default_decompositions()
    for op in [op for op in table if not _is_decomposable(op)]:
        table.pop(op)
    return table


@contextlib.contextmanager
def suspend_autograd_decompositions() -> Iterator[None]:
    """Disables the decompositions that PyTorch applies at the Autograd dispatch key to ops that have a rule."""
    key = torch._C.DispatchKey.Autograd
    ops = [getattr(torch.ops.aten, name).default for name in ("hardshrink", "softshrink", "multi_margin_loss")]
    kernels = {op: op.py_kernels.pop(key) for op in ops if key in op.py_kernels}
    try:
        for op in kernels:
            op._dispatch_cache.clear()
        yield
    finally:
        for op, kernel in kernels.items():
            op.py_impl(key)(kernel)
