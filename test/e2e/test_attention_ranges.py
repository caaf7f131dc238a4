"""Compares attention over key ranges, windows, biases, soft caps and sinks with PyTorch.

On a GPU, these shapes use the fused kernels.
"""

import pytest
import torch
from builder import Model, shard_dim
from torch import randn

pytestmark = pytest.mark.gpu


def create_packed_ranges(*rows, is_causal=True):
    """Returns the key ranges of rows that hold sequences of the given lengths."""
    bounds = []
    for lengths in map(torch.tensor, rows):
        ends = lengths.cumsum(0).repeat_interleave(lengths)
        begins = ends - lengths.repeat_interleave(lengths)
        bounds.append(torch.stack([begins, torch.arange(len(ends)) + 1 if is_causal else ends], -1))
    return torch.stack(bounds)[:, None].int()


def add_attention(model, query_shape, kv_head_count, *extras, key_length=None, value_dim=None, **attributes):
    """Each of `extras` is an input, or the shape of a parameter."""
    batch_size, _, query_length, head_dim = query_shape
    key_shape = [batch_size, kv_head_count, key_length or query_length, head_dim]
    name = f"attention{len(model.outputs)}"
    shapes = {"q": query_shape, "k": key_shape, "v": [*key_shape[:3], value_dim or head_dim]}
    operands = [model.parameter(f"{name}.{x}", randn(shape)) for x, shape in shapes.items()]
    for index, x in enumerate(extras):
        operands.append(model.parameter(f"{name}.{index}", randn(x)) if isinstance(x, list) else model.input(x))
    model.add_output(name, model.attention(*operands, **attributes))


def add_range_cases(model):
    rows = [1, 200, 63, 64, 24], [300, 2, 50]
    for head_dim in (24, 64, 80, 128, 256):
        add_attention(model, [2, 4, 352, head_dim], 2, create_packed_ranges(*rows))
    add_attention(model, [2, 2, 352, 128], 2, create_packed_ranges(*rows, is_causal=False))
    add_attention(model, [2, 3, 352, 192], 1, causal=True, value_dim=128)
    add_attention(model, [1, 2, 416, 256], 1, causal=True, window=100)
    add_attention(model, [1, 2, 416, 64], 2, window=33)
    # These ranges are unordered, and some are empty or exceed the keys.
    add_attention(model, [2, 2, 96, 64], 1, torch.randint(-20, 250, (2, 1, 96, 2)).int(), key_length=224)


def add_modified_score_cases(model):
    is_key = torch.arange(201) >= torch.tensor([0, 130]).view(2, 1, 1, 1)
    for head_dim in (64, 128, 256):
        add_attention(model, [2, 2, 201, head_dim], 1, is_key & (randn(201) < 1), causal=True, soft_cap=1.5)
        add_attention(model, [2, 2, 100, head_dim], 2, [2, 100, 77], key_length=77, window=60)
    add_attention(model, [2, 4, 160, 64], 2, [4], causal=True, window=40, has_sinks=True)
    add_attention(model, [2, 4, 128, 128], 2, [4], causal=True, has_sinks=True)
    # Every key of the second sample has a large negative bias.
    add_attention(model, [2, 2, 64, 32], 2, torch.tensor([0, -8192.0]).view(2, 1, 1, 1))


@pytest.mark.parametrize("add_cases", [add_range_cases, add_modified_score_cases])
@pytest.mark.parametrize(("precision", "architecture"), [("bf16", "sm_90"), ("f16", "sm_90"), ("bf16", "sm_80")])
def test_half_precision_matches_pytorch(driver, add_cases, precision, architecture):
    if driver.device == "cpu" and (precision, architecture) != ("bf16", "sm_90"):
        pytest.skip("this variant differs only on a GPU")
    model = Model()
    add_cases(model)
    strategy = {"precision": precision, "gpu_architecture": architecture}
    strategy |= {"loss_scale": {"initial": 16}} if precision == "f16" else {}
    weights = {name: w.double().requires_grad_() for name, w in model.weights.items()}
    loss, expected = model.run_reference(weights, model.data)
    loss.backward()
    actual = driver.compute_gradients(model, strategy) | driver.evaluate_outputs(model, strategy)
    errors = {
        name: ((actual[name] - tensor).norm() / tensor.norm()).item()
        for name, tensor in (expected | {name: w.grad for name, w in weights.items()}).items()
    }
    assert {name: error for name, error in errors.items() if not error <= 2e-2} == {}


def test_window_is_independent_of_query_sharding(driver):
    model = Model(x=2)
    query = model.parameter("q", randn(1, 2, 192, 32), shard_dim(2))
    key, value = (model.parameter(name, randn(1, 2, 192, 32)) for name in "kv")
    model.add_output("y", model.attention(query, key, value, causal=True, window=50))
    driver.verify_plan(model, {"precision": "bf16"})
