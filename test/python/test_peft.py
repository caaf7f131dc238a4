"""Tests that peft adapters, and preference tuning against the base model, match PyTorch's losses and gradients."""

import contextlib

import meshwright
import peft
import pytest
import torch
from meshwright.importer import import_model
from oracle import FunctionModule, assert_same_gradients, compute_gradients, compute_relative_errors
from tiny_models import create_batch_for_model, create_tiny_model
from torch import nn


def create_adapted_model(**options):
    """Returns a one-layer Llama with an adapter whose weights are random, so that each of them has a gradient."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(create_tiny_model("llama", num_hidden_layers=1), config).train()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


@pytest.mark.parametrize("options", [{"use_rslora": True}, {"use_dora": True}], ids=["rslora", "dora"])
def test_adapter_matches_pytorch(options):
    assert_same_gradients(create_adapted_model(**options), create_batch_for_model("llama", padded=True))


def test_dora_does_not_multiply_by_an_identity_matrix():
    model = import_model(create_adapted_model(use_dora=True), create_batch_for_model("llama")).training
    assert "48x48x" not in model.text and not model.constants


class DropoutProbe(nn.Module):
    """Adds a term to the loss whose gradient with respect to `probes` is the scaled mask of each dropout layer."""

    def __init__(self, model, shape):
        super().__init__()
        self.model = model
        self.dropouts = [module for module in model.modules() if isinstance(module, nn.Dropout)]
        self.probes = nn.Parameter(torch.zeros(len(self.dropouts), *shape))

    def forward(self, **batch):
        masks = []
        with contextlib.ExitStack() as stack:
            for dropout in self.dropouts:
                stack.enter_context(dropout.register_forward_hook(lambda _, __, y: masks.append(y != 0)))
            return self.model(**batch).loss + (self.probes * torch.stack(masks)).sum()


@pytest.mark.parametrize("use_dora", [False, True])
def test_adapter_dropout_matches_pytorch_with_the_same_masks(use_dora):
    model = create_adapted_model(lora_dropout=0.25, use_dora=use_dora, target_modules=["q_proj", "up_proj"])
    batch = create_batch_for_model("llama")
    module = DropoutProbe(model, (4, 8, 32))
    trainer = meshwright.compile(module, batch)
    actual = trainer.gradients(batch)
    masks = actual.pop("probes")
    assert masks.mean().item() == pytest.approx(0.75, abs=0.05) and not torch.equal(*masks)
    for dropout, mask in zip(module.dropouts, masks, strict=True):
        dropout.register_forward_hook(lambda _, inputs, __, mask=mask: inputs[0] * mask / 0.75)
    loss = model(**batch).loss
    assert max(compute_relative_errors(actual, compute_gradients(module, loss)).values()) < 1e-4
    assert trainer.step(batch).loss == pytest.approx(loss.item(), rel=1e-4)


class PreferenceLoss(nn.Module):
    """The DPO loss of a batch whose first half is preferred to its second half."""

    def __init__(self, model, is_no_grad_outer, is_reference_first):
        super().__init__()
        self.model, self.is_no_grad_outer, self.is_reference_first = model, is_no_grad_outer, is_reference_first

    def compute_log_probabilities(self, input_ids, attention_mask):
        logits = self.model(input_ids=input_ids, attention_mask=attention_mask).logits[:, :-1]
        selected = logits.log_softmax(-1).gather(-1, input_ids[:, 1:, None]).squeeze(-1)
        return (selected * attention_mask[:, 1:]).sum(-1)

    def compute_reference(self, *inputs):
        contexts = [torch.no_grad(), self.model.disable_adapter()]
        outer, inner = contexts if self.is_no_grad_outer else reversed(contexts)
        with outer, inner:
            return self.compute_log_probabilities(*inputs)

    def forward(self, input_ids, attention_mask):
        if self.is_reference_first:
            reference = self.compute_reference(input_ids, attention_mask)
        policy = self.compute_log_probabilities(input_ids, attention_mask)
        if not self.is_reference_first:
            reference = self.compute_reference(input_ids, attention_mask)
        chosen, rejected = (policy - reference).chunk(2)
        return -nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()


@pytest.mark.parametrize(
    ("is_no_grad_outer", "is_reference_first", "options"),
    [
        (False, False, {}),
        (False, True, {"modules_to_save": ["lm_head"]}),
        (True, False, {"use_dora": True}),
        (True, True, {}),
    ],
)
def test_dpo_matches_pytorch(is_no_grad_outer, is_reference_first, options):
    model = create_adapted_model(target_modules=["q_proj", "down_proj"], **options)
    batch = create_batch_for_model("llama", padded=True)
    del batch["labels"]
    assert_same_gradients(PreferenceLoss(model, is_no_grad_outer, is_reference_first), batch)


def test_temporarily_frozen_parameter_has_no_gradient_from_that_use():
    def compute_product(a, b):
        first = a.sin()
        a.requires_grad = False
        second = a.float() * b * (3 if a.requires_grad else 2)
        a.requires_grad_()
        return first + second + a.cos()

    assert_same_gradients(FunctionModule(compute_product), {})


def test_temporarily_unfrozen_parameter_is_rejected():
    def compute_product(a, b):
        product = a.requires_grad_() * b
        a.requires_grad_(False)
        return product

    module = FunctionModule(compute_product)
    module.a.requires_grad_(False)
    with pytest.raises(meshwright.ExportError, match=r"test_peft.py:\d+: changing a parameter's requires_grad"):
        import_model(module, {})
