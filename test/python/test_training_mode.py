"""Tests that evaluation matches the module after `module.eval()`."""

import json
from unittest import mock

import meshwright
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from command_line import run_meshwright
from meshwright.importer.tracing import Trace
from tiny_models import create_batch_for_model, create_tiny_model
from torch import nn

BATCH = {"x": torch.ones(2)}
SGD_STRATEGY = {"optimizer": {"type": "sgd", "lr": 0.1}}


class ModeDependentModule(nn.Module):
    """The loss is w * w in training, and 1.5 * w * temperature in evaluation."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(2.0))
        self.temperature = nn.Parameter(torch.tensor(10.0))
        self.register_buffer("table", torch.linspace(1, 2, 256), persistent=False)

    def forward(self, x):
        if self.training:
            return (self.w * self.w * x).mean()
        scores = self.w * self.temperature * x
        return {"loss": (scores[:, None] * self.table).mean(), "scores": scores}


class ScaledFunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.w = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return self.function(self, self.w * x).mean()


def test_evaluate_uses_eval_branch_traced_at_compile_time():
    module = ModeDependentModule()
    trainer = meshwright.compile(module, BATCH, SGD_STRATEGY)
    assert module.training
    module.to("meta").forward = None
    assert trainer.evaluate(BATCH) == pytest.approx(30)
    assert trainer.step(BATCH).loss == pytest.approx(4)
    torch.testing.assert_close(trainer.predict(BATCH), {"loss": torch.tensor(24.0), "scores": torch.full((2,), 16.0)})


def test_override_of_train_is_applied():
    class TrainOverrideModule(ScaledFunctionModule):
        factor = 1

        def train(self, mode=True):
            self.factor = 1 if mode else 3
            return super().train(mode)

    module = TrainOverrideModule(lambda self, h: h * self.factor)
    trainer = meshwright.compile(module, BATCH)
    assert (trainer.evaluate(BATCH), trainer.step(BATCH).loss, module.factor, module.training) == (6, 2, 1, True)


def test_unsupported_eval_branch_fails_only_evaluation(tmp_path):
    module = ScaledFunctionModule(lambda self, h: h if self.training else h[h > 0])
    trainer = meshwright.compile(module, BATCH)
    with pytest.raises(meshwright.ExportError, match=r"in eval\(\) mode"):
        trainer.evaluate(BATCH)
    assert trainer.step(BATCH).loss == 2
    meshwright.export(module, BATCH, tmp_path)
    assert "nn.training_only" in (tmp_path / "model.mlir").read_text()
    assert "// cannot export ScaledFunctionModule in eval() mode" in (tmp_path / "evaluate.mlir").read_text()


def test_command_line_evaluates_only_the_eval_model(tmp_path):
    meshwright.export(ModeDependentModule(), BATCH, tmp_path)
    safetensors.torch.save_file(BATCH, tmp_path / "data.safetensors")
    data_flags = ["--data", "data.safetensors", "--json"]
    training = run_meshwright(
        tmp_path, "run", "model.mlir", "--load", ".", "--steps", "1", "--save", "saved", *data_flags
    )
    assert training.returncode == 0, training.stderr
    rejected = run_meshwright(tmp_path, "evaluate", "model.mlir", "--load", ".", *data_flags)
    assert (rejected.returncode, "evaluate.mlir" in rejected.stderr) == (2, True)
    for load, tolerance in [(".", 1e-5), ("saved", 0.1)]:
        process = run_meshwright(tmp_path, "evaluate", "evaluate.mlir", "--load", load, *data_flags)
        assert json.loads(process.stdout.splitlines()[0])["loss"] == pytest.approx(30, abs=tolerance)


def test_export_does_not_overwrite_user_written_evaluation_model(tmp_path):
    path = tmp_path / "evaluate.mlir"
    meshwright.export(ModeDependentModule(), BATCH, tmp_path)
    meshwright.export(ModeDependentModule().eval(), BATCH, tmp_path)
    assert path.read_text() == (tmp_path / "model.mlir").read_text()
    path.write_text("// Written by the user.\n")
    with pytest.raises(meshwright.ExportError, match="which it did not write"):
        meshwright.export(ModeDependentModule(), BATCH, tmp_path)
    assert path.read_text() == "// Written by the user.\n"


def count_traces(module, batch, directory):
    with mock.patch("meshwright.importer.Trace", wraps=Trace) as trace:
        meshwright.export(module, batch, directory)
    return trace.call_count


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_hugging_face_model_is_traced_once(name, tmp_path):
    assert (
        count_traces(create_tiny_model(name, num_hidden_layers=1).train(), create_batch_for_model(name), tmp_path) == 1
    )
    assert not (tmp_path / "evaluate.mlir").exists()


@pytest.mark.parametrize(
    ("function", "trace_count", "differs"),
    [
        (lambda self, h: F.dropout(h, 0.5, self.training), 1, False),
        (lambda self, h: F.dropout(h, 0.5) if self.training else h, 2, False),
        (lambda self, h: F.dropout(h * self.training, 0.5, training=self.training), 2, True),
    ],
)
def test_evaluation_model_is_written_only_if_it_differs(function, trace_count, differs, tmp_path):
    assert count_traces(ScaledFunctionModule(function), BATCH, tmp_path) == trace_count
    assert (tmp_path / "evaluate.mlir").exists() == differs
    assert ("nn.training_only" in (tmp_path / "model.mlir").read_text()) == differs
