"""Tests that forward hooks are traced and gradient hooks are rejected."""

import meshwright
import pytest
import torch
from oracle import FunctionModule, assert_same_gradients
from tiny_models import create_batch_for_model, create_tiny_model
from torch import nn
from torch.nn.modules import module as global_hooks

BATCH = {"x": torch.ones(1)}


class ScaleModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(1, 1, bias=False)
        nn.init.constant_(self.linear.weight, 2)

    def forward(self, x):
        return self.linear(x).sum()


def ignore_arguments(*arguments):
    return None


@pytest.mark.parametrize(
    ("get_register_function", "message"),
    [
        (lambda module: module.linear.weight.register_hook, 'parameter "linear.weight" has a gradient hook'),
        (lambda module: module.linear.weight.register_post_accumulate_grad_hook, '"linear.weight" has a gradient hook'),
        (lambda module: module.linear.register_full_backward_hook, 'module "linear" has a backward hook'),
        (lambda module: module.linear.register_backward_hook, 'module "linear" has a backward hook'),
        (lambda module: module.register_full_backward_pre_hook, 'module "ScaleModule" has a backward hook'),
        (lambda module: global_hooks.register_module_full_backward_hook, "a global module backward hook"),
        (lambda module: global_hooks.register_module_full_backward_pre_hook, "a global module backward hook"),
    ],
)
def test_rejects_registered_gradient_hook(get_register_function, message, tmp_path):
    module = ScaleModule()
    with get_register_function(module)(ignore_arguments), pytest.raises(meshwright.ExportError, match=message):
        meshwright.export(module, BATCH, tmp_path)
    meshwright.export(module, BATCH, tmp_path)


@pytest.mark.parametrize(
    ("call_autograd", "message"),
    [
        (lambda h, a: h.register_hook(torch.neg), "a gradient hook"),
        (lambda h, a: a.register_post_accumulate_grad_hook(ignore_arguments), "a gradient hook"),
        (lambda h, a: h.grad_fn.register_prehook(ignore_arguments), "a gradient hook"),
        (lambda h, a: h.grad_fn.next_functions[0][0].register_hook(ignore_arguments), "a gradient hook"),
        (lambda h, a: h.sum().backward(retain_graph=True), r"calling backward\(\) in forward"),
        (lambda h, a: torch.autograd.grad(h.sum(), a, create_graph=True), "calling torch.autograd.grad"),
    ],
)
def test_rejects_autograd_call_in_forward(call_autograd, message, tmp_path):
    def forward(a, b):
        h = a * b
        call_autograd(h, a)
        return h

    with pytest.raises(meshwright.ExportError, match=rf"test_hooks.py:\d+: {message}"):
        meshwright.export(FunctionModule(forward), {}, tmp_path)


def test_forward_hooks_run_once_per_module_call():
    module = ScaleModule()
    module.linear.register_forward_pre_hook(lambda module, arguments: arguments[0] * 3)
    module.register_forward_hook(lambda module, arguments, result: result + 1)
    with global_hooks.register_module_forward_hook(lambda module, arguments, result: result * 10):
        assert module(**BATCH).item() == 601
        trainer = meshwright.compile(module, BATCH)
        assert module(**BATCH).item() == 601
    assert trainer.gradients(BATCH)["linear.weight"].item() == 300
    assert trainer.step(BATCH).loss == 601


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_hook_matches_pytorch():
    module = ScaleModule()
    module.linear = nn.utils.weight_norm(nn.Linear(3, 2))
    assert_same_gradients(module, {"x": torch.randn(4, 3)})


def test_lora_with_gradient_checkpointing_matches_pytorch():
    peft = pytest.importorskip("peft")
    base = create_tiny_model("llama", num_hidden_layers=1, use_cache=False)
    base.gradient_checkpointing_enable()
    base.enable_input_require_grads()
    module = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False)).train()
    assert_same_gradients(module, create_batch_for_model("llama"))
