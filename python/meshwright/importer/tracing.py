"""Traces a module with the recorder or torch.export, and maps the graph's weights and constants back to the module."""

import contextlib
import functools
import inspect
import logging
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.nn.modules import module as module_internals

from meshwright.errors import ExportError
from meshwright.importer import mutations
from meshwright.importer.arguments import ExampleArguments
from meshwright.importer.decompositions import build_decomposition_table, suspend_autograd_decompositions
from meshwright.importer.diagnostics import reject_data_dependence
from meshwright.importer.eager import preserve_eager_semantics
from meshwright.importer.experts import trace_experts
from meshwright.importer.graph import ASSIGNMENT_PREFIX, SourceLocation
from meshwright.importer.locations import get_node_location, record_forward_frames, remove_root_prefix
from meshwright.importer.module_checks import check_module, check_shared_memory
from meshwright.importer.precision import Widening
from meshwright.importer.recorder import Program, record_program
from meshwright.importer.replay import recompute_buffer
from meshwright.importer.rules import get_op_name
from meshwright.importer.snapshot import Snapshot
from meshwright.importer.training_mode import TrainingFlagReads

TracerResult = TypeVar("TracerResult")


class _RootModule(torch.nn.Module):
    """Wraps the user's module, as the attribute `module`, to give the tracer flat tensor arguments."""

    def __init__(self, module: torch.nn.Module, run_module: Callable[..., mutations.NamedTensors]):
        super().__init__()
        self.module = module
        self.run_module = run_module

    def forward(self, *tensors: torch.Tensor) -> mutations.NamedTensors:
        return self.run_module(self.module, tensors)


class Trace:
    """The FX graph of one call of `module`, which is not modified.

    If `evaluate`, the call follows `module.eval()`. If `second_call`, see `mutations.trace_second_call`.
    """

    def __init__(
        self, module: torch.nn.Module, example: ExampleArguments, *, evaluate: bool = False, second_call: bool = False
    ):
        self.module = module
        self.example = example
        self.state = {name: x for name, x in module.state_dict(keep_vars=True).items() if isinstance(x, torch.Tensor)}
        check_module(module, self.state)
        self.widening = Widening(module)
        # The canonical name of a tied weight is its first name, which is the one that Hugging Face files store.
        self._weight_names = {id(tensor): name for name, tensor in reversed(self.state.items())}
        self.canonical_names = {name: self._weight_names[id(tensor)] for name, tensor in self.state.items()}
        code = getattr(inspect.unwrap(module.forward), "__code__", None)
        self.entry_location = (
            SourceLocation(code.co_filename, code.co_firstlineno) if code else SourceLocation("forward", 1)
        )
        self.training_flag_reads = TrainingFlagReads()
        #: The paths of the attributes that forward assigned.
        self.changed_paths: list[str] = []
        self._evaluate, self._second_call = evaluate, second_call
        self._exported_program: torch.export.ExportedProgram | None = None
        program = self._run_tracer(functools.partial(record_program, default_location=self.entry_location))
        # torch.export reports the assignment of any other buffer.
        weight_names = self.state.keys() | dict(module.named_buffers(remove_duplicate=False)).keys()
        if program is None or any(path.removeprefix("self.") in weight_names for path in self.changed_paths):
            self.export_program()
        else:
            self.program = program

    @property
    def is_exported(self) -> bool:
        """Whether `program` comes from torch.export instead of the recorder."""
        return self._exported_program is not None

    def export_program(self) -> None:
        """Sets `program` by tracing the call with torch.export."""
        with record_forward_frames(), warnings.catch_warnings(), _silence_fake_tensor_log():
            warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
            self._set_exported_program(self._run_tracer(functools.partial(torch.export.export, strict=False)))
        for path in self.changed_paths:
            if path.removeprefix("self.") in self.state:
                raise mutations.create_mutation_error(path)

    def _set_exported_program(self, exported: torch.export.ExportedProgram) -> None:
        self._exported_program = exported
        output_names = list(exported.call_spec.out_spec.context)
        self.program = Program(exported.graph, exported.graph_signature, exported.constants, output_names)

    def _run_tracer(self, tracer: Callable[[torch.nn.Module, tuple[torch.Tensor, ...]], TracerResult]) -> TracerResult:
        """Calls `tracer` with a root module and its inputs, and then undoes the changes that forward made."""
        roots = {"self": self.module} | {name: x.value for name, x in self.example.arguments.items()}
        global_hooks = [dict(hooks) for hooks in _get_global_forward_hooks()]

        def run_module(module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> mutations.NamedTensors:
            call = functools.partial(self._call_module, module, tensors)
            # Convert data-dependence errors before the tracer catches them and prints its partial graph.
            with (
                _replace_global_forward_hooks(global_hooks),
                reject_data_dependence(),
                preserve_eager_semantics(),
                trace_experts(),
            ):
                # The weights are fake tensors here, so an override of train() cannot modify the user's weights.
                if self._evaluate:
                    self.module.eval()
                if self._second_call:
                    return mutations.trace_second_call(call, roots)
                results, self.changed_paths = mutations.trace_first_call(call, roots)
                return results | self._take_assigned_buffers()

        # The tracer merges inputs that are the same object, so each gets a new tensor.
        device = next((tensor.device for tensor in self.state.values()), None)
        tensors = tuple(torch.empty_like(x, device=device or "cpu") for x in self.example.tensors.values())
        snapshot = Snapshot(roots)
        try:
            # Global hooks apply to the user's modules, not to `_RootModule` and the tracer's own wrappers.
            with torch.enable_grad(), _replace_global_forward_hooks([{}, {}]), reject_data_dependence():
                return tracer(_RootModule(self.module, run_module), tensors)
        finally:
            snapshot.restore_state()

    def _take_assigned_buffers(self) -> mutations.NamedTensors:
        """Returns the new values of the persistent buffers that forward rebound, and unlists their paths."""
        values, name_counts = {}, Counter(self.canonical_names.values())
        buffers = dict(self.module.named_buffers(remove_duplicate=False))
        for path in list(self.changed_paths):
            # Rebinding one name of a tied buffer would untie it.
            if name_counts[name := path.removeprefix("self.")] == 1 and name in buffers:
                values[ASSIGNMENT_PREFIX + name] = buffers[name]
                self.changed_paths.remove(path)
        return values

    def _call_module(self, module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> mutations.NamedTensors:
        """Returns the loss, and the other tensors that the module returns by name."""
        try:
            with self.training_flag_reads.record_reads():
                result = self.example.call_module(module, tensors)
        except (AttributeError, TypeError, RuntimeError) as error:
            if self.example.numpy_names and re.search(r"(?i)numpy|ndarray|Tensor' object has no attribute", str(error)):
                raise ExportError(
                    f"the NumPy arrays {self.example.numpy_names} are inputs, which forward receives as tensors; "
                    f"use PyTorch ops on them ({error})"
                ) from error
            raise
        if not isinstance(result, Mapping):
            result = {"loss": result[0] if isinstance(result, tuple | list) else result}
        loss = result.get("loss")
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            raise ExportError(
                f"{type(self.module).__name__} must return its loss, a floating-point tensor of one element, either "
                'alone, first in a tuple, or under the key "loss"; for a Hugging Face model, pass labels'
            )
        named_tensors = {name: x for name, x in result.items() if isinstance(x, torch.Tensor)}
        return {"loss": loss} | named_tensors | {"loss": loss.reshape(()).float()}

    def has_mutating_op(self) -> bool:
        return self._exported_program is not None and any(
            node.target._schema.is_mutable and get_op_name(node.target) != "detach_"
            for graph in self._exported_program.graph_module.modules()
            if isinstance(graph, torch.fx.GraphModule)
            for node in graph.graph.nodes
            if isinstance(node.target, torch._ops.OpOverload)
        )

    def decompose_ops(self) -> None:
        """Functionalizes the graph, and decomposes the ops that have no import rule. Requires `is_exported`."""
        assert self._exported_program is not None
        with warnings.catch_warnings(), torch.enable_grad(), _replace_global_forward_hooks([{}, {}]):
            warnings.simplefilter("ignore", FutureWarning)
            try:
                table = build_decomposition_table()
                with suspend_autograd_decompositions(), reject_data_dependence():
                    self._set_exported_program(self._exported_program.run_decompositions(table))
            except RuntimeError as error:
                if match := re.search(r"Constant (\S+) is mutated", str(error)):
                    raise mutations.create_mutation_error(remove_root_prefix(match[1])) from None
                raise

    def get_weight_name(self, target: str) -> str | None:
        """Returns the name in `state` of the graph's parameter or buffer `target`, if it has one."""
        return self._weight_names.get(id(self._get_attribute(target)))

    def get_constant(self, target: str) -> torch.Tensor | None:
        """Returns the elements of a tensor that is not in `state`, or None if it is on the meta device."""
        tensor = self.program.constants.get(target)
        if tensor is None:
            tensor = self._get_attribute(target)
        if not isinstance(tensor, torch.Tensor):
            return None
        check_shared_memory(self.state | {remove_root_prefix(target): tensor})
        return recompute_buffer(self.module, remove_root_prefix(target)) if tensor.is_meta else tensor.detach().cpu()

    def _get_attribute(self, target: str) -> object:
        path, _, name = remove_root_prefix(target).rpartition(".")
        return getattr(self.module.get_submodule(path), name)

    def get_location(self, node: torch.fx.Node) -> SourceLocation:
        return get_node_location(node, self.entry_location)


@contextlib.contextmanager
def _silence_fake_tensor_log() -> Iterator[None]:
    """PyTorch logs the traceback of each shape error before it raises that error."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _get_global_forward_hooks() -> list[dict[int, Any]]:
    return [module_internals._global_forward_pre_hooks, module_internals._global_forward_hooks]


@contextlib.contextmanager
def _replace_global_forward_hooks(replacements: Sequence[dict[int, Any]]) -> Iterator[None]:
    """Temporarily replaces the global forward pre-hooks and forward hooks with the two `replacements`."""

    def assign_hooks(contents: Sequence[dict[int, Any]]) -> None:
        for hooks, content in zip(_get_global_forward_hooks(), contents, strict=True):
            hooks.clear()
            hooks.update(content)

    saved = [dict(hooks) for hooks in _get_global_forward_hooks()]
    assign_hooks(replacements)
    try:
        yield
    finally:
        assign_hooks(saved)
