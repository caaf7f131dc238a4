"""Compares the results and gradients of every op with PyTorch. The ops of a family share one model."""

import math
import re

import pytest
import torch
from builder import Model, create_floats, shard_dim
from driver import ROOT, assert_close
from torch import randint, randn

pytestmark = pytest.mark.gpu

UNARY_OPS = [
    "negate",
    "abs",
    "square",
    "exp",
    "sin",
    "cos",
    "tanh",
    "erf",
    "sigmoid",
    "relu",
    "silu",
    "gelu",
    "softplus",
]
POSITIVE_DOMAIN_OPS = ["sqrt", "rsqrt", "log"]
BINARY_OPS = ["add", "subtract", "multiply", "divide", "maximum", "minimum"]


def add_case(model, name, *operands, **attributes):
    """Adds the op `name` to `model`, with its results as outputs.

    An operand is a list (the shape of a random parameter), an f32 tensor (a parameter) or another tensor (an input).
    """
    label = f"{name}{len(model.outputs)}"

    def add_operand(index, x):
        x = randn(x) if isinstance(x, list) else x
        return model.parameter(f"{label}.{index}", x) if x.dtype == torch.float32 else model.input(x)

    results = model.add_op(name, *(add_operand(*operand) for operand in enumerate(operands)), **attributes)
    for index, y in enumerate(results if isinstance(results, list) else [results]):
        model.add_output(f"{label}:{index}", y)


def create_small_integers(*shape):
    """Returns f32 values from -2 to 2, so that ties and zeros are frequent."""
    return randint(-2, 3, shape).float()


def add_unary_ops(model):
    for name in UNARY_OPS:
        add_case(model, name, 2 * randn(7, 19))
    for name in POSITIVE_DOMAIN_OPS:
        add_case(model, name, randn(3, 37).exp())
    for name in ("abs", "relu"):
        add_case(model, name, create_small_integers(33))
    add_case(model, "gelu", 2 * randn(131), approximate="tanh")
    add_case(model, "scale", [5, 3], by=-0.3)
    for exponent in (-1.5, 0.5, 2.5):
        add_case(model, "pow", randn(17).exp(), exponent=exponent)
    for exponent in (0, 1, 2, 3):
        add_case(model, "pow", create_small_integers(17), exponent=exponent)
    add_case(model, "pow", [17], exponent=-2)
    add_case(model, "dropout", [9], p=0.0)
    add_case(model, "detach", [9])
    add_case(model, "detach", [9], [9])


def add_binary_ops(model):
    for name in BINARY_OPS:
        add_case(model, name, [5, 13], [5, 13])
        add_case(model, name, [3, 1, 7], [5, 1])
    add_case(model, "multiply", [], [4, 1031])
    add_case(model, "add", [1031, 3], [3])
    for name in ("maximum", "minimum"):
        add_case(model, name, create_small_integers(40), create_small_integers(40))
    add_case(model, "select", randn(5, 1) > 0, [5, 9], [9])


def add_integer_and_mask_ops(model):
    a, b = randint(-9, 9, (5, 7)), randint(-9, 9, (7,))
    for name in ("add", "subtract", "multiply", "maximum", "minimum"):
        add_case(model, name, a, b)
    for name in ("negate", "abs", "sum", "max", "min", "argmax"):
        add_case(model, name, a.int())
    for predicate in ("eq", "ne", "lt", "le", "gt", "ge"):
        add_case(model, "compare", a, b, **{"is": predicate})
        add_case(model, "compare", create_small_integers(11), create_small_integers(11), **{"is": predicate})
    add_case(model, "not", a > 0)
    add_case(model, "and", a > 0, b > 0)
    add_case(model, "or", a > 0, b > 0)
    add_case(model, "select", a > 0, a, b)
    for dtype in (torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool):
        add_case(model, "cast", 9 * randn(21), dtype=dtype)
    for x in (a, a.int(), a > 0, randn(9).bfloat16(), randn(9).half()):
        add_case(model, "cast", x, dtype=torch.float32)
    add_case(model, "constant", value=-2.5, shape=[3, 5], dtype=torch.float32)
    add_case(model, "constant", value=7, shape=[3], dtype=torch.int64)
    add_case(model, "iota", shape=[3, 5, 2], dtype=torch.float32, dim=1)
    add_case(model, "iota", shape=[3, 5], dtype=torch.int64, dim=-1)


def add_reduction_ops(model):
    for name in ("sum", "mean", "max", "min"):
        add_case(model, name, [5, 7, 3])
        add_case(model, name, [5, 7, 3], dims=[0, -1], keepdim=True)
        add_case(model, name, [3, 70001], dims=[1])
        add_case(model, name, [4099, 5], dims=[0])
        add_case(model, name, create_small_integers(4, 9, 2), dims=[1])
    add_case(model, "argmax", create_small_integers(5, 9, 3), dim=1)
    add_case(model, "argmax", [3, 70001])


def add_normalization_ops(model):
    for shape in ([2, 3, 7], [130, 64], [3, 1025], [2, 40003]):
        add_case(model, "layer_norm", shape, shape[-1:], shape[-1:])
        add_case(model, "rms_norm", shape, shape[-1:])
        add_case(model, "softmax", shape)
        add_case(model, "log_softmax", shape)
    add_case(model, "layer_norm", randn(4, 33) + 10, eps=0.1)
    add_case(model, "layer_norm", [4, 33], [33])
    add_case(model, "rms_norm", [4, 33], eps=0.1)
    add_case(model, "softmax", randn(3, 5, 4) + 1000, dim=1)
    add_case(model, "log_softmax", [5, 4], dim=0)
    add_case(model, "softmax", create_floats([0, -math.inf, 1], [-math.inf, 2, 2]))


def add_matmul_ops(model):
    add_case(model, "adapted_linear", [2, 5, 7], [6, 7], [2, 7], [6, 2], [6], scale=0.5)
    for transpose_a in (False, True):
        for transpose_b in (False, True):
            a, b = [7, 5] if transpose_a else [5, 7], [3, 7] if transpose_b else [7, 3]
            add_case(model, "matmul", a, b, transpose_lhs=transpose_a, transpose_rhs=transpose_b)
            add_case(model, "matmul", [2, *a], [2, *b], transpose_lhs=transpose_a, transpose_rhs=transpose_b)
    add_case(model, "matmul", [2, 1, 5, 7], [3, 7, 4])
    add_case(model, "matmul", [2, 3, 5, 7], [7, 4])
    add_case(model, "matmul", [5, 7], [2, 7, 1])
    add_case(model, "matmul", [5, 1], [1, 4])
    add_case(model, "linear", [2, 33, 257], [65, 257], [65])
    add_case(model, "linear", [7], [3, 7])
    add_case(model, "linear", [5, 7], [1, 7], [1])


def add_shape_ops(model):
    add_case(model, "reshape", [4, 6], shape=[3, 1, 8])
    add_case(model, "reshape", [1, 1], shape=[])
    add_case(model, "broadcast", [3, 1], shape=[2, 3, 5])
    add_case(model, "transpose", [2, 3, 5, 7], dims=[2, 0, 3, 1])
    add_case(model, "transpose", [67, 129], dims=[1, 0])
    for dim in (0, 1, -1):
        add_case(model, "slice", [7, 7, 7], dim=dim, start=2, end=5)
        add_case(model, "split", [7, 7, 7], dim=dim, sizes=[1, 4, 2])
    add_case(model, "split", [3, 12], dim=1, sizes=[4, 4, 4])
    add_case(model, "concat", [2, 3], [2, 1], [2, 9], dim=1)
    add_case(model, "concat", [2, 3], [2, 3], dim=0)


def add_index_ops(model):
    add_case(model, "embedding", randint(11, (5, 9)), [11, 7])
    add_case(model, "embedding", randint(4, (300,)).int(), [5, 64], padding_idx=2)
    add_case(
        model, "select_tokens", [2, 3, 5], torch.tensor([[2, 0], [1, -1]]), torch.tensor([[1, -1, 0], [-1, 0, -1]])
    )
    add_case(model, "check_index", torch.tensor([0, 6, -100]), limit=7, ignore_index=-100)
    labels = randint(13, (3, 5))
    for reduction in ("mean", "sum", "none"):
        add_case(model, "cross_entropy", [3, 5, 13], labels, reduction=reduction)
        partly_ignored_labels = labels.masked_fill(labels % 3 == 0, -100)
        add_case(model, "cross_entropy", [3, 5, 13], partly_ignored_labels, reduction=reduction, label_smoothing=0.1)
    add_case(model, "cross_entropy", [3, 5, 13], labels.int(), ignore_index=int(labels[0, 0]))
    add_case(model, "cross_entropy", [3, 50257], randint(50257, (3,)))
    add_case(model, "cross_entropy", randn(4, 9) + 1000, randint(9, (4,)))
    add_case(model, "cross_entropy", create_floats([0, -math.inf, 1]), torch.tensor([2]))


def add_attention_ops(model):
    q, k = [2, 4, 5, 6], [2, 4, 7, 6]
    mask_with_empty_row = (randn(2, 1, 5, 7) > 0).index_fill(2, torch.tensor([3]), False)
    add_case(model, "attention", q, k, [2, 4, 7, 3], scale=0.7)
    add_case(model, "attention", q, k, k, causal=True)
    add_case(model, "attention", q, [2, 2, 7, 6], [2, 2, 7, 6])
    add_case(model, "attention", q, k, k, mask_with_empty_row)
    add_case(model, "attention", q, k, k, [4, 5, 7], causal=True)
    add_case(model, "attention", [1, 2, 301, 8], [1, 1, 301, 8], [1, 1, 301, 8], causal=True)
    add_case(model, "attention", q, k, k, window=2)
    add_case(model, "attention", q, k, k, mask_with_empty_row, causal=True, window=3)
    add_case(model, "attention", q, k, k, randint(8, (2, 1, 5, 2)).int())
    add_case(model, "attention", q, k, k, [4, 5, 7], [4], causal=True, soft_cap=0.7, has_sinks=True)
    add_case(model, "attention", q, k, k, mask_with_empty_row, causal=True, finite_mask=True)
    add_case(model, "sequence_mask", torch.tensor([[0, 1, 2, 0, 1, 1], [4, 5, 7, 8, 9, 0]]))
    add_case(model, "rotary", [2, 3, 9, 8])
    add_case(model, "rotary", [2, 3, 9, 8], randint(50, (2, 1, 9, 1)))
    add_case(model, "rotary", [17, 6], base=500.0)


def add_ordering_ops(model):
    for shape in ((3, 9), (2, 1100)):
        keys = randint(7, shape).float().masked_fill(randint(9, shape) == 0, math.nan)
        add_case(model, "argsort", keys, descending=shape[0] == 2, count=shape[1] - 1)
    add_case(model, "argsort", randint(5, (4, 3, 20)), descending=True, count=2)
    add_case(model, "cumsum", [3, 7])
    add_case(model, "cumsum", [2, 300])
    add_case(model, "cumsum", randint(9, (5000,)))
    for length, count, width in ((5, 9, 1), (200, 300, 1), (6, 4, 11)):
        indices = randint(length, (2, count))
        add_case(model, "gather", indices, [2, length, width])
        add_case(model, "scatter", indices, [2, count, width], shape=[2, length, width])
        for maximum in (False, True):
            add_case(
                model, "scatter", indices, randint(2**40, (2, count, width)), shape=[2, length, width], maximum=maximum
            )


def add_expert_ops(model):
    add_case(model, "grouped_linear", [2, 150, 7], [4, 5, 7], randint(5, (2, 150)))
    add_case(model, "experts", [2, 9, 6], randint(3, (2, 9, 2)), [2, 9, 2], [4, 10, 6], [4, 6, 5])
    add_case(model, "experts", [7, 6], randint(4, (7, 3)), [7, 3], [4, 10, 6], [4, 6, 5], [4, 10], interleaved=True)


OP_FAMILIES = [
    add_unary_ops,
    add_binary_ops,
    add_integer_and_mask_ops,
    add_reduction_ops,
    add_normalization_ops,
    add_matmul_ops,
    add_shape_ops,
    add_index_ops,
    add_attention_ops,
    add_ordering_ops,
    add_expert_ops,
]


def build_model(*families):
    model = Model()
    for add_ops in families:
        add_ops(model)
    return model


@pytest.mark.parametrize("add_ops", OP_FAMILIES)
def test_outputs_and_gradients_match_pytorch(driver, add_ops):
    driver.check_step(build_model(add_ops))


def test_every_op_has_a_test_case():
    tablegen_source = "".join(path.read_text() for path in (ROOT / "dialects/nn/ops").glob("*.td"))
    defined = set(re.findall(r'def Nn_\w+Op\s*: \w+<"(\w+)"', tablegen_source))
    tested = set(re.findall(r"= nn\.(\w+)", str(build_model(*OP_FAMILIES))))
    optimizers = {"sgd", "adam", "adamw", "rmsprop", "adagrad", "adafactor", "muon", "custom_update"}
    assert defined - tested == {"input", "call", "repeat"} | optimizers


def check_outputs(driver, model, **tolerances):
    model.add_loss_term(model.sum(model.parameter("w", randn(1))))
    assert_close(driver.evaluate_outputs(model), model.run_reference(model.weights, model.data)[1], **tolerances)


def test_extreme_values_match_pytorch(driver):
    model = Model()
    magnitudes = create_floats(0, 1e-15, 1e-4, 0.5, 3, 9, 20, 80, 1e4, 1e9, math.inf, math.nan)
    values = torch.cat([magnitudes, -magnitudes])
    x, finite = model.input(values), model.input(values[values.isfinite()])
    for name in UNARY_OPS + POSITIVE_DOMAIN_OPS:
        # silu and gelu compute x * gate(x), so PyTorch's result at infinity depends on its implementation.
        model.outputs[name] = model.add_op(name, finite if name in ("silu", "gelu") else x)
    model.outputs["tanh gelu"] = model.gelu(finite, approximate="tanh")
    for name in BINARY_OPS:
        model.outputs[name] = model.add_op(name, model.reshape(x, shape=[24, 1]), x)
    for predicate in ("eq", "ne", "lt", "ge"):
        model.outputs[predicate] = model.compare(model.reshape(x, shape=[24, 1]), x, **{"is": predicate})
    for name in ("max", "min", "argmax"):
        rows = create_floats([-math.inf] * 3, [1, math.inf, -math.inf], [1, math.nan, 2])
        attributes = {"dim": 1} if name == "argmax" else {"dims": [1]}
        model.outputs[name] = model.add_op(name, model.input(rows), **attributes)
    check_outputs(driver, model, rtol=1e-5, atol=1e-6)


def test_gelu_has_f32_accuracy(driver):
    model = Model()
    model.outputs = {"gelu": model.gelu(model.input(torch.linspace(-12, 12, 24001)))}
    check_outputs(driver, model, rtol=2e-7, atol=2e-7)


def test_sin_and_cos_are_accurate_for_large_angles(driver):
    model = Model()
    angles = model.input(randn(2000) * torch.logspace(0, 9, 2000))
    model.outputs = {"sin": model.sin(angles), "cos": model.cos(angles)}
    check_outputs(driver, model, rtol=0, atol=1e-6)


def test_rotary_is_accurate_at_large_positions(driver):
    """An f32 angle near 8192 has a rounding error of up to 2^-10, in PyTorch too."""
    model = Model()
    model.outputs["y"] = model.rotary(model.input(torch.rand(8192, 16)))
    check_outputs(driver, model, rtol=0, atol=2**-9)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_keep_rate_and_scale(driver, p):
    model = Model()
    w = model.parameter("w", torch.rand(300, 301))
    model.add_loss_term(model.sum(model.multiply(model.dropout(w, p=p), model.input(torch.ones(300, 301)))))
    actual = driver.compute_gradients(model)
    keep_mask = actual["w"] != 0
    expected_loss = (model.weights["w"].double() * keep_mask).sum() / (1 - p)
    assert_close(actual, {"w": keep_mask / (1 - p), "loss": expected_loss})
    assert abs(keep_mask.double().mean() - (1 - p)) < 4 * math.sqrt(p * (1 - p) / keep_mask.numel())


@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_fused_attention_dropout_mask_matches_f32(driver, precision):
    model = Model()

    def add_attention(query_length, key_length, head_dim, *mask, heads=(4, 2), sample_operand=randn, **attributes):
        shapes = [3, heads[0], query_length, head_dim], *[[3, heads[1], key_length, head_dim]] * 2
        operands = [model.parameter(f"w{len(model.weights)}", sample_operand(shape)) for shape in shapes]
        y = model.attention(*operands, *map(model.input, mask), p=0.25, **attributes)
        model.add_loss_term(model.sum(model.multiply(y, model.input(randn(shapes[0])))))

    add_attention(128, 128, 64, causal=True)
    add_attention(32, 160, 128)
    add_attention(160, 96, 40, randn(4, 160, 96) > 0, causal=True)
    add_attention(96, 96, 80, torch.arange(96) >= torch.tensor([0, 70, 96]).view(3, 1, 1, 1))
    add_attention(32, 2080, 8)
    add_attention(96, 64, 32, randn(4, 96, 64), causal=True, soft_cap=2.0)
    add_attention(64, 64, 256, window=20)
    # Without grouped queries, the Hopper backward kernel runs. A sliding window masks entire tiles on both sides.
    distance = torch.arange(352)[:, None] - torch.arange(352)
    add_attention(352, 352, 64, distance.abs() < 40, heads=(12, 12))
    add_attention(352, 352, 16, distance < 70, heads=(2, 2), causal=True)
    add_attention(96, 224, 24, torch.arange(224) < torch.tensor([0, 70, 224]).view(3, 1, 1, 1), heads=(2, 2))
    # Widely spread scores change the online softmax's maximum often. Small integers are exact in half precision.
    add_attention(64, 256, 32, scale=0.5, sample_operand=lambda shape: torch.randint(-3, 4, shape).float())
    scale = {"loss_scale": {"initial": 16}} if precision == "f16" else {}
    actual, expected = (
        driver.compute_gradients(model, {"precision": precision} | scale),
        driver.compute_gradients(model),
    )
    for name in model.weights:
        assert (actual[name] - expected[name]).norm() <= 2e-2 * expected[name].norm(), name


@pytest.mark.parametrize("sharded_dim", [0, 1])
def test_fused_attention_dropout_is_independent_of_sharding(driver, sharded_dim):
    model = Model(x=2)
    q, k, v = (model.parameter(name, randn(3, 3, 64, 32), shard_dim(sharded_dim)) for name in "qkv")
    model.add_loss_term(
        model.sum(model.multiply(model.attention(q, k, v, p=0.25, causal=True), model.input(randn(3, 3, 64, 32))))
    )
    driver.verify_plan(model, {"precision": "bf16"})


def test_attention_uses_same_dropout_mask_in_forward_and_backward(driver):
    """V is the identity, so the output equals the attention probabilities after dropout.

    The gradient of V then reveals the dropout mask, which the PyTorch reference reuses.
    """
    size, p, model = 24, 0.25, Model()
    identity = torch.eye(size).view(1, 1, size, size)
    q, k = (model.parameter(name, randn(1, 1, size, 8)) for name in "qk")
    y = model.attention(q, k, model.parameter("v", identity), p=p)
    model.add_loss_term(model.sum(model.multiply(y, model.input(identity, name="c"))))
    keep_mask = driver.compute_gradients(model)["v"].mT != 0
    assert abs(keep_mask.double().mean() - (1 - p)) < 4 * math.sqrt(p * (1 - p) / keep_mask.numel())

    model.data["c"] = torch.rand(1, 1, size, size)
    q, k, v = (model.weights[name].double().requires_grad_() for name in "qkv")
    loss = (((q @ k.mT / math.sqrt(8)).softmax(-1) * keep_mask / (1 - p)) @ v * model.data["c"]).sum()
    loss.backward()
    assert_close(driver.compute_gradients(model), {"q": q.grad, "k": k.grad, "v": v.grad, "loss": loss})


@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_half_precision_matches_pytorch(driver, precision):
    """On a GPU, these attention shapes use the fused kernels."""
    model = build_model(add_matmul_ops)
    add_case(model, "attention", [2, 4, 128, 64], [2, 2, 128, 64], [2, 2, 128, 64], causal=True)
    add_case(model, "attention", [2, 2, 37, 16], [2, 2, 53, 16], [2, 2, 53, 16])
    # Left padding masks entire key tiles, and masks every key for some queries.
    padding = torch.arange(256) >= torch.tensor([0, 150, 256]).view(3, 1, 1, 1)
    for causal in (False, True):
        add_case(model, "attention", [3, 4, 256, 64], [3, 2, 256, 64], [3, 2, 256, 64], padding, causal=causal)
    for shape in ([37, 40], [1, 2, 37, 40], [2, 2, 37, 40]):
        add_case(model, "attention", [2, 2, 37, 16], [2, 2, 40, 16], [2, 2, 40, 16], randn(shape) > 0)
    strategy = {"precision": precision}
    if precision == "f16":
        strategy["loss_scale"] = {"initial": 16}
    weights = {name: w.double().requires_grad_() for name, w in model.weights.items()}
    loss, expected = model.run_reference(weights, model.data)
    loss.backward()
    actual = driver.compute_gradients(model, strategy) | driver.evaluate_outputs(model, strategy)
    for name, expected_tensor in (expected | {name: w.grad for name, w in weights.items()}).items():
        assert (actual[name] - expected_tensor).norm() <= 2e-2 * expected_tensor.norm(), name


def test_initial_weights_follow_their_distributions(driver):
    model, shape = Model(), torch.zeros(200, 500)
    for init in ("zeros", "ones", "constant(2.5)", "uniform(1.0, 3.0)", "normal(1.0, 2.0)"):
        model.add_output(init, model.parameter(init.partition("(")[0], shape, init=init))
    w = driver.run_training(model, {"optimizer": {"lr": 0}}).state
    assert_close(w, {"zeros": shape, "ones": shape + 1, "constant": shape + 2.5}, rtol=0)
    quantiles = (torch.arange(shape.numel()) + 0.5) / shape.numel()
    for cdf_values in ((w["uniform"] - 1) / 2, torch.special.ndtr((w["normal"] - 1) / 2)):
        # Kolmogorov-Smirnov test at significance level 0.001.
        assert (cdf_values.flatten().sort().values - quantiles).abs().max() < 1.95 / shape.numel() ** 0.5
