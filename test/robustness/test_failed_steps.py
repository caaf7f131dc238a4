"""A failed step applies no update, and the run saves the previous step."""

import subprocess

import numpy
import pytest
from jobs import BIN, EXAMPLES, parse_steps
from models import LINEAR_MODEL, TIED_WITHOUT_ALIAS, shard_batch
from safetensors.numpy import load

PLANS = {
    "one-rank": {},
    "f16": {"precision": "f16", "loss_scale": {"initial": 8}},
    "zero-offload": shard_batch("x") | {"zero": {"stage": 2, "offload": True}, "micro_batches": 2},
}
COMPUTED_LABELS = TIED_WITHOUT_ALIAS.replace(
    "%loss = nn.cross_entropy %logits, %labels",
    """%one = nn.constant 1 : tensor<4xi64>
  %next = nn.add %labels, %one : tensor<4xi64>
  %loss = nn.cross_entropy %logits, %next""",
)


def write_job_files(workspace, model, strategy, **arrays):
    numpy.savez(workspace.directory / "data.npz", **arrays)
    model, strategy = workspace.write_file("model.mlir", model), workspace.write_file("strategy.json", strategy)
    return ["run", model, "--strategy", strategy, "--data", "data.npz", "--device", workspace.device, "--json"]


@pytest.mark.gpu
@pytest.mark.parametrize("plan", PLANS)
def test_nan_batch_saves_previous_step(workspace, plan):
    x = numpy.ones((4 * 200, 2), "f4")
    x[4 * 99 + 3, 0] = numpy.nan
    job = write_job_files(workspace, LINEAR_MODEL, PLANS[plan] | {"optimizer": {"lr": 0.5}}, x=x)
    result = workspace.run_command(*job, "--steps", 200, "--save", "ckpt", expected_status=1)
    assert "the loss is nan at step 100" in result.stderr and 'saved step 99 to "ckpt"' in result.stderr
    assert [step["step"] for step in parse_steps(result.stdout)] == list(range(1, 101))
    assert load(workspace.merge_checkpoint("ckpt"))["w"].tolist() == [1 - 99 * 0.25] * 2

    write_job_files(workspace, LINEAR_MODEL, PLANS[plan] | {"optimizer": {"lr": 0.5}}, x=numpy.nan_to_num(x, nan=1))
    (step,) = parse_steps(workspace.run_command(*job, "--steps", 1, "--load", "ckpt").stdout)
    assert (step["step"], step["loss"], step.get("loss_scale", 8)) == (100, 1 - 99 * 0.25, 8)


def test_diverged_weights_do_not_replace_checkpoint(workspace):
    arguments = [*workspace.compile_demo(2, optimizer={"type": "sgd", "lr": 1e3}), "--load", "ckpt", "--save", "ckpt"]
    workspace.run_command("run", *arguments, "--steps", 0)
    original_files = workspace.read_files("ckpt")
    stderr = workspace.run_command("run", *arguments, "--steps", 100, expected_status=1).stderr
    assert "the weights have diverged" in stderr and "still holds step 0" in stderr
    assert workspace.read_files("ckpt") == original_files


def test_overflow_at_minimum_loss_scale_fails(workspace):
    """The loss is 0, but its gradient is infinite at any scale."""
    model = LINEAR_MODEL.replace("%loss = nn.mean %y", "%root = nn.sqrt %y : tensor<4x2xf32>\n  %loss = nn.mean %root")
    job = write_job_files(workspace, model, PLANS["f16"], x=numpy.zeros((4, 2), "f4"))
    result = workspace.run_command(*job, "--steps", 100, expected_status=1)
    assert [step["loss_scale"] for step in parse_steps(result.stdout)] == [8, 4, 2, 1]
    assert "the gradient norm is nan at step 4" in result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    "model, label, strategy, message",
    [
        (TIED_WITHOUT_ALIAS, 5, shard_batch("ids"), '"labels" holds the index 5 in sample 399, outside [0, 5)'),
        (COMPUTED_LABELS, 4, shard_batch("ids"), "model.mlir:10:11: error: an index is outside [0, 5) at step 100"),
        (
            COMPUTED_LABELS,
            -2,
            {"micro_batches": 2, "pipeline": {"stages": 2}},
            "an index is outside [0, 5) at step 100",
        ),
    ],
    ids=["input", "computed", "computed-in-pipeline"],
)
def test_out_of_range_label_on_one_rank_saves_previous_step(workspace, model, label, strategy, message):
    ids = numpy.arange(800) % 4
    labels = ids.copy()
    labels[399] = label
    job = write_job_files(workspace, model, strategy | {"deterministic": True}, ids=ids, labels=labels)
    stderr = workspace.run_command(*job, "--steps", 200, "--save", "ckpt", expected_status=2).stderr
    assert message in stderr and "saved step 99" in stderr
    workspace.run_command(*job, "--steps", 99, "--save", "expected")
    assert workspace.merge_checkpoint("ckpt") == workspace.merge_checkpoint("expected")


def test_index_range_applies_only_to_sliced_column(workspace):
    model = """
    func.func @model(%ids: tensor<4x2xi64> {nn.name = "ids"}) -> tensor<f32> {
      %first = nn.slice %ids {dim = 1, start = 0, end = 1} : (tensor<4x2xi64>) -> tensor<4x1xi64>
      %table = nn.parameter "table" ones : tensor<3x2xf32>
      %rows = nn.embedding %first, %table : (tensor<4x1xi64>, tensor<3x2xf32>) -> tensor<4x1x2xf32>
      %loss = nn.mean %rows : (tensor<4x1x2xf32>) -> tensor<f32>
      return %loss : tensor<f32>
    }"""
    job = write_job_files(workspace, model, {}, ids=numpy.array([[2, 99]] * 4 + [[3, 0]] * 4))
    result = workspace.run_command(*job, "--steps", 2, expected_status=2)
    assert parse_steps(result.stdout)[0]["loss"] == 1 and "an index is outside [0, 3) at step 2" in result.stderr


def test_data_file_truncated_during_run_saves_last_step(workspace):
    arguments = workspace.compile_demo(2)
    data = workspace.directory / "sums.safetensors"
    content = data.read_bytes()
    job = workspace.start_job("tcp", 2, "run", *arguments, "--steps", 10**9, "--save", "ckpt", "--json")
    job.wait_for_step(2)
    data.write_bytes(b"")
    assert job.wait_for_exit() == [2, 2]
    assert "sums.safetensors: error: the file was modified" in job.read_messages()
    data.write_bytes(content)
    assert workspace.get_saved_step(arguments) == len(parse_steps(job.read_output()))


def test_closed_stdout_saves_and_fails(workspace):
    arguments = workspace.compile_demo(2)
    command = [BIN / "meshwright", "run", *arguments, "--steps", str(10**9), "--save", "ckpt", "--json"]
    with subprocess.Popen(
        command, cwd=workspace.directory, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        run.stdout.readline()
        run.stdout.close()
        assert "cannot write to the standard output" in run.stderr.read()
    assert run.returncode == 1 and workspace.get_saved_step(arguments) >= 1


@pytest.mark.parametrize("command", ["run", "evaluate", "verify", "explain"])
def test_full_stdout_fails(workspace, command):
    command_prefix = ["sh", "-c", '"$@" >/dev/full', "sh"]
    stderr = workspace.run_command(
        command, EXAMPLES / "demo/model.mlir", command_prefix=command_prefix, expected_status=1
    ).stderr
    assert "cannot write to the standard output" in stderr


def test_evaluate_fails_on_nan_loss(workspace):
    job = write_job_files(workspace, LINEAR_MODEL, {}, x=numpy.full((4, 2), numpy.nan, "f4"))
    assert "the mean loss is not finite" in workspace.run_command("evaluate", *job[1:], expected_status=1).stderr
