"""Compares GEMMs with fused epilogues, which run on Hopper GPUs, with PyTorch."""

import pytest
import torch
from builder import REPLICATE, Model, shard_dim
from oracle import create_trainable_weights
from torch import randn

pytestmark = pytest.mark.gpu


@pytest.fixture
def check_fused_gradients(driver, monkeypatch):
    if driver.device != "cuda":
        pytest.skip("needs --device cuda")
    # Ranks that share a GPU skip autotuning, and always select the fused kernel.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")

    def compare_gradients(model, precision, min_fused_count):
        # A loss scale of 1 cannot overflow.
        strategy = {"precision": precision} | ({"loss_scale": {"initial": 1}} if precision == "f16" else {})
        lowered_ir = driver.run_opt(model, f"--lower=strategy={driver.write_file(strategy, '.json')} device=cuda")
        assert lowered_ir.count("exec.fused_gemm {") >= min_fused_count
        weights = create_trainable_weights(model.weights)
        loss, _ = model.run_reference(weights, model.data)
        loss.backward()
        actual = driver.compute_gradients(model, strategy)
        epsilon = torch.finfo(torch.bfloat16 if precision == "bf16" else torch.float16).eps
        for name, weight in weights.items():
            # Per-row and per-column norms detect an error that is confined to one boundary tile.
            for dim in range(weight.dim()):
                error = (actual[name] - weight.grad).norm(dim=dim)
                gradient_norm = weight.grad.norm(dim=dim)
                assert (error <= 2 * epsilon * (gradient_norm + gradient_norm.mean())).all(), name

    return compare_gradients


def add_input_parameter(model, rows, width):
    """Adds the first activation as a parameter with `rows` rows per rank, so that its gradient is checked too."""
    return model.parameter("x", randn(2 * rows, width), shard_dim(0))


def add_projection_and_loss(model, h, width):
    rows, hidden = h.example.shape
    y = model.linear(h, model.parameter("down", randn(width, hidden) / hidden**0.5, REPLICATE))
    model.add_loss_term(model.sum(model.multiply(y, model.input(randn(rows, width), shard_dim(0)))))


@pytest.mark.parametrize("precision", ["bf16", "f16"])
@pytest.mark.parametrize(("rows", "width", "hidden"), [(2048, 256, 2048), (2305, 200, 4104), (31001, 8, 136)])
def test_linear_with_gelu_epilogue(check_fused_gradients, precision, rows, width, hidden):
    model = Model(dp=2)
    x = add_input_parameter(model, rows, width)
    h = model.linear(
        x, model.parameter("up", randn(hidden, width) / width**0.5), model.parameter("bias", randn(hidden))
    )
    add_projection_and_loss(model, model.gelu(h), width)
    check_fused_gradients(model, precision, min_fused_count=2)


@pytest.mark.parametrize(("rows", "width", "hidden"), [(4096, 128, 1024), (4500, 328, 1432)])
def test_linear_with_gated_epilogue(check_fused_gradients, rows, width, hidden):
    model = Model(dp=2)
    x = add_input_parameter(model, rows, width)
    gate, up = (model.linear(x, model.parameter(name, randn(hidden, width) / width**0.5)) for name in ("gate", "up"))
    add_projection_and_loss(model, model.multiply(model.silu(gate), up), width)
    check_fused_gradients(model, "bf16", min_fused_count=2)


def test_epilogue_that_reads_gemm_operand(check_fused_gradients):
    model = Model(dp=2)
    x = model.tanh(model.linear(add_input_parameter(model, 9000, 64), model.parameter("in", randn(520, 64) / 8)))
    h = model.add(model.matmul(x, model.parameter("square", randn(520, 520) / 23)), model.parameter("bias", randn(520)))
    add_projection_and_loss(model, model.multiply(x, model.sigmoid(h)), 64)
    check_fused_gradients(model, "bf16", min_fused_count=3)
