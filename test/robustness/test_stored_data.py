"""No command overwrites or drops stored data unless a flag requests it."""

import json
import os
import shutil
import stat
from pathlib import Path

import numpy
import pytest
from jobs import EXAMPLES
from models import LINEAR_MODEL, TIED_WITH_ALIAS, TIED_WITHOUT_ALIAS, shard_batch
from safetensors.numpy import load, save_file

DEMO_MODEL = EXAMPLES / "demo/model.mlir"
RESUME_FLAGS = ["--load", "ckpt", "--save", "ckpt"]
WEIGHTS = {"base.table": numpy.arange(15, dtype="f4").reshape(5, 3) / 10, "base.bias": numpy.ones(5, "f4")}


def test_release_0_1_0_checkpoint_resumes_with_same_losses(workspace):
    shutil.copytree(Path(__file__).with_name("release-0.1.0"), workspace.directory, dirs_exist_ok=True)
    expected = json.loads((workspace.directory / "losses.json").read_text())
    job = ["model.mlir", "--strategy", "strategy.json", "--data", "tokens.bin", "--shuffle"]
    assert json.loads((workspace.directory / "ckpt/index.json").read_text())["version"] == 1
    losses = workspace.get_losses(*job, *RESUME_FLAGS, "--steps", 8) + workspace.get_losses(
        *job, *RESUME_FLAGS, "--steps", 12
    )
    assert losses == pytest.approx(expected[4:], rel=1e-5)
    report = workspace.run_command("explain", *job[:3], "--cluster", "cluster.json", "--json").stdout
    assert json.loads(report)


def test_rejects_second_run_while_directory_is_locked(workspace):
    arguments = workspace.compile_demo(2)
    job = workspace.start_job("none", 2, "run", *arguments, *RESUME_FLAGS, "--steps", 10**9, "--json")
    job.wait_for_step(1)
    second_run = workspace.run_command("run", *arguments, *RESUME_FLAGS, "--json", expected_status=2)
    assert "another run is saving to this directory" in second_run.stderr and not second_run.stdout
    job.processes[0].terminate()
    assert job.wait_for_exit() == [1]
    assert workspace.get_saved_step(arguments) >= 1
    assert sorted(name.split("-")[0] for name in workspace.read_files("ckpt")) == ["index.json", "shard", "shard"]


@pytest.mark.parametrize("change, message", [("optimizer", 'the moment "exp_avg'), ("layers", 'the weight "extra"')])
def test_rejects_in_place_resume_that_would_drop_tensors(workspace, change, message):
    strategy = ["--strategy", workspace.write_file("adamw.json", {"optimizer": {"type": "adamw"}})]
    model = workspace.write_file("model.mlir", TIED_WITHOUT_ALIAS)
    if change == "optimizer":
        workspace.run_command("run", model, *strategy, *RESUME_FLAGS, "--steps", 2)
    else:
        extra_parameter = '%extra = nn.parameter "extra" ones : tensor<2xf32>\n  %bias ='
        workspace.run_command(
            "run",
            workspace.write_file("larger.mlir", TIED_WITHOUT_ALIAS.replace("%bias =", extra_parameter)),
            *RESUME_FLAGS,
            "--steps",
            2,
        )
    original_contents = workspace.read_files("ckpt")
    assert (
        f"the checkpoint has {message}"
        in workspace.run_command("run", model, *RESUME_FLAGS, "--steps", 3, expected_status=2).stderr
    )
    assert workspace.read_files("ckpt") == original_contents
    assert "holds step 3" in workspace.run_command("run", model, *RESUME_FLAGS, "--steps", 3, "--overwrite").stdout


@pytest.mark.parametrize(
    "has_index, flags", [(True, RESUME_FLAGS[2:]), (False, RESUME_FLAGS[2:]), (False, RESUME_FLAGS)]
)
def test_replacing_unloaded_checkpoint_requires_overwrite(workspace, has_index, flags):
    workspace.run_command("run", DEMO_MODEL, "--steps", 5, "--save", "ckpt")
    if not has_index:
        (workspace.directory / "ckpt/index.json").unlink()
    original_contents = workspace.read_files("ckpt")
    result = workspace.run_command("run", DEMO_MODEL, *flags, "--json", expected_status=2)
    assert "--overwrite" in result.stderr and not result.stdout
    assert workspace.read_files("ckpt") == original_contents
    workspace.run_command("run", DEMO_MODEL, *flags, "--steps", 2, "--overwrite")
    assert workspace.get_saved_step([DEMO_MODEL]) == 2


def test_overflowed_weights_do_not_replace_checkpoint(workspace):
    numpy.save(workspace.directory / "x.npy", numpy.full((4, 2), 1e10, "f4"))
    job = ["run", workspace.write_file("model.mlir", LINEAR_MODEL), "--data", "x=x.npy", *RESUME_FLAGS]
    workspace.run_command(*job, "--steps", 1)
    original_contents = workspace.read_files("ckpt")
    strategy = workspace.write_file("strategy.json", {"optimizer": {"lr": 1e30}})
    assert (
        'the weight "w" is not finite'
        in workspace.run_command(*job, "--strategy", strategy, "--steps", 2, expected_status=1).stderr
    )
    assert workspace.read_files("ckpt") == original_contents


@pytest.mark.parametrize(
    "command",
    [
        "compile model.mlir -o model.mlir",
        "compile model.mlir --strategy strategy.json -o strategy.json",
        "compile model.mlir -o link",
        "compile model.mlir -o ckpt/index.json",
        "plan model.mlir --gpus 1 -o ./model.mlir",
        "plan model.mlir --cluster cluster.json -o cluster.json",
        "explain model.mlir --html model.mlir",
        "run model.mlir --trace model.mlir",
        "run model.mlir --data sums.safetensors --trace sums.safetensors",
        "evaluate model.mlir --data sums.safetensors -o sums.safetensors",
        "evaluate model.mlir --load pretrained -o pretrained/model.safetensors",
        "merge ckpt -o ckpt/index.json",
        "merge ckpt -o ckpt/shard-1-rank-0.safetensors",
        "merge pretrained -o pretrained/model.safetensors",
    ],
)
def test_rejects_output_path_that_names_input_or_checkpoint(workspace, command):
    shutil.copy(DEMO_MODEL, workspace.directory)
    shutil.copy(EXAMPLES / "clusters/h100x8.json", workspace.directory / "cluster.json")
    (workspace.directory / "link").symlink_to("model.mlir")
    (workspace.directory / "pretrained").mkdir()
    workspace.write_file("strategy.json", {})
    workspace.run_command("run", DEMO_MODEL, "--steps", 1, "--save", "ckpt")
    workspace.run_command("merge", "ckpt", "-o", "pretrained/model.safetensors")
    output = workspace.directory / command.split()[-1]
    original_contents = output.read_bytes()
    assert "the output would replace" in workspace.run_command(*command.split(), expected_status=2).stderr
    assert output.read_bytes() == original_contents


def test_replaced_files_keep_their_mode(workspace):
    arguments = workspace.compile_demo(2)
    workspace.run_command("run", *arguments, *RESUME_FLAGS, "--steps", 1)
    workspace.merge_checkpoint("ckpt")

    def list_files():
        return [workspace.directory / "merged.safetensors", *(workspace.directory / "ckpt").iterdir()]

    for path in list_files():
        os.chmod(path, 0o600)
    workspace.run_command("run", *arguments, *RESUME_FLAGS, "--steps", 2)
    workspace.merge_checkpoint("ckpt")
    assert [stat.S_IMODE(path.stat().st_mode) for path in list_files()] == [0o600] * 4


@pytest.mark.parametrize("model", [TIED_WITH_ALIAS, TIED_WITHOUT_ALIAS], ids=["declared", "inferred"])
def test_unused_and_tied_weights_survive_training_resuming_and_merging(workspace, model):
    unused = {
        "pooler": numpy.arange(6, dtype="f2").reshape(2, 3),
        "mask": numpy.eye(2, dtype="u1"),
        "count": numpy.array(2**40),
        "empty": numpy.zeros((0, 2)),
    }
    save_file(WEIGHTS | unused | {"head": WEIGHTS["base.table"].copy()}, workspace.directory / "weights.safetensors")
    job = [
        "run",
        workspace.write_file("model.mlir", model),
        "--strategy",
        workspace.write_file("strategy.json", shard_batch("ids")),
    ]
    workspace.run_command(*job, "--load", "weights.safetensors", "--save", "ckpt", "--steps", 1)
    workspace.run_command(*job, *RESUME_FLAGS, "--steps", 2)
    merged = load(workspace.merge_checkpoint("ckpt"))
    assert merged.keys() == {*WEIGHTS, *unused, "head"}
    assert (merged["head"] == merged["base.table"]).all() and (merged["head"] != WEIGHTS["base.table"]).any()
    for name, expected in unused.items():
        numpy.testing.assert_array_equal(merged[name], expected, strict=True)


def test_rejects_file_whose_tied_tensors_differ(workspace):
    save_file(WEIGHTS | {"head": WEIGHTS["base.table"] + 1}, workspace.directory / "weights.safetensors")
    stderr = workspace.run_command(
        "run", workspace.write_file("model.mlir", TIED_WITH_ALIAS), "--load", "weights.safetensors", expected_status=2
    ).stderr
    assert '"base.table" and "head" differ' in stderr


@pytest.mark.parametrize(
    "rename_weight",
    [
        lambda name: f"module.{name}",
        lambda name: f"_orig_mod.{name}",
        lambda name: f"wrapper.{name}",
        lambda name: name.removeprefix("base."),
        lambda name: name.replace("base.table", "head"),
    ],
    ids=["ddp", "compiled", "extra-prefix", "missing-prefix", "alias"],
)
def test_weights_load_under_other_names(workspace, rename_weight):
    save_file(
        {rename_weight(name): value for name, value in WEIGHTS.items()}, workspace.directory / "renamed.safetensors"
    )
    model = workspace.write_file("model.mlir", TIED_WITH_ALIAS)
    workspace.run_command("run", model, "--load", "renamed.safetensors", "--steps", 0, "--save", "ckpt")
    numpy.testing.assert_equal(load(workspace.merge_checkpoint("ckpt")), WEIGHTS | {"head": WEIGHTS["base.table"]})


@pytest.mark.parametrize("name", ["model.safetensors", "weights.safetensors"])
def test_loads_transformers_or_export_directory(workspace, name):
    directory = workspace.directory / "pretrained"
    directory.mkdir()
    save_file({"w": numpy.array([3, 4], "f4")}, directory / name)
    if name == "model.safetensors":
        save_file({"w": numpy.zeros(2, "f4")}, directory / "stale.safetensors")
        workspace.write_file("pretrained/model.safetensors.index.json", {"weight_map": {"w": "stale.safetensors"}})
    workspace.run_command(
        "run", workspace.write_file("model.mlir", LINEAR_MODEL), "--load", directory, "--steps", 0, "--save", "ckpt"
    )
    assert load(workspace.merge_checkpoint("ckpt"))["w"].tolist() == [3, 4]
