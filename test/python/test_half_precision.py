"""Tests that bf16 and f16 modules import as f32 models, and train with f32 master weights."""

import contextlib
import copy
import json

import meshwright
import peft
import pytest
import safetensors.torch
import torch
from command_line import run_meshwright
from meshwright.importer import import_model
from oracle import compute_gradients, compute_loss, compute_relative_errors, create_adamw_strategy, train_in_pytorch
from tiny_models import create_batch_for_model, create_tiny_model
from torch import nn


class Regression(nn.Module):
    """Casts to a fixed dtype, and has a plain tensor attribute of that dtype."""

    def __init__(self, dtype):
        super().__init__()
        self.compute_dtype = dtype
        self.linear = nn.Linear(16, 16, dtype=dtype)
        self.projection = torch.randn(16, 16, dtype=dtype)

    def forward(self, x):
        prediction = self.linear(x.to(self.compute_dtype)) @ self.projection
        return {"loss": prediction.square().mean(), "prediction": prediction}


def convert_to_float(module):
    result = copy.deepcopy(module).float()
    if isinstance(result, Regression):
        result.compute_dtype, result.projection = torch.float32, result.projection.float()
    return result


@pytest.mark.parametrize(
    ("name", "dtype", "precision", "attention"),
    [("llama", torch.bfloat16, "bf16", "sdpa"), ("gpt2", torch.float16, "f16", "eager")],
)
def test_model_equals_that_of_the_f32_module(name, dtype, precision, attention):
    module = create_tiny_model(name, attn_implementation=attention).to(dtype)
    batch = create_batch_for_model(name, padded=True)
    actual, expected = (import_model(x, batch, supplies_weights=True) for x in (module, convert_to_float(module)))
    assert actual.training.text == expected.training.text
    assert (actual.precision, expected.precision) == (precision, None)
    assert {x.dtype for x in module.parameters()} == {dtype}


def test_master_weights_accumulate_updates_below_bf16_resolution():
    module, batches = create_tiny_model("llama").bfloat16(), [create_batch_for_model("llama")] * 10
    trainer = meshwright.compile(module, batches[0], create_adamw_strategy(1e-4) | {"precision": "f32"})
    _, expected = train_in_pytorch(convert_to_float(module), batches, 1e-4)
    assert [trainer.step(batch).loss for batch in batches] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("dtype", "input_dtype"),
    [(torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32)],
)
def test_gradients_with_casts_and_half_inputs_match_pytorch(dtype, input_dtype):
    module, batch = Regression(dtype), {"x": torch.randn(4, 16, dtype=input_dtype)}
    reference = convert_to_float(module)
    expected = compute_gradients(reference, compute_loss(reference, batch))
    actual = meshwright.compile(module, batch, {"precision": "f32"}).gradients(batch)
    assert max(compute_relative_errors(actual, expected).values()) < 1e-5


def test_bf16_precision_matches_the_eager_bf16_module():
    module, batch = Regression(torch.bfloat16), {"x": torch.randn(4, 16, dtype=torch.bfloat16)}
    expected = compute_gradients(module, compute_loss(module, batch))
    actual = meshwright.compile(module, batch, {"precision": "bf16"}).gradients(batch)
    assert max(compute_relative_errors(actual, expected).values()) < 2 * torch.finfo(torch.bfloat16).eps


class Oscillator(nn.Module):
    """Rounding a position to bf16 would change its phase by several radians."""

    def __init__(self, contraction_size):
        super().__init__()
        self.frequencies = nn.Parameter(torch.rand(contraction_size, 8))

    def forward(self, positions):
        is_outer_product = len(self.frequencies) == 1
        with contextlib.nullcontext() if is_outer_product else torch.autocast("cpu", enabled=False):
            return (positions @ self.frequencies).cos().mean()


@pytest.mark.parametrize("contraction_size", [1, 2])
def test_outer_products_and_regions_without_autocast_stay_in_f32(contraction_size):
    module, batch = Oscillator(contraction_size), {"positions": 2000 * torch.rand(16, contraction_size)}
    trainer = meshwright.compile(module, batch, {"precision": "bf16"})
    assert trainer.evaluate(batch) == pytest.approx(module(**batch).item(), abs=1e-3)


def test_precision_is_the_dtype_of_most_parameter_elements():
    module = peft.get_peft_model(create_tiny_model("llama").bfloat16(), peft.LoraConfig(r=2))
    imported = import_model(module, create_batch_for_model("llama"))
    assert imported.precision == "bf16"
    assert "bf16" not in imported.training.text

    module = Regression(torch.float32)
    module.unused = nn.Parameter(torch.ones(2, dtype=torch.float16))
    assert import_model(module, {"x": torch.ones(4, 16)}).precision is None


def test_bitcast_is_rejected():
    module = Regression(torch.bfloat16)
    module.forward = lambda: module.linear.weight.view(torch.float16).sum()
    with pytest.raises(meshwright.ExportError, match=r"view\(dtype\) is not supported"):
        import_model(module, {})


def test_export_writes_loadable_weights_and_logs_the_precision(tmp_path, caplog):
    module, batch = Regression(torch.bfloat16), {"x": torch.randn(4, 16)}
    meshwright.export(module, batch, tmp_path)
    assert '"precision": "bf16"' in caplog.text
    safetensors.torch.save_file(batch, tmp_path / "batch.safetensors")
    options = ["--load", ".", "--data", "batch.safetensors", "--steps", "1", "--json"]
    result = run_meshwright(tmp_path, "run", "model.mlir", *options)
    assert result.returncode == 0, result.stderr
    expected = compute_loss(convert_to_float(module), batch).item()
    assert json.loads(result.stdout.splitlines()[0])["loss"] == pytest.approx(expected, rel=1e-5)
