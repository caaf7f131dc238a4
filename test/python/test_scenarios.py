"""Tests the `train.py` of each example: its op lists, and its equalities with one device and between strategies."""

import copy
import runpy
import sys
import types
from pathlib import Path

import meshwright
import meshwright.distributed as dist
import pytest
import torch

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
SOURCE_OPS = ("nn.input", "nn.parameter", "nn.constant")


def load_example(name):
    return types.SimpleNamespace(**runpy.run_path(str(EXAMPLES_DIRECTORY / name / "train.py")))


two_stage, dp_sp_blocks, zero_mlp, pure_sharding, offload = map(
    load_example, ["two_stage", "dp_sp_blocks", "zero_mlp", "pure_sharding", "offload"]
)


def train_model(model, batches):
    return torch.stack([model(*batch) for batch in batches])


def train_eagerly(layer, batches, compute_loss, optimizer, clip_norm=torch.inf):
    losses = []
    for x, label in batches:
        optimizer.zero_grad()
        losses.append(compute_loss(layer(x), label))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(layer.parameters(), clip_norm)
        optimizer.step()
    return torch.stack(losses).detach()


def assert_bitwise_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("ranks_per_stage", [1, 2])
def test_two_stage_has_the_expected_ops_and_matches_one_device(ranks_per_stage):
    layer, batches = two_stage.TwoStageNet(ranks_per_stage), [(torch.rand(4, 16), torch.rand(4, 8))]
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    model = dist.to_static(layer, dist.shard_dataloader(batches, layer.meshes), two_stage.compute_loss, optimizer)
    stages = [model.dist_main_program(rank=rank).ops for rank in (0, ranks_per_stage)]
    for index, ops in enumerate(stages):
        shapes = {op.attributes["label"]: op.result_shapes[0] for op in ops if op.name == "nn.parameter"}
        assert shapes.keys() == {name for name in layer.state_dict() if name.startswith(f"stage{index}.")}
        assert shapes[f"stage{index}.first.weight"] == [16 // ranks_per_stage, 16]
        assert shapes[f"stage{index}.second.weight"][1] == 16 // ranks_per_stage
    if ranks_per_stage == 1:
        assert [" ".join(op.name.partition(".")[2] for op in ops if op.name not in SOURCE_OPS) for ops in stages] == [
            "linear relu linear send recv linear_grad relu_grad linear_grad sgd sgd sgd sgd",
            "recv linear relu linear subtract square mean mean_grad square_grad subtract_grad linear_grad relu_grad "
            "linear_grad send sgd sgd sgd sgd",
        ]
        assert [[op.ranks for op in ops if op.ranks] for ops in stages] == [[[1], [1]], [[0], [0]]]
    loss = train_model(model, batches)
    torch.testing.assert_close(loss, train_eagerly(layer, batches, two_stage.compute_loss, optimizer))
    torch.testing.assert_close(model.state_dict("param"), dict(layer.state_dict()), rtol=1e-5, atol=0)


@pytest.mark.parametrize("average", [False, True])
def test_blocks_reduce_each_gradient_over_only_its_own_axes(average):
    layer, x = dp_sp_blocks.BlocksNet(width=8), torch.randn(4, 8, 8)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=1e-5)
    model = dist.to_static(layer, [x], torch.sum, optimizer, {"gradient_sync": {"average": average}})
    ops = model.dist_main_program(rank=2).ops
    indices = [index for index, op in enumerate(ops) if op.name == "comm.all_reduce"]
    axes = "xyxyxyxyxxyy" + "y" * 6 + "x" * 6
    assert [ops[index].ranks for index in indices] == [{"x": [2, 6], "y": [0, 1, 2, 3]}[axis] for axis in axes]
    scales = {index - 1: op.attributes["by"] for index, op in enumerate(ops) if op.name == "nn.scale"}
    assert scales == (
        {i: {"x": 0.5, "y": 0.25}[axis] for i, axis in zip(indices, axes, strict=True)} if average else {}
    )
    assert "on 8 " in str(model.verify(steps=1))


def test_gradient_averaging_is_rejected_for_a_mean_loss():
    layer = dp_sp_blocks.BlocksNet(width=8)
    optimizer, strategy = torch.optim.AdamW(layer.parameters()), {"gradient_sync": {"average": True}}
    with pytest.raises(meshwright.InputError, match="average"):
        dist.to_static(layer, [torch.randn(4, 8, 8)], torch.mean, optimizer, strategy)


def compile_mlp(layer, batches, select_parameters=torch.nn.Module.parameters, **options):
    return zero_mlp.compile_model(layer, batches, zero_mlp.create_optimizer(select_parameters(layer)), **options)


@pytest.mark.parametrize("rank_count", [3, 4])
def test_every_zero_stage_is_bitwise_equal_to_data_parallelism(rank_count):
    layer, batches = zero_mlp.create_layer(50), zero_mlp.create_batches(40, rank_count, 50)
    models = [compile_mlp(layer, batches, stage=stage, rank_count=rank_count) for stage in range(4)]
    baseline, *sharded = [(train_model(model, batches), model.state_dict()) for model in models]
    for result in sharded:
        assert_bitwise_equal(result, baseline)
    optimizer = zero_mlp.create_optimizer(layer.parameters())
    expected_losses = train_eagerly(layer, batches, torch.nn.CrossEntropyLoss(), optimizer, clip_norm=1.0)
    torch.testing.assert_close(baseline[0], expected_losses)


def test_micro_batches_parameter_groups_and_resuming_do_not_change_weights():
    layer = zero_mlp.create_layer(50)
    batches = [(torch.rand(400, 50), torch.ones(400, dtype=torch.int64)) for _ in range(2)]
    baseline = compile_mlp(layer, batches, stage=2)
    train_model(baseline, batches[:1])
    first_state = baseline.state_dict()
    train_model(baseline, batches[1:])

    accumulated = compile_mlp(layer, batches, stage=2, micro_batch_count=5)
    train_model(accumulated, batches)
    torch.testing.assert_close(accumulated.state_dict("param"), baseline.state_dict("param"), rtol=1e-5, atol=1e-5)

    grouped = compile_mlp(layer, batches, lambda layer: [{"params": x.parameters()} for x in layer], stage=2)
    train_model(grouped, batches)
    assert_bitwise_equal(grouped.state_dict(), baseline.state_dict())

    resumed = compile_mlp(zero_mlp.create_layer(50), batches, stage=3)
    resumed.set_state_dict(first_state)
    train_model(resumed, batches[1:])
    assert_bitwise_equal(resumed.state_dict(), baseline.state_dict())


@pytest.mark.parametrize(("mesh_name", "dim"), [("one_axis", 1), ("two_axes", None)])
def test_pure_sharding_matches_one_device(mesh_name, dim):
    layer, batches = torch.nn.Linear(10, 10), pure_sharding.create_batches()
    model = pure_sharding.compile_model(layer, batches, pure_sharding.MESHES[mesh_name], dim)
    train_model(model, batches)
    train_eagerly(layer, batches, torch.nn.MSELoss(), torch.optim.AdamW(layer.parameters()))
    torch.testing.assert_close(model.state_dict("param"), dict(layer.state_dict()), rtol=1e-5, atol=1e-7)
    assert "all_gather" in model.explain().text


def test_offload_moves_state_to_the_host_without_changing_results():
    layer, batches = offload.Classifier(), offload.create_batches(4)
    initial_weights = copy.deepcopy(layer.state_dict())
    baseline, offloaded = (offload.compile_model(layer, batches, is_offloaded) for is_offloaded in (False, True))
    torch.testing.assert_close(train_model(offloaded, batches), train_model(baseline, batches), rtol=1e-4, atol=0)
    state, baseline_state = offloaded.state_dict(), baseline.state_dict()
    for name, weight in initial_weights.items():
        assert (state[name] - baseline_state[name]).norm() <= 1e-3 * (state[name] - weight).norm(), name
        assert state[name].equal(weight) == (name == "stem.weight")
    assert [name for name in state if "stem" in name] == ["stem.weight"]

    trainable_element_count = sum(weight.numel() for weight in layer.parameters() if weight.requires_grad)
    baseline_report, report = baseline.explain().data, offloaded.explain().data
    assert baseline_report["host_bytes"] == 0
    # Each of the two ranks holds half of four f32 arrays: the master weights, both Adam moments and the gradients.
    assert report["host_bytes"] >= 4 * 4 * trainable_element_count / 2
    assert report["arena_bytes"] < baseline_report["arena_bytes"]


@pytest.mark.parametrize(
    ("example", "arguments", "loss_ratio"),
    [
        (two_stage, "", 1e-3),
        (dp_sp_blocks, "--width 8 --length 8 --steps 1", None),
        (zero_mlp, "--width 50 --ranks 2", 1),
        (pure_sharding, "", None),
        (offload, "--steps 1", None),
    ],
)
def test_script_trains(example, arguments, loss_ratio, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train.py", *arguments.split()])
    example.main()
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
    assert losses and torch.tensor(losses).isfinite().all()
    assert loss_ratio is None or losses[-1] < loss_ratio * losses[0]
