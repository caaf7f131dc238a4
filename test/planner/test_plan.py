"""Tests `meshwright plan` and `meshwright measure` through the command line."""

import json
import re

import models
import pytest

GIB = 1 << 30
ADAMW = {"optimizer": {"type": "adamw"}}
SMALL_MODELS = {
    "gpt2": models.create_gpt2(8, 16, 32, 4, 4, 64),
    "llama": models.create_llama(8, 16, 32, 4, 2, 48, 3, 64),
    "mlp": models.create_mlp(16, 32, 128, 4),
}


def test_plan_is_compact_and_preserves_training_settings(cli):
    result = cli.run_on_model(
        "plan", models.create_llama_8b(), models.TRAINING_SETTINGS, "--gpus", 64, "-o", "plan.json"
    )
    text = (cli.directory / "plan.json").read_text()
    plan = json.loads(text)
    assert len(text.splitlines()) < 25
    assert plan.items() >= models.TRAINING_SETTINGS.items()
    report = cli.run_explain(models.create_llama_8b(), plan, "--gpus", 64)
    assert report["fits"]
    assert f"{report['step_ms'] / 1000:.2f} s per step on 64 of 64 GPUs" in result.stdout


def test_tensor_parallel_plan_matches_megatron_sharding(cli):
    mesh = {"meshes": {"world": {"axes": ["tp"], "shape": [4]}}}
    model = models.create_gpt2(batch_size=2, sequence_length=256, width=4096, head_count=32, layer_count=2)
    tensors = cli.run_explain(model, cli.run_plan(model, models.TRAINING_SETTINGS | mesh))["tensors"]
    placements = {row["name"]: row["placements"][0][:7] for row in tensors if row["op"] == "nn.parameter"}
    for name, dim in {"attention.qkv": 0, "attention.out": 1, "mlp.up": 0, "mlp.down": 1}.items():
        assert placements[f"h.1.{name}.weight"] == f"shard({dim}"


@pytest.mark.parametrize("gpu_count", [8, 64])
@pytest.mark.parametrize(
    "model", [models.create_gpt2(batch_size=128, layer_count=4), models.create_mlp(layer_count=4)], ids=["gpt2", "mlp"]
)
def test_plan_is_no_slower_than_manual_strategies(cli, model, gpu_count):
    cluster_flags = ["--cluster", models.EXAMPLES_DIRECTORY / "clusters" / f"h100x{gpu_count}.json"]
    plan = cli.run_plan(model, models.TRAINING_SETTINGS, *cluster_flags)
    planned_step_ms = cli.run_explain(model, plan, *cluster_flags)["step_ms"]
    for settings in [
        {"dp": gpu_count},
        {"dp": gpu_count, "zero_stage": 3},
        {"dp": gpu_count // 4, "tp": 4, "zero_stage": 1},
        {"dp": gpu_count // 4, "tp": 2, "pp": 2, "zero_stage": 1, "micro_batch_count": 4},
    ]:
        baseline = models.create_manual_strategy(model, **settings)
        assert planned_step_ms <= cli.run_explain(model, baseline, *cluster_flags)["step_ms"]


@pytest.mark.parametrize("fraction", [0.6, 0.35])
@pytest.mark.parametrize("name", SMALL_MODELS)
def test_plan_under_memory_limit_fits_and_verifies(cli, name, fraction):
    memory_limit = fraction * cli.run_explain(SMALL_MODELS[name], ADAMW, "--device", "cpu")["arena_bytes"]
    flags = ["--device", "cpu", "--gpus", 4, "--memory", memory_limit / GIB]
    plan = cli.run_plan(SMALL_MODELS[name], ADAMW, *flags)
    assert cli.run_explain(SMALL_MODELS[name], plan, *flags)["arena_bytes"] <= memory_limit
    cli.run_on_model("verify", SMALL_MODELS[name], plan, "--steps", 1)


def test_recomputation_increases_as_memory_limit_decreases(cli):
    model = models.create_gpt2(layer_count=6, vocab_size=1024)
    strategy = models.TRAINING_SETTINGS | {"micro_batches": 1}
    baseline = cli.run_explain(model, strategy)
    recomputed = cli.run_explain(model, strategy | {"recompute": ["h.*"]})
    step_times = [baseline["step_ms"]]
    for fraction in (0.25, 0.7):
        memory_limit = baseline["total_bytes"] + fraction * (recomputed["total_bytes"] - baseline["total_bytes"])
        plan = cli.run_plan(model, strategy, "--gpus", 1, "--memory", memory_limit / GIB)
        report = cli.run_explain(model, plan)
        assert report["total_bytes"] <= memory_limit
        step_times.append(report["step_ms"])
    assert step_times[0] < step_times[1] < step_times[2] < recomputed["step_ms"]
    assert "recompute" not in cli.run_plan(model, strategy, "--gpus", 1)


@pytest.mark.parametrize(
    "fixed_settings",
    [
        {"zero": {"stage": 2}},
        {"micro_batches": 4, "recompute": ["h.1"]},
        {"pipeline": {"stages": 2, "schedule": "gpipe"}},
        {"meshes": {"grid": {"axes": ["rows", "columns"], "shape": [2, 2], "ranks": [3, 2, 1, 0]}}},
    ],
    ids=lambda fixed_settings: next(iter(fixed_settings)),
)
def test_plan_preserves_settings_of_the_input_strategy(cli, fixed_settings):
    plan = cli.run_plan(SMALL_MODELS["gpt2"], fixed_settings, "--effort", 0.3)
    assert plan.items() >= fixed_settings.items()
    cli.run_on_model("verify", SMALL_MODELS["gpt2"], plan, "--steps", 1)


def test_user_place_rules_take_precedence_over_generated_rules(cli):
    rule = {"match": "*.up.weight", "placements": ["shard(1)"]}
    fixed_settings = {"meshes": {"world": {"axes": ["tp"], "shape": [4]}}, "place": [rule]}
    plan = cli.run_plan(models.create_mlp(), fixed_settings)
    assert plan["place"][-1] == rule
    assert any("down" in entry["match"] for entry in plan["place"])


def test_plan_preserves_meshes_defined_in_the_model(cli):
    model = (models.EXAMPLES_DIRECTORY / "two_stage" / "model.mlir").read_text()
    assert not {"meshes", "place"} & cli.run_plan(model, {}).keys()
    assert "2 ranks, but the cluster has 1" in cli.run_on_model("plan", model, {}, "--gpus", 1, status=2).stderr


def test_plan_supports_model_meshes_with_different_axes(cli):
    model = """dist.mesh @first ["dp" = 2, "tp" = 2]
    dist.mesh @second ["dp" = 2] ranks [4, 5]
    !x = tensor<8x8xf32>
    func.func @model(%input: !x {nn.name = "x"}) -> tensor<f32> {
      %x = dist.shard %input on @first [shard(0), replicate] : !x
      %w = nn.parameter "w" ones : !x
      %h = nn.linear %x, %w : !x
      %resharded = dist.reshard %h to @second [shard(0)] : !x
      %loss = nn.mean %resharded : (!x) -> tensor<f32>
      return %loss : tensor<f32>
    }"""
    assert cli.run_explain(model, cli.run_plan(model, {}))["ranks"] == 6


def test_model_with_cross_sample_op_is_not_micro_batched(cli):
    model = models.create_mlp(64, 32, 128, 2).replace("nn.gelu %h", "nn.softmax %h {dim = 0}")
    memory_limit = 0.7 * cli.run_explain(model, ADAMW, "--device", "cpu")["arena_bytes"] / GIB
    assert "micro_batches" not in cli.run_plan(model, ADAMW, "--device", "cpu", "--memory", memory_limit)


def test_out_of_memory_error_reports_excess_and_valid_hints(cli):
    model, flags = models.create_mlp(), ["--gpus", 2, "--memory", 20]
    message = cli.run_on_model("plan", model, models.TRAINING_SETTINGS, *flags, "-o", "plan.json", status=1).stderr
    assert not (cli.directory / "plan.json").exists()
    required_gib, excess_gib = map(float, re.search(r"needs (\S+) GiB per GPU, (\S+) GiB more", message).groups())
    assert required_gib - excess_gib == pytest.approx(20, abs=0.11)
    cli.run_plan(model, models.TRAINING_SETTINGS, "--gpus", 2, "--memory", required_gib + 0.1)
    suggested_gpu_count = re.search(r"(\d+) of these GPUs", message)[1]
    cli.run_plan(model, models.TRAINING_SETTINGS, "--gpus", suggested_gpu_count, "--memory", 20)
    assert '"offload": true' in message


@pytest.mark.parametrize(
    ("strategy", "flags", "message"),
    [
        ({"frozen": ["nothing"]}, [], "matches no parameter"),
        ({"place": [{"match": "x", "placements": ["shard(0)"]}]}, [], 'no mesh is defined; add "meshes"'),
        ({"pipeline": {"stages": 16}}, [], "more than the 8 GPUs"),
        ({}, ["--gpus", 12], "--gpus is 12; expected 1 to gpus_per_host (8)"),
        ({}, ["--cluster", "strategy.json", "--device", "tpu"], "cpu or cuda"),
        ({"seed": 1}, ["--cluster", "strategy.json"], "seed"),
    ],
)
def test_plan_rejects_invalid_input(cli, strategy, flags, message):
    assert message in cli.run_on_model("plan", SMALL_MODELS["mlp"], strategy, *flags, status=2).stderr


def test_measure_writes_a_cluster_file_for_explain_and_plan(cli):
    cli.run_command("measure", "--device", "cpu", "-o", "cluster.json")
    report = cli.run_explain(SMALL_MODELS["mlp"], {}, "--cluster", "cluster.json")
    assert report["device"] == "cpu"
    parameters = json.loads((cli.directory / "cluster.json").read_text())
    (cli.directory / "slower.json").write_text(json.dumps(parameters | {"launch_us": parameters["launch_us"] + 10}))
    assert 0 < report["step_ms"] < cli.run_explain(SMALL_MODELS["mlp"], {}, "--cluster", "slower.json")["step_ms"]
    assert cli.run_plan(SMALL_MODELS["mlp"], {}, "--cluster", "cluster.json") == {}
