"""Tests `shard_layer`, `shard_dataloader`, `shard_optimizer`, `to_static` and `DistModel`."""

import re
from pathlib import Path

import meshwright
import meshwright.distributed as dist
import pytest
import torch
from meshwright.distributed.batch_layout import BatchLayout
from meshwright.distributed.program import build_rank_program
from meshwright.importer.annotations import get_annotation
from torch import nn

MESH = dist.ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "tp"])


def create_layer():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def create_loader(sample_count=10):
    samples = torch.utils.data.TensorDataset(torch.randn(sample_count, 4), torch.randint(3, (sample_count,)))
    return torch.utils.data.DataLoader(samples, batch_size=6, shuffle=True)


def get_placements(tensor):
    return get_annotation(tensor).mesh_name, get_annotation(tensor).placements


def test_sharded_layer_trains_evaluates_and_predicts_like_pytorch():
    def shard_weights(name, submodule, mesh):
        if isinstance(submodule, nn.Linear):
            dist.shard_tensor(submodule.weight, mesh, ["tp", None] if name == "0" else [None, "tp"])

    layer = dist.shard_layer(
        create_layer(),
        MESH,
        shard_weights,
        input_fn=lambda inputs, mesh: [2 * inputs[0]],
        output_fn=lambda result, mesh: dist.reshard(result, mesh, []),
    )
    assert get_placements(layer[0].bias) == (MESH.name, "[replicate, replicate]")
    loader, loss = dist.shard_dataloader(create_loader(), MESH, shard_dims="dp"), nn.CrossEntropyLoss(torch.rand(3))
    optimizer = dist.shard_optimizer(torch.optim.AdamW(layer.parameters(), lr=0.1), dist.ShardingStage3(0, MESH))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    random_state = torch.get_rng_state()
    model = dist.to_static(layer, loader, loss, optimizer)
    assert model.mode == "train" and random_state.equal(torch.get_rng_state())

    for x, label in [*loader, *loader()]:
        optimizer.zero_grad()
        (expected := loss(layer(x), label)).backward()
        torch.testing.assert_close(model(x, label), expected)
        optimizer.step()
        scheduler.step()
    model.eval()
    torch.testing.assert_close(model([x, label]), loss(layer(x), label))
    model.predict()
    torch.testing.assert_close(model(x), layer(x))
    expected_state = dict(layer.state_dict())
    for name, weight in layer.named_parameters():
        expected_state |= {f"{name}.{key}": value for key, value in optimizer.state[weight].items()}
    torch.testing.assert_close(model.state_dict(), expected_state)

    for mode, expected_inputs in {"train": 2, "eval": 2, "predict": 1}.items():
        names = [op.name for op in model.dist_main_program(mode, rank=3).ops]
        assert (names.count("nn.input"), "nn.adamw" in names) == (expected_inputs, mode == "train")


class PairNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, scale=None, labels=None):
        y = self.linear(x) * (1 if scale is None else scale)
        return {"y": y} if labels is None else {"loss": (y - labels).square().mean(), "y": y}


def test_layer_that_returns_its_loss_takes_a_mapping():
    layer, batch = PairNet(), {"labels": torch.randn(4, 4), "x": torch.randn(4, 4)}
    optimizer = dist.shard_optimizer(torch.optim.SGD(layer.parameters(), lr=0), dist.ShardingStage1("tp", MESH[0]))
    model = dist.to_static(layer, [batch], optimizer=optimizer)
    torch.testing.assert_close(model(batch), layer(**batch)["loss"])
    assert model.explain().data["ranks"] == 2
    model.predict()
    torch.testing.assert_close(model(**batch), layer(**batch))
    torch.testing.assert_close(model(x=batch["x"]), layer(batch["x"]))


def test_prediction_without_labels_keeps_the_ranks_of_the_label_mesh():
    layer, loss = create_layer(), nn.CrossEntropyLoss()
    loader = dist.shard_dataloader(create_loader(), list(MESH), shard_dims="tp")
    optimizers = [torch.optim.SGD(layer[0].parameters(), momentum=0.9), torch.optim.Adam(layer[2].parameters())]
    model = dist.to_static(layer, loader, loss, optimizers)
    x, label = next(iter(loader))
    model(x, label)
    state = model.state_dict()
    assert {"0.bias.momentum_buffer", "2.weight.exp_avg"} <= model.state_dict("opt").keys()
    layer.load_state_dict(model.state_dict("param"))
    model(x, label)
    model.set_state_dict(state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    model.predict()
    torch.testing.assert_close(model(x[:3]), layer(x[:3]))


def test_invalid_calls_do_not_change_the_model():
    layer, (x, label) = create_layer(), next(iter(create_loader()))
    model = dist.to_static(layer, [(x, label)])
    assert model.mode == "predict"
    zeros = {name: torch.zeros_like(weight) for name, weight in layer.state_dict().items()}
    for call, message in [
        (model.train, "needs an optimizer"),
        (model.eval, "needs a loss"),
        (lambda: model(x, label, label), "3 positional values"),
        (lambda: model(image=x), "keywords"),
        (lambda: model(dist.shard_tensor(x.clone(), MESH, [])), "first batch"),
        (lambda: model.state_dict("weights"), "mode is 'weights'"),
        (lambda: model.set_state_dict(zeros | {"0.weight.exp_avg": x}), "neither a weight"),
        (lambda: model.set_state_dict(zeros | {"2.bias": x}), r"expected a tensor of shape \[3\]"),
        (lambda: model.dist_main_program(rank=1), "rank is 1"),
        (lambda: model.dist_main_program(rank=-1), "rank is -1"),
    ]:
        with pytest.raises(meshwright.InputError, match=message):
            call()
    torch.testing.assert_close(model(x), layer(x))
    model.set_state_dict({"2.weight": zeros["2.weight"]})
    torch.testing.assert_close(model(x), layer[2].bias.expand(6, 3))


@pytest.mark.parametrize(
    ("layer", "batch", "has_loss", "inputs", "labels"),
    [
        (PairNet(), (0, 1), True, ["x"], ["label"]),
        (PairNet(), (0, 1), False, ["x", "scale"], []),
        (PairNet(), ([0, 1], [2, 3]), True, ["x", "scale"], ["label.0", "label.1"]),
        (PairNet(), {"x": 0, "labels": 1, "scale": 2}, True, ["x", "scale"], ["labels"]),
        (PairNet(), {"image": 0, "target": 1}, True, ["image"], ["target"]),
        (nn.Bilinear(1, 1, 1), (0, 1), True, ["input1", "input2"], []),
    ],
)
def test_batch_is_split_into_inputs_and_labels(layer, batch, has_loss, inputs, labels):
    layout = BatchLayout(layer, batch, has_loss)
    assert (layout.input_names, layout.label_names) == (inputs, labels)


def test_dataloader_annotates_each_element_and_not_the_data_set():
    tokens, meshes = torch.ones(4, 2), [MESH, MESH[1]]
    batches = [{"label": tokens, "x": [tokens.numpy(), torch.tensor(1.0), "text"]}]
    loader = dist.shard_dataloader(batches, meshes, input_keys=["x", "label"], shard_dims=["tp", None])
    (batch,) = loader
    assert (len(loader), list(batch), batch["x"][2], get_annotation(tokens)) == (1, ["x", "label"], "text", None)
    assert [get_placements(tensor) for tensor in (*batch["x"][:2], batch["label"])] == [
        (MESH.name, "[replicate, shard(0)]"),
        (MESH.name, "[replicate, replicate]"),
        (MESH[1].name, "[replicate]"),
    ]


def compile_with_stage(stage, strategy=None):
    layer = dist.shard_layer(create_layer(), MESH)
    optimizer = dist.shard_optimizer(torch.optim.SGD(layer.parameters()), stage)
    return dist.to_static(layer, create_loader(), nn.CrossEntropyLoss(), optimizer, strategy)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dist.shard_dataloader([], MESH, shard_dims="pp"), "'pp' is not an axis"),
        (lambda: dist.shard_dataloader([], MESH, shard_dims=["dp", "tp"]), "expected 1, one per mesh"),
        (lambda: list(dist.shard_dataloader([(1, 2, 3)], [MESH, MESH])), "the batch has 3 elements"),
        (lambda: list(dist.shard_dataloader([{"x": 1}], MESH, input_keys=["y"])), "input_keys"),
        (lambda: dist.shard_dataloader([], MESH, is_dataset_splitted=True), "needs an axis"),
        (lambda: dist.shard_optimizer(torch.optim.SGD([torch.ones(1)]), offload=True), "ShardingStage1"),
        (lambda: dist.ShardingStage1("pp", MESH), "'pp' is not an axis"),
        (lambda: compile_with_stage(dist.ShardingStage1("pp")), 'zero.axis "pp"'),
        (lambda: compile_with_stage(dist.ShardingStage1("dp", dist.ProcessMesh([0, 1, 2], ["dp"]))), "of size 3"),
        (lambda: compile_with_stage(dist.ShardingStage1("dp"), {"zero": {"stage": 2}}), "remove one"),
        (lambda: dist.to_static(create_layer(), iter(create_loader())), "more than once"),
        (lambda: dist.to_static(create_layer(), []), "loader is empty"),
        (lambda: dist.to_static(create_layer(), [(1, 2, 3)]), "do not match forward"),
        (lambda: dist.to_static(create_layer(), create_loader(), nn.Bilinear(3, 3, 1)), "trainable parameter"),
        (lambda: dist.to_static(create_layer(), create_loader(), nn.CrossEntropyLoss(reduction="none")), "has shape"),
    ],
)
def test_invalid_configuration_is_rejected(call, message):
    with pytest.raises(meshwright.InputError, match=message):
        call()


def test_op_attributes_are_python_values():
    model_text = r"""func.func @model() -> tensor<f32> {
      %w = nn.parameter "a\22} : (\\, é" uniform(-1.0, 0.5) : tensor<2x3xf32>
      %scaled = nn.scale %w {by = 1.0e+300} : tensor<2x3xf32>
      %rows = nn.sum %scaled {dims = [-1], keepdim = true} : (tensor<2x3xf32>) -> tensor<2x1xf32>
      %loss = nn.sum %rows : (tensor<2x1xf32>) -> tensor<f32>
      return %loss : tensor<f32>
    }"""
    parameter, scale, rows, _ = build_rank_program(model_text, {}, 0, evaluate=True).ops
    assert parameter.attributes == {"label": 'a"} : (\\, é', "init": "uniform", "init_arguments": [-1.0, 0.5]}
    assert scale.attributes == {"by": 1e300}
    assert (rows.attributes, rows.result_shapes) == ({"dims": [-1], "keepdim": True}, [[2, 1]])


def test_guide_runs(capsys):
    page = (Path(__file__).parents[2] / "docs/guide/annotations.md").read_text()
    namespace = {}
    for code in re.findall(r"(?ms)^```python\n(.*?)^```", page):
        exec(code, namespace)
    assert "comm.send" in capsys.readouterr().out
    torch.testing.assert_close(namespace["logits"], namespace["layer"](namespace["image"]))
