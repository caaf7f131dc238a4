"""Tests for placement bugs that users of other systems have reported.

`check_step` compares with PyTorch. The literal expected values are derived analytically.
"""

from itertools import pairwise

import pytest
import torch
from builder import PARTIAL_SUM, REPLICATE, Model, create_floats, shard_dim
from driver import assert_close, assert_same_bits, configure_mesh
from safetensors.torch import load_file
from torch import randn


def create_arange(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape)


def add_reshards(model, x, *placement_sequence):
    for placements in placement_sequence:
        x = model.reshard(x, *placements)
    return x


@pytest.mark.parametrize(("rows", "mean"), [(3, 5.5), (1, 1.5)])
def test_mean_of_uneven_shards(driver, rows, mean):
    model = Model(x=2)
    model.add_loss_term(model.mean(model.parameter("w", create_arange(rows, 4), shard_dim(0))))
    assert_close(driver.check_step(model), {"loss": mean, "w": torch.full((rows, 4), 1 / (4 * rows))})


def test_collectives_of_uneven_and_empty_shards(driver):
    model = Model(x=8)
    model.add_output(
        "y", add_reshards(model, model.parameter("w", create_arange(18, 4), shard_dim(0)), [shard_dim(1)], [REPLICATE])
    )
    assert driver.check_step(model)["y"].equal(create_arange(18, 4))


def test_constant_is_added_to_partial_sum_once(driver):
    model = Model(x=2)
    ten = model.constant(value=10.0, shape=[], dtype=torch.float32)
    model.add_output("total", model.add(model.sum(model.parameter("v", create_arange(10), shard_dim(0))), ten))
    x, w = model.input(randn(3, 4), shard_dim(1)), model.parameter("w", randn(5, 4), shard_dim(1))
    model.add_output("fused", model.linear(x, w, model.parameter("a", randn(5))))
    model.add_output("unfused", model.add(model.linear(x, w), model.parameter("b", randn(5))))
    assert driver.check_step(model)["total"] == 55


def test_nonlinear_ops_reduce_partial_operand_first(driver):
    model = Model(x=2)

    def add_partial_sum(name, *terms):
        return model.shard(model.sum(model.parameter(name, create_floats(*terms), shard_dim(0)), dims=[0]), PARTIAL_SUM)

    model.add_output("max", model.max(add_partial_sum("a", [3, 0], [0, 3])))
    model.add_output("relu", model.relu(add_partial_sum("b", 2, -3)))
    assert_close(driver.check_step(model), {"max": 3, "relu": 0})


@pytest.mark.parametrize(("first", "second"), [("sum", "max"), ("max", "sum"), ("min", "max")])
def test_mixed_partial_reductions_keep_their_order(driver, first, second):
    model = Model(x=2, y=2)
    for dim in (0, 1):
        w = model.parameter(f"w{dim}", randn(2, 2, 4, 6), shard_dim(0), shard_dim(1))
        y = model.add_op(second, model.add_op(first, w, dims=[dim]), dims=[0])
        for target in (
            [REPLICATE, REPLICATE],
            [shard_dim(0), REPLICATE],
            [REPLICATE, shard_dim(0)],
            [shard_dim(0), shard_dim(1)],
            [shard_dim(1), shard_dim(1)],
            [PARTIAL_SUM, REPLICATE],
            [REPLICATE, PARTIAL_SUM],
        ):
            model.add_output(f"{dim} to {target}", model.reshard(y, *target))
    driver.check_step(model)


def test_embedding_with_sharded_table_and_ids(driver):
    model = Model(x=2)
    table = model.parameter("table", create_arange(4, 1), shard_dim(0))
    model.add_loss_term(model.sum(model.embedding(model.input(torch.tensor([0, 3]), shard_dim(0)), table)))
    assert_close(driver.check_step(model), {"loss": 3, "table": [[1], [0], [0], [1]]})


@pytest.mark.parametrize("target", [REPLICATE, shard_dim(0)])
def test_reshard_gradient(driver, target):
    model, c = Model(x=2), randn(4)
    y = model.shard(model.sum(model.parameter("w", randn(2, 4), shard_dim(0)), dims=[0]), PARTIAL_SUM)
    model.add_loss_term(model.sum(model.multiply(model.reshard(y, target), model.input(c))))
    assert driver.check_step(model)["w"].equal(c.expand(2, 4))


def test_reshape_of_sharded_dimension(driver):
    model = Model(x=2)
    model.add_output("y", model.reshape(model.parameter("w", create_arange(4, 4, 4), shard_dim(1)), shape=[8, 8]))
    assert driver.check_step(model)["y"].equal(create_arange(8, 8))


@pytest.mark.parametrize("size", [8, 6])
def test_two_axes_shard_one_dimension(driver, size):
    model = Model(dp=2, tp=2)
    w = model.parameter("w", create_arange(size), "shard(0, order 1)", "shard(0, order 0)")
    model.add_output("gathered", model.reshard(w, REPLICATE, REPLICATE))
    model.add_output("swapped", model.reshard(w, shard_dim(0), shard_dim(0)))
    assert driver.check_step(model)["gathered"].equal(create_arange(size))

    zero_lr_strategy = {"optimizer": {"lr": 0}}
    saved = driver.run_training(model, zero_lr_strategy, load=model.weights)
    loaded = driver.run_training(model, zero_lr_strategy, load=saved.checkpoint)
    assert saved.state["w"].equal(create_arange(size))
    assert load_file(driver.merge_checkpoint(loaded.checkpoint))["w"].equal(create_arange(size))
    rank_1_shard = load_file(next(saved.checkpoint.glob("*rank-1.safetensors")))["weight/w/0"]
    assert rank_1_shard.equal(create_arange(size).chunk(2)[1].chunk(2)[0])


def test_mesh_with_permuted_ranks(driver):
    model = Model(ranks=[3, 2, 1, 0], x=4)
    model.mesh("odd", ranks=[1, 3], x=2)
    model.add_output("gathered", model.reshard(model.parameter("a", create_arange(7), shard_dim(0)), REPLICATE))
    b = model.parameter("b", create_arange(7), REPLICATE, on="odd")
    model.add_output("reduced", model.reshard(model.reshard(b, PARTIAL_SUM, to="odd"), REPLICATE, to="odd"))
    assert_close(driver.check_step(model), {"gathered": create_arange(7), "reduced": create_arange(7)}, rtol=0)


@pytest.mark.parametrize("dim", [0, 1, 2, 3])
def test_ops_use_global_indices_and_sizes(driver, dim):
    model, shape = Model(x=3), [4, 4, 7, 10]
    x = model.parameter("x", randn(shape), shard_dim(dim))
    keys = model.parameter("keys", randn(4, 2, 7, 10))
    ids = model.input(torch.randint(5, shape), shard_dim(dim))
    results = {
        "iota": model.add(x, model.iota(shape=shape, dtype=torch.float32, dim=dim)),
        "argmax": model.argmax(x, dim=dim),
        "mean": model.mean(x, dims=[dim]),
        "max": model.max(x, dims=[dim]),
        "softmax": model.softmax(x, dim=dim),
        "layer_norm": model.layer_norm(x),
        "rms_norm": model.rms_norm(x),
        "slice": model.slice(x, dim=dim, start=1, end=4),
        "split": model.split(x, dim=dim, sizes=[1, shape[dim] - 1])[1],
        "concat": model.concat(x, model.tanh(x), dim=dim),
        "rotary": model.rotary(x),
        "attention": model.attention(x, keys, keys, causal=True),
        "embedding": model.embedding(ids, model.parameter("table", randn(5, 2), shard_dim(0)), padding_idx=3),
        "smoothed": model.cross_entropy(x, model.input(torch.randint(10, shape[:3])), label_smoothing=0.2),
    }
    for name, y in results.items():
        model.add_output(name, y)
    driver.check_step(model)


@pytest.mark.parametrize(
    "strategy",
    [
        configure_mesh({"x": [shard_dim(0)]}, dp=2),
        configure_mesh({"x": [shard_dim(0)]}, dp=3),
        {"micro_batches": 2},
        {"micro_batches": 3},
    ],
    ids=["2 ranks", "3 ranks", "2 micro-batches", "3 micro-batches"],
)
def test_cross_entropy_divides_by_global_label_count(driver, strategy):
    """The two halves of the batch have the token losses [4] and [1, 1, 1]. The middle third has only ignored labels."""
    model = Model()
    label_probability = (-create_floats(4, *[1] * 8)).exp()
    x = model.input(torch.stack([label_probability, 1 - label_probability], 1).log(), name="x")
    labels = torch.tensor([0, *[-100] * 5, 0, 0, 0])
    model.add_loss_term(model.cross_entropy(model.add(x, model.parameter("w", torch.zeros(2))), model.input(labels)))
    assert_close(driver.check_step(model, strategy), {"loss": 7 / 4})


def test_replicated_weights_with_sharded_sequence(driver):
    model = Model(sp=3)
    gain, shift = model.parameter("gain", randn(8)), model.parameter("shift", randn(8))
    model.add_output("y", model.layer_norm(model.input(randn(2, 7, 8), shard_dim(1)), gain, shift))
    driver.check_step(model)
    driver.verify_plan(model, {"optimizer": {"lr": 0.1}}, steps=3)  # Requires bitwise equal replicas.


def test_dropout_and_initial_weights_are_bitwise_equal_under_every_plan(driver):
    """The input is the identity matrix, so each weight's gradient equals its scaled dropout mask."""
    model = Model()
    x = model.input(torch.eye(8), name="x")
    for name in "ab":
        model.add_loss_term(model.sum(model.dropout(model.matmul(x, model.parameter(name, randn(8, 8))), p=0.5)))
    pipeline_strategy = {
        "meshes": {name: {"axes": ["x"], "shape": [1], "ranks": [i]} for i, name in enumerate("ab")},
        "place": [{"match": name, "mesh": name, "placements": [REPLICATE]} for name in "ab"],
    }
    plans = [
        {},
        configure_mesh({"x": [shard_dim(0), REPLICATE]}, x=2, y=2),
        configure_mesh({"x": [shard_dim(0), REPLICATE], "[ab]": [REPLICATE, shard_dim(1)]}, x=2, y=2),
        configure_mesh({"[ab]": [shard_dim(0), shard_dim(1)]}, x=2, y=2),
        {"micro_batches": 2},
        pipeline_strategy,
    ]
    optimizer = {"optimizer": {"lr": 0, "momentum": 0.5}}
    states = [driver.run_training(model, plan | optimizer, steps=2, data=model.data).state for plan in plans]
    for state, next_state in pairwise(states):
        assert_same_bits(next_state, state)
    a, b, masks = states[0]["a"], states[0]["b"], states[0]["momentum_buffer/a"]
    assert not a.equal(b)
    assert not masks.equal(states[0]["momentum_buffer/b"])
    assert masks.unique().tolist() == [0, 1, 2, 3], "expected a different dropout mask in each step"
    reseeded = driver.run_training(model, optimizer | {"seed": 1}, steps=2, data=model.data).state
    assert not reseeded["a"].equal(a)
    assert not reseeded["momentum_buffer/a"].equal(masks)


def test_long_sum_keeps_small_terms_under_every_plan(driver):
    row = torch.full((1, 16000), 2e-8)
    row[0, :16] = 1
    model = Model(x=2)
    for name, placement in {"replicated": REPLICATE, "sharded": shard_dim(1)}.items():
        model.add_output(name, model.sum(model.parameter(f"{name}.w", row, placement)))
    results = driver.check_step(model)
    for name in ("replicated", "sharded"):
        assert results[name].item() == pytest.approx(row.double().sum().item(), rel=1e-6)
