"""Selects the float arguments that become inputs of the model, and imports the module with them."""

import logging
from collections.abc import Collection

from meshwright.batches import Batch
from meshwright.importer import ImportedModule
from meshwright.importer.floats import FloatSignature, FloatTracer
from meshwright.reimport import ModuleImporter, have_same_models

_logger = logging.getLogger(__name__)


class FloatInputs:
    """Treats each float that differs from the example's as an input, until `forward` turns out to need a constant."""

    def __init__(self, importer: ModuleImporter):
        self._importer = importer
        self._constant_names: set[str] = set()
        #: The number of inputs that the last import needed.
        self._input_count = 0
        #: The paths through `forward` on which the proxies are known to give the same model as floats.
        self._verified_paths: set[object] = set()

    def select_names(self, batch: Batch) -> tuple[str, ...]:
        return tuple(name for name, x in batch.scalars if isinstance(x, float) and name not in self._constant_names)

    def mark_constant(self, names: Collection[str]) -> None:
        self._constant_names.update(names)
        _logger.warning(
            "meshwright: forward needs %s as a constant, so each new value compiles a program; "
            "to avoid that, pass a tensor",
            " and ".join(f'"{name}"' for name in sorted(names)),
        )

    def import_batch(self, batch: Batch) -> tuple[ImportedModule, FloatSignature] | set[str]:
        """Imports the module with inputs for `select_names(batch)`, or returns those names that need constants."""
        names = self.select_names(batch)
        values = {name: x for name, x in batch.scalars if name in names}
        imported = self._importer.import_batch(batch, tracer := FloatTracer(values, self._input_count))
        if tracer.constant_names:
            return tracer.constant_names
        signature = tracer.signature
        path = (batch.omitted_arguments, names, batch.describe_scalars(names), signature.guards)
        if path not in self._verified_paths:
            # A proxy cannot intercept every use, such as `type(x) is float`.
            with_proxies = self._importer.import_batch(batch, FloatTracer(values, 0)) if self._input_count else imported
            if not have_same_models(with_proxies, self._importer.import_batch(batch)):
                return set(names)
            self._verified_paths.add(path)
        if self._input_count != len(signature.inputs):
            self._input_count = len(signature.inputs)
            imported = self._importer.import_batch(batch, tracer := FloatTracer(values, self._input_count))
        is_valid = tracer.signature == signature and signature.compute_inputs(values) is not None
        return (imported, signature) if is_valid else set(names)
