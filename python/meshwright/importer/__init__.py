"""Imports a PyTorch module as MLIR text in the nn dialect.

The stages are: `tracing` runs `recorder` or torch.export; `fx_importer` converts each FX node with a function from
`rules`, or folds it with `constants`, into the values of `graph`; `attention_fusion` finds the attention among them;
`initializers` recovers how each weight is initialized; and `printer` writes the text. Most other modules detect
behavior that a traced graph would silently drop.
"""

import contextlib
import gc
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import torch

from meshwright.errors import ExportError
from meshwright.importer import mutations
from meshwright.importer.arguments import ExampleArguments, Inputs
from meshwright.importer.attention_fusion import fuse_attention
from meshwright.importer.equivalence import are_equivalent
from meshwright.importer.floats import FloatTracer
from meshwright.importer.fx_importer import FxImporter
from meshwright.importer.graph import Shape, Value, collect_reachable
from meshwright.importer.initializers import EXTERNAL, derive_initializers
from meshwright.importer.precision import Precision
from meshwright.importer.printer import print_model
from meshwright.importer.tracing import Trace
from meshwright.importer.training_mode import overrides_mode_switch


@dataclass(frozen=True)
class MlirModel:
    """The MLIR text of one model, and what a run must supply for it."""

    text: str
    #: Frozen parameters that are not in the `state_dict`: constants that are too large to write into `text`.
    constants: dict[str, torch.Tensor]
    #: The names that `text` declares as aliases of tied parameters.
    aliases: list[str]
    parameter_names: set[str]
    #: The parameters that have no initializer.
    external_names: set[str]
    output_shapes: dict[str, Shape]


@dataclass(frozen=True)
class ImportedModule:
    """The result of `import_model`."""

    training: MlirModel
    #: The model after `module.eval()`, or the error that importing it raised. None if only dropout differs.
    evaluation: MlirModel | ExportError | None
    example: ExampleArguments
    #: The tensors of the module's `state_dict`.
    state: dict[str, torch.Tensor]
    #: Maps each name in `state` to the first name of the same tensor, which is its name in the models.
    canonical_names: dict[str, str]
    #: The dtype of most parameter elements, if it is a half-precision one. The models are in f32 regardless.
    precision: Precision | None

    def get_model(self, *, evaluates: bool) -> MlirModel:
        """Returns the model for evaluation or for training, or raises the error of its import."""
        model = self.evaluation if evaluates and self.evaluation else self.training
        if isinstance(model, ExportError):
            raise model
        return model


def import_model(
    module: torch.nn.Module,
    inputs: Inputs,
    *,
    supplies_weights: bool = False,
    omitted_arguments: Collection[str] = (),
    float_tracer: FloatTracer | None = None,
) -> ImportedModule:
    """Imports `module`, without modifying it.

    If `supplies_weights`, the caller passes every non-meta weight to the runtime. Those weights are declared
    `external`, so that the text is identical in processes whose weights differ. `ExampleArguments` describes
    `omitted_arguments` and `float_tracer`.
    """
    example = ExampleArguments(module, inputs, omitted_arguments, float_tracer)
    with _pause_garbage_collection():
        trace, training = _trace_and_import(module, example, evaluate=False)
        evaluation = _import_evaluation(trace, training)
        graphs = [graph for graph in (training, evaluation) if isinstance(graph, FxImporter)]
        names = {x.attributes["name"] for graph in graphs for x in _list_parameters(graph) if x.constant_value is None}
        weights = {name: trace.state[name] for name in names if trace.state[name].is_meta or not supplies_weights}
        initializers = derive_initializers(module, weights)
        model = _create_model(trace, training, initializers, training_only=evaluation is not None)
        evaluation_model = (
            _create_model(trace, evaluation, initializers, constant_prefix="evaluate.")
            if isinstance(evaluation, FxImporter)
            else evaluation
        )
    return ImportedModule(
        model,
        evaluation_model,
        example,
        trace.state,
        trace.canonical_names,
        trace.widening.precision,
    )


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Tracing allocates many long-lived objects, which every full collection would scan again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _trace_and_import(module: torch.nn.Module, example: ExampleArguments, evaluate: bool) -> tuple[Trace, FxImporter]:
    """Imports one call of `module`. If `forward` assigns attributes, checks that a second call is equivalent."""
    trace = Trace(module, example, evaluate=evaluate)
    graph = _import_trace(trace)
    _check_supported(type(module).__name__, [*_list_values(graph), *graph.side_effects])
    if trace.changed_paths and graph.assigned_weights:
        raise mutations.create_mutation_error(trace.changed_paths[0])
    if trace.changed_paths:
        second_trace = Trace(module, example, evaluate=evaluate, second_call=True)
        second_graph = _import_trace(second_trace)
        # The two tracers can give different ops for one computation, so both graphs must come from the same one.
        if trace.is_exported and not second_trace.is_exported:
            second_graph = _import_exported_trace(second_trace)
        elif second_trace.is_exported and not trace.is_exported:
            graph = _import_exported_trace(trace)
        for name, value in second_graph.outputs.items():
            if name.startswith(mutations.CACHE_PREFIX) and any(map(_varies_between_steps, collect_reachable([value]))):
                raise mutations.create_mutation_error(name.removeprefix(mutations.CACHE_PREFIX))
        if not are_equivalent(graph, second_graph):
            raise mutations.create_mutation_error(trace.changed_paths[0])
    fuse_attention(_list_values(graph), graph.outputs)
    return trace, graph


def _import_trace(trace: Trace) -> FxImporter:
    graph = None if trace.is_exported else FxImporter(trace)
    return _import_exported_trace(trace) if graph is None or _has_error(graph) else graph


def _import_exported_trace(trace: Trace) -> FxImporter:
    if not trace.is_exported:
        trace.export_program()
    # Decomposition traces the graph again, which is slow and which most models do not need.
    graph = None if trace.has_mutating_op() else FxImporter(trace)
    if graph is None or _has_error(graph):
        trace.decompose_ops()
        graph = FxImporter(trace)
    return graph


def _has_error(graph: FxImporter) -> bool:
    return any(value.has_error for value in graph.outputs.values())


def _import_evaluation(trace: Trace, training: FxImporter) -> FxImporter | ExportError | None:
    """Returns the graph in `eval()` mode, its import error, or None if only dropout differs from `training`."""
    graph = training
    if not trace.training_flag_reads.affect_only_dropout() or overrides_mode_switch(trace.module):
        try:
            _, graph = _trace_and_import(trace.module, trace.example, evaluate=True)
        except Exception as error:  # A module whose eval() branch fails can still be trained.
            result = ExportError(f"cannot export {type(trace.module).__name__} in eval() mode: {error}")
            result.__cause__ = error
            return result
    if graph.assigned_weights:
        return ExportError(
            f'{type(trace.module).__name__} changes "{graph.assigned_weights[0].attributes["name"]}" in eval() mode, '
            "but an evaluation changes no state; update it only if self.training"
        )
    if graph is training:
        return None
    is_same = graph.outputs.keys() == training.outputs.keys() and are_equivalent(training, graph, ignore_dropout=True)
    return None if is_same else graph


def _create_model(
    trace: Trace,
    graph: FxImporter,
    initializers: Mapping[str, str],
    *,
    training_only: bool = False,
    constant_prefix: str = "",
) -> MlirModel:
    constants, names = {}, set()
    for parameter in _list_parameters(graph):
        if parameter.constant_value is not None:
            parameter.attributes["name"] = constant_prefix + parameter.attributes["name"]
            constants[parameter.attributes["name"]] = parameter.constant_value
        names.add(parameter.attributes["name"])
        parameter.attributes["init"] = initializers.get(parameter.attributes["name"], EXTERNAL)
    aliases = {alias: name for alias, name in trace.canonical_names.items() if alias != name and name in names}
    module_name = type(trace.module).__name__
    text = print_model(module_name, graph.inputs, graph.outputs, _list_values(graph), aliases, training_only)
    external_names = {name for name in names if initializers.get(name, EXTERNAL) == EXTERNAL}
    output_shapes = {name: value.shape for name, value in graph.outputs.items()}
    return MlirModel(text, constants, list(aliases), names, external_names, output_shapes)


def _list_values(graph: FxImporter) -> list[Value]:
    return collect_reachable([*graph.inputs.values(), *graph.outputs.values(), *graph.assigned_weights])


def _list_parameters(graph: FxImporter) -> list[Value]:
    return [value for value in _list_values(graph) if value.op == "parameter"]


def _varies_between_steps(value: Value) -> bool:
    return value.op in ("input", "dropout", "error") or (value.op == "parameter" and not value.attributes["frozen"])


def _check_supported(module_name: str, values: list[Value]) -> None:
    """Raises one `ExportError` that lists the location and error of each unsupported op in `values`."""
    lines = dict.fromkeys(
        f"  {value.location.file}:{value.location.line}: {value.error}"
        + (f"\n    {value.location.code}" if value.location.code else "")
        for value in values
        if value.error
    )
    if lines:
        raise ExportError("\n".join([f"cannot export {module_name}:", *lines]))
