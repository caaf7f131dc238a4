"""Tests pretrained models on a page of the docs. They download 1 GB, so they run only if MESHWRIGHT_PRETRAINED=1."""

import os
from pathlib import Path

import meshwright
import pytest
import torch
import transformers
from oracle import compute_gradients, compute_relative_errors, create_adamw_strategy, train_in_pytorch
from tiny_models import create_dp_tp_strategy

MODELS = {
    "gpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "bert": ("google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
    "llama": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
}
TRAINING_TEXT_PATH = Path(__file__).parents[2] / "docs/reference/commands.md"
LEARNING_RATE = 2e-5

pytestmark = pytest.mark.skipif(not os.environ.get("MESHWRIGHT_PRETRAINED"), reason="MESHWRIGHT_PRETRAINED is not set")


def load_model(name):
    repository, class_name = MODELS[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    sequences = torch.tensor(tokenizer(TRAINING_TEXT_PATH.read_text()).input_ids[: 20 * 2 * 32]).view(20, 2, 32)
    batches = [{"input_ids": ids, "labels": ids} for ids in sequences]
    if name == "bert":
        is_masked = torch.arange(32) % 6 == 3
        for batch, ids in zip(batches, sequences, strict=True):
            batch["input_ids"] = ids.masked_fill(is_masked, tokenizer.mask_token_id)
            batch["labels"] = ids.masked_fill(~is_masked, -100)
    return getattr(transformers, class_name).from_pretrained(repository, dtype=torch.float32), batches


@pytest.mark.parametrize("name", MODELS)
def test_pretrained_gradients_match_pytorch(name):
    """Asserts against a reference whose loss is computed in f64, and only prints the error against f32.

    PyTorch's f32 cross-entropy over a large vocabulary has a gradient error of up to 5e-4.
    """
    module, (batch, *_) = load_model(name)
    loss = module(**batch).loss
    references = {"f32": compute_gradients(module, loss)}
    logits, labels = module(batch["input_ids"]).logits.double(), batch["labels"]
    if name != "bert":
        logits, labels = logits[:, :-1], labels[:, 1:]
    references["f64"] = compute_gradients(module, torch.nn.functional.cross_entropy(logits.mT, labels))

    for strategy_name, strategy in {"one rank": {}, "dp=2, tp=2": create_dp_tp_strategy(name)}.items():
        trainer = meshwright.compile(module, batch, strategy)
        actual = trainer.gradients(batch)
        errors = {
            precision: compute_relative_errors(actual, expected).values() for precision, expected in references.items()
        }
        loss_error = abs(trainer.step(batch).loss / loss.item() - 1)
        print(
            f"{name}, {strategy_name}: loss {loss_error:.1e},",
            *(f"{precision} {max(values):.1e}" for precision, values in errors.items()),
        )
        assert loss_error <= 1e-4
        assert max(errors["f64"]) <= 1e-4


@pytest.mark.parametrize("name", MODELS)
def test_pretrained_losses_match_pytorch_for_twenty_steps(name):
    module, batches = load_model(name)
    expected = train_in_pytorch(module, batches, LEARNING_RATE)[1]
    trainer = meshwright.compile(module, batches[0], create_dp_tp_strategy(name) | create_adamw_strategy(LEARNING_RATE))
    losses = [trainer.step(batch).loss for batch in batches]
    print(f"{name}: max relative loss error {max(abs(a / b - 1) for a, b in zip(losses, expected, strict=True)):.1e}")
    assert losses == pytest.approx(expected, rel=1e-4)
