"""Tests the linter that checks the dependencies between source directories."""

import runpy
from pathlib import Path

import pytest

find_violations = runpy.run_path(str(Path(__file__).parents[2] / "tools/lint_layers.py"))["find_violations"]


def lint_source(root, file, text):
    (root / file).parent.mkdir(parents=True, exist_ok=True)
    (root / file).write_text(text)
    return find_violations(root, [file])


@pytest.mark.parametrize(
    ("lower", "upper"),
    [
        ("support", "program"),
        ("support", "kernels/attention"),
        ("program", "dialects/dist"),
        ("program", "runtime/ranks"),
        ("dialects/dist", "dialects/comm"),
        ("dialects/dist", "dialects/exec"),
        ("dialects/exec", "dialects/nn/ops"),
        ("dialects/nn", "passes/lower"),
        ("kernels", "passes/codegen"),
        ("kernels", "runtime/cuda"),
        ("passes", "planner/cost"),
        ("planner", "tools/meshwright"),
        ("runtime/ranks", "runtime/core"),
        ("runtime/core", "runtime/io"),
        ("runtime/core", "runtime/cpu"),
        ("runtime/core", "runtime/cuda"),
        ("runtime/io", "runtime/session"),
        ("runtime/io", "runtime"),
        ("runtime", "python"),
    ],
)
def test_include_is_allowed_only_from_upper_to_lower_layer(lower, upper, tmp_path):
    assert lint_source(tmp_path, f"{upper}/A.cpp", f'#include "{lower}/B.h"\n') == []
    assert len(lint_source(tmp_path, f"{lower}/B.h", f'#include "{upper}/A.h"\n')) == 1


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("planner", "runtime"),
        ("passes", "runtime/core"),
        ("dialects/comm", "dialects/exec"),
        ("runtime/cpu", "runtime/cuda"),
        ("runtime/cuda", "runtime/io"),
        ("kernels", "program"),
        ("kernels", "planner"),
        ("kernels", "tools"),
        ("tools", "python"),
    ],
)
def test_independent_layers_may_not_include_each_other(first, second, tmp_path):
    assert len(lint_source(tmp_path, f"{first}/A.h", f'#include "{second}/B.h"\n')) == 1
    assert len(lint_source(tmp_path, f"{second}/B.h", f'#include "{first}/A.h"\n')) == 1


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("dialects/dist/Dist.td", 'include "dialects/nn/Nn.td"'),
        ("dialects/dist/Layout.h", '#  include "dialects/nn/Nn.h.inc"'),
        ("dialects/dist/Layout.h", "#include <dialects/nn/Nn.h>"),
        ("dialects/dist/Layout.h", '#include "../nn/Nn.h"'),
    ],
)
def test_violation_names_location_and_layers_for_each_include_syntax(file, line, tmp_path):
    lint_source(tmp_path, "dialects/nn/Nn.h", "")
    (violation,) = lint_source(tmp_path, file, f"// Comment.\n{line}\n")
    assert violation.startswith(f"{file}:2: error: dialects/dist/ includes ")
    assert "from dialects/nn/; expected only dialects/dist, program, support" in violation


def test_ignores_comments_external_headers_and_tests(tmp_path):
    assert lint_source(tmp_path, "support/A.h", '// #include "passes/B.h"\n#include "llvm/ADT/STLExtras.h"\n') == []
    assert lint_source(tmp_path, "test/unit/A.cpp", '#include "tools/meshwright/Command.h"\n') == []
