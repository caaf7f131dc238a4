"""Compares the tiny GPT-2 and Llama with PyTorch, and verifies them under each kind of parallelism."""

import pytest
import references
import torch
from builder import REPLICATE, shard_dim
from driver import EXAMPLES, assert_close, configure_mesh, load_strategy, read_without_dropout, split_batches
from oracle import create_trainable_weights, train_reference

pytestmark = [pytest.mark.parametrize("name", ["gpt2", "llama"])]
gpu = pytest.mark.gpu


def create_strategy(name, dp=1, tp=1, sp=1):
    """Returns an f32 strategy for the example `name`. `sp="tp"` shards the sequence along the tensor-parallel axis."""
    placement_rules = {
        rule["match"]: [*rule["placements"], REPLICATE] for rule in load_strategy(f"{name}/dp_tp.json")["place"]
    }
    if sp != 1:
        placement_rules["*residual"] = (
            [shard_dim(0), shard_dim(1), REPLICATE] if sp == "tp" else [shard_dim(0), REPLICATE, shard_dim(1)]
        )
    strategy = configure_mesh(placement_rules, dp=dp, tp=tp, sp=1 if sp == "tp" else sp)
    return strategy | {"optimizer": {"type": "adamw", "lr": 1e-3, "clip_norm": 1.0}}


@gpu
def test_gradients_match_pytorch(driver, name):
    model, data = read_without_dropout(f"{name}/tiny.mlir"), references.create_token_data(1)
    initial_weights = {
        key: weight + 0.1 * torch.randn_like(weight) for key, weight in driver.get_initial_weights(model).items()
    }
    weights = create_trainable_weights(initial_weights)
    loss = getattr(references, f"compute_{name}_loss")(weights, data)
    loss.backward()
    actual = driver.compute_gradients(model, data=data, load=initial_weights)
    assert_close(actual, {"loss": loss})
    for key, weight in weights.items():
        assert (actual[key] - weight.grad).norm() <= 1e-5 * weight.grad.norm(), key


def test_training_matches_pytorch(driver, name):
    model, data = read_without_dropout(f"{name}/tiny.mlir"), references.create_token_data(10)
    strategy, weights = create_strategy(name, dp=2, tp=2, sp="tp"), driver.get_initial_weights(model)
    run = driver.run_training(model, strategy, 10, data=data, load=weights)
    losses, norms, _ = train_reference(
        getattr(references, f"compute_{name}_loss"), weights, strategy, split_batches(data, 10)
    )
    assert_close(run, {"loss": losses, "grad_norm": norms})


PLANS = {
    "dp": {"dp": 2},
    "tp": {"tp": 2},
    "sp": {"sp": 2},
    "dp-tp": {"dp": 2, "tp": 2},
    "dp-sp": {"dp": 2, "sp": 2},
    "tp-sp": {"tp": 2, "sp": "tp"},
    "dp-tp-sp": {"dp": 2, "tp": 2, "sp": 2},
}


@gpu
@pytest.mark.parametrize("axes", PLANS)
def test_verifies_with_dropout(driver, name, axes):
    driver.verify_plan(EXAMPLES / name / "tiny.mlir", create_strategy(name, **PLANS[axes]))


def test_verifies_with_uneven_heads_and_sequence(driver, name):
    driver.verify_plan(EXAMPLES / name / "tiny.mlir", create_strategy(name, tp=5, sp="tp"))


@pytest.mark.parametrize("strategy_name", ["strategy", "dp_tp", pytest.param("dp_tp_sp", marks=gpu), "pp_dp_tp"])
def test_example_strategies_verify(driver, name, strategy_name):
    driver.verify_plan(EXAMPLES / name / "tiny.mlir", load_strategy(f"{name}/{strategy_name}.json"))


@gpu
def test_generic_gpu_kernels_match_single_device(driver, name):
    strategy = create_strategy(name, dp=2) | {"precision": "bf16", "gpu_architecture": "sm_80"}
    driver.verify_plan(EXAMPLES / name / "tiny.mlir", strategy)
