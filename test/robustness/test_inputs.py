"""Every supplied sample and file is either used or rejected, regardless of its storage format."""

import json
import zipfile

import numpy
import pytest
from jobs import EXAMPLES, parse_steps
from models import LINEAR_MODEL, TIED_WITHOUT_ALIAS, shard_batch
from safetensors.numpy import load_file

SAMPLES = numpy.arange(24, dtype="f4").reshape(12, 2)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def run_evaluate(workspace, model, *flags, expected_status=0):
    """Returns the mean loss and the outputs, or the standard error if `expected_status` is nonzero."""
    result = workspace.run_command(
        "evaluate",
        workspace.write_file("model.mlir", model),
        "--json",
        "-o",
        "out",
        *flags,
        expected_status=expected_status,
    )
    if expected_status:
        return result.stderr
    return json.loads(result.stdout.splitlines()[-1])["mean_loss"], load_file(workspace.directory / "out")


def save_npy(path, array):
    with path.open("wb") as file:
        numpy.save(file, array)


@pytest.mark.parametrize(
    "source, save_array",
    [
        ("x=x.npy", lambda path: save_npy(path, numpy.asfortranarray(SAMPLES))),
        ("x=x.npy", lambda path: save_npy(path, SAMPLES.astype(">f4"))),
        ("x=x.npy", lambda path: save_npy(path, numpy.asfortranarray(SAMPLES.astype(">f8")))),
        ("x=X.NPY", lambda path: save_npy(path, SAMPLES)),
        ("x.npz", lambda path: numpy.savez(path, other=SAMPLES + 1, x=SAMPLES)),
        ("x.npz", lambda path: numpy.savez_compressed(path, x=numpy.asfortranarray(SAMPLES))),
    ],
    ids=["fortran", "big-endian", "float64", "upper-case", "npz", "compressed-npz"],
)
def test_float_array_is_converted_from_any_storage_format(workspace, source, save_array):
    save_array(workspace.directory / source.removeprefix("x="))
    loss, outputs = run_evaluate(workspace, LINEAR_MODEL, "--data", source)
    assert loss == 11.5 and outputs["y"].tolist() == SAMPLES.tolist()


@pytest.mark.parametrize("dtype", ["i4", ">i8", "u1", "u2"])
def test_integer_array_is_converted_to_int64(workspace, dtype):
    ids = numpy.arange(8) % 5
    numpy.savez(workspace.directory / "clean.npz", ids=ids, labels=ids[::-1])
    numpy.savez(workspace.directory / "other.npz", ids=ids.astype(dtype), labels=ids[::-1].astype(dtype))
    losses = [run_evaluate(workspace, TIED_WITHOUT_ALIAS, "--data", name)[0] for name in ["clean.npz", "other.npz"]]
    assert losses[0] == losses[1]


@pytest.mark.parametrize("dtype", ["u4", "i8"])
def test_headerless_token_file_width_is_inferred(workspace, dtype):
    tokens = numpy.arange(13) * 3 % 5
    tokens.astype("u2").tofile(workspace.directory / "narrow.bin")
    tokens.astype(dtype).tofile(workspace.directory / "WIDE.BIN")
    results = [run_evaluate(workspace, TIED_WITHOUT_ALIAS, "--data", name) for name in ["narrow.bin", "WIDE.BIN"]]
    numpy.testing.assert_equal(*results)
    assert len(results[1][1]["logits"]) == 12


@pytest.mark.parametrize("strategy", [{}, shard_batch("x", 3)], ids=["one-rank", "three-ranks"])
@pytest.mark.parametrize("reduction, expected", [("mean", 10.5), ("sum", 10.5 * 8)])
def test_evaluate_counts_each_sample_of_incomplete_batch_once(workspace, strategy, reduction, expected):
    numpy.save(workspace.directory / "x.npy", SAMPLES[:11])
    flags = ["--data", "x=x.npy", "--strategy", workspace.write_file("strategy.json", strategy)]
    loss, outputs = run_evaluate(workspace, LINEAR_MODEL.replace("nn.mean", f"nn.{reduction}"), *flags)
    assert loss == pytest.approx(expected, rel=1e-6) and outputs["y"].tolist() == SAMPLES[:11].tolist()


def test_evaluate_averages_incomplete_batch_over_non_ignored_labels(workspace):
    labels = numpy.array([0, 1, 2, 3, -100, 4, 1])
    numpy.savez(workspace.directory / "data.npz", ids=numpy.arange(7) % 5, labels=labels)
    loss, outputs = run_evaluate(workspace, TIED_WITHOUT_ALIAS, "--data", "data.npz")
    logits = outputs["logits"].astype("f8")
    losses = numpy.log(numpy.exp(logits).sum(1)) - logits[range(7), labels.clip(0)]
    assert loss == pytest.approx((4 * losses[:4].mean() + 3 * losses[5:].mean()) / 7, rel=1e-5)


def test_evaluate_rejects_incomplete_batch_if_loss_mixes_samples(workspace):
    numpy.save(workspace.directory / "x.npy", SAMPLES[:10])
    model = LINEAR_MODEL.replace("nn.mean", "nn.max")
    assert "the last batch has 2 of 4 samples" in run_evaluate(workspace, model, "--data", "x=x.npy", expected_status=2)
    assert run_evaluate(workspace, model, "--data", "x=x.npy", "--steps", 2)[0] == (7 + 15) / 2


def test_resume_with_other_batch_size_continues_at_next_sample(workspace):
    numpy.save(workspace.directory / "x.npy", SAMPLES)
    zero_lr_strategy = workspace.write_file("strategy.json", {"optimizer": {"lr": 0}})
    flags = ["--strategy", zero_lr_strategy, "--data", "x=x.npy", "--load", "ckpt", "--save", "ckpt", "--steps"]
    assert workspace.get_losses(workspace.write_file("four.mlir", LINEAR_MODEL), *flags, 2) == [3.5, 11.5]
    assert workspace.get_losses(workspace.write_file("two.mlir", LINEAR_MODEL.replace("<4x", "<2x")), *flags, 4) == [
        17.5,
        21.5,
    ]


def test_rejects_training_after_schedule_has_ended(workspace):
    arguments = workspace.compile_demo(1, optimizer={"schedule": {"decay": "linear", "total_steps": 3}})
    workspace.run_command("run", *arguments, "--steps", 3, "--save", "base")
    stderr = workspace.run_command("run", *arguments, "--load", "base", "--save", "tuned", expected_status=2).stderr
    assert "total_steps (3), so the learning rate is 0" in stderr
    assert (
        "holds step 3"
        in workspace.run_command("run", *arguments, "--steps", 3, "--load", "base", "--save", "base").stdout
    )


def test_external_parameter_must_be_loaded(workspace):
    stderr = workspace.run_command(
        "run", workspace.write_file("model.mlir", LINEAR_MODEL.replace("ones", "external")), expected_status=2
    ).stderr
    assert 'the weight "w" has no initializer' in stderr


def test_rejects_data_file_that_supplies_no_input(workspace):
    numpy.save(workspace.directory / "x.npy", SAMPLES)
    stderr = run_evaluate(workspace, LINEAR_MODEL, "--data", "x=x.npy", "--data", "sums.safetensors", expected_status=2)
    assert "sums.safetensors: error: no tensor in the file has the name of an input" in stderr


def test_rejects_attention_mask_that_model_lacks(workspace):
    numpy.savez(workspace.directory / "data.npz", x=SAMPLES, attention_mask=SAMPLES > 1)
    assert 'has "attention_mask", but the model has no such input' in run_evaluate(
        workspace, LINEAR_MODEL, "--data", "data.npz", expected_status=2
    )


def test_warns_about_unused_mesh_axis(workspace):
    job = ["run", workspace.write_file("model.mlir", LINEAR_MODEL), "--strategy", "strategy.json"]
    workspace.write_file("strategy.json", shard_batch("x"))
    assert "warning" not in workspace.run_command(*job).stderr
    workspace.write_file("strategy.json", shard_batch("x") | {"place": []})
    assert workspace.run_command(*job).stderr.count('no tensor is sharded along mesh axis "dp", so its 2 ranks') == 1


@pytest.mark.parametrize("flag, name", [("--load", "model.safetensors"), ("--data", "train.bin"), ("--strategy", "s")])
@pytest.mark.parametrize("kind", ["Git LFS pointer", "PyTorch .pt file"])
def test_error_identifies_unsupported_file_type(workspace, flag, name, kind):
    if kind == "Git LFS pointer":
        (workspace.directory / name).write_bytes(LFS_POINTER)
    else:
        with zipfile.ZipFile(workspace.directory / name, "w") as archive:
            archive.writestr("model/data.pkl", b"")
    assert f"{name}: error: this is a {kind}" in run_evaluate(
        workspace, TIED_WITHOUT_ALIAS, flag, name, expected_status=2
    )


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_error_identifies_utf16_text(workspace, encoding):
    (workspace.directory / "strategy.json").write_text("{}", encoding)
    assert "the file is UTF-16 text" in run_evaluate(
        workspace, LINEAR_MODEL, "--strategy", "strategy.json", expected_status=2
    )


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--steps 1", "--steps 2"], "rank 1 has a different command or different options than rank 0"),
        (["--shuffle", ""], "rank 1 has different data than rank 0"),
        (["--load 0/ckpt", ""], "rank 1 does not load the same tensors as rank 0"),
        (["--load 0/ckpt", "--load 1/ckpt"], "rank 1 does not load the same tensors as rank 0"),
        (["--load 0/ckpt --save 0/ckpt", "--load 2/ckpt --save 2/ckpt"], "rank 1 does not see the same directory"),
    ],
    ids=["steps", "data", "no-checkpoint", "other-checkpoint", "unshared-directory"],
)
def test_rejects_ranks_with_different_job_arguments(workspace, flags, message):
    """The strategy has no ZeRO, so rank 1 writes no shard and only the start-up check can detect a mismatch."""
    program = workspace.compile_program(EXAMPLES / "demo/model.mlir", shard_batch("pair"), "dp")
    for rank in range(2):
        workspace.run_command("run", program, "--steps", rank + 1, "--save", f"{rank}/ckpt")
    original_files = workspace.read_files("0/ckpt")
    job = workspace.start_ranks(
        [["run", program, "--data", "sums.safetensors", "--json", *rank_flags.split()] for rank_flags in flags]
    )
    assert job.wait_for_exit() == [2, 2]
    assert message in job.read_messages() and not parse_steps(job.read_output())
    assert workspace.read_files("0/ckpt") == original_files
