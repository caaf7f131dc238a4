"""Tests optimizers that are imported from their `step` method, Muon, and weights that start to train on resume."""

import copy
import functools

import meshwright
import pytest
import torch
from custom_optimizers import GroupCounterAdam, Lion
from sequence_model import (
    ZERO3_TP_STRATEGY,
    SequenceModel,
    assert_same_weights,
    create_batches,
    train_compiled,
    train_eagerly,
)
from torch import optim

BATCHES = create_batches([(4, 3)] * 8)
OFFLOAD_STRATEGY = ZERO3_TP_STRATEGY | {"zero": {"stage": 2, "axis": "dp", "offload": True}, "micro_batches": 2}


@pytest.mark.parametrize(
    "create_optimizer, strategy",
    [
        (GroupCounterAdam, OFFLOAD_STRATEGY),
        # RAdam's update has another formula from the sixth step on.
        (functools.partial(optim.RAdam, lr=0.02, betas=(0.9, 0.99), foreach=False), {}),
        (functools.partial(optim.Adadelta, lr=2.0, weight_decay=0.1), {}),
    ],
    ids=["group-counter", "radam", "adadelta"],
)
def test_imported_optimizer_matches_pytorch_across_a_resume(create_optimizer, strategy, tmp_path):
    reference = SequenceModel()
    reference_optimizer = create_optimizer(reference.parameters())
    expected = train_eagerly(reference, BATCHES, [reference_optimizer])
    losses, checkpoint = [], None
    for batches in (BATCHES[:3], BATCHES[3:]):
        module = SequenceModel()
        optimizer = create_optimizer(module.parameters())
        trainer = meshwright.compile(module, BATCHES[0], strategy, optimizer=optimizer, load=checkpoint)
        losses += train_compiled(trainer, batches)
        trainer.save(checkpoint := tmp_path / "checkpoint")
    assert losses == pytest.approx(expected, rel=2e-5)
    assert_same_weights(trainer, reference)
    actual_state, expected_state = trainer.optimizer_state_dict(), reference_optimizer.state_dict()
    assert actual_state["param_groups"] == expected_state["param_groups"]
    torch.testing.assert_close(actual_state["state"], expected_state["state"], rtol=1e-3, atol=1e-5)


def test_imported_optimizer_verifies():
    module = SequenceModel()
    result = meshwright.verify(module, BATCHES[0], ZERO3_TP_STRATEGY, optimizer=GroupCounterAdam(module.parameters()))
    assert result.largest_error <= result.tolerance


def create_optimizer_class(update):
    class UserOptimizer(Lion):
        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for parameter in group["params"]:
                    update(parameter, self.state[parameter])

    return UserOptimizer


@pytest.mark.parametrize(
    "update, message",
    [
        (lambda x, state: x.sub_(x.grad / x.grad.norm()), "linalg_vector_norm is not supported; expected an element"),
        (lambda x, state: x.add_(torch.randn_like(x)), "randn_like is not supported"),
        (lambda x, state: state.setdefault("sum", torch.zeros(x.shape)).add_(x.grad), "torch.zeros_like"),
        (lambda x, state: state.update(rate=state.get("rate", 1) / 2), 'changing "rate" in each step'),
    ],
)
def test_optimizer_that_is_not_element_wise_is_rejected(update, message):
    module = SequenceModel()
    with pytest.raises(meshwright.InputError, match=f"cannot compile UserOptimizer.step.*{message}"):
        meshwright.compile(module, BATCHES[0], optimizer=create_optimizer_class(update)(module.parameters()))


def create_muon_and_adamw(module, **options):
    matrices = [module.up.weight, module.down.weight]
    others = [x for x in module.parameters() if all(x is not matrix for matrix in matrices)]
    return [optim.Muon(matrices, lr=0.02, **options), optim.AdamW(others, lr=0.01, eps=1e-6)]


@pytest.mark.parametrize(
    "strategy, options",
    [
        pytest.param({}, {}, marks=pytest.mark.gpu),
        (ZERO3_TP_STRATEGY, {"adjust_lr_fn": "match_rms_adamw", "nesterov": False}),
        (OFFLOAD_STRATEGY, {"ns_steps": 3}),
    ],
    ids=["one", "zero3", "offload"],
)
def test_muon_with_scheduler_and_changing_shapes_follows_pytorch(strategy, options, device):
    batches, reference, module = create_batches([(4, 12), (6, 3)] * 3), SequenceModel(), SequenceModel()
    reference_optimizers, optimizers = (create_muon_and_adamw(x, **options) for x in (reference, module))
    reference_schedulers, schedulers = (
        [optim.lr_scheduler.ExponentialLR(x, 0.8) for x in group] for group in (reference_optimizers, optimizers)
    )
    expected = train_eagerly(reference, batches, reference_optimizers, reference_schedulers)
    trainer = meshwright.compile(module, batches[0], strategy, optimizer=optimizers, device=device)
    # The iteration runs in bf16, so a different last bit of a gradient can change an update by 2^-8.
    assert train_compiled(trainer, batches, schedulers) == pytest.approx(expected, rel=2**-8)
    for name in ("up.weight", "down.weight"):
        start, actual, end = module.state_dict()[name], trainer.state_dict()[name], reference.state_dict()[name]
        assert (actual - end).norm() < 0.03 * (end - start).norm()
    actual_state, expected_state = trainer.optimizer_state_dict()[0], reference_optimizers[0].state_dict()
    torch.testing.assert_close(actual_state["state"], expected_state["state"], rtol=0.03, atol=1e-4)


@pytest.mark.parametrize("source", ["checkpoint", "optimizer"])
def test_unfrozen_weight_starts_its_own_bias_correction(source, tmp_path):
    def create_module(frozen_name):
        module = SequenceModel()
        module.get_submodule(frozen_name).requires_grad_(False)
        return module, optim.Adam(module.parameters(), lr=0.01, eps=1e-6)

    reference, reference_optimizer = create_module("up")
    train_eagerly(reference, BATCHES[:3], [reference_optimizer])
    module, optimizer = create_module("up")
    if source == "checkpoint":
        trainer = meshwright.compile(module, BATCHES[0], optimizer=optimizer)
        train_compiled(trainer, BATCHES[:3])
        trainer.save(checkpoint := tmp_path / "first")
        module, optimizer = create_module("table")
    else:
        (module, optimizer), checkpoint = copy.deepcopy((reference, reference_optimizer)), None
        module.requires_grad_().table.requires_grad_(False)
    reference.requires_grad_().table.requires_grad_(False)
    expected = train_eagerly(reference, BATCHES[3:], [reference_optimizer])

    trainer = meshwright.compile(module, BATCHES[0], ZERO3_TP_STRATEGY, optimizer=optimizer, load=checkpoint)
    losses = train_compiled(trainer, BATCHES[3:5])
    trainer.save(tmp_path / "second")
    module, optimizer = create_module("table")
    trainer = meshwright.compile(module, BATCHES[0], optimizer=optimizer, load=tmp_path / "second")
    losses += train_compiled(trainer, BATCHES[5:])
    assert losses == pytest.approx(expected, rel=2e-5)
    assert_same_weights(trainer, reference)
    assert [int(x["step"]) for x in trainer.optimizer_state_dict()["state"].values()] == [5, 5, 8, 8]
