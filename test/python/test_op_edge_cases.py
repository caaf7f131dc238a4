"""Tests that imported ops match PyTorch at saturation, infinities, ties and boundaries, including their errors."""

import itertools
import math
import operator

import meshwright
import pytest
import torch
import torch.nn.functional as F
from oracle import FunctionModule, assert_same_gradients
from torch import nn

INF = math.inf


class SumModule(nn.Module):
    """Returns the sum of `function(x, **inputs)` as the loss, where `x` is a parameter, and the result itself."""

    def __init__(self, function, values=(1.0,)):
        super().__init__()
        self.function = function
        self.x = nn.Parameter(torch.tensor(values, dtype=torch.float32))

    def forward(self, **inputs):
        result = self.function(self.x, **inputs)
        return {"loss": result.sum() + 0 * self.x.sigmoid().sum(), "result": result}


def compute_weighted_cross_entropy(x):
    return F.cross_entropy(x[None], torch.tensor([0]), weight=torch.ones(2))


#: Maps a case name to the function, its operand, the expected sum and the expected gradient.
GRADIENT_CASES = {
    "bce": (lambda x: F.binary_cross_entropy(x.sigmoid(), torch.ones(1)), [17], 0, [0]),
    "softplus": (F.softplus, [89], 89, [1]),
    "softplus_beta": (lambda x: F.softplus(x, beta=100), [0.9], 0.9, [1]),
    "mish": (F.mish, [100], 100, [1]),
    "selu_celu": (lambda x: F.selu(x) + F.celu(x, 0.5), [100], 205.0701, [2.050701]),
    "std": (torch.std, [1, 1], 0, [0, 0]),
    "std_of_inexact_mean": (lambda x: x.std(-1), [[0.1] * 7], 0, [[0] * 7]),
    "weighted_cross_entropy": (compute_weighted_cross_entropy, [0, -INF], 0, [0, 0]),
    "xlogy": (lambda x: torch.xlogy(x[0], x[1]), [0, -1], 0, [0, 0]),
    "hardswish": (F.hardswish, [-3, 3], 3, [0, 1]),
    "hardsigmoid": (F.hardsigmoid, [-3, 0, 3], 1.5, [0, 1 / 6, 0]),
    "relu6": (F.relu6, [0, 3, 6], 9, [0, 1, 0]),
    "expm1": (lambda x: x.expm1() * 1e6, [1e-6], 1.0000005, [1000001]),
    "sqrt_of_maximum": (lambda x: torch.maximum(x, torch.zeros(2)).sqrt(), [-1, 4], 2, [0, 0.25]),
    "logaddexp_tie": (lambda x: torch.logaddexp(x[0], x[1]), [1, 1], 1.6931472, [0.5, 0.5]),
    "smooth_l1_zero_beta": (lambda x: F.smooth_l1_loss(x, torch.zeros(2), beta=0), [0, 2], 1, [0, 0.5]),
    "cosine_similarity_below_eps": (lambda x: F.cosine_similarity(x, torch.ones(1), 0, 1), [0.5], 0.5, [0.5]),
    "weight_norm": (lambda x: torch._weight_norm(x, torch.ones(1, 1), 0), [[3, 0]], 1, [[0, 1 / 3]]),
    "float_floor_divide": (lambda x: x // 2 * torch.tensor([1, 10]), [-3, 4], 18, [0, 0]),
    "float_remainder": (lambda x: x % 2 * torch.tensor([1, 10]), [-3, 4], 1, [1, 10]),
}


@pytest.mark.parametrize("name", GRADIENT_CASES)
def test_edge_case_has_expected_value_and_gradient(name):
    function, values, expected_loss, expected_gradient = GRADIENT_CASES[name]
    trainer = meshwright.compile(SumModule(function, values), {})
    gradient = trainer.gradients({})["x"]
    torch.testing.assert_close(gradient, torch.tensor(expected_gradient, dtype=torch.float32), rtol=1e-6, atol=1e-7)
    assert trainer.evaluate({}) == pytest.approx(expected_loss, rel=1e-6, abs=1e-7)


def compute_prediction(function, **inputs):
    module = SumModule(lambda _, **operands: function(**operands))
    return meshwright.compile(module, inputs).predict(inputs)["result"]


def test_negative_integer_division_rounds_down():
    assert compute_prediction(lambda n: torch.stack([n // 2, n % 2]), n=torch.tensor([-3, 4])).tolist() == [
        [-2, 2],
        [1, 0],
    ]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integer_division_is_exact(dtype):
    limits = torch.iinfo(dtype)
    magnitudes = torch.randint(1, limits.max, (120,), dtype=dtype) >> (torch.arange(120) % (limits.bits - 1))
    numbers = [1, 2, 3, 7, 2**24 + 1, limits.max - 1, limits.max, *magnitudes.clamp(min=1).tolist()]
    numbers += [limits.min, *map(operator.neg, numbers)]
    pairs = [pair for pair in itertools.product([0, *numbers], numbers) if pair != (limits.min, -1)]
    a, b = torch.tensor(pairs, dtype=dtype).T

    def compute_divisions(a, b):
        return torch.stack([a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b)])

    assert torch.equal(compute_prediction(compute_divisions, a=a, b=b), compute_divisions(a, b))


@pytest.mark.parametrize("divisor", [0.25, 1, -2, 1024])
def test_float_division_by_power_of_two_is_exact(divisor):
    x = torch.tensor([0, 1e-30, 0.3, 1, 2.5, 3, 2**23 + 1, 2**24 + 2, 1e12, 1e30])

    def compute_divisions(x):
        return torch.stack([x // divisor, x % divisor, x.div(divisor, rounding_mode="trunc"), x.fmod(divisor)])

    assert torch.equal(
        compute_prediction(compute_divisions, x=torch.cat([x, -x])), compute_divisions(torch.cat([x, -x]))
    )


def test_integer_constants_above_2_to_the_53_are_exact():
    large_integer = 2**53 + 1

    def apply_large_constants(n):
        literals = torch.tensor([2**63 - 1, -(2**63) + 1])
        return torch.stack(
            [n + large_integer, n * large_integer, n + literals, n + torch.arange(large_integer, large_integer + 2)]
        )

    expected = [
        [large_integer, large_integer - 1],
        [0, -large_integer],
        [2**63 - 1, -(2**63)],
        [large_integer, large_integer],
    ]
    assert compute_prediction(apply_large_constants, n=torch.tensor([0, -1])).tolist() == expected


#: Maps a case name to a function of 3x3 scores and 3 indices, and whether it accepts negative indices.
INDEX_CASES = {
    "weighted_cross_entropy": (lambda x, ids: F.cross_entropy(x, ids, torch.ones(3)), False),
    "computed_label": (lambda x, ids: F.cross_entropy(x, ids * 2 - ids), False),
    "nll_loss": (lambda x, ids: F.nll_loss(x, ids), False),
    "multi_margin_loss": (lambda x, ids: F.multi_margin_loss(x, ids), False),
    "gather": (lambda x, ids: x.gather(1, ids[:, None]), False),
    "index_select": (lambda x, ids: x.index_select(1, ids), False),
    "one_hot": (lambda x, ids: x * F.one_hot(ids, 3), False),
    "index": (lambda x, ids: x[ids], True),
    "index_of_second_dimension": (lambda x, ids: x[torch.tensor([0, 1, 1]), ids], True),
    "index_into_integers": (lambda x, ids: x * torch.tensor([5, 1, 4])[ids], True),
}


@pytest.mark.parametrize("name", INDEX_CASES)
def test_out_of_range_index_fails_the_step(name):
    function, wraps_negative = INDEX_CASES[name]
    module, valid_batch = (
        FunctionModule(lambda a, b, ids: function(a + b, ids), (3, 3)),
        {"ids": torch.tensor([0, 2, 1])},
    )
    trainer = meshwright.compile(module, valid_batch)
    for index in (3, -4 if wraps_negative else -1):
        with pytest.raises(meshwright.InputError):
            _ = trainer.step({"ids": torch.tensor([0, index, 1])}).loss
    valid_batch = {"ids": torch.tensor([0, -3, -1])} if wraps_negative else valid_batch
    assert trainer.step(valid_batch).loss == pytest.approx(module(**valid_batch).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("function", "valid", "invalid"),
    [
        (lambda x, y: x * (6 // y), 3, 0),
        (lambda x, y: F.binary_cross_entropy(x * y, torch.ones(1)), 0.5, 1.5),
        (lambda x, y: F.binary_cross_entropy(x / 2, y), 1.0, -1.0),
    ],
)
def test_operand_outside_the_domain_fails_the_step(function, valid, invalid):
    module, batch = SumModule(function), {"y": torch.tensor([valid])}
    trainer = meshwright.compile(module, batch)
    with pytest.raises(meshwright.InputError):
        _ = trainer.step({"y": torch.tensor([invalid])}).loss
    assert trainer.step(batch).loss == pytest.approx(module(**batch)["loss"].item())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[torch.tensor([0, 3])], r"index 3, which is outside \[-3, 3\)"),
        (lambda x: x.gather(0, torch.tensor([-1, 0])), r"index -1, which is outside \[0, 3\)"),
        (lambda x: x * torch.arange(3).gather(0, torch.arange(1, 4)), r"index 3, which is outside \[0, 3\)"),
        (lambda x: x.long() // 0 * x, "of integers by zero"),
        (lambda x: x % 3, "not a constant power of two"),
        (lambda x: (x * 1j).real, "complex"),
        (lambda x: (x * torch.tensor([1j, 2, 3])).real, "complex64 are not supported"),
    ],
)
def test_export_rejects_invalid_constant_operand(function, message, tmp_path):
    with pytest.raises(meshwright.ExportError, match=message):
        meshwright.export(SumModule(function, [1, 2, 3]), {}, tmp_path)


@pytest.mark.parametrize(
    ("create_constant", "expected"),
    [
        (lambda: (torch.arange(3.0).expand(2, 3) + 1).view(6), [1, 2, 3, 1, 2, 3]),
        (lambda: (torch.arange(3.0).expand(2000, 3) + 1).view(-1)[2:5], [3, 1, 2]),
        (lambda: (torch.arange(3.0).expand(2, 3) + 1).as_strided((2,), (2,), 2), [3, 2]),
        (lambda: torch.view_as_real(torch.complex(torch.ones(1), torch.arange(2.0, 3)) * 1j)[0], [-2, 1]),
        (lambda: torch.tensor([math.nan, 2]).nan_to_num(5), [5, 2]),
    ],
)
def test_folded_constant_has_expected_values(create_constant, expected):
    assert compute_prediction(lambda one: one * create_constant(), one=torch.ones(1)).tolist() == expected


class WeightedClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)
        self.criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0]))

    def forward(self, x, labels):
        return self.criterion(self.linear(x), labels)


DATA_PARALLEL_STRATEGY = {
    "meshes": {"world": {"axes": ["dp"], "shape": [2]}},
    "place": [{"match": "x", "placements": ["shard(0)"]}],
}


@pytest.mark.parametrize("strategy", [{}, DATA_PARALLEL_STRATEGY])
def test_class_weight_buffer_under_micro_batches_matches_pytorch(strategy):
    module = WeightedClassifier()
    batch = {"x": torch.randn(8, 4), "labels": torch.tensor([2, 2, 2, 0, -100, -100, 1, 0])}
    assert_same_gradients(module, batch, strategy | {"micro_batches": 2}, tolerance=1e-5)


class CustomGradients(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 6)

    def forward(self, x, target):
        y = self.linear(x)
        y = F.hardswish(y) + F.mish(y).clamp(-0.2, 1) + y.std(-1, keepdim=True) + y.logsumexp(-1, keepdim=True)
        return F.binary_cross_entropy(y.maximum(x[:, :1]).sigmoid(), target) + F.huber_loss(y, target)


@pytest.mark.parametrize("dim", [0, 1])
def test_custom_gradients_under_sharding_and_micro_batches_match_pytorch(dim):
    strategy = {
        "meshes": {"world": {"axes": ["dp", "tp"], "shape": [2, 2]}},
        "place": [
            {"match": "x", "placements": ["shard(0)", "replicate"]},
            {"match": "linear.weight", "placements": ["replicate", f"shard({dim})"]},
        ],
        "micro_batches": 2,
    }
    assert_same_gradients(CustomGradients(), {"x": torch.randn(6, 4), "target": torch.rand(6, 6)}, strategy, 1e-5)
