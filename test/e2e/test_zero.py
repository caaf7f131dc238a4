"""Tests the examples zero_mlp, pure_sharding and offload, and ZeRO combined with other kinds of parallelism."""

import re

import pytest
import references
import torch
from builder import shard_dim
from driver import (
    EXAMPLES,
    assert_close,
    assert_same_bits,
    configure_mesh,
    configure_zero,
    load_strategy,
    split_batches,
)
from oracle import train_reference
from safetensors.torch import load_file

MLP = EXAMPLES / "zero_mlp/model.mlir"
PURE_SHARDING = EXAMPLES / "pure_sharding/model.mlir"
OFFLOAD = EXAMPLES / "offload/model.mlir"
gpu = pytest.mark.gpu


def read_mlp_model(samples=400, width=1000):
    return MLP.read_text().replace("400", str(samples)).replace("1000", str(width))


def create_mlp_data(samples, width=1000):
    return {"x": torch.randn(samples, width), "label": torch.randint(10, (samples,))}


@pytest.mark.parametrize("ranks", [3, 4])
@pytest.mark.parametrize("width", [50, pytest.param(1000, marks=[gpu, pytest.mark.slow])])
def test_every_zero_stage_is_bitwise_equal_to_data_parallelism(driver, width, ranks):
    model, data = (
        read_mlp_model(100 * ranks, width),
        driver.write_file(create_mlp_data(4000 * ranks, width), ".safetensors"),
    )
    mesh = configure_mesh({"x": [shard_dim(0)]}, dp=ranks)
    baseline, *sharded = (
        driver.run_training(model, load_strategy(f"zero_mlp/{name}.json") | mesh, 40, data=data)
        for name in ("dp", "zero1", "zero2", "zero3")
    )
    for run in sharded:
        assert run.steps == baseline.steps
        assert_same_bits(run.state, baseline.state)


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_clipped_micro_batches_are_bitwise_equal_across_stages_and_bucket_sizes(driver, precision):
    strategy = load_strategy("zero_mlp/dp.json") | configure_mesh({"x": [shard_dim(0)]}, dp=3)
    strategy |= {"micro_batches": 3, "precision": precision}
    strategy["optimizer"]["clip_norm"] = 0.01
    data = create_mlp_data(100, 50)
    baseline, *sharded = (
        driver.run_training(
            read_mlp_model(25, 50),
            strategy | configure_zero(stage) | {"gradient_sync": {"bucket_bytes": size}},
            4,
            data=data,
        )
        for stage, size in [(0, 1 << 30), (0, 1), (1, 4000), (2, 1), (3, 11000)]
    )
    assert min(baseline["grad_norm"]) > 0.01
    for run in sharded:
        assert_same_bits(run.state, baseline.state)


@gpu
def test_five_micro_batches_equal_one_batch(driver):
    data = {"x": torch.rand(800, 1000), "label": torch.ones(800, dtype=torch.int64)}
    strategy = load_strategy("zero_mlp/zero2.json")
    one_batch, five_micro_batches = (
        driver.run_training(MLP, strategy | {"micro_batches": n}, 2, data=data) for n in (1, 5)
    )
    assert_close(
        five_micro_batches.state, load_file(driver.merge_checkpoint(one_batch.checkpoint)), rtol=1e-5, atol=1e-5
    )


@gpu
def test_parameter_groups_with_default_settings_do_not_change_results(driver):
    ungrouped, grouped = load_strategy("zero_mlp/zero2.json"), load_strategy("zero_mlp/zero2.json")
    settings = {"lr": 1e-3, "weight_decay": 1e-5}
    grouped["optimizer"]["groups"] = [{"match": pattern, **settings} for pattern in ("*.bias", "layers.1.*")]
    assert_same_bits(driver.run_training(MLP, grouped, 3).state, driver.run_training(MLP, ungrouped, 3).state)


@gpu
def test_zero_mlp_resumes(driver):
    strategy, data = load_strategy("zero_mlp/zero3.json"), create_mlp_data(1600)
    first_half = driver.run_training(MLP, strategy, 2, data=data)
    resumed = driver.run_training(MLP, strategy, 2, data=data, load=first_half.checkpoint)
    assert_same_bits(resumed.state, driver.run_training(MLP, strategy, 4, data=data).state)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_stages_compose_with_tensor_and_sequence_parallelism(driver, stage):
    strategy = load_strategy("gpt2/dp_tp_sp.json") | configure_zero(stage) | {"precision": "f32"}
    strategy["meshes"]["world"]["shape"] = [2, 2]
    driver.verify_plan(EXAMPLES / "gpt2/tiny.mlir", strategy | {"micro_batches": 3})


@pytest.mark.parametrize("strategy_name", ["one_axis", "two_axes"])
@pytest.mark.parametrize("dim", [pytest.param(None, marks=gpu), 0, pytest.param(1, marks=gpu)])
def test_pure_sharding_matches_one_device(driver, strategy_name, dim):
    strategy = load_strategy(f"pure_sharding/{strategy_name}.json")
    strategy["zero"] |= {} if dim is None else {"dim": dim}
    data = {"x": torch.rand(50, 10), "label": torch.rand(50, 10)}
    run = driver.run_training(PURE_SHARDING, strategy, 5, data=data)
    one_rank_state = driver.run_training(PURE_SHARDING, {"optimizer": strategy["optimizer"]}, 5, data=data).state
    assert_close(run.state, {name: one_rank_state[name] for name in ("weight", "bias")}, atol=1e-7)
    *_, weights = train_reference(
        references.compute_pure_sharding_loss,
        driver.get_initial_weights(PURE_SHARDING),
        strategy,
        split_batches(data, 5),
    )
    assert_close(run.state, weights, atol=1e-7)

    if dim is not None:
        rank_1_tensors = load_file(next(run.checkpoint.glob("*rank-1.safetensors")))
        expected_shard = run.state["exp_avg/weight"].chunk(2, dim)[1]
        assert rank_1_tensors["moment/exp_avg/weight/0"].equal(expected_shard.flatten())


def create_offload_data(steps):
    return {"x": torch.randn(32 * steps, 50), "label": torch.randint(10, (32 * steps,))}


@gpu
@pytest.mark.parametrize("strategy_name", ["strategy", "offload"])
def test_offload_example_verifies(driver, strategy_name):
    driver.verify_plan(OFFLOAD, load_strategy(f"offload/{strategy_name}.json"), steps=3)


@gpu
def test_offload_moves_state_to_host_without_changing_results(driver):
    data, initial_weights = create_offload_data(8), driver.get_initial_weights(OFFLOAD)
    strategies = [load_strategy(f"offload/{strategy_name}.json") for strategy_name in ("strategy", "offload")]
    baseline, offloaded = (driver.run_training(OFFLOAD, strategy, 8, data=data) for strategy in strategies)
    assert not any(baseline["skipped"])
    assert_close(offloaded, {"loss": baseline["loss"], "grad_norm": baseline["grad_norm"]}, rtol=1e-4)
    state = offloaded.state
    for name, weight in initial_weights.items():
        assert (state[name] - baseline.state[name]).norm() <= 1e-3 * (state[name] - weight).norm(), name
    losses, *_ = train_reference(
        references.compute_offload_loss, initial_weights, strategies[1], split_batches(data, 8)
    )
    assert_close(offloaded, {"loss": losses}, rtol=2e-3)

    trainable_element_count = sum(weight.numel() for name, weight in initial_weights.items() if name != "stem.weight")
    assert baseline.summary["host_bytes"] == 0
    # Each of the two ranks holds half of four f32 arrays: the master weights, both Adam moments and the gradients.
    assert 4 * 4 * trainable_element_count / 2 <= offloaded.summary["host_bytes"]
    assert offloaded.summary["arena_bytes"] < baseline.summary["arena_bytes"]
    assert state["stem.weight"].equal(initial_weights["stem.weight"])
    assert [name for name in state if "stem" in name] == ["stem.weight"]


@pytest.mark.parametrize("strategy_name", ["strategy", "offload"])
def test_state_is_flat_aligned_and_balanced(driver, strategy_name):
    path = EXAMPLES / f"offload/{strategy_name}.json"
    ir = driver.run_opt(OFFLOAD, f"--lower=strategy={path} device=cuda")
    buffers = re.findall(r"exec\.buffer \{(host, )?(?:frame[^,]*, )?offset = (\d+)", ir)
    assert {bool(host) for host, _ in buffers} == {False, strategy_name == "offload"}
    assert all(int(offset) % (4096 if host else 256) == 0 for host, offset in buffers)
    assert not re.search(r'label = "[^"]*stem.weight", role = (gradient|moment)', ir)

    checkpoint = driver.run_training(OFFLOAD, path).checkpoint
    shards = [load_file(shard) for shard in checkpoint.glob("*.safetensors")]
    element_counts = [sum(tensor.numel() for key, tensor in shard.items() if "exp_avg/" in key) for shard in shards]
    assert len(element_counts) == 2
    # Padding is at most 256 bytes for each of four tensors, and for each rank's shard.
    assert max(element_counts) - min(element_counts) <= (4 + 2) * 256 / 2
