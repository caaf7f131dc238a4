"""Runs the `meshwright` command in a temporary directory, reads its outputs and compares them with PyTorch."""

import json
import math
import os
import subprocess
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch
from oracle import create_trainable_weights, train_reference
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"
BIN = Path(os.environ.get("MESHWRIGHT_BIN", ROOT / "build/bin"))
MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_btl": "self,vader",
}


def load_strategy(path):
    """Returns the strategy at `path`, relative to examples/, as a dict."""
    return json.loads((EXAMPLES / path).read_text())


def read_without_dropout(path):
    return (EXAMPLES / path).read_text().replace("p = 0.1", "p = 0.0")


def configure_mesh(rules=(), **axes):
    """Returns the strategy keys for one mesh with `axes`. `rules` maps name patterns to placements."""
    return {
        "meshes": {"world": {"axes": list(axes), "shape": list(axes.values())}},
        "place": [{"match": match, "placements": placements} for match, placements in dict(rules).items()],
    }


def configure_zero(stage, **options):
    return {"zero": {"stage": stage, **options}}


def split_batches(data, steps):
    """Returns the batch of each step. `data` must hold exactly `steps` batches."""
    return [{name: tensor.chunk(steps)[step] for name, tensor in data.items()} for step in range(steps)]


def assert_close(actual, expected, rtol=1e-5, atol=None):
    """Compares every tensor in `expected` element-wise with the same key in `actual`.

    `atol` defaults to `rtol` times the tensor's mean magnitude, because a sum with cancellation keeps the absolute
    error of its terms.
    """
    mismatches = []
    for name, tensor in expected.items():
        expected_tensor = torch.as_tensor(tensor).detach().double()
        absolute_tolerance = rtol * expected_tensor.nan_to_num(0, 0, 0).abs().mean().item() if atol is None else atol
        try:
            actual_tensor = torch.as_tensor(actual[name], dtype=torch.float64)
            torch.testing.assert_close(
                actual_tensor, expected_tensor, rtol=rtol, atol=absolute_tolerance, equal_nan=True
            )
        except AssertionError as error:
            mismatches.append(f"{name}: {error}")
    assert not mismatches, "\n".join(mismatches)


def assert_same_bits(actual, expected):
    def view_as_bytes(tensor):
        return tensor.flatten().view(torch.uint8)

    assert actual.keys() == expected.keys()
    assert [name for name in expected if not view_as_bytes(actual[name]).equal(view_as_bytes(expected[name]))] == []


def read_checkpoint(directory):
    """Returns the unsharded tensors (see docs/reference/formats.md), and checks that each element is saved once."""
    shard_files = {path.name: load_file(path) for path in directory.glob("*.safetensors")}
    state = {}
    for entry in json.loads((directory / "index.json").read_text())["tensors"]:
        all_indices = torch.arange(math.prod(entry["shape"]))
        indices, elements = [], []
        for piece in entry["pieces"]:
            region = all_indices.view([size for size, _, _ in piece["factors"]])
            region = region[tuple(slice(offset, offset + extent) for _, offset, extent in piece["factors"])]
            indices.append(region.flatten()[piece["begin"] : piece["end"]])
            elements.append(shard_files[piece["file"]][piece["key"]])
            assert elements[-1].shape == indices[-1].shape
        assert torch.cat(indices).bincount(minlength=len(all_indices)).eq(1).all()
        concatenated = torch.cat(elements)
        state[entry["name"]] = concatenated.index_copy(0, torch.cat(indices), concatenated).view(entry["shape"])
    return state


@dataclass
class TrainingResult:
    """The output of `run --json --save`. `result[key]` lists the metric `key` of every step."""

    steps: list
    summary: dict
    checkpoint: Path

    def __getitem__(self, key):
        return [step[key] for step in self.steps]

    @property
    def state(self):
        return read_checkpoint(self.checkpoint)


class Driver:
    """Runs the tools on `device`, with their files in `directory`.

    `model` is a path, MLIR text or a `Model`. `strategy` is a path or a dict. `data` and `load` are paths or dicts of
    tensors.
    """

    def __init__(self, directory, device):
        self.directory, self.device, self.file_counter = directory, device, count()

    def create_path(self, suffix=""):
        return self.directory / f"{next(self.file_counter)}{suffix}"

    def write_file(self, content, suffix):
        if isinstance(content, Path):
            return content
        path = self.create_path(suffix)
        if suffix == ".safetensors":
            save_file({name: tensor.contiguous().clone() for name, tensor in content.items()}, path)
        else:
            path.write_text(json.dumps(content) if suffix == ".json" else str(content))
        return path

    def build_command(self, command, model, strategy=None, *flags, data=None, load=None, mpi_ranks=0):
        command_line = [BIN / "meshwright", command, self.write_file(model, ".mlir"), "--device", self.device]
        if strategy:
            command_line += ["--strategy", self.write_file(strategy, ".json")]
        for flag, tensors in (("--data", data), ("--load", load)):
            if tensors:
                command_line += [flag, self.write_file(tensors, ".safetensors")]
        return [str(word) for word in (["mpirun", "-n", mpi_ranks] if mpi_ranks else []) + command_line + list(flags)]

    def execute_command(self, command_line, expected_status=0):
        """Returns the standard output, or the standard error if `expected_status` is nonzero."""
        environment = os.environ | MPI_ENVIRONMENT | {"MESHWRIGHT_VERIFY_IR": "1"}
        result = subprocess.run(command_line, env=environment, capture_output=True, text=True, timeout=600)
        assert result.returncode == expected_status, (
            f"{' '.join(map(str, command_line))}\n{result.stdout}{result.stderr}"
        )
        return result.stderr if expected_status else result.stdout

    def run_command(self, *arguments, expected_status=0, **files):
        return self.execute_command(self.build_command(*arguments, **files), expected_status)

    def run_opt(self, model, *flags):
        return self.execute_command([BIN / "meshwright-opt", self.write_file(model, ".mlir"), *flags])

    def verify_plan(self, model, strategy=None, steps=2, **files):
        output = self.run_command("verify", model, strategy, "--steps", steps, **files)
        assert f"matches one device for {steps} step" in output
        return output

    def run_training(self, model, strategy=None, steps=1, **files):
        directory = self.create_path()
        flags = ["--steps", steps, "--json", "--save", directory]
        lines = self.run_command("run", model, strategy, *flags, **files).splitlines()
        *step_metrics, summary = map(json.loads, lines)
        assert len(step_metrics) == steps
        return TrainingResult(step_metrics, summary, directory)

    def merge_checkpoint(self, checkpoint):
        path = self.create_path(".safetensors")
        self.execute_command([BIN / "meshwright", "merge", checkpoint, "-o", path])
        return path

    def get_initial_weights(self, model, strategy=None):
        run = self.run_training(model, (strategy or {}) | {"optimizer": {"lr": 0}}, steps=0)
        return load_file(self.merge_checkpoint(run.checkpoint))

    def evaluate_outputs(self, model, strategy=None):
        path = self.create_path(".safetensors")
        self.run_command("evaluate", model, strategy, "-o", path, data=model.data, load=model.weights)
        saved = load_file(path)
        return {name: saved[name].view(y.example.shape) for name, y in model.outputs.items()}

    def compute_gradients(self, model, strategy=None, **files):
        """Returns the metrics and gradients of step 1. After one step, SGD's momentum buffer equals the gradient."""
        files = files or {"data": model.data, "load": model.weights}
        optimizer = {"type": "sgd", "lr": 0, "momentum": 0.5}
        run = self.run_training(model, (strategy or {}) | {"optimizer": optimizer}, **files)
        gradients = {name.partition("/")[2]: tensor for name, tensor in run.state.items() if "/" in name}
        return run.steps[0] | gradients

    def check_step(self, model, strategy=None, rtol=1e-5):
        """Compares the outputs, loss, gradient norm and gradients with PyTorch's, and returns Meshwright's."""
        weights = create_trainable_weights(model.weights)
        loss, expected = model.run_reference(weights, model.data)
        loss.backward()
        gradients = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
        assert not gradients.keys() & expected.keys()
        norm = torch.nn.utils.get_total_norm(gradients.values())
        actual = self.compute_gradients(model, strategy)
        if model.outputs:
            actual |= self.evaluate_outputs(model, strategy)
        assert_close(actual, expected | gradients | {"loss": loss, "grad_norm": norm}, rtol)
        return actual

    def check_training(self, model, strategy, steps=3):
        """Trains on one repeated batch, and compares the losses, gradient norms and final weights with PyTorch's."""
        run = self.run_training(model, strategy, steps, data=model.data, load=model.weights)
        losses, norms, weights = train_reference(
            model.compute_reference_loss, model.weights, strategy, [model.data] * steps
        )
        actual = run.state | {"loss": run["loss"], "grad_norm": run["grad_norm"]}
        assert_close(actual, weights | {"loss": losses, "grad_norm": norms})
        return run
