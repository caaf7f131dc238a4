"""Invalid input gives exit status 2 and exactly one error message, which names its location."""

import pytest
import torch
from builder import REPLICATE, Model, shard_dim
from driver import EXAMPLES, configure_mesh, configure_zero, load_strategy

MLP = EXAMPLES / "zero_mlp/model.mlir"
DATA_PARALLEL = configure_mesh({"x": [shard_dim(0)]}, dp=2)


def get_error_message(driver, *arguments, **files):
    message = driver.run_command(*arguments, expected_status=2, **files)
    assert message.count("error:") == 1, message
    return message


INVALID_STRATEGIES = [
    ({"optimiser": {}}, 'unknown key "optimiser"; did you mean "optimizer"?'),
    ({"optimizer": {"type": "adamx"}}, "optimizer.type"),
    ({"optimizer": {"lr": "fast"}}, "optimizer.lr must be"),
    ({"optimizer": {"lr": -1}}, "optimizer.lr must be"),
    ({"optimizer": {"type": "adam", "momentum": 0.9}}, 'unknown key "momentum"'),
    ({"optimizer": {"type": "adam", "betas": [0.9, 1]}}, "must be two numbers below 1"),
    ({"optimizer": {"nesterov": True}}, "needs a momentum"),
    ({"optimizer": {"schedule": {"decay": "cosine"}}}, 'needs the key "total_steps"'),
    ({"optimizer": {"groups": [{"match": "*.gain"}]}}, '"*.gain" matches no parameter'),
    ({"frozen": ["layer.0.bias"]}, 'did you mean "layers.0.bias"?'),
    ({"frozen": ["[a"]}, "is not a valid glob pattern"),
    ({"recompute": ["blocks.*"]}, '"blocks.*" matches no scope'),
    ({"precision": "fp4"}, "precision"),
    ({"loss_scale": {"initial": 8}}, 'needs the precision "f16"'),
    ({"meshes": {"m": {"axes": ["a", "b"], "shape": [2]}}}, "has 2 axes but 1 sizes"),
    ({"meshes": {"m": {"axes": ["a"], "shape": [2], "ranks": [1, 1]}}}, "lists rank 1 twice"),
    (configure_mesh({"lable": [shard_dim(0)]}, dp=2), 'did you mean "label"?'),
    (configure_mesh({"x": [shard_dim(0), REPLICATE]}, dp=2), "gives 2 placements, but mesh @world has 1 ax"),
    (configure_mesh({"x": [shard_dim(2)]}, dp=2), "shards dimension 2 of a tensor of rank 2"),
    (configure_mesh({"x": ["split"]}, dp=2), 'has the placement "split"'),
    (DATA_PARALLEL | {"place": [{"match": "x", "mesh": "word", "placements": [REPLICATE]}]}, 'did you mean "world"?'),
    (
        DATA_PARALLEL | configure_zero(1, axis="data"),
        'zero.axis "data" is not an axis of mesh "world"; did you mean "dp"?',
    ),
    (DATA_PARALLEL | configure_zero(4), "zero.stage must be"),
    (DATA_PARALLEL | configure_zero(0, dim=0), "needs a zero.stage of 1 or more"),
    (DATA_PARALLEL | {"gradient_sync": {"average": True}}, "averaged already"),
    (DATA_PARALLEL | {"pipeline": {"stages": 3, "axis": "dp"}}, 'pipeline.stages is 3, but the axis "dp" has size 2'),
    ({"pipeline": {"stages": 100}}, "too few ops"),
    ({"pipeline": {"schedule": "1f2b"}}, 'did you mean "1f1b"?'),
    ({"pipeline": {"chunks": 3}}, 'needs the schedule "interleaved"'),
    ({"micro_batches": 0}, "micro_batches must be"),
    ([1], "must be an object"),
]


@pytest.mark.parametrize(
    ("strategy", "expected_message"),
    INVALID_STRATEGIES,
    ids=[expected_message for _, expected_message in INVALID_STRATEGIES],
)
def test_rejects_invalid_strategy(driver, strategy, expected_message):
    path = driver.write_file(strategy, ".json")
    message = get_error_message(driver, "run", MLP, path)
    assert message.startswith(f"{path}: error: ")
    assert expected_message in message


@pytest.mark.parametrize(
    ("text", "expected_message"), [('{"seed": 1,', "line 1"), ('{"seed": 1, "seed": 2}', "duplicate key")]
)
def test_rejects_malformed_json(driver, text, expected_message):
    path = driver.create_path(".json")
    path.write_text(text)
    assert expected_message in get_error_message(driver, "run", MLP, path)


@pytest.mark.parametrize(
    ("original", "replacement", "expected_message"),
    [
        ("nn.relu %h0", "nn.relux %h0", "nn.relux"),
        ("nn.relu %h0", "nn.relu %absent", "undeclared"),
        ("nn.linear %x, %w0, %b0", "nn.linear %x, %w0 %b0", "expected"),
        ("%image on @first [replicate]", "%image on @first [replicate, shard(0)]", "gives 2 placements"),
        ("%image on @first", "%image on @third", "names the mesh @third"),
    ],
)
def test_rejects_invalid_model(driver, original, replacement, expected_message):
    text = (EXAMPLES / "two_stage/model.mlir").read_text()
    line = text[: text.index(original)].count("\n") + 1
    path = driver.write_file(text.replace(original, replacement), ".mlir")
    message = get_error_message(driver, "verify", path)
    assert message.startswith(f"{path}:{line}:")
    assert expected_message in message


def test_rejects_impossible_micro_batching(driver):
    assert "a batch of 400 cannot be divided into 401 micro-batches" in get_error_message(
        driver, "run", MLP, {"micro_batches": 401}
    )
    model = Model()
    y = model.multiply(model.input(torch.ones(4, 3)), model.parameter("w", torch.ones(3)))
    model.add_loss_term(model.sum(model.softmax(y, dim=0)))
    assert "'nn.softmax' requires the full batch" in get_error_message(driver, "run", model, {"micro_batches": 2})


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"x": torch.zeros(400, 999)}, "999"),
        ({"x": torch.zeros(400, 1000, dtype=torch.int32)}, "I32"),
        ({"x": torch.zeros(399, 1000)}, "399"),
        ({"label": torch.full([400], 10)}, "label"),
        ({"label": None}, "label"),
    ],
)
def test_rejects_invalid_data(driver, overrides, expected_message):
    data = {"x": torch.zeros(400, 1000), "label": torch.zeros(400, dtype=torch.int64)} | overrides
    path = driver.write_file({name: tensor for name, tensor in data.items() if tensor is not None}, ".safetensors")
    message = get_error_message(driver, "run", MLP, load_strategy("zero_mlp/dp.json"), data=path)
    assert expected_message in message.partition("error:")[2]
    assert str(path) in message


def test_missing_gpu_error_suggests_cpu(driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    driver.device = "cuda"
    assert "--device cpu" in get_error_message(driver, "run", MLP)
