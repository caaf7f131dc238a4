"""Tests that the disk cache returns a program only for the same compiler inputs, and tolerates file errors."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import meshwright
import pytest
import torch
from meshwright import disk_cache, tools
from oracle import FunctionModule


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "meshwright/programs"


@pytest.fixture
def run_command(monkeypatch):
    monkeypatch.setattr(tools, "run_command", mock.Mock(wraps=tools.run_command))
    return tools.run_command


@pytest.fixture
def compiler_path(tmp_path, monkeypatch):
    """A compiler that copies the model to its output."""
    path = tmp_path / "compiler"
    path.write_text("#!/bin/sh\ncp model.mlir model.mw\n")
    path.chmod(0o700)
    monkeypatch.setattr(tools, "get_executable_path", lambda *_: path)
    return path


def compile_text(text, strategy="{}", arguments=()):
    assert disk_cache.compile_program({"model.mlir": text, "strategy": strategy}, arguments) == text.encode()


def test_second_trainer_uses_cached_program_with_its_own_weights(cache_directory, run_command):
    batch = {"x": torch.randn(6)}
    for scale, compile_count in [(2, 1), (2, 1), (3, 2)]:
        module = FunctionModule(lambda a, b, x, scale=scale: a * x + scale * b)
        assert meshwright.compile(module, batch).step(batch).loss == pytest.approx(module(**batch).item(), rel=1e-5)
        assert run_command.call_count == len(list(cache_directory.iterdir())) == compile_count


def test_each_compiler_input_is_part_of_the_key(cache_directory, compiler_path, run_command, monkeypatch):
    compile_text("a")
    compile_text("a")
    compile_text("b")
    compile_text("a", strategy='{"seed": 1}')
    compile_text("a", arguments=["--evaluate"])
    monkeypatch.setenv("MESHWRIGHT_VERIFY_IR", "changed")
    compile_text("a")
    monkeypatch.setattr(disk_cache, "_read_cpu_features", lambda: "flags: sse2")
    compile_text("a")
    compiler_path.write_text(compiler_path.read_text() + "# version 2\n")
    compile_text("a")
    assert run_command.call_count == 7


def test_corrupt_entry_is_replaced(cache_directory, compiler_path, run_command):
    compile_text("b")
    (other_entry,) = cache_directory.iterdir()
    compile_text("a")
    (entry,) = set(cache_directory.iterdir()) - {other_entry}
    for contents in (b"", entry.read_bytes()[:-1], entry.read_bytes()[:-1] + b"c", other_entry.read_bytes()):
        entry.write_bytes(contents)
        run_command.reset_mock()
        compile_text("a")
        compile_text("a")
        assert run_command.call_count == 1


def test_unusable_directory_disables_the_cache(compiler_path, run_command, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
    compile_text("a")
    compile_text("a")
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    compile_text("a")
    compile_text("a")
    assert run_command.call_count == 4


def test_least_recently_used_entry_is_evicted(cache_directory, compiler_path, run_command, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MAX_CACHE_BYTES", 2500)
    for character, compile_count in zip("abacab", [1, 2, 2, 3, 3, 4], strict=True):
        compile_text(character * 1000)
        assert run_command.call_count == compile_count
    assert len(list(cache_directory.iterdir())) == 2


def test_concurrent_writers_and_deletion_give_correct_programs(cache_directory, compiler_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MAX_CACHE_BYTES", 250_000)
    with ThreadPoolExecutor(4) as executor:
        results = executor.map(compile_text, [character * 100_000 for character in "aaaabbbbccccabcabc"])
        next(results)
        shutil.rmtree(cache_directory, ignore_errors=True)
        assert len(list(results)) == 17
