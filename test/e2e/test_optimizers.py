"""Compares the optimizers with PyTorch's, and tests for optimizer-state bugs that other systems have had."""

import os
import signal
import subprocess
import time

import pytest
import references
import torch
from builder import REPLICATE, Model, create_floats, shard_dim
from driver import EXAMPLES, assert_same_bits, configure_mesh, configure_zero, load_strategy, read_checkpoint
from torch import randn

GPT2 = EXAMPLES / "gpt2/tiny.mlir"
gpu = pytest.mark.gpu


def configure_data_parallelism(ranks):
    return configure_mesh({"x": [shard_dim(0)]}, dp=ranks)


def build_regression_model():
    model = Model()
    x = model.input(randn(7, 5), name="x")
    for name, shape in (("in", (9, 5)), ("out", (3, 9))):
        w, b = model.parameter(f"{name}.weight", randn(shape)), model.parameter(f"{name}.bias", randn(shape[0]))
        x = model.tanh(model.linear(x, w, b))
    model.parameter("unused", randn(3))
    model.add_loss_term(model.mean(model.square(model.subtract(x, model.input(randn(7, 3))))))
    return model


OPTIMIZERS = {
    "defaults": {},
    "sgd": {"lr": 0.1, "weight_decay": 0.1, "clip_norm": 0.5},
    "momentum": {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01},
    "nesterov": {"lr": 0.1, "momentum": 0.8, "nesterov": True},
    "adam": {"type": "adam", "lr": 0.01, "betas": [0.8, 0.9], "eps": 1e-3, "weight_decay": 0.1},
    "adamw": {"type": "adamw", "lr": 0.01, "clip_norm": 0.1},
    "groups": {
        "type": "adamw",
        "lr": 0.01,
        "weight_decay": 0.5,
        "groups": [
            {"match": "*.bias", "weight_decay": 0},
            {"match": "out.*", "lr": 0.03, "betas": [0.5, 0.6]},
        ],
    },
    "warm-up": {"lr": 0.1, "schedule": {"warmup_steps": 4}},
    "linear": {"lr": 0.1, "schedule": {"warmup_steps": 2, "decay": "linear", "total_steps": 6}},
    "cosine": {
        "type": "adamw",
        "lr": 0.01,
        "schedule": {"warmup_steps": 2, "decay": "cosine", "total_steps": 6, "final_ratio": 0.1},
    },
}
PLANS = {
    "one-rank": {},
    "zero": configure_data_parallelism(3) | configure_zero(3) | {"micro_batches": 2},
    "offload": configure_data_parallelism(2) | configure_zero(2, offload=True),
}


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizers_match_pytorch(driver, optimizer, plan):
    driver.check_training(build_regression_model(), PLANS[plan] | {"optimizer": OPTIMIZERS[optimizer]}, steps=8)


@pytest.mark.parametrize("plan", PLANS)
def test_frozen_and_unused_parameters_are_not_updated(driver, plan):
    model, strategy = build_regression_model(), {"optimizer": OPTIMIZERS["adamw"], "frozen": ["in.w*", "out.bias"]}
    state = driver.check_training(model, PLANS[plan] | strategy).state
    for name in ("in.weight", "out.bias", "unused"):
        assert state[name].equal(model.weights[name])
        assert f"exp_avg/{name}" not in state


@pytest.mark.parametrize("stage", [1, 2, pytest.param(3, marks=gpu)])
def test_zero_shards_parameters_smaller_than_rank_count(driver, stage):
    """`read_checkpoint` also checks that the checkpoint holds each element once, and no padding."""
    model = Model()
    scaled = model.multiply(model.input(randn(8, 2), name="x"), model.parameter("one", randn(1)))
    model.add_loss_term(model.mean(model.square(model.add(scaled, model.parameter("two", randn(2))))))
    strategy = configure_data_parallelism(4) | configure_zero(stage) | {"optimizer": OPTIMIZERS["adamw"]}
    assert driver.check_training(model, strategy).state["exp_avg/two"].shape == (2,)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_gradient_accumulators_are_not_rescaled_or_cleared(driver, stage):
    model = Model()
    x = model.input(create_floats(1, 2, 3, 4, 1, 2, 3, 4), name="x")
    model.add_loss_term(model.mean(model.multiply(x, model.parameter("w", create_floats(0)))))
    strategy = configure_data_parallelism(2) | configure_zero(stage) | {"micro_batches": 4, "optimizer": {"lr": 1}}
    run = driver.check_training(model, strategy, steps=2)
    assert run["grad_norm"] == [2.5, 2.5]
    assert run.state["w"] == -5


def test_clipping_counts_replicated_gradient_once(driver):
    model = Model(x=2)
    for name, gradient, placement in (("a", create_floats(3), REPLICATE), ("b", create_floats(4, 0), shard_dim(0))):
        w = model.parameter(name, torch.zeros_like(gradient), placement)
        model.add_loss_term(model.sum(model.multiply(w, model.input(gradient))))
    run = driver.check_training(model, {"optimizer": {"lr": 1, "clip_norm": 1}}, steps=1)
    assert run["grad_norm"] == [5]


@gpu
@pytest.mark.parametrize("offload", [False, True])
def test_overflow_on_one_rank_skips_update_on_all_ranks(driver, offload):
    """Only the first stage's gradient overflows, and only for the last sample of batch 2."""
    model = Model(dp=2)
    model.mesh("last", ranks=[2, 3], dp=2)
    h = model.linear(model.input(randn(4, 8), shard_dim(0), name="x"), model.parameter("a", randn(8, 8), REPLICATE))
    model.add_loss_term(model.sum(model.multiply(h, model.input(torch.zeros(4, 8), name="spike"))))
    y = model.linear(
        model.reshard(h, shard_dim(0), to="last"), model.parameter("b", randn(8, 8) / 8, REPLICATE, on="last")
    )
    model.add_loss_term(model.mean(model.square(y)))
    data = {"x": randn(4, 8).repeat(3, 1), "spike": torch.zeros(12, 8)}
    data["spike"][7, 0] = 1e6
    strategy = {"precision": "f16", "loss_scale": {"initial": 64}, "optimizer": {"type": "adamw"}}
    strategy |= configure_zero(2, offload=offload)
    before, after, next_step = (
        driver.run_training(model, strategy, n, data=data, load=model.weights) for n in (1, 2, 3)
    )
    assert next_step["skipped"] == [False, True, False]
    assert next_step["loss_scale"] == [64, 64, 32]
    state = after.state
    changed = [name for name, tensor in before.state.items() if not tensor.equal(state[name])]
    assert {"step", "loss_scale"} <= set(changed) <= {"step", "loss_scale", "steps_at_scale"}
    assert state["updates"] == 1


def test_loss_scale_doubles_after_growth_interval(driver):
    strategy = {"precision": "f16", "loss_scale": {"initial": 4, "growth_interval": 2}}
    assert driver.run_training(build_regression_model(), strategy, 5)["loss_scale"] == [4, 4, 8, 8, 16]


@pytest.mark.parametrize("plan", [{}, configure_data_parallelism(2) | configure_zero(2)], ids=["one-rank", "zero"])
def test_gradient_accumulators_are_f32(driver, plan):
    model = Model()
    samples = 1024 if plan else 512
    model.add_loss_term(
        model.sum(model.linear(model.input(torch.ones(samples, 1), name="x"), model.parameter("w", create_floats([1]))))
    )
    actual = driver.compute_gradients(model, plan | {"precision": "bf16", "micro_batches": 512})
    assert actual["w"] == actual["loss"] == samples


def test_compilation_is_reproducible(driver):
    programs = [driver.create_path(".mw") for _ in range(3)]
    for program in programs:
        driver.run_command("compile", GPT2, EXAMPLES / "gpt2/pp_dp_tp.json", "-o", program)
    assert len({program.read_bytes() for program in programs}) == 1


def test_checkpoint_loads_under_any_plan(driver):
    strategy = load_strategy("gpt2/dp_tp.json") | configure_zero(1)
    strategy["meshes"]["world"]["shape"] = [2, 2]
    saved = driver.run_training(GPT2, strategy, 2)
    assert saved.state["exp_avg/h.0.attention.qkv.weight"].count_nonzero() > 0
    ids = {"ids": [shard_dim(0)]}
    for plan in (configure_mesh(ids, dp=4) | configure_zero(2), configure_mesh(ids, dp=3) | configure_zero(3), {}):
        plan |= {"optimizer": strategy["optimizer"]}
        loaded = driver.run_training(GPT2, plan, 0, load=saved.checkpoint)
        assert_same_bits(loaded.state, saved.state)
        assert (
            driver.merge_checkpoint(loaded.checkpoint).read_bytes()
            == driver.merge_checkpoint(saved.checkpoint).read_bytes()
        )


@gpu
def test_resumed_run_is_bitwise_identical(driver):
    strategy = configure_mesh({"ids": [shard_dim(0)]}, dp=3) | configure_zero(2) | {"deterministic": True}
    strategy |= {"precision": "f16", "loss_scale": {"initial": 256, "growth_interval": 3}}
    groups = [{"match": "*.bias", "lr": 0.01, "weight_decay": 0}]
    strategy["optimizer"] = OPTIMIZERS["cosine"] | {"lr": 1e-3, "groups": groups}
    data, program = references.create_token_data(4), driver.create_path(".mw")
    driver.run_command("compile", GPT2, strategy, "-o", program)
    uninterrupted, first_half = (
        driver.run_training(program, steps=4, data=data),
        driver.run_training(program, steps=2, data=data),
    )
    second_half = driver.run_training(program, steps=2, data=data, load=first_half.checkpoint)
    assert uninterrupted["loss_scale"] == [256, 256, 256, 512]
    assert first_half.steps + second_half.steps == uninterrupted.steps
    assert_same_bits(second_half.state, uninterrupted.state)


def test_kill_during_save_leaves_consistent_checkpoint(driver):
    """Saving dominates the run time. Each step decrements every weight, so shards from different steps would differ."""
    model = Model()
    w = model.parameter("w", torch.zeros(100_000), init="zeros")
    model.add_loss_term(model.sum(model.multiply(model.input(torch.full((2, 1), 0.5), name="x"), w)))
    program, directory = driver.create_path(".mw"), driver.create_path()
    driver.run_command(
        "compile", model, configure_data_parallelism(2) | configure_zero(1) | {"optimizer": {"lr": 1}}, "-o", program
    )
    flags = ["--steps", 10**6, "--load", directory, "--save", directory, "--save-every", 1, "--json"]
    command, step, interrupted_save_count = driver.build_command("run", program, None, *flags, data=model.data), 0, 0
    for attempt in range(25):
        with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
            # The first step's save overlaps the second step, and is committed before the next save begins.
            assert all(process.stdout.readline() for _ in range(3))
            time.sleep(0.0004 * attempt)
            os.killpg(process.pid, signal.SIGKILL)
        interrupted_save_count += len(list(directory.iterdir())) > 3
        state = read_checkpoint(driver.run_training(program, steps=0, load=directory).checkpoint)
        assert state["step"] > step
        step = state["step"]
        assert state["w"].eq(-step).all()
    assert interrupted_save_count > 0, "no SIGKILL arrived during a save"
