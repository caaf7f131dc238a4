"""The public API: exports a PyTorch module as a Meshwright model, or plans, verifies, compiles and trains it."""

import importlib
from typing import TYPE_CHECKING

from meshwright.errors import ExportError, InputError, NonFiniteError, RunError, SaveError

if TYPE_CHECKING:
    from meshwright.exporter import export
    from meshwright.planning import Report, explain, plan
    from meshwright.trainer import Step, Trainer, compile
    from meshwright.verification import Verification, verify

__all__ = [
    "ExportError",
    "InputError",
    "NonFiniteError",
    "Report",
    "RunError",
    "SaveError",
    "Step",
    "Trainer",
    "Verification",
    "compile",
    "explain",
    "export",
    "plan",
    "verify",
]

#: Maps each name that depends on PyTorch to the submodule that defines it.
_DEFINING_SUBMODULES = {
    "Report": "planning",
    "Step": "trainer",
    "Trainer": "trainer",
    "Verification": "verification",
    "compile": "trainer",
    "explain": "planning",
    "export": "exporter",
    "plan": "planning",
    "verify": "verification",
}


def __getattr__(name: str) -> object:
    """Imports PyTorch lazily, so that the `meshwright` command starts quickly."""
    if name not in _DEFINING_SUBMODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_DEFINING_SUBMODULES[name]}"), name)
