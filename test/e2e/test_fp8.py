"""Compares FP8 training with an emulation in PyTorch and with one device, and checks its scales."""

import json
import math

import pytest
import references
import torch
from builder import Model, shard_dim
from driver import configure_zero, read_without_dropout
from oracle import OPS, create_trainable_weights
from test_transformers import create_strategy
from torch import randn

gpu = pytest.mark.gpu
FP8 = {"precision": "fp8", "fp8": {"min_width": 0}}
LLAMA = read_without_dropout("llama/tiny.mlir")


def round_to_fp8(x, dtype, margin):
    x = x.bfloat16().double()
    scale = 2.0 ** math.floor(math.log2(torch.finfo(dtype).max / margin / x.abs().max()))
    return (x * scale).float().to(dtype).double() / scale


class Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, bias):
        x, weight = (round_to_fp8(operand, torch.float8_e4m3fn, margin=4) for operand in (x, weight))
        context.save_for_backward(x, weight)
        return (x @ weight.T + bias.bfloat16()).bfloat16().double()

    @staticmethod
    def backward(context, dy):
        x, weight = context.saved_tensors
        rounded = round_to_fp8(dy, torch.float8_e5m2, margin=64)
        return (rounded @ weight).bfloat16().double(), rounded.T @ x, dy.bfloat16().double().sum(0)


def compute_gated_activation(gate, up):
    """The gradient is that at the FP8 copy of `gate` and `up`."""
    both = torch.stack([gate, up])
    saved_gate, saved_up = both + (round_to_fp8(both.detach(), torch.float8_e4m3fn, margin=4) - both).detach()
    saved = torch.nn.functional.silu(saved_gate) * saved_up
    return saved + (torch.nn.functional.silu(gate) * up - saved).detach()


def compute_fp8_experts(x, experts, scores, up, down):
    def apply_layer(rows, weight):
        products = Fp8Linear.apply(rows, weight.flatten(0, 1), rows.new_zeros(())).unflatten(1, weight.shape[:2])
        return products[torch.arange(len(rows)), experts.flatten()]

    gate, value = apply_layer(x.repeat_interleave(experts.shape[1], 0), up).chunk(2, -1)
    hidden = torch.nn.functional.silu(gate) * value * scores.bfloat16().view(-1, 1)
    return apply_layer(hidden, down).unflatten(0, experts.shape).sum(1)


@pytest.fixture
def check_gradients(driver, monkeypatch):
    """FP8's own error is about 0.07, so a `tolerance` far below that shows equal rounding."""
    # Ranks that share a GPU skip autotuning, and always select the fused kernels.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")

    def compare_with_emulation(model, tolerance, vector_tolerance, strategy=None):
        monkeypatch.setitem(
            OPS, "linear", lambda x, w, bias=None: Fp8Linear.apply(x, w, x.new_zeros(()) if bias is None else bias)
        )
        weights = create_trainable_weights(model.weights)
        model.compute_reference_loss(weights, model.data).backward()
        actual = driver.compute_gradients(model, FP8 | (strategy or {}))
        assert not actual["skipped"]
        for name, weight in weights.items():
            assert (actual[name] - weight.grad).norm() <= tolerance * weight.grad.norm(), name
            # Per-row and per-column norms detect an error that is confined to one boundary tile.
            for dim in range(2) if weight.dim() > 1 else ():
                error, norm = (x.flatten(0, -2).norm(dim=dim) for x in (actual[name] - weight.grad, weight.grad))
                assert (error <= vector_tolerance * (norm + norm.mean())).all(), name

    return compare_with_emulation


def add_input_parameter(model, name, tensor, *placements):
    """Returns an activation whose gradient is that of the parameter `name`."""
    return model.add(model.parameter(name, tensor, *placements), model.input(torch.zeros_like(tensor), *placements))


def add_linear(model, name, x, width, *, has_bias=False, is_transposed=False):
    weight = randn(width, x.example.shape[-1]) / x.example.shape[-1] ** 0.5
    if is_transposed:
        operands = [model.transpose(model.parameter(name, weight.T), dims=[1, 0])]
    else:
        operands = [model.parameter(name, weight)]
    return model.linear(x, *operands, *([model.parameter(f"{name}.bias", randn(width))] if has_bias else []))


@gpu
@pytest.mark.parametrize(("rows", "width", "output_width"), [(256, 128, 384), (77, 40, 50), (1, 16, 3), (203, 144, 16)])
def test_linear_matches_emulation(check_gradients, rows, width, output_width):
    model = Model()
    for name, scale in (("plain", 1e-6), ("biased", 1), ("transposed", 1e6)):
        # The magnitudes span the subnormal and the normal values.
        x = add_input_parameter(model, f"{name}.x", scale * randn(rows, width) * torch.logspace(0, -6, width))
        y = add_linear(model, name, x, output_width, has_bias=name == "biased", is_transposed=name == "transposed")
        model.add_loss_term(model.sum(model.multiply(y, model.input(randn(rows, output_width) / scale))))
    check_gradients(model, tolerance=2**-8, vector_tolerance=2**-8)


@gpu
@pytest.mark.parametrize(("rows", "width", "hidden"), [(4096, 256, 1024), (4501, 144, 1424)])
def test_gated_mlp_matches_emulation(driver, check_gradients, monkeypatch, rows, width, hidden):
    """On a Hopper GPU, the epilogues of the GEMMs quantize and transpose."""
    model = Model(dp=2)
    x = add_input_parameter(model, "x", randn(2 * rows // (1 if driver.device == "cuda" else 16), width), shard_dim(0))
    gate, up = (add_linear(model, name, x, hidden) for name in ("gate", "up"))
    y = add_linear(model, "down", model.multiply(model.silu(gate), up), width, has_bias=True)
    model.add_loss_term(model.sum(model.multiply(y, model.input(randn(y.example.shape), shard_dim(0)))))
    monkeypatch.setitem(OPS, "silu", lambda gate: gate)
    monkeypatch.setitem(OPS, "multiply", lambda x, y: compute_gated_activation(x, y) if x.shape[1] == hidden else x * y)
    # The order of a GEMM's sums flips some roundings, and one flip in E5M2 changes an element by up to a quarter.
    check_gradients(model, tolerance=2e-2, vector_tolerance=2**-4)


@gpu
@pytest.mark.parametrize(("architecture", "is_transposed"), [("sm_90", False), ("sm_90", True), ("sm_80", False)])
def test_experts_match_emulation(check_gradients, monkeypatch, architecture, is_transposed):
    model, rows, width, hidden = Model(), 300, 272, 144
    x = add_input_parameter(model, "x", randn(rows, width))
    weights = []
    for name, shape in (("up", (3, 2 * hidden, width)), ("down", (3, width, hidden))):
        weight = randn(shape) / shape[2] ** 0.5
        parameter = model.parameter(name, weight.mT if is_transposed else weight)
        weights.append(model.transpose(parameter, dims=[0, 2, 1]) if is_transposed else parameter)
    y = model.experts(x, model.input(torch.randint(3, (rows, 2))), model.input(torch.rand(rows, 2)), *weights)
    model.add_loss_term(model.sum(model.multiply(y, model.input(randn(rows, width)))))
    monkeypatch.setitem(OPS, "experts", compute_fp8_experts)
    check_gradients(model, tolerance=2e-2, vector_tolerance=2**-4, strategy={"gpu_architecture": architecture})


PLANS = {
    "dp": create_strategy("llama", dp=2),
    "tp": create_strategy("llama", tp=2),
    "sequence": create_strategy("llama", tp=2, sp="tp") | {"recompute": ["h.0"]},
    "zero3": create_strategy("llama", dp=2) | configure_zero(3) | {"frozen": ["h.0.*"]},
    "offload": create_strategy("llama", dp=2) | configure_zero(2, offload=True),
    "micro_batches": {"micro_batches": 2, "memory": {"tile_bytes": 1024}},
    "pipeline": {"pipeline": {"stages": 2}, "micro_batches": 2},
}


@gpu
@pytest.mark.parametrize("plan", PLANS)
def test_plan_matches_one_device(driver, plan):
    driver.verify_plan(LLAMA, PLANS[plan] | FP8)


def test_tied_and_transposed_weights_match_one_device(driver):
    strategy = create_strategy("gpt2", dp=2, tp=2, sp="tp") | configure_zero(1)
    driver.verify_plan(read_without_dropout("gpt2/tiny.mlir"), strategy | FP8)


@pytest.mark.parametrize("plan", ["sequence", "zero3"])
def test_all_gathers_move_fp8(driver, plan):
    lowered = driver.run_opt(LLAMA, f"--lower=strategy={driver.write_file(PLANS[plan] | FP8, '.json')}")
    assert any("allgather" in line and "xf8E4M3FN>" in line for line in lowered.splitlines())


@gpu
def test_resumed_run_continues_with_the_same_losses(driver):
    strategy, data = PLANS["zero3"] | FP8 | {"deterministic": True}, references.create_token_data(6)
    expected = driver.run_training(LLAMA, strategy, 6, data=data)
    first_half = driver.run_training(LLAMA, strategy, 3, data=data)
    second_half = driver.run_training(LLAMA, strategy, 3, data=data, load=first_half.checkpoint)
    assert first_half["loss"] + second_half["loss"] == expected["loss"]
    assert not any(expected["skipped"])
    assert second_half.state["fp8_ranges"].equal(expected.state["fp8_ranges"])


@pytest.mark.parametrize("strategy", [{"precision": "bf16"}, FP8 | {"fp8": {"min_width": 0, "exclude": ["h.0.*"]}}])
def test_checkpoint_resumes_with_other_fp8_layers(driver, strategy):
    checkpoint = driver.run_training(LLAMA, strategy).checkpoint
    assert driver.run_training(LLAMA, FP8, 2, load=checkpoint)["skipped"] == [False, False]


@gpu
@pytest.mark.parametrize("spiking_input", ["x", "dy"])
def test_spike_skips_only_its_own_update(driver, spiking_input):
    model = Model()
    hidden = model.tanh(add_linear(model, "up", model.input(randn(32, 64), name="x"), 64))
    model.add_loss_term(
        model.sum(model.multiply(add_linear(model, "down", hidden, 16), model.input(randn(32, 16), name="dy")))
    )
    batches = [{name: randn(x.shape) for name, x in model.data.items()} for _ in range(5)]
    batches[2][spiking_input][3, 5] = 1e8

    def train_on(selected):
        data = {name: torch.cat([batch[name] for batch in selected]) for name in model.data}
        strategy = FP8 | {"optimizer": {"lr": 1e-3}}
        return driver.run_training(model, strategy, len(selected), data=data, load=model.weights)

    actual, expected = train_on(batches), train_on(batches[:2] + batches[3:])
    assert actual["skipped"] == [False, False, True, False, False]
    for name, initial in model.weights.items():
        assert (actual.state[name] - expected.state[name]).norm() <= 1e-2 * (expected.state[name] - initial).norm()


def test_rounding_error_of_a_trained_weight_averages_out(driver):
    """With a fixed power-of-two scale, 1.0546875 would be rounded to 1 in every step."""
    model, weight = Model(), torch.full((16, 16), 1.0546875)
    model.add_loss_term(model.sum(model.linear(model.input(torch.eye(16)), model.parameter("weight", weight))))
    strategy = FP8 | {"optimizer": {"type": "sgd", "lr": 1e-9}}
    losses = driver.run_training(model, strategy, 64, data=model.data, load=model.weights)["loss"]
    assert losses[0] == 256
    assert sum(losses) / len(losses) == pytest.approx(weight.sum().item(), rel=1e-2)


@gpu
def test_gradient_of_the_logits_keeps_its_small_values(check_gradients):
    """After the first column, fast accumulation would drop all others, which are half of the input's gradient."""
    model, width = Model(), 16384
    x = add_input_parameter(model, "x", torch.ones(128, 128))
    logits = model.linear(x, model.parameter("weight", torch.ones(width, 128)))
    model.add_loss_term(model.sum(model.multiply(logits, model.input(torch.eye(1, width).clamp(min=1 / width)))))
    check_gradients(model, tolerance=2**-8, vector_tolerance=2**-8)


def test_infinite_activation_fails_the_step(driver):
    model = Model()
    model.add_output("y", add_linear(model, "weight", model.input(torch.full((4, 16), math.inf)), 16))
    error = driver.run_command("run", model, FP8, "--steps", 1, data=model.data, expected_status=1)
    assert "no update was applied" in error


def test_explain_lists_the_layers_that_stay_in_bf16(driver):
    model = Model()
    x = model.input(randn(4, 1024))
    for name, width in (("wide", 1024), ("excluded", 1024), ("narrow", 16)):
        x = add_linear(model, name, x, width)
    model.add_output("y", x)
    strategy = {"precision": "fp8", "fp8": {"exclude": ["excluded"]}}
    assert json.loads(driver.run_command("explain", model, strategy, "--json"))["linear_layers"] == [
        {"name": "excluded", "fp8": False, "reason": "fp8.exclude matches it"},
        {"name": "narrow", "fp8": False, "reason": "its width of 31 is below fp8.min_width (768)"},
        {"name": "wide", "fp8": True, "reason": ""},
    ]
    assert "fp8.exclude matches it" in driver.run_command("explain", model, strategy)
