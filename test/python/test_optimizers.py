"""Tests `compile` with torch.optim objects: updates, schedulers, state transfer and unsupported options."""

import copy
import functools

import meshwright
import pytest
import torch
from custom_optimizers import Lion
from sequence_model import (
    ZERO3_TP_STRATEGY,
    SequenceModel,
    assert_same_weights,
    create_batches,
    train_compiled,
    train_eagerly,
)
from torch import optim
from torch.optim import lr_scheduler

pytestmark = pytest.mark.filterwarnings("error:Detected call of")

OPTIMIZERS = {
    "sgd": functools.partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.2, weight_decay=0.01),
    "nesterov": functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    "adam": functools.partial(optim.Adam, lr=0.01, weight_decay=0.01, eps=1e-6),
    "amsgrad": functools.partial(optim.AdamW, lr=0.01, betas=(0.8, 0.5), amsgrad=True, eps=1e-6),
    "rmsprop": functools.partial(optim.RMSprop, lr=0.003, momentum=0.5, centered=True, eps=1e-3),
    "adagrad": functools.partial(optim.Adagrad, lr=0.05, lr_decay=0.1, initial_accumulator_value=0.01),
    "adafactor": functools.partial(optim.Adafactor, lr=0.4, weight_decay=0.01, d=1.2, beta2_decay=-0.6),
    "lion": functools.partial(Lion, lr=0.003, weight_decay=0.1),
}
UNIFORM_BATCHES = create_batches([(4, 3)] * 6)


def create_training_objects(name):
    module = SequenceModel()
    matrices, vectors = ([x for x in module.parameters() if x.dim() == rank] for rank in (2, 1))
    optimizer = OPTIMIZERS[name]([{"params": matrices}, {"params": vectors, "lr": 0.02, "weight_decay": 0}])
    rates = [group["lr"] for group in optimizer.param_groups]
    # OneCycleLR also changes the momentum, or beta1.
    return (
        module,
        optimizer,
        lr_scheduler.OneCycleLR(optimizer, rates, 12, cycle_momentum=name not in ("adagrad", "adafactor")),
    )


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("strategy", [pytest.param({}, marks=pytest.mark.gpu), ZERO3_TP_STRATEGY], ids=["one", "zero3"])
def test_optimizer_with_scheduler_and_changing_shapes_matches_pytorch(name, strategy, device):
    batches = create_batches([(4, 12), (6, 3)] * 4)
    reference, reference_optimizer, reference_scheduler = create_training_objects(name)
    expected = train_eagerly(reference, batches, [reference_optimizer], [reference_scheduler], clip_norm=0.5)
    module, optimizer, scheduler = create_training_objects(name)
    strategy = strategy | {"optimizer": {"clip_norm": 0.5}}
    trainer = meshwright.compile(module, batches[0], strategy, optimizer=optimizer, device=device)
    assert train_compiled(trainer, batches, [scheduler]) == pytest.approx(expected, rel=2e-5)
    assert_same_weights(trainer, reference)
    actual_state, expected_state = trainer.optimizer_state_dict(), reference_optimizer.state_dict()
    assert actual_state["param_groups"] == expected_state["param_groups"]
    # Adagrad also has state for the two unused parameters.
    used_state = {index: state for index, state in expected_state["state"].items() if state.get("step", 1) > 0}
    torch.testing.assert_close(actual_state["state"], used_state, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "optimizer_class, settings",
    [
        (optim.RMSprop, {"type": "rmsprop", "lr": 0.003, "alpha": 0.9, "eps": 1e-5, "weight_decay": 0.1}),
        (optim.Adagrad, {"type": "adagrad", "lr": 0.01, "lr_decay": 0.1, "eps": 1e-5}),
        (optim.Adafactor, {"type": "adafactor", "lr": 0.01, "beta2_decay": -0.5, "d": 2.0, "weight_decay": 0.1}),
        (optim.Adam, {"type": "adam", "lr": 0.01, "betas": [0.9, 0.5], "eps": 1e-6, "amsgrad": True}),
    ],
)
def test_optimizer_in_strategy_matches_pytorch(optimizer_class, settings):
    module = SequenceModel()
    strategy = ZERO3_TP_STRATEGY | {"optimizer": settings, "zero": {"stage": 1, "axis": "dp", "offload": True}}
    trainer = meshwright.compile(module, UNIFORM_BATCHES[0], strategy)
    optimizer = optimizer_class(module.parameters(), **{key: x for key, x in settings.items() if key != "type"})
    expected = train_eagerly(module, UNIFORM_BATCHES, [optimizer])
    assert train_compiled(trainer, UNIFORM_BATCHES) == pytest.approx(expected, rel=2e-5)
    assert_same_weights(trainer, module)


@pytest.mark.gpu
@pytest.mark.parametrize("zero", [{"stage": 0}, {"stage": 1, "offload": True}], ids=["device", "offload"])
def test_several_optimizers_update_only_their_parameters(zero, device):
    module, batches = SequenceModel(), create_batches()
    optimizers = [OPTIMIZERS["sgd"](module.table.parameters()), OPTIMIZERS["adam"](module.down.parameters())]
    reference, reference_optimizers = copy.deepcopy((module, optimizers))
    strategy = {"meshes": {"world": {"axes": ["dp"], "shape": [1]}}, "zero": zero}
    trainer = meshwright.compile(module, batches[0], strategy, optimizer=optimizers, device=device)
    losses = train_compiled(trainer, batches, [lr_scheduler.ExponentialLR(x, 0.5) for x in optimizers])
    schedulers = [lr_scheduler.ExponentialLR(x, 0.5) for x in reference_optimizers]
    assert losses == pytest.approx(train_eagerly(reference, batches, reference_optimizers, schedulers), rel=2e-5)
    assert_same_weights(trainer, reference)
    assert [len(state_dict["state"]) for state_dict in trainer.optimizer_state_dict()] == [1, 2]


@pytest.mark.parametrize("name", ["sgd", "amsgrad"])
def test_training_moves_between_pytorch_and_trainer(name):
    reference = SequenceModel()
    expected = train_eagerly(reference, UNIFORM_BATCHES, [OPTIMIZERS[name](reference.parameters())])
    module = SequenceModel()
    optimizer = OPTIMIZERS[name](module.parameters())
    losses = train_eagerly(module, UNIFORM_BATCHES[:2], [optimizer])
    trainer = meshwright.compile(module, UNIFORM_BATCHES[0], ZERO3_TP_STRATEGY, optimizer=optimizer)
    losses += train_compiled(trainer, UNIFORM_BATCHES[2:4])
    trainer.copy_to(module)
    optimizer.load_state_dict(trainer.optimizer_state_dict())
    losses += train_eagerly(module, UNIFORM_BATCHES[4:], [optimizer])
    assert losses == pytest.approx(expected, rel=2e-5)


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_loading_earlier_state_repeats_training(name):
    module = SequenceModel()
    optimizer = OPTIMIZERS[name](module.parameters())
    trainer = meshwright.compile(module, UNIFORM_BATCHES[0], ZERO3_TP_STRATEGY, optimizer=optimizer)
    for _ in range(2):
        weights, state = trainer.state_dict(), trainer.optimizer_state_dict()
        expected = train_compiled(trainer, UNIFORM_BATCHES)
        optimizer.param_groups[0]["lr"] = 5
        trainer.load_state_dict(weights)
        trainer.load_optimizer_state_dict(state)
        assert train_compiled(trainer, UNIFORM_BATCHES) == expected


def test_invalid_state_is_rejected_without_a_change():
    module = SequenceModel()
    trainer = meshwright.compile(module, UNIFORM_BATCHES[0], optimizer=optim.AdamW(module.parameters()))
    trainer.step(UNIFORM_BATCHES[0])
    weights, state = trainer.state_dict(), trainer.optimizer_state_dict()
    zeros = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
    for invalid_weights, message in [
        (zeros | {"other": torch.ones(1)}, 'no weight "other"'),
        ({"up.bias": zeros["up.bias"]}, 'no "down.bias"; pass strict=False'),
        (zeros | {"up.bias": torch.ones(3)}, r'"up.bias" has the shape \[3\]; expected \[24\]'),
    ]:
        with pytest.raises(meshwright.InputError, match=message):
            trainer.load_state_dict(invalid_weights)
    for change, message in [
        (lambda x: x["state"][1].update(step=7), '"up.weight" is at step 7'),
        (lambda x: x["state"][1].pop("exp_avg"), r"expected \['exp_avg', 'exp_avg_sq'\]"),
        (lambda x: x["state"][1].update(exp_avg=torch.ones(3)), r"F32\[3\]"),
        (lambda x: x["param_groups"][0]["params"].pop(), r"sizes \[6\]; expected \[7\]"),
        (lambda x: x["param_groups"][0].update(amsgrad=True), "amsgrad=True"),
    ]:
        invalid_state = copy.deepcopy(state)
        change(invalid_state)
        with pytest.raises(meshwright.InputError, match=message):
            trainer.load_optimizer_state_dict(invalid_state)
    torch.testing.assert_close(trainer.state_dict(), weights, rtol=0, atol=0)
    torch.testing.assert_close(trainer.optimizer_state_dict()["state"], state["state"], rtol=0, atol=0)


@pytest.mark.parametrize(
    "create_optimizer, strategy, message",
    [
        (lambda module: optim.LBFGS(module.parameters()), {}, "cannot compile LBFGS.step"),
        (lambda module: optim.SGD(module.parameters(), maximize=True), {}, "maximize=True"),
        (lambda module: optim.SGD(SequenceModel().parameters()), {}, "not in the module's state_dict"),
        (lambda module: [optim.SGD(module.parameters()), optim.Adam([module.up.bias])], {}, '"up.bias" is in .* twice'),
        (lambda module: optim.SGD(module.parameters()), {"optimizer": {"lr": 1}}, 'sets "optimizer.lr"'),
    ],
)
def test_compile_rejects_unsupported_optimizer(create_optimizer, strategy, message):
    module = SequenceModel()
    with pytest.raises(meshwright.InputError, match=message):
        meshwright.compile(module, UNIFORM_BATCHES[0], strategy, optimizer=create_optimizer(module))


def test_step_rejects_changes_that_need_another_program():
    module = SequenceModel()
    optimizer = optim.SGD(module.up.parameters(), lr=0.1)
    trainer = meshwright.compile(module, UNIFORM_BATCHES[0], optimizer=optimizer)
    group = optimizer.param_groups[0]
    for key, value in [("momentum", 0.9), ("lr", float("nan")), ("weight_decay", -1.0)]:
        original_value, group[key] = group[key], value
        with pytest.raises(meshwright.InputError, match=f"parameter group 0 has {key}={value}"):
            trainer.step(UNIFORM_BATCHES[0])
        group[key] = original_value
    with (
        optimizer.register_step_post_hook(lambda *arguments: None),
        pytest.raises(meshwright.InputError, match="step hook"),
    ):
        trainer.step(UNIFORM_BATCHES[0])
    assert trainer.step(UNIFORM_BATCHES[0]).number == 1
    optimizer.add_param_group({"params": module.down.parameters()})
    with pytest.raises(meshwright.InputError, match="2 parameter groups, but was compiled with 1"):
        trainer.step(UNIFORM_BATCHES[0])
