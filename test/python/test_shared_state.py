"""Tests the programs that share a trainer's state: accumulation, evaluation, outputs, buffers and background saves."""

import copy

import meshwright
import pytest
import torch
from meshwright.lib._runtime import Role
from sequence_model import ZERO3_TP_STRATEGY, SequenceModel, assert_same_weights, create_batches, train_eagerly
from torch import nn, optim

DP_STRATEGY = {
    "meshes": {"world": {"axes": ["dp"], "shape": [2]}},
    "place": [{"match": "ids", "placements": ["shard(0)"]}],
}
PIPELINE_STRATEGY = {
    "meshes": {"a": {"axes": ["dp"], "shape": [1], "ranks": [0]}, "b": {"axes": ["dp"], "shape": [1], "ranks": [1]}},
    "place": [
        {"match": "table.weight", "mesh": "a", "placements": ["replicate"]},
        {"match": "down.weight", "mesh": "b", "placements": ["replicate"]},
    ],
    "micro_batches": 2,
}
ONE_RANK_OFFLOAD = {"meshes": {"world": {"axes": ["dp"], "shape": [1]}}, "zero": {"stage": 2, "offload": True}}
STRATEGIES = [
    pytest.param({}, marks=pytest.mark.gpu, id="one"),
    pytest.param(ONE_RANK_OFFLOAD, marks=pytest.mark.gpu, id="offload"),
    pytest.param(DP_STRATEGY, id="dp"),
    pytest.param(ZERO3_TP_STRATEGY, id="zero3"),
    pytest.param(PIPELINE_STRATEGY, id="pipeline"),
]


class ReportingModel(SequenceModel):
    """Returns metrics, and keeps the mean of its last logits."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean_logits", torch.zeros(5))
        self.register_buffer("batch_count", torch.tensor(0))

    def forward(self, ids, labels):
        logits = super().forward(ids)
        loss = nn.functional.cross_entropy(logits, labels)
        if self.training:
            self.mean_logits = logits.detach().mean(0)
            self.batch_count += 1
        return {"loss": loss, "logits": logits, "accuracy": (logits.argmax(-1) == labels).float().mean()}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_accumulated_batches_match_pytorch(strategy, device, tmp_path):
    module, batches = ReportingModel(), create_batches([(4, 12), (6, 3), (6, 3), (4, 12), (6, 3), (4, 12)])
    optimizer = optim.Adam(module.parameters(), lr=0.01, eps=1e-6)
    reference, reference_optimizer = copy.deepcopy((module, optimizer))
    strategy = strategy | {"optimizer": {"clip_norm": 0.1}}
    trainer = meshwright.compile(module, batches[0], strategy, optimizer=optimizer, device=device)
    for index, group in enumerate([batches[:3], batches[3:5]]):
        totals = {"loss": 0, "accuracy": 0}
        reference.zero_grad()
        for batch, weight in zip(group, [0.5, 0.3, 0.2], strict=False):
            results = reference.train()(**batch)
            (weight * results["loss"]).backward()
            totals = {name: total + weight * results[name].item() for name, total in totals.items()}
            assert trainer.accumulate_gradients(batch, weight) == pytest.approx(results["loss"].item(), rel=2e-5)
            if index == 1:
                assert trainer.evaluate(batch) == pytest.approx(reference.eval()(**batch)["loss"].item(), rel=2e-5)
                trainer.save(tmp_path / "checkpoint")
                with pytest.raises(meshwright.InputError, match="there are accumulated gradients"):
                    trainer.step(batches[0])
        # The update reads the hyperparameters when it is applied.
        optimizer.param_groups[0]["lr"] = reference_optimizer.param_groups[0]["lr"] = 0.02 + 0.01 * index
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        reference_optimizer.step()
        step = trainer.apply_gradients()
        assert (step.number, step.grad_norm) == (index + 1, pytest.approx(norm.item(), rel=2e-5))
        assert {"loss": step.loss} | step.outputs == pytest.approx(totals, rel=2e-5)
    with pytest.raises(meshwright.InputError, match="no accumulated gradients"):
        trainer.apply_gradients()
    expected = train_eagerly(reference.train(), batches[5:], [reference_optimizer], clip_norm=0.1)
    assert [trainer.step(batches[5]).loss] == pytest.approx(expected, rel=2e-5)
    assert_same_weights(trainer, reference)


class ScaledModel(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.weight, self.dropout = nn.Parameter(torch.ones(64)), dropout
        self.register_buffer("peak", torch.tensor(0.0))

    def forward(self, x):
        y = nn.functional.dropout(x * self.weight, self.dropout, self.training)
        return {"loss": (y * torch.arange(64)).mean(), "largest": y.max(), "total": y.sum()}


def test_accumulated_batches_have_different_dropout_masks():
    batch = {"x": torch.ones(2, 64)}
    trainer = meshwright.compile(ScaledModel(dropout=0.5), batch)
    assert len({trainer.accumulate_gradients(batch) for _ in range(3)}) == 3


def test_non_finite_batch_discards_the_accumulated_gradients():
    batch = {"x": torch.ones(2, 64)}
    trainer = meshwright.compile(ScaledModel(), batch, {"optimizer": {"lr": 1}})
    with pytest.raises(meshwright.InputError, match="the weight is nan"):
        trainer.accumulate_gradients(batch, float("nan"))
    trainer.accumulate_gradients({"x": batch["x"] / 0})
    with pytest.raises(meshwright.NonFiniteError):
        trainer.apply_gradients()
    trainer.accumulate_gradients(batch, 2)
    assert trainer.apply_gradients().number == 1
    torch.testing.assert_close(trainer.state_dict()["weight"], 1 - torch.arange(64) / 32)


def test_micro_batches_report_only_outputs_that_are_sums(capfd):
    batch = {"x": torch.arange(128.0).view(2, 64)}
    assert meshwright.compile(ScaledModel(), batch).step(batch).outputs == {"largest": 127, "total": 8128}
    assert meshwright.compile(ScaledModel(), batch, {"micro_batches": 2}).step(batch).outputs == {"total": 8128}
    assert 'steps do not report the output "largest"' in capfd.readouterr().err


class NormalizedModel(nn.Module):
    """Has running statistics, and a frozen teacher that follows the student."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.student, self.norm = nn.Linear(6, 4, bias=False), nn.BatchNorm1d(4)
        self.teacher = nn.Linear(6, 4, bias=False).requires_grad_(False)

    def forward(self, ids):
        loss = (self.norm(self.student(ids)) - self.teacher(ids)).square().mean()
        if self.training:
            with torch.no_grad():
                self.teacher.weight.lerp_(self.student.weight, 0.25)
        return {"loss": loss}


@pytest.mark.parametrize("strategy", [STRATEGIES[0], pytest.param(DP_STRATEGY | {"zero": {"stage": 3}}, id="zero3")])
def test_buffers_and_frozen_weights_follow_pytorch(strategy, device):
    module, batches = NormalizedModel(), [{"ids": torch.randn(6, 6)} for _ in range(4)]
    trainer = meshwright.compile(module, batches[0], strategy | {"optimizer": {"lr": 0.1}}, device=device)
    expected = train_eagerly(module, batches, [optim.SGD(module.parameters(), lr=0.1)])
    assert [trainer.step(batch).loss for batch in batches] == pytest.approx(expected, rel=2e-5)
    trainer.gradients(batches[0])
    with pytest.raises(meshwright.NonFiniteError):
        assert trainer.step({"ids": batches[0]["ids"] / 0}).loss
    assert_same_weights(trainer, module)
    assert trainer.evaluate(batches[0]) == pytest.approx(module.eval()(**batches[0])["loss"].item(), rel=2e-5)


def test_evaluation_rejects_a_module_that_changes_a_buffer_in_eval_mode():
    module, batch = ScaledModel(), {"x": torch.ones(2, 64)}

    def increment_peak(self, _):
        self.peak.add_(1)

    module.register_forward_pre_hook(increment_peak)
    trainer = meshwright.compile(module, batch)
    trainer.step(batch)
    assert trainer.state_dict()["peak"] == 1
    with pytest.raises(meshwright.ExportError, match='changes "peak" in eval'):
        trainer.evaluate(batch)


@pytest.mark.parametrize("strategy", [*STRATEGIES[:2], *STRATEGIES[3:]])
def test_evaluation_reads_the_weights_in_place(strategy, device):
    batches = create_batches([(4, 12), (2, 20)])
    strategy = strategy | {"precision": "bf16", "optimizer": {"type": "adam", "lr": 0.05}}
    results = []
    for evaluates in (True, False):
        trainer = meshwright.compile(SequenceModel(), batches[0], strategy, device=device)
        losses = []
        for _ in range(3):
            if evaluates:
                loss = trainer.evaluate(batches[0])
                trainer.predict({"ids": batches[1]["ids"]})
            losses.append(trainer.step(batches[0]).loss)
            assert not evaluates or loss == pytest.approx(losses[-1], rel=1e-3)
        results.append(losses)
    assert results[0] == pytest.approx(results[1], rel=1e-5)
    # Only an evaluator that shares the scratch memory loses its outputs to the next step.
    trainer.evaluate(batches[0])
    trainer.step(batches[0])
    with pytest.raises(meshwright.InputError, match="no output has been computed"):
        trainer._session.read(Role.OUTPUT, "logits", torch.empty(4, 5).__dlpack__())


@pytest.mark.parametrize("strategy", [STRATEGIES[0], STRATEGIES[3]])
def test_background_save_stores_the_state_at_the_call(strategy, device, tmp_path):
    batch = create_batches([(4, 3)])[0]
    strategy = strategy | {"optimizer": {"type": "adam", "lr": 0.05}}
    trainer = meshwright.compile(SequenceModel(), batch, strategy, device=device)
    trainer.step(batch)
    trainer.save(tmp_path / "first", wait=False)
    losses = [trainer.step(batch).loss for _ in range(2)]
    trainer.wait_for_save()
    trainer.save(tmp_path / "second", wait=False)
    del trainer
    resumed = meshwright.compile(SequenceModel(), batch, strategy, device=device, load=tmp_path / "first")
    assert [resumed.step(batch).loss for _ in range(2)] == pytest.approx(losses, rel=1e-6)
    assert meshwright.compile(SequenceModel(), batch, strategy, device=device, load=tmp_path / "second").steps == 3
