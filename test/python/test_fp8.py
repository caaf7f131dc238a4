"""Trains Hugging Face models in FP8 through `Trainer`."""

import meshwright
import pytest
import torch
from oracle import compute_global_norm, compute_gradients, compute_loss
from test_compaction import DATA_PARALLEL, create_batch, create_model

FP8 = {"precision": "fp8", "fp8": {"min_width": 0}}


def create_small_model(lora_rank=0):
    return create_model("qwen3", lora_rank, head_dim=32, hidden_size=64, initializer_range=0.03)


def compute_gradient_error(trainer, model, batch):
    expected, actual = compute_gradients(model, compute_loss(model, batch)), trainer.gradients(batch)
    return compute_global_norm({name: actual[name] - x for name, x in expected.items()}) / compute_global_norm(expected)


@pytest.mark.gpu
@pytest.mark.parametrize("lora_rank", [0, 16])
def test_gradients_are_within_the_rounding_error_of_fp8(device, lora_rank):
    model, batch = create_small_model(lora_rank), create_batch("right", [150, 41, 77, 9])
    trainer = meshwright.compile(model, batch, FP8 | {"memory": {"round_frozen_weights": True}}, device=device)
    # The lower bound shows that the layers are quantized.
    assert 0.03 < compute_gradient_error(trainer, model, batch) < torch.finfo(torch.float8_e5m2).eps


@pytest.mark.parametrize("plan", [{}, DATA_PARALLEL | {"zero": {"stage": 3}}])
def test_shapes_accumulation_and_evaluation_share_the_scales(plan):
    model, batches = create_small_model(), [create_batch("right", x) for x in ([30, 12], [90, 80, 70, 60])]
    trainer = meshwright.compile(model, batches[0], FP8 | plan | {"optimizer": {"type": "adamw", "lr": 1e-3}})
    for batch in batches:
        trainer.accumulate_gradients(batch, weight=0.5)
    assert not trainer.apply_gradients().skipped
    assert not any(trainer.step(batch).skipped for batch in batches)
    model.load_state_dict(trainer.state_dict())
    assert trainer.evaluate(batches[0]) == pytest.approx(compute_loss(model, batches[0]).item(), rel=1e-3)


def test_loading_weights_recalibrates_the_scales():
    model, batch = create_small_model(lora_rank=4), create_batch("right")
    trainer = meshwright.compile(model, batch, FP8)
    trainer.step(batch)
    model.load_state_dict({name: x * 30 if "v_proj.base" in name else x for name, x in model.state_dict().items()})
    trainer.load_state_dict(model.state_dict())
    step = trainer.step(batch)
    assert not step.skipped
    assert step.loss == pytest.approx(compute_loss(model, batch).item(), rel=1e-2)
