"""Implements `verify`, which compares a module's training steps under a strategy with those on one device."""

import json
import os
import re
from dataclasses import dataclass
from typing import Literal

import safetensors.torch
import torch

from meshwright import tools
from meshwright.command_inputs import JsonArgument, create_input_directory, read_json_argument
from meshwright.exporter import write_model_files
from meshwright.importer import import_model
from meshwright.importer.arguments import Inputs
from meshwright.optimizers import Optimizers
from meshwright.strategies import complete_strategy, format_update_functions

_ERROR_PATTERN = re.compile(r"largest relative error: ([^\s,]+).* \((\S+) is allowed\)")


@dataclass(frozen=True)
class Verification:
    """The result of a successful `verify`. The numbers have two significant digits."""

    #: The largest relative error of any loss, gradient, weight or optimizer state.
    largest_error: float
    tolerance: float
    #: The summary that `meshwright verify` prints, which names the tensor with the largest error.
    text: str

    def __str__(self) -> str:
        return self.text


def verify(
    module: torch.nn.Module,
    inputs: Inputs,
    strategy: JsonArgument = None,
    *,
    optimizer: Optimizers | None = None,
    steps: int = 3,
    device: Literal["cpu", "cuda"] = "cpu",
    load: str | os.PathLike[str] | None = None,
    timeout: float = 300,
) -> Verification | None:
    """Trains `module` on the batch `inputs` for `steps`, under `strategy` and on one device, and compares the results.

    Raises `RunError`, which names the first tensor that differs, if they do not match. `module` is not modified.
    Training starts from `load`, or else from the module's weights. Under a launcher, every process must make this call
    with equal weights and inputs, and only rank 0 receives a result.
    """
    settings = read_json_argument("strategy", strategy)
    imported = import_model(module, inputs)
    settings = complete_strategy(settings, module, imported, optimizer)
    with create_input_directory({"strategy": json.dumps(settings)}) as directory:
        write_model_files(imported, directory)
        with (directory / "model.mlir").open("a", encoding="utf-8") as model_file:
            model_file.write(format_update_functions(module, optimizer))
        options = ["--strategy=strategy", f"--steps={steps}", f"--device={device}", f"--timeout={timeout}"]
        if load is not None:
            options += ["--load", os.path.abspath(load)]
        elif (directory / "weights.safetensors").exists():
            options += ["--load", "weights.safetensors"]
        tensors = {name: imported.example.get_example_tensor(name) for name in imported.example.tensors}
        # Without --data, as for inputs on the meta device, the command generates a random batch.
        if tensors and not any(tensor.is_meta for tensor in tensors.values()):
            copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
            safetensors.torch.save_file(copies, directory / "inputs.safetensors")
            options += ["--data", "inputs.safetensors"]
        text = tools.run_command("verify", "model.mlir", *options, directory=directory).strip()
    match = _ERROR_PATTERN.search(text)
    return Verification(float(match[1]), float(match[2]), text) if match else None
