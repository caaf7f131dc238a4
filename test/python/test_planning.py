"""Tests `plan`, `explain` and `verify`."""

import html.parser

import meshwright
import meshwright.distributed as dist
import pytest
import torch

DATA_PARALLEL = {
    "meshes": {"world": {"axes": ["dp"], "shape": [2]}},
    "place": [{"match": "x", "placements": ["shard(0)"]}],
}


class Regression(torch.nn.Module):
    def __init__(self, width=8, layer_name="linear"):
        super().__init__()
        self.add_module(layer_name, torch.nn.Linear(width, width))

    def forward(self, x):
        return next(self.children())(x).square().mean()


def create_batch():
    return {"x": torch.randn(4, 8)}


def test_plan_for_a_cluster_keeps_fixed_keys_and_uses_several_ranks(tmp_path):
    (tmp_path / "cluster.json").write_text('{"gpus_per_host": 2}')
    with torch.device("meta"):
        module, batch = Regression(4096), {"x": torch.empty(65536, 4096)}
    fixed_keys = {"optimizer": {"clip_norm": 0.5}}
    options = {"optimizer": torch.optim.AdamW([module.linear.weight]), "device": "cpu"}
    strategy = meshwright.plan(module, batch, tmp_path / "cluster.json", fixed_keys, effort=0.1, **options)
    assert (strategy["optimizer"], "frozen" in strategy) == (fixed_keys["optimizer"], False)
    assert "on 2 cpu ranks" in meshwright.explain(module, batch, strategy, **options).text


@pytest.mark.parametrize("rank_count", [1, 2])
def test_default_plan_uses_every_rank_of_the_job(rank_count, monkeypatch):
    module, batch = Regression(), create_batch()
    with monkeypatch.context() as patch:
        patch.setenv("WORLD_SIZE", str(rank_count))
        patch.setenv("LOCAL_WORLD_SIZE", str(rank_count))
        strategy = meshwright.plan(module, batch, device="cpu")
    assert strategy == (DATA_PARALLEL if rank_count == 2 else {})


def test_plan_without_a_launcher_accepts_the_meshes_of_the_model():
    batch = {"x": dist.shard_tensor(torch.randn(4, 8), dist.ProcessMesh([0, 1]), [dist.Shard(0)])}
    strategy = meshwright.plan(Regression(), batch, device="cpu")
    assert meshwright.explain(Regression(), batch, strategy, device="cpu").data["ranks"] == 2


class TagCollector(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))


def test_report_prints_as_text_and_escapes_names_in_html():
    name = '"></script></iframe><img src=x>'
    report = meshwright.explain(Regression(layer_name=name), create_batch(), DATA_PARALLEL)
    assert "on 2 cuda ranks" in str(report) and "all_reduce" in str(report)
    assert f"{name}.weight" in [tensor["name"] for tensor in report.data["tensors"]]
    ((tag, attributes),) = TagCollector(report._repr_html_()).tags
    assert (tag, attributes["sandbox"], attributes["srcdoc"]) == ("iframe", "allow-scripts", report.html)
    assert "img" not in dict(TagCollector(report.html).tags)


def test_verify_uses_the_weights_and_inputs_of_the_caller():
    module, batch = Regression(), create_batch()
    result = meshwright.verify(module, batch, DATA_PARALLEL, steps=2)
    assert "on 2 CPU ranks matches one device for 2 steps" in str(result)
    assert 0 <= result.largest_error <= result.tolerance == 1e-5
    with pytest.raises(meshwright.RunError, match="finite"):
        meshwright.verify(module, {"x": batch["x"] * torch.nan})
    module.linear.weight.data[0, 0] = torch.inf
    with pytest.raises(meshwright.RunError, match="finite"):
        meshwright.verify(module, batch)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (meshwright.plan, {"cluster": {"host": 2}}, 'did you mean "hosts"'),
        (meshwright.plan, {"effort": -1}, "effort"),
        (meshwright.explain, {"strategy": "missing.json"}, 'cannot read the strategy "missing.json"'),
        (meshwright.explain, {"strategy": {"seed": {1}}}, "is a set"),
        (meshwright.explain, {"device": "tpu"}, "tpu"),
        (meshwright.verify, {"strategy": []}, "expected a mapping"),
        (meshwright.verify, {"steps": -1}, "steps"),
        (meshwright.verify, {"load": "missing.safetensors"}, "missing.safetensors"),
    ],
)
def test_invalid_arguments_are_rejected(function, options, message):
    with pytest.raises(meshwright.InputError, match=message):
        function(Regression(), create_batch(), **options)
