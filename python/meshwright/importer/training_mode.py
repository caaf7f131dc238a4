"""Detects, during one trace, whether `module.eval()` could change anything other than dropout."""

import ast
import contextlib
import functools
import itertools
import linecache
import re
import sys
from collections.abc import Iterator
from types import CodeType
from unittest import mock

import torch

_DROPOUT_FUNCTION = re.compile(r"(F|torch|(torch\.)?(nn\.)?functional)\.dropout")
_ATTENTION_FUNCTION = re.compile(r"(.*\.)?(scaled_dot_product_attention|attention_interface)")
#: These layers pass the flag to dropout, or select an inference kernel that tracing never uses.
_DROPOUT_LAYERS = {
    layer.forward.__code__
    for layer in (
        torch.nn.Dropout,
        torch.nn.MultiheadAttention,
        torch.nn.TransformerEncoder,
        torch.nn.TransformerEncoderLayer,
    )
}


class TrainingFlagReads:
    """Records the bytecode instructions that read a module's `training` flag while it is true."""

    def __init__(self) -> None:
        self._instructions: set[tuple[CodeType, int]] = set()

    @contextlib.contextmanager
    def record_reads(self) -> Iterator[None]:
        def get_flag(module: torch.nn.Module) -> bool:
            flag: bool = vars(module)["training"] if "training" in vars(module) else module.__getattr__("training")  # type: ignore[assignment]
            if flag:
                frame = sys._getframe(1)
                self._instructions.add((frame.f_code, frame.f_lasti))
            return flag

        def set_flag(module: torch.nn.Module, flag: bool) -> None:
            vars(module)["training"] = flag

        with mock.patch.object(torch.nn.Module, "training", property(get_flag, set_flag), create=True):
            yield

    def affect_only_dropout(self) -> bool:
        """Returns whether every read only enables dropout. Conservatively False if the source is unavailable."""
        return all(code in _DROPOUT_LAYERS or _is_dropout_argument(code, offset) for code, offset in self._instructions)


def overrides_mode_switch(module: torch.nn.Module) -> bool:
    """Returns whether `module.eval()` runs code that may do more than clear the `training` flags."""
    return any(
        getattr(getattr(submodule, name), "__func__", None) is not getattr(torch.nn.Module, name)
        and not getattr(submodule, name).__module__.startswith("transformers.modeling_utils")
        for submodule in module.modules()
        for name in ("train", "eval")
    )


def _is_dropout_argument(code: CodeType, offset: int) -> bool:
    _, end_line, _, end_column = next(itertools.islice(code.co_positions(), offset // 2, None))
    return (end_line, end_column) in _find_dropout_flags("".join(linecache.getlines(code.co_filename)))


@functools.lru_cache(maxsize=16)
def _find_dropout_flags(source: str) -> set[tuple[int | None, int | None]]:
    """Returns the end line and column of each `.training` in `source` that only enables dropout."""
    try:
        calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    except SyntaxError:
        return set()
    flags: list[ast.expr | None] = []
    for call in calls:
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        if ("training" in keywords or len(call.args) > 2) and _DROPOUT_FUNCTION.fullmatch(ast.unparse(call.func)):
            flags.append(keywords.get("training") or call.args[2])
        probability = keywords.get("dropout") or keywords.get("dropout_p")
        if probability and _ATTENTION_FUNCTION.fullmatch(ast.unparse(call.func)):
            flags.append(_get_enabling_condition(probability))
    return {(x.end_lineno, x.end_col_offset) for x in flags if isinstance(x, ast.Attribute) and x.attr == "training"}


def _get_enabling_condition(probability: ast.expr) -> ast.expr | None:
    """Returns `flag` for `p if flag else 0` and for `0 if not flag else p`."""
    match probability:
        case ast.IfExp(test=ast.UnaryOp(op=ast.Not(), operand=flag), body=ast.Constant(value=0)):
            return flag
        case ast.IfExp(test=flag, orelse=ast.Constant(value=0)):
            return flag
    return None
