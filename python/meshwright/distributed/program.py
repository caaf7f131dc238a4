"""Lists the ops that one rank runs, by parsing the generic MLIR syntax that `meshwright-opt` prints."""

import json
import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from meshwright import tools
from meshwright.command_inputs import create_input_directory

_STRING = r'"(?:[^"\\]|\\.)*"'
#: An op of the rank's function: its name, its operands, and the rest of its line.
_OP_PATTERN = re.compile(r'(?m)^ {4}(?:%\S+ = )?"((?!func\.)[\w.]+)"\([^)]*\)(.*)$')
_TOKEN_PATTERN = re.compile(rf"{_STRING}|->|.")
_SHAPE_PATTERN = re.compile(r"tensor<((?:\d+x)*)")


@dataclass(frozen=True)
class Operation:
    """An op of one rank."""

    #: The name with its dialect, such as "nn.linear" or "comm.all_reduce".
    name: str
    #: The process group of a collective, or the peers of a send or a receive. Empty for other ops.
    ranks: list[int]
    #: The op's attributes. The name of an input or a parameter is its "label".
    attributes: dict[str, Any]
    #: The shape of this rank's shard of each result.
    result_shapes: list[list[int]]


@dataclass(frozen=True)
class Program:
    """The ops of one rank after partitioning, and before bucketing, ZeRO, scheduling and fusion."""

    rank: int
    ops: list[Operation] = field(repr=False)
    #: The MLIR of the rank's function.
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


def build_rank_program(model_text: str, strategy: Mapping[str, Any], rank: int, *, evaluate: bool) -> Program:
    """Partitions the MLIR `model_text`, and returns the training step of `rank`, or its forward pass if `evaluate`."""
    if evaluate:
        model_text = f"module attributes {{dist.options = #dist.options<evaluate = true>}} {{\n{model_text}}}\n"
    with create_input_directory({"model.mlir": model_text, "strategy": json.dumps(strategy)}) as directory:
        arguments = ["model.mlir", f"--parallelize=strategy=strategy rank={rank}", "-o", "rank.mlir"]
        tools.run_command(*arguments, directory=directory, executable="meshwright-opt")
        generic_text = tools.run_command(
            "rank.mlir", "--mlir-print-op-generic", directory=directory, executable="meshwright-opt"
        )
        text = (directory / "rank.mlir").read_text(encoding="utf-8")
    return Program(rank, [_parse_op(*match) for match in _OP_PATTERN.findall(generic_text)], text)


def _parse_op(name: str, text: str) -> Operation:
    """`text` is `<{properties}> {attributes} : (operand types) -> result types`, where both mappings are optional."""
    dictionaries, _, types = text.rpartition(" : (")
    attributes: dict[str, Any] = {}
    for dictionary in _split_top_level(dictionaries, " "):
        entries = dictionary[2:-2] if dictionary.startswith("<") else dictionary[1:-1]
        for entry in _split_top_level(entries, ","):
            key, _, value = entry.partition(" = ")
            attributes[key] = _parse_attribute(value) if value else True
    sizes = _SHAPE_PATTERN.findall(types.partition(" -> ")[2])
    shapes = [[int(size) for size in shape.split("x")[:-1]] for shape in sizes]
    return Operation(name, list(attributes.get("ranks", [])), attributes, shapes)


def _parse_attribute(text: str) -> Any:
    """Converts strings, booleans, numbers and arrays. Any other attribute, such as a layout, stays text."""
    if re.fullmatch(_STRING, text):
        escaped = text[1:-1].encode()
        return re.sub(rb"\\(\\|\w\w)", lambda x: x[1] if x[1] == b"\\" else bytes([int(x[1], 16)]), escaped).decode()
    if text in ("true", "false"):
        return text == "true"
    if text.startswith("["):
        return [_parse_attribute(element) for element in _split_top_level(text[1:-1], ",")]
    if match := re.fullmatch(r"array<(\w+):?(.*)>", text):
        suffix = "" if match[1] == "i1" else f" : {match[1]}"
        return [_parse_attribute(element + suffix) for element in _split_top_level(match[2], ",")]
    if match := re.fullmatch(r"0x(\w{16}) : f64", text):
        return struct.unpack(">d", bytes.fromhex(match[1]))[0]
    if match := re.fullmatch(r"(-?\d+)(\.\d*(?:[eE][-+]?\d+)?)?(?: : \w+)?", text):
        return float(match[1] + match[2]) if match[2] else int(match[1])
    return text


def _split_top_level(text: str, separator: str) -> Iterator[str]:
    """Yields the non-empty parts of `text` between the `separator` characters outside strings and brackets."""
    depth, start = 0, 0
    for token in _TOKEN_PATTERN.finditer(text + separator):
        depth += (token[0] in "([{<") - (token[0] in ")]}>")
        if token[0] == separator and depth == 0:
            if part := text[start : token.start()].strip():
                yield part
            start = token.end()
