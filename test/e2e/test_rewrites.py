"""Tests matmul chunking, rematerialization and merged linear layers, with thresholds that small models exceed."""

import pytest
import torch
from builder import REPLICATE, Model, shard_dim
from driver import EXAMPLES, configure_zero, load_strategy
from torch import randint, randn

LOW_THRESHOLDS = {"memory": {"recompute_bytes": 1, "tile_bytes": 1024}}


def build_gated_classifier(model, rows, is_sharded=False):
    """Adds a layer norm, three linear layers with biases that share its result, and a classifier head with a bias."""

    def add_linear(name, x, output_width, input_width, sharded_dim):
        placements = (
            {
                "w": (REPLICATE, shard_dim(sharded_dim)),
                "b": (REPLICATE, shard_dim(0) if sharded_dim == 0 else REPLICATE),
            }
            if is_sharded
            else {"w": (), "b": ()}
        )
        weight = model.parameter(f"{name}.w", 0.3 * randn(output_width, input_width), *placements["w"])
        return model.linear(x, weight, model.parameter(f"{name}.b", randn(output_width), *placements["b"]))

    batch_placements = (shard_dim(0), REPLICATE) if is_sharded else ()
    x = add_linear("in", model.input(randn(rows, 9), *batch_placements), 16, 9, 1)
    normed = model.layer_norm(x, model.parameter("gain", randn(16)), model.parameter("shift", randn(16)))
    gate, up, skip = (
        add_linear(name, normed, output_width, 16, 0) for name, output_width in (("gate", 24), ("up", 24), ("skip", 16))
    )
    y = model.add(add_linear("down", model.multiply(model.silu(gate), up), 16, 24, 1), skip)
    logits = model.linear(model.gelu(y), model.parameter("head", randn(45, 16)), model.parameter("head.b", randn(45)))
    model.add_loss_term(
        model.cross_entropy(logits, model.input(randint(45, (rows,)), *batch_placements), ignore_index=3)
    )
    return model


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [67, 300])
def test_gradients_match_pytorch(driver, rows):
    driver.check_step(build_gated_classifier(Model(), rows), LOW_THRESHOLDS)


@pytest.mark.parametrize(
    "overrides", [{}, configure_zero(3), {"micro_batches": 3}, {"gradient_sync": {"bucket_bytes": 1600}}]
)
def test_gradients_match_pytorch_on_a_mesh(driver, overrides):
    driver.check_step(build_gated_classifier(Model(dp=2, tp=2), 402, is_sharded=True), LOW_THRESHOLDS | overrides)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("strategy_name", ["strategy", "dp_tp", "pp_dp_tp"])
def test_transformers_verify(driver, name, strategy_name):
    driver.verify_plan(EXAMPLES / name / "tiny.mlir", load_strategy(f"{name}/{strategy_name}.json") | LOW_THRESHOLDS)


@pytest.mark.gpu
def test_padded_chunks_match_unchunked_matmul(driver):
    """On a GPU, the 2051 classes are padded to the alignment that tensor cores need."""
    model = Model()
    logits = model.linear(
        model.parameter("x", randn(1100, 128)),
        model.parameter("w", randn(2051, 128) / 8),
        model.parameter("b", randn(2051)),
    )
    model.add_loss_term(model.cross_entropy(logits, model.input(randint(2051, (1100,)))))
    chunked, unchunked = (
        driver.compute_gradients(model, {"precision": "bf16", "memory": {"tile_bytes": 2**21}}),
        driver.compute_gradients(model),
    )
    for name in "xwb":
        assert torch.dist(chunked[name], unchunked[name]) <= 1e-2 * unchunked[name].norm(), name
