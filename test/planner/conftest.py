"""Fixtures for the tests of `plan`, `explain` and `measure`. MESHWRIGHT_BIN is the directory of the executables."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
BIN_DIRECTORY = Path(os.environ.get("MESHWRIGHT_BIN", REPOSITORY_ROOT / "build" / "bin"))
# The tests use the model generators of the planner benchmarks.
sys.path.insert(0, str(REPOSITORY_ROOT / "benchmarks" / "planner"))


class CommandRunner:
    """Runs `meshwright` in `directory`, and asserts its exit status."""

    def __init__(self, directory):
        self.directory = directory

    def run_command(self, *arguments, status=0):
        command = [BIN_DIRECTORY / "meshwright", *map(str, arguments)]
        result = subprocess.run(
            command, cwd=self.directory, capture_output=True, errors="replace", timeout=200, check=False
        )
        assert result.returncode == status, result.stderr
        return result

    def run_on_model(self, command, model, strategy, *flags, status=0):
        (self.directory / "model.mlir").write_text(model)
        (self.directory / "strategy.json").write_text(json.dumps(strategy))
        return self.run_command(command, "model.mlir", "--strategy", "strategy.json", *flags, status=status)

    def run_plan(self, model, strategy, *flags):
        return json.loads(self.run_on_model("plan", model, strategy, *flags).stdout)

    def run_explain(self, model, strategy, *flags):
        return json.loads(self.run_on_model("explain", model, strategy, "--json", *flags).stdout)


@pytest.fixture
def cli(tmp_path):
    return CommandRunner(tmp_path)
