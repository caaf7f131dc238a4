"""Tests that the recorder gives the model that torch.export gives, and defers to torch.export where it cannot."""

import functools
from unittest import mock

import meshwright
import peft
import pytest
import torch
import transformers
from meshwright.importer import import_model
from oracle import FunctionModule, assert_same_gradients
from tiny_models import TINY_SIZES, VOCABULARY_SIZE, create_batch_for_model, create_tiny_model
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode


def forbid_torch_export():
    return mock.patch("torch.export.export", side_effect=AssertionError("the recorder did not cover the module"))


def assert_same_model_as_torch_export(module, batch):
    with forbid_torch_export():
        recorded = import_model(module, batch, supplies_weights=True)
    with mock.patch("meshwright.importer.tracing.record_program", return_value=None):
        exported = import_model(module, batch, supplies_weights=True)
    assert recorded.training.text == exported.training.text
    assert recorded.evaluation == exported.evaluation
    torch.testing.assert_close(recorded.training.constants, exported.training.constants, rtol=0, atol=0)


def create_gemma3():
    config = transformers.Gemma3TextConfig(
        **TINY_SIZES,
        vocab_size=VOCABULARY_SIZE,
        head_dim=8,
        sliding_window=4,
        layer_types=["sliding_attention", "full_attention"],
    )
    return transformers.Gemma3ForCausalLM(config)


def create_llama_with_one_adapter():
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], layers_to_transform=[1], lora_dropout=0.1)
    return peft.get_peft_model(create_tiny_model("llama"), config)


def create_gpt2_scaled_by_layer_index():
    return create_tiny_model("gpt2", scale_attn_by_inverse_layer_idx=True)


@pytest.mark.parametrize(
    "create_module", [create_gemma3, create_llama_with_one_adapter, create_gpt2_scaled_by_layer_index]
)
def test_hugging_face_model_equals_that_of_torch_export(create_module):
    assert_same_model_as_torch_export(create_module().train(), create_batch_for_model("llama", padded=True))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(12, 12)
        self.dropout = nn.Dropout(0.5)
        self.factor = 2.0
        self.table = torch.randn(12, 12)
        self.register_buffer("offset", torch.randn(12), persistent=False)

    def forward(self, x):
        return self.dropout(self.linear(x) @ self.table) * self.factor + self.offset


class Stack(nn.Module):
    def __init__(self, layer_count):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(layer_count)))

    def forward(self, x):
        return self.blocks(x).sum()


def test_differences_between_layers_are_preserved():
    module = Stack(6)
    module.blocks[1].factor = 3.0
    module.blocks[2].register_forward_hook(lambda _module, _inputs, output: output.tanh())
    module.blocks[3].linear.weight = module.blocks[0].linear.weight
    module.blocks[4].eval()
    module.blocks[5].requires_grad_(False)
    assert_same_model_as_torch_export(module, {"x": torch.ones(2, 12)})


def test_equal_layers_add_no_shape_inference():
    def count_inferred_ops(layer_count):
        dispatch = FakeTensorMode.dispatch
        with mock.patch.object(FakeTensorMode, "dispatch", autospec=True, side_effect=dispatch) as spy:
            import_model(Stack(layer_count), {"x": torch.ones(2, 12)}, supplies_weights=True)
        return sum(call.args[1] is torch.ops.aten.addmm.default for call in spy.call_args_list)

    assert count_inferred_ops(8) == count_inferred_ops(2) > 0


def test_changed_constant_is_read_by_the_next_import():
    mask = torch.ones(4, 4, dtype=torch.bool).tril()
    module = FunctionModule(lambda a, b: nn.functional.scaled_dot_product_attention(a, b, b, mask))
    assert "causal = true" in import_model(module, {}).training.text
    mask.numpy()[0, 3] = True
    assert "causal = true" not in import_model(module, {}).training.text


def accumulate_in_place(a, b):
    total = torch.ones(a.shape)
    total += a
    alias = total.to(torch.float32)
    total.mul_(b.detach()).relu_()
    return alias + b


def test_in_place_ops_and_aliased_operands_are_recorded():
    module = FunctionModule(lambda a, b: accumulate_in_place(a, b) + a.type_as(a) * a.type_as(b) * b)
    with forbid_torch_export():
        assert_same_gradients(module, {})


def read_view_after_write(a, b):
    product = a * b
    view = product.transpose(0, 1)
    product.add_(a)
    return view


def read_base_after_write_in_exception_handler(a, b):
    product = a * b
    product[0].mul_(3)
    try:
        return product + 1
    except BaseException:
        return a * b


def branch_on_autograd_history(a, b):
    product = a * b
    return product if product.is_leaf else product.sin()


@pytest.mark.parametrize(
    "function", [read_view_after_write, read_base_after_write_in_exception_handler, branch_on_autograd_history]
)
def test_function_that_needs_torch_export_matches_pytorch(function):
    assert_same_gradients(FunctionModule(function), {})


def test_lru_cache_keeps_no_tensor_of_a_trace():
    get_positions = functools.cache(lambda length: torch.arange(length))
    assert_same_gradients(FunctionModule(lambda a, b: read_view_after_write(a * get_positions(6), b)), {})


def test_autograd_function_without_ops_is_rejected():
    class ReverseGradient(torch.autograd.Function):
        forward = staticmethod(lambda _context, x: x)
        backward = staticmethod(lambda _context, gradient: -gradient)

    with pytest.raises(meshwright.ExportError, match=r"torch\.autograd\.Function is not supported"):
        import_model(FunctionModule(lambda a, b: ReverseGradient.apply(a * b)), {})
