"""Converts each node of a traced graph to ops of the nn dialect."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.fx.node import map_aggregate, map_arg
from torch.utils._pytree import tree_leaves

from meshwright.importer import constants
from meshwright.importer.annotations import Annotation, find_annotations, get_annotation
from meshwright.importer.builder import Builder
from meshwright.importer.graph import ASSIGNMENT_PREFIX, DeferredFold, SourceLocation, UnsupportedError, Value
from meshwright.importer.locations import remove_root_prefix
from meshwright.importer.memoization import enable_memoization
from meshwright.importer.rules import RULES, check_arguments, get_op_name
from meshwright.importer.tracing import Trace


class FxImporter:
    """Imports `trace` on construction. An unsupported op becomes an "error" value instead of raising."""

    def __init__(self, trace: Trace):
        self._trace = trace
        self._widening = trace.widening
        self._folded_count = 0
        self.inputs: dict[str, Value] = {}
        #: Error values for the mutations that outlive the call.
        self.side_effects: list[Value] = []
        graph, signature = trace.program.graph, trace.program.graph_signature
        placeholders = zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
        with enable_memoization():
            arguments = [self._import_placeholder(*x) for x in placeholders]
            results = self._import_graph(graph, arguments)

        input_names = dict(zip(signature.user_inputs, self.inputs, strict=True))
        outputs, new_values = [], {}
        for result, spec in zip(results, signature.output_specs, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                outputs.append(result)
            elif spec.kind != OutputKind.USER_INPUT_MUTATION:
                target = remove_root_prefix(spec.target or "")
                new_values[ASSIGNMENT_PREFIX + trace.canonical_names.get(target, target)] = result
            elif alias := trace.example.find_alias(name := input_names[spec.target]):
                reason = f'changing the input "{name}", which is the same tensor as "{alias}", is not supported'
                reason += "; pass a clone for one of the two inputs"
                self.side_effects.append(Builder(result.location).emit_error(reason))
        self.outputs: dict[str, Value] = dict(zip(trace.program.output_names, outputs, strict=True))
        self.outputs |= new_values | self.outputs
        frozen_weights = {x.attributes["name"]: x for x in arguments if x.op == "parameter" and x.attributes["frozen"]}
        #: The frozen weights that `forward` replaces. `outputs` has their new values.
        self.assigned_weights: list[Value] = []
        for key in [key for key in self.outputs if key.startswith(ASSIGNMENT_PREFIX)]:
            self._check_assignment(key, frozen_weights.get(key.removeprefix(ASSIGNMENT_PREFIX)))

    def _check_assignment(self, key: str, weight: Value | None) -> None:
        value = self.outputs[key]
        if weight and not weight.is_constant and (weight.shape, weight.dtype) == (value.shape, value.dtype):
            self.assigned_weights.append(weight)
            return
        reason = (
            f'changing "{key.removeprefix(ASSIGNMENT_PREFIX)}" in forward is not supported; expected a persistent '
            "buffer or a frozen parameter that keeps its shape and dtype"
        )
        self.side_effects.append(Builder(self.outputs.pop(key).location).emit_error(reason))

    def _import_placeholder(self, node: torch.fx.Node, spec: InputSpec) -> Value:
        builder = self._create_builder(self._trace.entry_location, node.meta["val"])
        if spec.kind == InputKind.USER_INPUT:
            name = list(self._trace.example.tensors)[len(self.inputs)]
            self.inputs[name] = builder.emit_op("input", shape=builder.shape, dtype=node.meta["val"].dtype)
            annotation = self._trace.example.annotations.get(name)
            value = _emit_annotation(builder, self.inputs[name], annotation) if annotation else self.inputs[name]
            return builder.cast(value)
        target = spec.target or ""
        is_state = spec.kind in (InputKind.PARAMETER, InputKind.BUFFER)
        if is_state and (weight := self._trace.get_weight_name(target)):
            return builder.emit_op(
                "parameter",
                shape=builder.shape,
                dtype=builder.dtype,
                name=weight,
                frozen=not self._trace.state[weight].requires_grad,
                annotation=get_annotation(self._trace.state[weight]),
            )
        tensor = self._trace.get_constant(target)
        if tensor is None:
            return builder.emit_error(
                f'"{remove_root_prefix(target)}" has no values and is not in the state_dict; create it on the '
                "CPU, or register it as a persistent buffer"
            )
        return constants.emit_constant_tensor(
            builder, self._widening.widen_constant(tensor), remove_root_prefix(target)
        )

    def _import_graph(self, graph: torch.fx.Graph, arguments: Sequence[Value]) -> list[Value]:
        values = dict[torch.fx.Node, Any](zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        annotations = find_annotations(graph)
        for node in graph.nodes:
            if node.op == "get_attr":
                values[node] = getattr(graph.owning_module, node.target)
            elif node.op != "placeholder":
                node_arguments, keyword_arguments = map_arg((node.args, node.kwargs), values.__getitem__)
                if node.op == "output":
                    return list(node_arguments[0])
                values[node] = self._import_call(node, node_arguments, keyword_arguments)
            for call, annotation in annotations.get(node, ()):
                location = self._trace.get_location(call)._replace(scopes=self._trace.get_location(node).scopes)
                values[node] = _emit_annotation(Builder(location), values[node], annotation)
        return []

    def _import_call(self, node: torch.fx.Node, arguments: Sequence[Any], keyword_arguments: dict[str, Any]) -> Any:
        op, example = node.target, node.meta.get("val")
        if op is operator.getitem and isinstance(arguments[0], list):
            return arguments[0][arguments[1]]
        name = get_op_name(op)
        if example is None and not node.users:
            return None
        location = self._trace.get_location(node)
        if name == "wrap_with_set_grad_enabled":
            return self._import_graph(arguments[1].graph, arguments[2:])
        if name == "wrap_with_autocast" and not arguments[2]:
            for inner_node in arguments[4].graph.nodes:
                inner_node.meta["disables_autocast"] = True
            return self._import_graph(arguments[4].graph, arguments[5:])
        if self._widening.dtypes:
            if op is torch.ops.aten.view.dtype:
                return self._create_builder(location, example).emit_error("view(dtype) is not supported")
            arguments, keyword_arguments = map_aggregate((arguments, keyword_arguments), self._widening.widen_argument)

        examples = list(example) if isinstance(example, list | tuple) else [example]
        builders = [self._create_builder(location, element) for element in examples]
        if node.meta.get("disables_autocast") and getattr(example, "dtype", None) == torch.float32:
            builders[0].keeps_precision = True
        results = self._import_op(node, builders, arguments, keyword_arguments)
        return results if isinstance(example, list | tuple) else results[0]

    def _import_op(
        self, node: torch.fx.Node, builders: list[Builder], arguments: Sequence[Any], keyword_arguments: dict[str, Any]
    ) -> list[Value]:
        op, name = node.target, get_op_name(node.target)
        operands = [leaf for leaf in tree_leaves((arguments, keyword_arguments)) if isinstance(leaf, Value)]

        def apply_rule_or_emit_error() -> list[Value]:
            try:
                return _apply_rule(name, builders, arguments, keyword_arguments)
            except UnsupportedError as error:
                reason = error.format_message(_describe_op(node))
                # Python arithmetic on the result of an unsupported op is not reported separately.
                is_secondary = not isinstance(op, torch._ops.OperatorBase) and any(x.has_error for x in operands)
                return [builder.emit_error("" if is_secondary else reason, *operands) for builder in builders]

        if not _is_pure(op, node.meta.get("val")) or not all(x.is_constant for x in operands):
            return apply_rule_or_emit_error()
        fold_op = functools.partial(constants.fold_op, builders[0], name, op, arguments, keyword_arguments)
        if isinstance(node.meta["val"], torch.Tensor) and constants.should_defer_fold(builders[0], name, op, operands):
            (result,) = apply_rule_or_emit_error()
            if not result.has_error:
                if not result.is_constant:
                    result.deferred_fold = DeferredFold(lambda: cast(torch.Tensor, fold_op()), tuple(operands))
                return [result]
        try:
            folded = fold_op()
        except UnsupportedError:
            return apply_rule_or_emit_error()
        if isinstance(folded, torch.Tensor):
            return [self._import_constant(builders[0], folded, lambda: apply_rule_or_emit_error()[0])]
        return [self._import_constant(builder, tensor) for builder, tensor in zip(builders, folded, strict=True)]

    def _import_constant(
        self, builder: Builder, tensor: torch.Tensor, emit_computation: Callable[[], Value] | None = None
    ) -> Value:
        self._folded_count += 1
        return constants.emit_constant_tensor(builder, tensor, f"constant.{self._folded_count}", emit_computation)

    def _create_builder(self, location: SourceLocation, example: object) -> Builder:
        """Returns a builder for a result like `example`. A data-dependent size becomes 1; its producer is an error."""
        if not isinstance(example, torch.Tensor):
            return Builder(location)
        shape = tuple(n if type(n) is int else 1 for n in example.shape)
        return Builder(location, shape, self._widening.widen_dtype(example.dtype))


def _emit_annotation(builder: Builder, x: Value, annotation: Annotation) -> Value:
    value = builder.emit_op("annotation", x, annotation=annotation)
    if x.deferred_fold:
        value.deferred_fold = x.deferred_fold
    else:
        value.constant_value = x.constant_value
    return value


def _apply_rule(
    name: str, builders: list[Builder], arguments: Sequence[Any], keyword_arguments: dict[str, Any]
) -> list[Value]:
    if name not in RULES:
        raise UnsupportedError
    check_arguments(RULES[name], builders[0], *arguments, **keyword_arguments)
    rule_result = RULES[name](builders[0], *arguments, **keyword_arguments)
    results: list[Value] = rule_result if isinstance(rule_result, list) else [rule_result]
    actual_types = [(x.shape, x.dtype) for x in results]
    expected_types = [(builder.shape, builder.dtype) for builder in builders]
    if actual_types != expected_types:
        raise UnsupportedError(f"with result types {expected_types}", remedy=f"its rule computes {actual_types}")
    return results


def _is_pure(op: object, example: object) -> bool:
    """Returns whether `op`, whose traced result is `example`, is deterministic and returns only tensors."""
    results = example if isinstance(example, list | tuple) else [example]
    return (
        isinstance(op, torch._ops.OpOverload)
        and torch.Tag.nondeterministic_seeded not in op.tags
        and not get_op_name(op).startswith("empty")
        and all(isinstance(result, torch.Tensor) for result in results)
    )


def _describe_op(node: torch.fx.Node) -> str:
    """Returns the op's name, and the function that the user called if it differs."""
    name = get_op_name(node.target)
    called_function = node.meta.get("torch_fn", ("", name))[1].partition(".")[2].removesuffix(".default")
    if name == "wrap_with_autocast":
        return "autocast inside forward"
    return f"{name} (in {called_function})" if called_function and called_function != name else name
