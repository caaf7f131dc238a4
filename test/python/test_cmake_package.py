"""Tests that a C++ project builds against the installed runtime and trains an exported model."""

import json
import os
import subprocess
from pathlib import Path

import meshwright
import pytest
import torch
from meshwright import tools
from oracle import train_in_pytorch
from regression_model import ZERO3_STRATEGY, RegressionModel

ROOT = Path(__file__).parents[2]


def test_installed_package_builds_and_trains_model(tmp_path):
    def run_command(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    build, prefix = os.environ.get("MESHWRIGHT_BUILD", ROOT / "build"), tmp_path / "prefix"
    run_command("cmake", "--install", build, "--component", "Development", "--prefix", prefix)
    run_command("cmake", "-S", Path(__file__).with_name("consumer"), "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run_command("cmake", "--build", "build")

    batch = {"ids": torch.tensor([3, 1, 4, 1]), "target": torch.full((4, 10), 0.5)}
    meshwright.export(RegressionModel(), batch, tmp_path)
    (tmp_path / "strategy.json").write_text(json.dumps(ZERO3_STRATEGY))
    tools.run_command("compile", "model.mlir", "--strategy", "strategy.json", "-o", "model.mw", directory=tmp_path)
    losses = [float(line) for line in run_command("build/train", "model.mw", "weights.safetensors").split()]
    assert losses == pytest.approx(train_in_pytorch(RegressionModel(), [batch] * 3, 0.01)[1], rel=1e-5)
