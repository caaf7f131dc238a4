"""Compiles a program for each mode, set of input shapes and set of scalars, and selects it in a session."""

import contextlib
import json
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from meshwright.batch_templates import BatchTemplates
from meshwright.batches import Batch, convert_example
from meshwright.errors import InputError
from meshwright.float_inputs import FloatInputs
from meshwright.importer import ImportedModule
from meshwright.importer.floats import FloatSignature
from meshwright.importer.graph import Shape
from meshwright.lib._runtime import Role, Session
from meshwright.optimizers import HYPERPARAMETER_INPUT, OptimizerBinding, escape_glob
from meshwright.program_source import PackingSize, ProgramSource, create_program_file
from meshwright.reimport import ModuleImporter
from meshwright.session_tensors import create_capsules

#: The cache evicts its least recently used programs while they and their constants exceed this size.
_MAX_CACHE_BYTES = 1 << 30


class Mode(NamedTuple):
    """What a program does with a batch."""

    evaluates: bool = False
    accumulates: bool = False
    #: The MLIR text of the user-defined optimizers.
    update_functions: str = ""


EVALUATION = Mode(evaluates=True)


class ProgramKey(NamedTuple):
    mode: Mode
    #: The shape of each input, in the example's order.
    shapes: tuple[torch.Size, ...]
    omitted_arguments: tuple[str, ...]
    #: The scalars that differ from the example's, and are constants of the program.
    scalars: tuple[tuple[str, str], ...]
    #: The floats that differ from the example's, and from which `float_signature` computes inputs.
    float_names: tuple[str, ...]
    float_signature: FloatSignature | None = None


class _Program(NamedTuple):
    source: ProgramSource
    size: PackingSize | None


class ProgramSet:
    """The programs of one module and strategy. A new session must start from `first_program`."""

    def __init__(
        self,
        importer: ModuleImporter,
        strategy: Mapping[str, Any],
        binding: OptimizerBinding | None,
        device: str,
        first_mode: Mode,
        timeout: float,
    ):
        self._importer, self._binding, self._device = importer, binding, device
        self.strategy = strategy
        self._floats = FloatInputs(importer)
        #: For a key without its `float_signature`, the signatures that have been compiled.
        self._float_signatures: dict[ProgramKey, list[FloatSignature]] = {}
        self._example_tensors = importer.first.example.tensors
        self._example_key = self._create_key(Batch(self._example_tensors), first_mode)
        micro_batch_count = strategy.get("micro_batches")
        self._templates = BatchTemplates(importer.module, micro_batch_count if type(micro_batch_count) is int else 1)
        self._cache: OrderedDict[ProgramKey, ProgramSource] = OrderedDict()
        self._output_shapes: dict[ProgramKey, dict[str, Shape]] = {}
        self._first_program = self._choose_first_program(first_mode, timeout)
        self.first_program = self._first_program.source.compile_program(self._first_program.size)
        self.first_constants = self._first_program.source.constants
        #: The program that the session trains with, and the one that it evaluates with.
        self._selected = {False: self._first_program}
        self._last_selected = self._first_program
        #: Whether the selected evaluation program computes a loss.
        self.evaluates_loss = True
        #: The number of rows of `HYPERPARAMETER_INPUT` that the selected training program reads.
        self.hyperparameter_row_count = 0

    @property
    def packing_size(self) -> PackingSize | None:
        return self._last_selected.size

    def select_program(
        self, session: Session, batch: Batch, mode: Mode, *, needs_outputs: bool = False
    ) -> dict[str, torch.Tensor]:
        """Collective. Makes `session` train, or evaluate, on `batch`. Returns the inputs of the selected program."""
        try:
            program, inputs = self._choose_program(batch, mode, may_pack=not needs_outputs)
            program.source.compile_program(program.size)
        except InputError as error:
            # Ranks with a valid batch must raise an error too, instead of blocking.
            with contextlib.suppress(InputError):
                session.reject(str(error))
            raise
        self._load_program(session, program, evaluates=mode.evaluates)
        return inputs

    def commit_selection(self) -> None:
        """Records that all ranks have accepted the batch of the last `select_program`."""
        source, size = self._last_selected
        if size and source.selector:
            source.selector.commit_selection()

    def read_selected_program(self, session: Session) -> None:
        shapes = {tensor.name: tensor.shape for tensor in session.tensors(Role.INPUT)}
        self.hyperparameter_row_count = shapes.get(HYPERPARAMETER_INPUT, [0])[0]

    def select_first_program(self, session: Session) -> None:
        self._load_program(session, self._first_program, evaluates=False)

    def infer_output_shapes(self, batch: Batch) -> dict[str, Shape]:
        """Returns the shapes of the evaluation outputs for `batch`, without compiling a program."""
        if (key := self._create_key(batch, EVALUATION)) not in self._output_shapes:
            self._output_shapes[key] = self._importer.import_batch(batch).get_model(evaluates=True).output_shapes
        return self._output_shapes[key]

    def _load_program(self, session: Session, program: _Program, *, evaluates: bool) -> None:
        if program != self._selected.get(evaluates):
            with create_program_file(program.source.compile_program(program.size)) as path:
                select = session.load_evaluator if evaluates else session.select_program
                select(path, create_capsules(program.source.constants))
            self._selected[evaluates] = program
            if evaluates:
                self.evaluates_loss = program.source.has_loss
            self.read_selected_program(session)
        self._last_selected = program

    def _choose_first_program(self, mode: Mode, timeout: float) -> _Program:
        """Collective. The examples of the processes need only have equal shapes, so all follow that of rank 0."""
        example = self._importer.first.example
        tensors = {name: example.get_example_tensor(name) for name in example.tensors}
        if not _may_have_labels(tensors):
            return _Program(self._find_source(self._example_key, Batch(tensors)), None)
        batch = Batch({name: convert_example(name, tensor) for name, tensor in tensors.items()})
        program, _ = self._choose_program(batch, mode, may_pack=True)
        if program.source.selector is None:
            return program
        size = json.loads(Session.all_gather_before_start(json.dumps(program.size).encode(), timeout)[0])
        if size is None:
            return _Program(self._find_source(self._example_key, batch), None)
        program.source.selector.mark_used(tuple(size))
        return _Program(program.source, PackingSize(*size))

    def _choose_program(self, batch: Batch, mode: Mode, *, may_pack: bool) -> tuple[_Program, dict[str, torch.Tensor]]:
        if may_pack and (template := self._templates.create_template(batch)):
            try:
                key, inputs = self._resolve_key(template, mode)
                source = self._find_source(key, template)
            except InputError:
                self._templates.disable_templates()
            else:
                if size := source.select_size(inputs | batch.tensors):
                    return _Program(source, size), inputs | batch.tensors
        key, inputs = self._resolve_key(batch, mode)
        source = self._find_source(key, batch)
        return _Program(source, source.select_size(inputs) if may_pack else None), inputs

    def _create_key(self, batch: Batch, mode: Mode) -> ProgramKey:
        shapes = tuple([batch.tensors[name].shape for name in self._example_tensors])
        float_names = self._floats.select_names(batch)
        return ProgramKey(mode, shapes, batch.omitted_arguments, batch.describe_scalars(float_names), float_names)

    def _resolve_key(self, batch: Batch, mode: Mode) -> tuple[ProgramKey, dict[str, torch.Tensor]]:
        """Returns the key of a program that is valid for the floats in `batch`, and the inputs of that program."""
        while (key := self._create_key(batch, mode)).float_names:
            for signature in self._float_signatures.get(key, ()):
                if (float_inputs := signature.compute_inputs(dict(batch.scalars))) is not None:
                    return key._replace(float_signature=signature), batch.tensors | float_inputs
            self._compile_with_float_inputs(key, batch)
        return key, batch.tensors

    def _compile_with_float_inputs(self, key: ProgramKey, batch: Batch) -> None:
        """Adds a signature that is valid for `batch`, or marks some of `key.float_names` as constants."""
        try:
            result = self._floats.import_batch(batch)
            if isinstance(result, set):
                self._floats.mark_constant(result)
                return
            imported, signature = result
            source = self._create_source(imported, key.mode)
            source.compile_program(None)
        except Exception:  # forward or the compiler may reject an input where they accept a constant.
            constant_key = key._replace(scalars=batch.describe_scalars(), float_names=())
            self._find_source(constant_key, batch).compile_program(None)
            self._floats.mark_constant(key.float_names)
        else:
            self._float_signatures.setdefault(key, []).append(signature)
            self._cache[key._replace(float_signature=signature)] = source

    def _find_source(self, key: ProgramKey, batch: Batch) -> ProgramSource:
        if key in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key]
        source = self._cache[key] = self._import_source(key, batch)
        while len(self._cache) > 1 and sum(x.byte_count for x in self._cache.values()) > _MAX_CACHE_BYTES:
            evicted_key, _ = self._cache.popitem(last=False)
            if signature := evicted_key.float_signature:
                self._float_signatures[evicted_key._replace(float_signature=None)].remove(signature)
        return source

    def _import_source(self, key: ProgramKey, batch: Batch) -> ProgramSource:
        if key._replace(mode=self._example_key.mode) == self._example_key:
            return self._create_source(self._importer.first, key.mode)
        shapes = ", ".join(f'"{name}" {list(batch.tensors[name].shape)}' for name in self._example_tensors)
        shapes += f", without {list(key.omitted_arguments)}" if key.omitted_arguments else ""
        shapes += "".join(f", with {name}={value}" for name, value in key.scalars)
        error_prefix = f"cannot compile the module for the shapes {shapes}: "
        try:
            source = self._create_source(self._importer.import_batch(batch), key.mode)
        except Exception as error:  # forward may raise any exception for shapes that it does not accept.
            raise InputError(f"{error_prefix}{error}") from error
        source.error_prefix = error_prefix
        return source

    def _create_source(self, imported: ImportedModule, mode: Mode) -> ProgramSource:
        model = imported.get_model(evaluates=mode.evaluates)
        strategy = dict(self.strategy)
        if imported is not self._importer.first and (micro_batch_count := strategy.get("micro_batches")):
            # A short last batch may have fewer samples than the strategy has micro-batches.
            batch_shape = next(iter(imported.example.tensors.values())).shape
            strategy["micro_batches"] = min([micro_batch_count, *batch_shape[:1]])
        if self._binding and not mode.evaluates:
            strategy = self._binding.extend_strategy(strategy, model.parameter_names, reads_input=True)
        if model.constants and isinstance(patterns := strategy.get("constants", []), list):
            strategy["constants"] = patterns + [escape_glob(name) for name in model.constants]
        options = ["--strategy", "strategy", "--device", self._device, *(["--accumulate"] if mode.accumulates else [])]
        files: dict[str, str | bytes] = {
            "model.mlir": model.text + mode.update_functions,
            "strategy": json.dumps(strategy),
        }
        if mode.evaluates:
            options += ["--evaluate", "--share-weights", "training.mw"]
            files["training.mw"] = self.first_program
        return ProgramSource(
            files,
            ["model.mlir", *options],
            model.constants,
            has_loss=not imported.example.has_placeholder_loss,
            may_pack="nn.cross_entropy" in model.text and _may_have_labels(imported.example.tensors),
        )


def _may_have_labels(tensors: Mapping[str, torch.Tensor]) -> bool:
    """Returns whether one of `tensors` could hold a label for each token."""
    return any(x.dim() == 2 and x.dtype in (torch.int64, torch.int32) for x in tensors.values())
