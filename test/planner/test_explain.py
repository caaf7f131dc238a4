"""Tests the report of `meshwright explain` in its JSON, text and HTML formats."""

import json
import re

import models
import pytest

GPT2 = models.create_gpt2(8, 16, 32, 4, 4, 64)
STRATEGIES = {
    "single_rank": {},
    "zero3": models.create_manual_strategy(GPT2, dp=2, zero_stage=3, recompute=True),
    "3d": models.create_manual_strategy(GPT2, dp=2, tp=2, pp=2, zero_stage=1, micro_batch_count=4),
}


def get_source_line(model, substring):
    return f"model.mlir:{model[: model.index(substring)].count(chr(10)) + 1}:"


@pytest.mark.parametrize("name", STRATEGIES)
def test_reported_arena_size_equals_run_allocation(cli, name):
    report = cli.run_explain(GPT2, STRATEGIES[name], "--device", "cpu")
    summary = json.loads(
        cli.run_on_model("run", GPT2, STRATEGIES[name], "--steps", 1, "--json").stdout.splitlines()[-1]
    )
    assert report["arena_bytes"] == summary["arena_bytes"]
    for rank_class in report["rank_classes"]:
        assert sum(rank_class["memory"]["at_peak"].values()) == rank_class["arena_bytes"]
        assert min(rank_class["memory"]["at_peak"].values()) >= 0


def test_memory_is_classified_by_buffer_kind(cli):
    parameter_count = 4 * 2 * 1024 * 4096
    report = cli.run_explain(models.create_mlp(512, 1024, 4096, 4), models.TRAINING_SETTINGS)
    memory = report["rank_classes"][0]["memory"]
    assert memory["at_peak"]["weights"] == 6 * parameter_count
    assert memory["at_peak"]["optimizer"] == pytest.approx(8 * parameter_count, rel=1e-4)
    activations = memory["over_time"]["activations"]
    assert activations[0] < max(activations) > activations[-1] == 0


def test_total_bytes_include_driver_and_nccl_group_overhead(cli):
    (cli.directory / "c.json").write_text('{"driver_gib": 3, "group_gib": 2}')
    reports = [cli.run_explain(GPT2, STRATEGIES[name], "--cluster", "c.json") for name in ("single_rank", "zero3")]
    assert [(report["total_bytes"] - report["arena_bytes"]) >> 30 for report in reports] == [3, 5]


def test_sharded_placements_report_the_causing_rule(cli):
    tensors = cli.run_explain(GPT2, models.create_manual_strategy(GPT2, dp=2, tp=2))["tensors"]
    rows = {(row["name"], row["op"]): row for row in tensors}
    assert rows["h.2.mlp", "nn.gelu"]["placements"] == ["shard(0)", "shard(2)"]
    assert rows["h.2.mlp", "nn.gelu"]["causes"] == ["place[0] on ids", "place[1] on h.2.mlp.up.weight"]
    assert rows["h.2.mlp.up.bias", "nn.parameter"]["causes"] == [None, "place[1] on h.2.mlp.up.weight"]
    assert rows["norm.weight", "nn.parameter"]["causes"] == [None, None]
    for row in tensors:
        for placement, cause in zip(row["placements"], row["causes"], strict=True):
            assert cause or placement == "replicate"


def test_model_annotations_are_reported_as_causes(cli):
    model = (models.EXAMPLES_DIRECTORY / "dp_sp_blocks" / "model.mlir").read_text()
    causes = {cause for row in cli.run_explain(model, {})["tensors"] for cause in row["causes"] if cause}
    assert causes
    assert all(re.fullmatch(r"dist\.(re)?shard at model\.mlir:\d+:\d+", cause) for cause in causes)


def test_collectives_report_bytes_group_and_source_line(cli):
    model = models.create_mlp(64, 32, 128, 2)
    rows = cli.run_explain(model, models.create_manual_strategy(model, dp=2, tp=2, micro_batch_count=2))["collectives"]
    forward = next(row for row in rows if row["phase"] == "forward" and row["name"] == "h.1")
    assert (forward["kind"], forward["bytes"], forward["group"]) == ("all_reduce", 16 * 32 * 2, [0, 1])
    assert forward["calls"] == 2
    assert forward["source"].startswith(get_source_line(model, "nn.add"))


def test_timeline_follows_the_1f1b_schedule(cli):
    model = models.create_mlp(8192, 4096, 4096, 4)
    rank_classes = cli.run_explain(model, models.create_manual_strategy(model, dp=1, pp=2, micro_batch_count=3))[
        "rank_classes"
    ]

    def format_task_order(rank_class):
        intervals = [interval for interval in rank_class["timeline"] if interval["what"] in ("forward", "backward")]
        return " ".join(dict.fromkeys(f"{interval['what'][0]}{interval['micro_batch']}" for interval in intervals))

    assert [format_task_order(rank_class) for rank_class in rank_classes] == ["f0 f1 b0 f2 b1 b2", "f0 b0 f1 b1 f2 b2"]


def test_large_all_gather_produces_a_warning(cli):
    model = models.create_mlp(65536, 2048, 4096, 2)
    strategy = models.create_manual_strategy(model, dp=4)
    assert cli.run_explain(model, strategy)["gathered"] == []
    strategy["place"].append({"match": "*.up.weight", "placements": ["shard(0)", "replicate"]})
    gathered = cli.run_explain(model, strategy)["gathered"]
    assert [(row["name"], row["axes"]) for row in gathered] == [(f"h.{i}.up.weight", ["dp"]) for i in range(2)]
    assert (
        "warning: nn.parameter h.*.up.weight x2 is gathered over dp"
        in cli.run_on_model("explain", model, strategy).stdout
    )


def test_names_are_escaped_in_html_and_text_reports(cli):
    name = "</script><img src=x onerror=alert(1)><!--REPORT"
    model = models.create_mlp(8, 8, 8, 1).replace("up.weight", name + r"\1B\FF")
    cli.run_on_model("explain", model, {}, "--html", "page.html")
    page = (cli.directory / "page.html").read_text()
    assert "<img" not in page and "<!--" not in page and page.count("</script>") == 2
    assert not re.search(r"innerHTML|\b(src|href)=\"", page)
    report = json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])
    assert any(name in row["name"] for row in report["tensors"])
    assert "\x1b" not in cli.run_on_model("explain", model, {}).stdout
