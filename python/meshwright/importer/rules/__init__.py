"""Import rules, one function per family of ATen ops. Importing this package registers them in `RULES`.

A rule takes a `Builder`, which holds the shape and dtype of the result, and the ATen op's arguments. It returns the
result, or raises `UnsupportedError`. Keyword-only parameters must have the names in the op's schema:

    @register_rule("sub")
    def import_subtract(builder: Builder, x: Operand, y: Operand, alpha: Number = 1) -> Value:
        return builder.emit_op("subtract", builder.cast(x), builder.scale(builder.cast(y), alpha))
"""

from meshwright.importer.rules import (
    activations,
    attention,
    classification,
    elementwise,
    experts,
    indexing,
    interpolation,
    layers,
    logarithms,
    losses,
    reductions,
    rounding,
    scattering,
    shapes,
    sorting,
    statistics,
)
from meshwright.importer.rules.registry import RULES, check_arguments, get_op_name

__all__ = [
    "RULES",
    "activations",
    "attention",
    "check_arguments",
    "classification",
    "elementwise",
    "experts",
    "get_op_name",
    "indexing",
    "interpolation",
    "layers",
    "logarithms",
    "losses",
    "reductions",
    "rounding",
    "scattering",
    "shapes",
    "sorting",
    "statistics",
]
