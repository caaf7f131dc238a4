"""Tests input files that have Windows line endings, unusual names or corrupt contents."""

import json
import shutil

import pytest
from jobs import EXAMPLES

MODEL, STRATEGY = EXAMPLES / "demo/model.mlir", EXAMPLES / "demo/dp_tp.json"


def copy_with_crlf_and_bom(source, destination):
    destination.write_bytes(source.read_text().replace("\n", "\r\n").encode("utf-8-sig"))


def test_windows_text_and_non_ascii_paths(workspace):
    directory = workspace.directory / "mes données (1)"
    directory.mkdir()
    model, strategy, data = directory / "modèle 1.mlir", directory / "stratégie 1.json", directory / "año=1.safetensors"
    copy_with_crlf_and_bom(MODEL, model)
    copy_with_crlf_and_bom(STRATEGY, strategy)
    shutil.copy(workspace.directory / "sums.safetensors", data)
    arguments, checkpoint = [model, "--strategy", strategy, "--data", data, "--steps", 2], directory / "étape 2"
    losses = workspace.get_losses(*arguments, "--save", checkpoint)
    copy_with_crlf_and_bom(checkpoint / "index.json", checkpoint / "index.json")
    losses += workspace.get_losses(*arguments, "--load", checkpoint)
    assert losses == workspace.get_losses(MODEL, "--strategy", STRATEGY, "--data", "sums.safetensors", "--steps", 4)


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda content: content[: len(content) // 2], lambda content: b"[" * 1_000_000],
    ids=["truncated", "nested"],
)
@pytest.mark.parametrize("name", ["model.mlir", "demo2.json", "demo2", "sums.safetensors", "index.json", "shard-*-1.*"])
def test_corrupt_file_error_is_one_line_with_file_name(workspace, name, corrupt_bytes):
    arguments = workspace.compile_demo(2)
    workspace.run_command("run", *arguments, "--steps", 1, "--save", "ckpt")
    shutil.copy(MODEL, workspace.directory)
    (file,) = workspace.directory.rglob(name)
    file.write_bytes(corrupt_bytes(file.read_bytes()))
    if name in ("model.mlir", "demo2.json"):
        arguments[:1] = ["model.mlir", "--strategy", "demo2.json"]
    (message,) = workspace.run_command("run", *arguments, "--load", "ckpt", expected_status=2).stderr.splitlines()
    assert file.name in message and "error: " in message and len(message) < 500


def test_weight_index_cannot_refer_outside_its_directory(workspace):
    (workspace.directory / "weights").mkdir()
    index = {"weight_map": {"pair": "../sums.safetensors"}}
    (workspace.directory / "weights/model.safetensors.index.json").write_text(json.dumps(index))
    message = workspace.run_command("run", *workspace.compile_demo(1), "--load", "weights", expected_status=2).stderr
    assert "model.safetensors.index.json: error:" in message and "../sums.safetensors" in message
