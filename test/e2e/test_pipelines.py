"""Tests pipeline parallelism and activation recomputation. Tests that delay individual ranks are in test/unit."""

import pytest
import references
import torch
from builder import REPLICATE, Model, create_floats, shard_dim
from driver import EXAMPLES, assert_close, assert_same_bits, configure_zero, load_strategy
from torch import randn

GPT2 = EXAMPLES / "gpt2/tiny.mlir"
SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero-bubble", "zero-bubble-v"]
parametrize_schedules = pytest.mark.parametrize("schedule", SCHEDULES)


def create_staged_model(stage_count, dp=1):
    """Returns an empty model with `stage_count` meshes @s0, @s1, ..., each with `dp` ranks."""
    model = Model()
    for stage in range(stage_count):
        model.mesh(f"s{stage}", ranks=list(range(stage * dp, (stage + 1) * dp)), dp=dp)
    return model


def add_layer(model, name, x, stage):
    return model.tanh(model.linear(x, model.parameter(name, randn(4, 4) / 2, REPLICATE, on=f"s{stage}")))


def configure_pipeline(schedule, micro_batches=4):
    return {"micro_batches": micro_batches, "pipeline": {"schedule": schedule}}


def test_clipping_norm_includes_every_stage(driver):
    model = create_staged_model(2)
    for stage, gradient in enumerate([3, 4]):
        w = model.parameter(f"w{stage}", create_floats(0), REPLICATE, on=f"s{stage}")
        model.add_loss_term(model.sum(model.multiply(w, model.input(create_floats(gradient)))))
    run = driver.check_training(model, {"optimizer": {"lr": 1, "clip_norm": 1}}, steps=1)
    assert_close(run.state, {"w0": [-0.6], "w1": [-0.8]})


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_weights_tied_across_stages(driver, stage):
    model = create_staged_model(2, dp=2)
    table = model.parameter("table", randn(5, 4), REPLICATE, on="s0")
    x = model.embedding(model.input(torch.randint(5, (8,)), shard_dim(0), on="s0"), table)
    logits = model.linear(
        add_layer(model, "last", add_layer(model, "first", x, 0), 1), model.reshard(table, REPLICATE, to="s1")
    )
    model.add_loss_term(
        model.cross_entropy(model.shard(logits, shard_dim(0), on="s1"), model.input(torch.randint(5, (8,))))
    )
    optimizer = {"optimizer": {"lr": 0.5, "clip_norm": 0.1}}
    driver.check_training(model, configure_pipeline("1f1b", 2) | configure_zero(stage) | optimizer)


@parametrize_schedules
@pytest.mark.parametrize("ranks", [[0, 1], [0, 1, 0, 1], [0, 1, 1, 0]], ids=str)
def test_equal_size_messages_reach_correct_buffers(driver, ranks, schedule):
    model = create_staged_model(2)
    x = model.input(randn(5, 4))
    for index, rank in enumerate(ranks):
        x = add_layer(model, f"w{index}", x, rank)
    model.add_loss_term(model.mean(model.square(x)))
    driver.check_step(model, configure_pipeline(schedule, 5))


@parametrize_schedules
def test_stage_graph_with_skip_connections(driver, schedule):
    model = create_staged_model(3)
    x = model.input(randn(7, 4))
    h = add_layer(model, "a", x, 0)
    mask = model.shard(model.cast(model.compare(h, x, **{"is": "gt"}), dtype=torch.int32), REPLICATE, on="s0")
    merged = model.add(add_layer(model, "c", add_layer(model, "b", h, 1), 2), add_layer(model, "d", h, 2))
    received_mask = model.cast(model.reshard(mask, REPLICATE, to="s2"), dtype=torch.float32)
    model.add_loss_term(model.sum(model.multiply(merged, received_mask)))
    driver.check_step(model, configure_pipeline(schedule))


@pytest.mark.parametrize("schedule", ["zero-bubble", "zero-bubble-v"])
def test_zero_bubble_backward_through_multi_result_op(driver, schedule):
    model = create_staged_model(2)
    w = model.parameter("w", randn(4, 4), REPLICATE, on="s1")
    h = add_layer(model, "first", model.input(randn(8, 4)), 0)
    halves = [model.linear(h, half) for half in model.split(w, dim=0, sizes=[2, 2])]
    for a, b in (model.split(model.linear(h, w), dim=1, sizes=[1, 3]), halves):
        model.add_loss_term(model.add(model.sum(a), model.scale(model.sum(b), by=2)))
    driver.check_step(model, configure_pipeline(schedule))


def test_stages_with_different_mesh_shapes(driver):
    model = Model(dp=3)
    model.mesh("grid", ranks=[6, 5, 4, 3], dp=2, tp=2)
    h = model.linear(model.input(randn(13, 4), shard_dim(0)), model.parameter("a", randn(5, 4), REPLICATE))
    w = model.parameter("b", randn(3, 5), REPLICATE, shard_dim(1), on="grid")
    model.add_loss_term(
        model.mean(model.square(model.linear(model.reshard(h, shard_dim(0), shard_dim(1), to="grid"), w)))
    )
    driver.check_step(model, configure_pipeline("1f1b", 2) | configure_zero(2))


@pytest.mark.parametrize("scopes", ["h.?", "*.mlp", "h.[12].attention"])
def test_recompute_regenerates_same_dropout_masks(driver, scopes):
    strategy, data = configure_pipeline("gpipe"), references.create_token_data(1)
    strategy["pipeline"]["stages"] = 2
    without_recompute = driver.compute_gradients(GPT2, strategy, data=data)
    assert_close(driver.compute_gradients(GPT2, strategy | {"recompute": [scopes]}, data=data), without_recompute)


def test_recompute_reduces_arena_size(driver):
    without_recompute, with_recompute = (
        driver.run_training(GPT2, strategy).summary["arena_bytes"] for strategy in ({}, {"recompute": ["h.?"]})
    )
    assert with_recompute < without_recompute


def create_3d_strategy(schedule, stage):
    strategy = load_strategy("gpt2/pp_dp_tp.json") | configure_zero(stage) | {"precision": "f32"}
    strategy["pipeline"]["schedule"] = schedule
    return strategy


@pytest.mark.gpu
@pytest.mark.parametrize(("schedule", "stage"), list(zip(SCHEDULES, [1, 2, 3, 3, 2], strict=True)))
def test_gpt2_verifies_under_every_schedule(driver, schedule, stage):
    assert "on 8 " in driver.verify_plan(GPT2, create_3d_strategy(schedule, stage))


@pytest.mark.slow
@parametrize_schedules
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_all_parallelism_features_combined(driver, name, stage, schedule):
    strategy = create_3d_strategy(schedule, stage) | {"recompute": ["h.[02]"], "micro_batches": 3}
    strategy["place"] = load_strategy(f"{name}/dp_tp_sp.json")["place"]
    driver.verify_plan(EXAMPLES / name / "tiny.mlir", strategy)


@pytest.mark.gpu
def test_pipeline_checkpoint_resumes_on_one_device(driver):
    strategy, data = create_3d_strategy("zero-bubble-v", 2), references.create_token_data(4)
    one_rank_strategy = {"optimizer": strategy["optimizer"]}
    saved = driver.run_training(GPT2, strategy, 2, data=data)
    assert_same_bits(driver.run_training(GPT2, one_rank_strategy, 0, load=saved.checkpoint).state, saved.state)
    resumed = driver.run_training(GPT2, one_rank_strategy, 2, data=data, load=saved.checkpoint)
    uninterrupted = driver.run_training(GPT2, one_rank_strategy, 4, data=data)
    assert_close(resumed, {key: uninterrupted[key][2:] for key in ("step", "loss", "grad_norm")})
