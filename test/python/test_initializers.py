"""Tests that a run without loaded weights uses the module's values or initializers, or is rejected."""

import json
import math
import re

import meshwright
import pytest
import torch
import transformers
from command_line import run_meshwright
from tiny_models import create_batch_for_model, create_tiny_model
from torch import nn


def export_initializers(module, inputs, directory):
    """Returns the initializers by parameter name, which is relative to the function that declares the parameter."""
    meshwright.export(module, inputs, directory)
    text = (directory / "model.mlir").read_text()
    return dict(re.findall(r'nn.parameter "([\w.]+)" (\w+(?:\(.*?\))?)', text))


class SumOfWeights(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self):
        return sum(x.sum() for x in [*self.parameters(), *self.buffers()])


class CustomInitializerModule(nn.Module):
    def __init__(self, initialize_weight):
        super().__init__()
        self.initialize_weight = initialize_weight
        self.weight = nn.Parameter(torch.empty(16, 16))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.ones_(self.weight)
        self.initialize_weight(self.weight)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_initializers_are_derived_from_reset_parameters(device, tmp_path):
    with torch.device(device):
        module = SumOfWeights(
            linear=nn.Linear(16, 8),
            table=nn.Embedding(64, 8, padding_idx=1),
            norm=nn.LayerNorm(8),
            filled=CustomInitializerModule(lambda x: nn.init.constant_(x, 2**-20)),
            scaled=CustomInitializerModule(lambda x: x.data.normal_(1, 2).mul_(0.25)),
            wide=CustomInitializerModule(lambda x: nn.init.trunc_normal_(x, std=0.02)),
            truncated=CustomInitializerModule(lambda x: nn.init.trunc_normal_(x, std=0.02, a=0)),
            identity=CustomInitializerModule(nn.init.eye_),
            orthogonal=CustomInitializerModule(nn.init.orthogonal_),
            partial=CustomInitializerModule(lambda x: x.data[0].zero_()),
            overridden=nn.Linear(16, 8, bias=False),
            unknown=nn.Parameter(torch.randn(8)),
        )
        nn.init.normal_(module.overridden.weight, std=0.02)
    random_state, versions = torch.get_rng_state(), [x._version for x in module.parameters()]
    initializers = export_initializers(module, {}, tmp_path)
    low, high = map(float, initializers.pop("linear.weight").removeprefix("uniform(")[:-1].split(","))
    assert (low, high) == pytest.approx((-0.25, 0.25))
    assert initializers == {
        "linear.bias": "uniform(-0.25, 0.25)",
        "table.weight": "normal(0.0, 1.0)",
        "norm.weight": "ones",
        "norm.bias": "zeros",
        "filled.weight": "constant(9.5367431640625e-07)",
        "scaled.weight": "normal(0.25, 0.5)",
        "wide.weight": "normal(0.0, 0.02)",
    } | dict.fromkeys(
        ["truncated.weight", "identity.weight", "orthogonal.weight", "partial.weight", "overridden.weight", "unknown"],
        "external",
    )
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [x._version for x in module.parameters()] == versions


@pytest.mark.parametrize(("device", "expected"), [("cpu", "normal(0.0, 1.0)"), ("meta", "external")])
def test_conflicting_tied_initializers_resolve_only_with_values(device, expected, tmp_path):
    with torch.device(device):
        module = SumOfWeights(head=nn.Linear(8, 16, bias=False), table=nn.Embedding(16, 8))
    module.head.weight = module.table.weight
    assert export_initializers(module, {}, tmp_path) == {"head.weight": expected}


def test_gpt2_residual_projection_initializer_is_scaled(tmp_path):
    with torch.device("meta"):
        module = create_tiny_model("gpt2")
    initializers = export_initializers(module, create_batch_for_model("gpt2"), tmp_path)
    assert (initializers["c_fc.weight"], initializers["c_proj.weight"]) == ("normal(0.0, 0.1)", "normal(0.0, 0.05)")


def test_meta_gemma_with_lora_runs_without_weights(tmp_path):
    peft = pytest.importorskip("peft")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_hidden_layers": 1, "vocab_size": 53}
    with torch.device("meta"):
        base = transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**sizes, use_cache=False))
        module = peft.get_peft_model(base, peft.LoraConfig(r=4, init_lora_weights="gaussian"))
    initializers = export_initializers(module, create_batch_for_model("llama"), tmp_path)
    assert initializers["lora_A.default.weight"] == "normal(0.0, 0.25)"
    assert initializers["lora_B.default.weight"] == initializers["input_layernorm.weight"] == "zeros"
    assert initializers["base_layer.weight"] == "normal(0.0, 0.02)"
    process = run_meshwright(tmp_path, "run", "model.mlir", "--steps", "1", "--json")
    assert json.loads(process.stdout.splitlines()[0])["loss"] == pytest.approx(math.log(53), abs=0.1)


class BufferModule(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.scale = nn.Parameter(torch.full((2,), 3.0))
        self.register_buffer("count", torch.tensor([7, 7]))
        self.register_buffer("table", torch.linspace(1, 2, 256), persistent=persistent)

    def forward(self):
        return (self.scale[:, None] * self.count[:, None] * self.table).mean()


@pytest.mark.parametrize("persistent", [False, True])
def test_buffer_with_arbitrary_values_must_be_loaded(persistent, tmp_path):
    initializers = export_initializers(BufferModule(persistent), {}, tmp_path)
    assert initializers == {"scale": "constant(3.0)", "count": "constant(7.0)", "table": "external"}
    command = ["run", "model.mlir", "--steps", "1", "--json"]
    process = run_meshwright(tmp_path, *command)
    assert (process.returncode, '"table"' in process.stderr) == (2, True)
    process = run_meshwright(tmp_path, *command, "--load", ".")
    assert json.loads(process.stdout.splitlines()[0])["loss"] == pytest.approx(31.5)


def test_trainer_rejects_meta_weight_without_initializer():
    with pytest.raises(meshwright.InputError, match='"unknown"'):
        meshwright.compile(SumOfWeights(unknown=nn.Parameter(torch.empty(2, device="meta"))), {})
