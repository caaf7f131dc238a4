"""Tests that `meshwright run` trains on samples of varying length as PyTorch does on padded batches."""

import json

import meshwright
import pytest
import torch
from command_line import run_meshwright
from oracle import train_in_pytorch
from test_compaction import PLANS, create_model
from tiny_models import VOCABULARY_SIZE

BATCH_SIZE, MAX_LENGTH = 4, 160
#: The third batch needs a larger program than the others.
LENGTHS = [(23, 4, 17, 9), (2, 30, 11, 5), (160, 150, 90, 120), (8, 8, 21, 3)]
STRATEGY = {"optimizer": {"type": "adamw", "lr": 1e-2, "clip_norm": 1.0}}


def pad_samples(samples):
    def pad_rows(rows, value):
        return torch.tensor([row + [value] * (MAX_LENGTH - len(row)) for row in rows])

    return {
        "input_ids": pad_rows([x["input_ids"] for x in samples], 0),
        "attention_mask": pad_rows([[1] * len(x["input_ids"]) for x in samples], 0),
        "labels": pad_rows([x.get("labels", x["input_ids"]) for x in samples], -100),
    }


def format_samples(samples):
    return "".join(json.dumps(sample) + "\n" for sample in samples)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Returns the directory of the exported model and its data, the samples, and PyTorch's losses."""
    directory, model = tmp_path_factory.mktemp("project"), create_model("llama", num_hidden_layers=2)
    rows = [torch.randint(VOCABULARY_SIZE, (length,)).tolist() for lengths in LENGTHS for length in lengths]
    samples = [{"input_ids": x, "labels": [-100] * (len(x) // 2) + x[len(x) // 2 :], "source": "test"} for x in rows]
    batches = [pad_samples(samples[start : start + BATCH_SIZE]) for start in range(0, len(samples), BATCH_SIZE)]
    meshwright.export(model, batches[0], directory)
    (directory / "data.jsonl").write_text(format_samples(samples))
    return directory, samples, train_in_pytorch(model, batches, lr=1e-2)[1]


def run_training(directory, strategy, *arguments, data="data.jsonl"):
    (directory / "strategy.json").write_text(json.dumps(STRATEGY | strategy))
    options = ["--strategy", "strategy.json", "--data", data, "--json"]
    return run_meshwright(directory, "run", "model.mlir", *options, *arguments)


def train_from_weights(directory, strategy, *arguments, step_count=4, **options):
    arguments = ("--load", "weights.safetensors", "--steps", str(step_count), *arguments)
    return parse_output(run_training(directory, strategy, *arguments, **options))


def parse_output(process):
    """Returns the losses and the summary."""
    assert process.returncode == 0, process.stderr
    *steps, summary = map(json.loads, process.stdout.splitlines())
    return [step["loss"] for step in steps], summary


@pytest.mark.parametrize("plan", PLANS)
def test_losses_match_pytorch(project, plan):
    directory, _, expected = project
    assert train_from_weights(directory, PLANS[plan])[0] == pytest.approx(expected, rel=1e-4)


def test_padding_takes_no_memory(project):
    directory, _, expected = project
    packed, padded = (train_from_weights(directory, {"compact_tokens": x}, step_count=2) for x in (True, False))
    assert padded[0] == pytest.approx(expected[:2], rel=1e-4)
    assert packed[1]["arena_bytes"] < padded[1]["arena_bytes"] / 2


@pytest.mark.gpu
def test_resumed_and_traced_run_continues_with_the_same_losses(project, device, tmp_path):
    directory, _, expected = project
    losses, _ = train_from_weights(directory, {}, "--device", device, "--save", tmp_path / "checkpoint", step_count=2)
    assert losses == pytest.approx(expected[:2], rel=1e-4)
    arguments = ["--device", device, "--load", tmp_path / "checkpoint", "--steps=2", "--trace", tmp_path / "trace.json"]
    assert parse_output(run_training(directory, {}, *arguments))[0] == pytest.approx(expected[2:], rel=1e-4)
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_labels_default_to_tokens_in_a_file_saved_on_windows(project, tmp_path):
    directory, samples, _ = project
    samples = [{"input_ids": sample["input_ids"]} for sample in samples[:BATCH_SIZE]]
    (tmp_path / "x.jsonl").write_text(format_samples(samples) + "\n", encoding="utf-8-sig", newline="\r\n")
    expected = create_model("llama", num_hidden_layers=2)(**pad_samples(samples)).loss.item()
    losses, _ = train_from_weights(directory, {}, step_count=1, data=tmp_path / "x.jsonl")
    assert losses == pytest.approx([expected], rel=1e-4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("[1, 2]", "x.jsonl:5: error: the line is a JSON array"),
        ('{"input_ids": [1, 2', "x.jsonl:5"),
        ('{"labels": [1, 2]}', 'lacks "input_ids"'),
        ('{"input_ids": [1, 2.5]}', "is not a 64-bit integer"),
        ('{"input_ids": [1, 2], "position_ids": [0, 1]}', 'has "position_ids", but the model has no such input'),
        (json.dumps({"input_ids": [1] * 161}), "has 161 elements, but the model has 160"),
        ('{"input_ids": [1, 99, 2]}', "holds the index 99"),
        ('{"input_ids": [1, 2, 3], "labels": [1, 2]}', '"labels" has 2 elements, but "input_ids" has 3'),
    ],
)
def test_invalid_sample_names_the_cause(project, tmp_path, line, message):
    directory, samples, _ = project
    (tmp_path / "x.jsonl").write_text(format_samples(samples[:BATCH_SIZE]) + line)
    process = run_training(directory, {}, "--load", "weights.safetensors", "--steps", "2", data=tmp_path / "x.jsonl")
    assert process.returncode != 0 and message in process.stderr
