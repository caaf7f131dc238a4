"""Tests that padding a Hugging Face batch keeps its loss, or is rejected."""

import meshwright
import pytest
import torch
import transformers
from meshwright.padding import pad_batch
from tiny_models import create_batch_for_model, create_tiny_model


def create_classifier(**config_overrides):
    return transformers.LlamaForSequenceClassification(create_tiny_model("llama", **config_overrides).config)


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_padding_keeps_language_model_loss(name):
    model, batch = create_tiny_model(name), create_batch_for_model(name, padded=True)
    batch["position_ids"] = torch.arange(8).expand(4, 8)
    padded_batch = pad_batch(batch, 13, model.config)
    assert {tensor.shape for tensor in padded_batch.values()} == {(4, 13)}
    torch.testing.assert_close(model(**padded_batch).loss, model(**batch).loss)


@pytest.mark.parametrize("labels", [torch.tensor([0, 7, 3, 1]), torch.ones(4, 8)])
def test_padding_keeps_classification_loss(labels):
    model = create_classifier(pad_token_id=5, num_labels=8)
    batch = create_batch_for_model("llama", padded=True) | {"labels": labels}
    torch.testing.assert_close(model(**pad_batch(batch, 13, model.config)).loss, model(**batch).loss)


@pytest.mark.parametrize(
    ("changes", "length", "message"),
    [
        ({"attention_mask": None}, 9, 'no "attention_mask"'),
        ({"start_positions": torch.zeros(4)}, 9, 'a batch that has "start_positions"'),
        ({"logits_to_keep": 1}, 9, 'a batch that has "logits_to_keep"'),
        ({"token_weights": torch.ones(4, 8)}, 9, 'the padding value of "token_weights" is unknown'),
        ({"labels": torch.zeros(4, dtype=torch.int64)}, 9, "config.pad_token_id"),
        ({"labels": torch.zeros(4, 3, dtype=torch.int64)}, 9, '"labels" has the length 3'),
        ({}, 7, "has the length 8; expected at most 7"),
    ],
)
def test_padding_that_could_change_the_loss_is_rejected(changes, length, message):
    with pytest.raises(meshwright.InputError, match=message):
        pad_batch(create_batch_for_model("llama", padded=True) | changes, length, transformers.LlamaConfig())
