"""Checks `nn.experts` in half precision and under parallel plans."""

import json

import pytest
import torch
from builder import REPLICATE, Model, shard_dim
from driver import configure_zero
from oracle import create_trainable_weights
from test_fp8 import FP8
from torch import randn

gpu = pytest.mark.gpu


def add_experts(model, x, experts, hidden, expert_count, placements=(), *, name="moe"):
    width = x.example.shape[-1]
    router = model.parameter(f"{name}.router", randn(experts.example.shape[-1], width) / width**0.5)
    weights = {
        "up": randn(expert_count, 2 * hidden, width) / width**0.5,
        "down": randn(expert_count, width, hidden) / hidden**0.5,
        "bias": randn(expert_count, 2 * hidden),
    }
    operands = [model.parameter(f"{name}.{key}", weight, *placements) for key, weight in weights.items()]
    return model.add(x, model.experts(x, experts, model.sigmoid(model.linear(x, router)), *operands))


@gpu
@pytest.mark.parametrize(
    ("precision", "architecture", "width", "hidden"),
    [("bf16", "sm_90", 512, 384), ("f16", "sm_90", 200, 72), ("bf16", "sm_80", 200, 72), ("bf16", "sm_80", 50, 21)],
)
def test_half_precision_gradients_match_pytorch(driver, precision, architecture, width, hidden):
    """Expert 0 has most tokens, and expert 4 has none."""
    model = Model()
    experts = model.input((torch.rand(500, 2) ** 3 * 4).long())
    x = model.add(model.parameter("x", randn(500, width)), model.input(torch.zeros(500, width)))
    model.add_output("y", add_experts(model, x, experts, hidden, 5))
    weights = create_trainable_weights(model.weights)
    model.compute_reference_loss(weights, model.data).backward()
    strategy = {"precision": precision, "gpu_architecture": architecture} | (
        {"loss_scale": {"initial": 1}} if precision == "f16" else {}
    )
    actual = driver.compute_gradients(model, strategy)
    epsilon = torch.finfo(torch.bfloat16 if precision == "bf16" else torch.float16).eps
    for name, weight in weights.items():
        # Per-row and per-column norms detect an error that is confined to one boundary tile.
        for dim in range(2):
            error, norm = (x.flatten(0, -2).norm(dim=dim) for x in (actual[name] - weight.grad, weight.grad))
            assert (error <= 2 * epsilon * (norm + norm.mean())).all(), name


def create_parallel_model(expert_count, **axes):
    model = Model(**axes)
    batch_placements = [shard_dim(0)] * len(axes)
    x = model.input(randn(8, 3, 6), *batch_placements)
    for layer in range(2):
        experts = model.input(torch.randint(expert_count, (8, 3, 2)), *batch_placements)
        placements = [shard_dim(0) if axis == "ep" else REPLICATE for axis in axes]
        x = add_experts(model, x, experts, 5, expert_count, placements, name=f"moe{layer}")
    model.add_output("y", model.shard(x, *batch_placements))
    return model


@gpu
@pytest.mark.parametrize(
    ("expert_count", "axes", "strategy"),
    [
        (5, {"ep": 4}, {"deterministic": True}),
        (4, {"dp": 2, "ep": 2}, configure_zero(3) | {"micro_batches": 2}),
        (4, {"dp": 2, "ep": 2}, {"pipeline": {"stages": 2, "schedule": "zero-bubble"}, "micro_batches": 2}),
    ],
    ids=["rank_without_experts", "zero3", "pipeline"],
)
def test_expert_parallelism_matches_pytorch(driver, expert_count, axes, strategy):
    driver.check_step(create_parallel_model(expert_count, **axes), strategy)


@gpu
def test_expert_parallelism_gathers_fp8(driver):
    model, strategy = create_parallel_model(4, dp=2, ep=2), FP8 | configure_zero(1)
    lowered = driver.run_opt(model, f"--lower=strategy={driver.write_file(strategy, '.json')}")
    assert any("allgather" in line and "xf8E5M2>" in line for line in lowered.splitlines())
    driver.verify_plan(model, strategy, data=model.data, load=model.weights, steps=1)


def test_expert_parallelism_moves_tokens_and_not_weights(driver):
    ops = driver.run_opt(create_parallel_model(4, ep=4), "--parallelize=rank=0").splitlines()
    assert not any("comm." in op and "moe" in op for op in ops)
    assert sum("nn.experts " in op and "tensor<1x10x6xf32" in op for op in ops) == 2
    assert sum("comm.reduce_scatter" in op and "tensor<2x3x6xf32" in op for op in ops) == 3


def test_explain_shows_the_worst_case_and_the_traffic(driver):
    report = json.loads(driver.run_command("explain", create_parallel_model(4, ep=4), {}, "--json"))
    # Each rank sees all 24 tokens of width 6, and sends or receives three quarters of them four times.
    expected = {"experts": 4, "local_experts": 1, "mean_rows": 12, "max_rows": 48}
    expected |= {"name": "", "saved_bytes": 48 * 10 * 4, "traffic_bytes": 4 * 18 * 6 * 4}
    assert report["experts"] == [expected] * 2
