"""Imports a module again for other input shapes and scalars, as the module was at the first import."""

import contextlib
import gc
from collections.abc import Collection, Iterator
from itertools import repeat

import torch

from meshwright.batches import Batch
from meshwright.errors import ExportError, InputError
from meshwright.importer import ImportedModule, MlirModel, import_model
from meshwright.importer.arguments import Inputs
from meshwright.importer.floats import FloatTracer
from meshwright.importer.snapshot import Snapshot


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """An import allocates enough objects to trigger a full collection, which takes about as long as the import."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _ModuleRecord:
    """The Python state of `module`, and the version counters of its tensors that are not weights."""

    def __init__(self, module: torch.nn.Module):
        self._snapshot = Snapshot({"module": module})
        # The runtime owns the weights, so only writes to the other tensors can change the model.
        weight_ids = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
        self._tensor_versions = {
            path: tensor._version
            for path, tensor in self._snapshot.get_tensors().items()
            if id(tensor) not in weight_ids and not tensor.is_inference()
        }

    def find_changes(self, later: "_ModuleRecord") -> list[str]:
        """Returns the paths of the attributes that were replaced or written before `later`."""
        paths = [x for x in self._snapshot.find_changes(later._snapshot) if x not in ("random", "numpy.random")]
        return paths + [x for x, version in self._tensor_versions.items() if later._tensor_versions.get(x) != version]


class ModuleImporter:
    """Imports `module` for the example `inputs`, and later for the same arguments with other values."""

    @_pause_garbage_collection()
    def __init__(self, module: torch.nn.Module, inputs: Inputs):
        self.module = module
        self.first = _import_module(module, inputs)
        flag_owners = [*zip(module.modules(), repeat("training")), *zip(module.parameters(), repeat("requires_grad"))]
        self._flags = [(owner, name, getattr(owner, name)) for owner, name in flag_owners]
        self._record = _ModuleRecord(module)

    @_pause_garbage_collection()
    def import_batch(self, batch: Batch, float_tracer: FloatTracer | None = None) -> ImportedModule:
        with self._restore_modes():
            self._check_unchanged()
            return self._import_values(batch, float_tracer)

    def _import_values(self, batch: Batch, float_tracer: FloatTracer | None = None) -> ImportedModule:
        inputs = self.first.example.replace_values(batch.tensors | dict(batch.scalars))
        return _import_module(self.module, inputs, batch.omitted_arguments, float_tracer)

    @contextlib.contextmanager
    def _restore_modes(self) -> Iterator[None]:
        """Temporarily undoes `eval()`, `requires_grad_()`, inference mode and autocast."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            for device_type in ("cpu", "cuda"):
                if torch.is_autocast_enabled(device_type):
                    stack.enter_context(torch.autocast(device_type, enabled=False))
            for owner, name, flag in self._flags:
                if getattr(owner, name) != flag:
                    stack.callback(setattr, owner, name, getattr(owner, name))
                    setattr(owner, name, flag)
            yield

    def _check_unchanged(self) -> None:
        """Raises `InputError` if a change to the module alters the model for the example's shapes."""
        record = _ModuleRecord(self.module)
        if paths := self._record.find_changes(record):
            example = self.first.example
            current = self._import_values(Batch({name: example.get_example_tensor(name) for name in example.tensors}))
            if not have_same_models(current, self.first):
                raise InputError(
                    f"the module has changed since compile, in {', '.join(paths[:3])}; "
                    "undo the change, or compile again"
                )
        self._record = record


def _import_module(
    module: torch.nn.Module,
    inputs: Inputs,
    omitted_arguments: Collection[str] = (),
    float_tracer: FloatTracer | None = None,
) -> ImportedModule:
    """Calls `import_model`, and copies the constants, which may share their memory with the module's buffers."""
    imported = import_model(
        module, inputs, supplies_weights=True, omitted_arguments=omitted_arguments, float_tracer=float_tracer
    )
    for model in (imported.training, imported.evaluation):
        if isinstance(model, MlirModel):
            model.constants.update({name: tensor.clone() for name, tensor in model.constants.items()})
    return imported


def have_same_models(first: ImportedModule, second: ImportedModule) -> bool:
    return _is_same(first.training, second.training) and _is_same(first.evaluation, second.evaluation)


def _is_same(first: MlirModel | ExportError | None, second: MlirModel | ExportError | None) -> bool:
    if not isinstance(first, MlirModel) or not isinstance(second, MlirModel):
        return type(first) is type(second)
    return first.text == second.text and all(
        torch.allclose(value, second.constants[name], rtol=0, atol=0, equal_nan=True)
        for name, value in first.constants.items()
    )
