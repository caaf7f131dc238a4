"""Prints the importer's graph as MLIR. Submodules with identical bodies share one function."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from meshwright.errors import ExportError
from meshwright.importer.annotations import Annotation
from meshwright.importer.graph import (
    ASSIGNMENT_PREFIX,
    ELEMENT_TYPES,
    ModuleScope,
    SourceLocation,
    Value,
    collect_reachable,
)

#: Ops without operands. They are printed at their first use in each function, so they belong to no scope.
_SOURCE_OPS = {"input", "parameter", "constant", "iota"}
#: Ends the first line of every exported model.
HEADER_SUFFIX = ", exported from PyTorch."


def print_model(
    module_name: str,
    inputs: Mapping[str, Value],
    outputs: Mapping[str, Value],
    values: Sequence[Value],
    aliases: Mapping[str, str],
    training_only: bool,
) -> str:
    """Returns the MLIR text. `aliases` maps each additional name of a tied parameter to its name in the model."""
    module = _ModulePrinter(values, outputs.values())
    result_attributes = [_format_result_attributes(name) for name in outputs]
    signature, body = _format_function(module, inputs, outputs.values(), result_attributes, values)
    functions = [f"func.func @{name}{text}" for text, name in module.functions.items()]
    alias_pairs = ", ".join(f"{_format_literal(alias)} = {_format_literal(name)}" for alias, name in aliases.items())
    # Without nn.aliases, even an empty one, the runtime infers ties from equal values.
    attributes = [f"nn.aliases = {{{alias_pairs}}}", *(["nn.training_only"] if training_only else [])]
    clause = f"\n    attributes {{{', '.join(attributes)}}}"
    model = f"func.func @model{signature}{clause} {body}"
    return "\n\n".join([f"// {module_name}{HEADER_SUFFIX}", *_format_meshes(values), *functions, model]) + "\n"


def print_function(
    name: str, inputs: Mapping[str, Value], outputs: Mapping[str, Value], values: Sequence[Value]
) -> str:
    """Returns the MLIR text of a function with named arguments and results, and no calls."""
    attributes = [f" {{nn.name = {_format_literal(output_name)}}}" for output_name in outputs]
    signature, body = _format_function(_ModulePrinter(values, ()), inputs, outputs.values(), attributes, values)
    return f"\nfunc.func @{name}{signature} {body}\n"


def format_region(arguments: Sequence[Value], result: Value) -> str:
    """Returns the text of a region that computes `result`, for the attribute "region" of an op."""
    values = collect_reachable([result])
    function = _FunctionPrinter(_ModulePrinter(values, ()), "")
    declarations = ", ".join(f"{function.define_value(x, 'x')}: {_format_type(x)}" for x in arguments)
    function.write_values([value for value in values if value.op not in _SOURCE_OPS], depth=0)
    body = function.finish_body([result], "nn.yield").replace("{\n", f"{{\n^body({declarations}):\n", 1)
    return body.replace("\n", "\n  ")


def _format_function(
    module: "_ModulePrinter",
    inputs: Mapping[str, Value],
    outputs: Collection[Value],
    result_attributes: Sequence[str],
    values: Sequence[Value],
) -> tuple[str, str]:
    """Returns the signature and the body."""
    function = _FunctionPrinter(module, "")
    arguments = [
        f"{function.define_value(value, name)}: {_format_type(value)} {{nn.name = {_format_literal(name)}}}"
        for name, value in inputs.items()
    ]
    function.write_values([value for value in values if value.op not in _SOURCE_OPS], depth=0)
    for value in values:
        # No op reads a parameter that forward only overwrites.
        if value.op == "parameter" and value not in module.last_use_indices:
            function._get_ssa_name(value)
    results = [_format_type(value) + attributes for value, attributes in zip(outputs, result_attributes, strict=True)]
    return f"({', '.join(arguments)})\n    -> ({', '.join(results)})", function.finish_body(list(outputs))


def _format_result_attributes(name: str) -> str:
    if name.startswith(ASSIGNMENT_PREFIX):
        return f" {{nn.assign = {_format_literal(name.removeprefix(ASSIGNMENT_PREFIX))}}}"
    return "" if name == "loss" else f" {{nn.name = {_format_literal(name)}}}"


def _format_meshes(values: Sequence[Value]) -> list[str]:
    """Returns the `dist.mesh` op of each mesh that an annotation of `values` uses, in order of first use."""
    definitions: dict[str, str] = {}
    for value in values:
        if annotation := value.attributes.get("annotation"):
            definition = definitions.setdefault(annotation.mesh_name, annotation.mesh_definition)
            if definition != annotation.mesh_definition:
                raise ExportError(
                    f'the meshes {definition} and {annotation.mesh_definition} are both named "{annotation.mesh_name}"'
                    "; pass distinct names to ProcessMesh"
                )
    return [f"dist.mesh @{name} {definition}" for name, definition in definitions.items()]


class _ModulePrinter:
    """Holds the functions that have been printed, and the last use of each value."""

    def __init__(self, values: Sequence[Value], outputs: Iterable[Value]):
        #: Maps a function's text to its name, so that identical layers share a function.
        self.functions: dict[str, str] = {}
        self.last_use_indices: dict[Value, float] = {
            operand: value.creation_index for value in values for operand in value.operands
        }
        self.last_use_indices |= dict.fromkeys(outputs, math.inf)
        self._names = _NameUniquer("model")

    def add_function(self, class_name: str, text: str) -> str:
        if text not in self.functions:
            self.functions[text] = self._names.create_unique_name(class_name)
        return self.functions[text]


class _NameUniquer:
    def __init__(self, *reserved: str):
        self._counts = Counter(reserved)

    def create_unique_name(self, name_hint: str) -> str:
        name = re.sub(r"\W|^(?=\d)", "_", name_hint, flags=re.ASCII)
        self._counts[name] += 1
        return name if self._counts[name] == 1 else f"{name}.{self._counts[name]}"


class _FunctionPrinter:
    """Prints one function. A value that is used but not defined in the function becomes an argument."""

    def __init__(self, module: _ModulePrinter, prefix: str):
        self._module = module
        self._prefix = prefix
        self._names = _NameUniquer()
        self._lines: list[str] = []
        self._ssa_names: dict[Value, str] = {}
        self._arguments: list[Value] = []

    def define_value(self, value: Value, name_hint: str) -> str:
        self._ssa_names[value] = "%" + self._names.create_unique_name(name_hint)
        return self._ssa_names[value]

    def write_values(self, values: Sequence[Value], depth: int) -> None:
        """Prints `values` at scope `depth`. A non-leaf submodule becomes an `nn.call`; a leaf submodule is inlined."""
        for scopes, run in itertools.groupby(values, lambda x: x.location.scopes[depth : depth + 1]):
            group = list(run)
            if any(len(value.location.scopes) > depth + 1 for value in group):
                self._write_call(scopes[0], group, depth + 1)
                continue
            scope = scopes[0].path.removeprefix(self._prefix) if scopes else ""
            for value in group:
                self._write_op(value, scope, is_result=bool(scope) and value is group[-1])

    def finish_body(self, results: Sequence[Value], terminator: str = "return") -> str:
        self._lines.append(f"{terminator} {self._format_operands(results)} : {_format_types(results)}")
        return "{\n" + "".join(f"  {line}\n" for line in self._lines) + "}"

    def _format_operands(self, values: Iterable[Value]) -> str:
        return ", ".join(self._get_ssa_name(value) for value in values)

    def _get_ssa_name(self, value: Value) -> str:
        if value in self._ssa_names:
            return self._ssa_names[value]
        name = value.attributes.get("name", "")
        if value.op == "parameter" and name.startswith(self._prefix):
            name = name.removeprefix(self._prefix)
            init = value.attributes["init"] + (" frozen" if value.attributes["frozen"] else "")
            self._declare_value(value, name, f"nn.parameter {_format_literal(name)} {init}")
            if annotation := value.attributes.get("annotation"):
                self._declare_value(value, name, _format_annotation(annotation, self._ssa_names[value]))
        elif value.op == "constant":
            self._declare_value(value, "c", f"nn.constant {_format_literal(value.attributes['value'])}")
        elif value.op == "iota":
            self._declare_value(value, "iota", f"nn.iota{_format_attributes(value.attributes)}")
        else:
            self._arguments.append(value)
            self.define_value(value, "weight" if value.op == "parameter" else "x")
        return self._ssa_names[value]

    def _declare_value(self, value: Value, name_hint: str, text: str) -> None:
        self._lines.append(f"{self.define_value(value, name_hint)} = {text} : {_format_type(value)}")

    def _write_op(self, value: Value, scope: str, is_result: bool) -> None:
        if value.op == "split_result":
            self._ssa_names[value] = f"{self._get_ssa_name(value.operands[0])}#{value.attributes['index']}"
            return
        operands = self._format_operands(value.operands)
        attributes: dict[str, Any] = value.attributes | ({"nn.name": scope} if is_result else {})
        name = self.define_value(value, scope if is_result else value.op)
        annotation = attributes.pop("annotation", None)
        op = _format_annotation(annotation, operands) if annotation else f"nn.{value.op} {operands}"
        types = f"({_format_types(value.operands)}) -> {_format_type(value)}"
        if value.op == "split":
            dim, sizes = value.attributes["dim"], value.attributes["sizes"]
            parts = ", ".join(_format_type(value, {dim: size}) for size in sizes)
            name, types = f"{name}:{len(sizes)}", f"({_format_type(value)}) -> ({parts})"
        elif all(_format_type(operand) == _format_type(value) for operand in value.operands):
            types = _format_type(value)
        if region := attributes.pop("region", None):
            types += f" {region}"
        self._lines.append(
            f"{name} = {op}{_format_attributes(attributes)} : {types} " + _format_location(value.location, scope)
        )

    def _write_call(self, scope: ModuleScope, group: Sequence[Value], depth: int) -> None:
        callee = _FunctionPrinter(self._module, scope.path + ".")
        callee.write_values(group, depth)
        # The last value is result 0, which is the result that a strategy matches by the scope's name.
        results = [x for x in reversed(group) if self._module.last_use_indices[x] > group[-1].creation_index]
        body = callee.finish_body(results)
        arguments = ", ".join(f"{callee._get_ssa_name(x)}: {_format_type(x)}" for x in callee._arguments)
        result_types = _format_types(results) if len(results) == 1 else f"({_format_types(results)})"
        function = self._module.add_function(scope.class_name, f"({arguments}) -> {result_types} {body}")

        path = scope.path.removeprefix(self._prefix)
        operands = self._format_operands(callee._arguments)
        names = ", ".join(self.define_value(result, path) for result in results)
        signature = f"({_format_types(callee._arguments)}) -> {result_types}"
        self._lines.append(f"{names} = nn.call {_format_literal(path)} @{function}({operands}) : {signature}")


def _format_type(value: Value, size_overrides: Mapping[int, int] | None = None) -> str:
    sizes = dict(enumerate(value.shape)) | dict(size_overrides or {})
    return f"tensor<{''.join(f'{n}x' for n in sizes.values())}{ELEMENT_TYPES[value.dtype]}>"


def _format_types(values: Iterable[Value]) -> str:
    return ", ".join(_format_type(value) for value in values)


def _format_annotation(annotation: Annotation, operand: str) -> str:
    keyword = "on" if annotation.op == "shard" else "to"
    return f"dist.{annotation.op} {operand} {keyword} @{annotation.mesh_name} {annotation.placements}"


def _format_location(location: SourceLocation, scope: str) -> str:
    """Formats `location` without directories, so that every host exports the same text."""
    line = f"{_format_literal(Path(location.file).name)}:{location.line}:1"
    return f"loc({_format_literal(scope)}({line}))" if scope else f"loc({line})"


def _format_attributes(attributes: Mapping[str, object]) -> str:
    pairs = ", ".join(f"{name} = {_format_literal(value)}" for name, value in attributes.items())
    return f" {{{pairs}}}" if pairs else ""


def format_float(value: float) -> str:
    """Formats `value` as an MLIR float literal, which needs a decimal point."""
    if math.isinf(value):
        return "inf" if value > 0 else "neg_inf"
    return repr(value) if "." in repr(value) else repr(value).replace("e", ".0e")


def _format_literal(value: object) -> str:
    if isinstance(value, str):
        return '"' + re.sub(r'["\\\x00-\x1f]', lambda c: f"\\{ord(c[0]):02X}", value) + '"'
    if isinstance(value, list | tuple):
        return f"[{', '.join(_format_literal(item) for item in value)}]"
    if isinstance(value, float):
        return format_float(value)
    return str(value).lower()
