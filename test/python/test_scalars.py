"""Tests that scalar arguments may change between steps, and how many programs that compiles."""

import dataclasses
import math
from unittest import mock

import meshwright
import numpy
import pytest
import torch
from meshwright import program_source
from oracle import FunctionModule, compute_gradients
from sequence_model import (
    ZERO3_TP_STRATEGY,
    SequenceModel,
    assert_same_weights,
    create_batches,
    train_compiled,
    train_eagerly,
)

X = torch.linspace(-1, 1, 6)


@pytest.fixture
def compile_program(monkeypatch):
    """Counts the compilations that produce a program."""
    original = program_source.compile_program
    counter = mock.Mock(wraps=original)

    def dispatch_call(files, arguments):
        return (original if "--describe-packing" in arguments else counter)(files, arguments)

    monkeypatch.setattr(program_source, "compile_program", dispatch_call)
    return counter


def assert_same_results(function, values):
    """Compares the gradients for each of `values`, the first of which is the example's."""
    module = FunctionModule(function)
    trainer = meshwright.compile(module, {"x": X, "t": values[0]})
    for value in values:
        expected = compute_gradients(module, module(x=X, t=value))
        torch.testing.assert_close(trainer.gradients({"x": X, "t": value}), expected, rtol=1e-5, atol=1e-6)


class AnnealedModel(SequenceModel):
    def forward(self, ids, labels, temperature, weight):
        logits = super().forward(ids) / temperature
        loss = (1 - weight) * torch.nn.functional.cross_entropy(logits, labels)
        return {"loss": loss + weight / ids.shape[1] * logits.square().mean()}


def test_annealed_floats_match_pytorch_with_one_program_per_shape(compile_program):
    batches = create_batches([(4, 12), (4, 3)] * 4)
    for index, batch in enumerate(batches):
        batch |= {"temperature": 2 * 0.8**index, "weight": numpy.cos(index) / 2}
    module, reference = AnnealedModel(), AnnealedModel()
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    trainer = meshwright.compile(module, batches[0], ZERO3_TP_STRATEGY | {"micro_batches": 2}, optimizer=optimizer)
    expected = train_eagerly(reference, batches, [torch.optim.SGD(reference.parameters(), 0.1)])
    assert train_compiled(trainer, batches) == pytest.approx(expected, rel=1e-5)
    assert compile_program.call_count == 3
    assert_same_weights(trainer, reference)
    for batch in batches[1::2]:
        assert trainer.evaluate(batch) == pytest.approx(reference(**batch)["loss"].item(), rel=1e-5)
    assert compile_program.call_count == 4


def update_in_place(a, b, x, t):
    result = a * x
    result /= t
    result[:, 1] += t
    return result + b


FLOAT_USES = {
    "arithmetic": (lambda a, b, x, t: (t - a) * x + t / (b * b + 1) - abs(-t) ** 2 * a + 2**t * b, 2),
    "double_precision": (lambda a, b, x, t: a * ((t + 1e9) - 1e9) + b, 2),
    "selection": (lambda a, b, x, t: torch.where(x > t, a, t) + b.clamp(max=t) * a.masked_fill(x < 0, t), 2),
    "integer_tensor": (lambda a, b, x, t: a * (torch.arange(6) * t) + b * ((x > 0) * t), 2),
    "half_precision": (lambda a, b, x, t: a * (x.bfloat16() * t) + b * (x[1].bfloat16() * t), 2),
    "in_place": (update_in_place, 2),
    "isinstance": (lambda a, b, x, t: a * t + b if isinstance(t, float) and not torch.is_tensor(t) else a - b, 2),
    "branch": (lambda a, b, x, t: a * t + b if t > 0.5 else a + b * max(t, 0.1), 3),
    "math_function": (lambda a, b, x, t: a * math.exp(t) + b * t, 5),
    "exponent": (lambda a, b, x, t: a.abs() ** t + b, 5),
    "exact_type": (lambda a, b, x, t: a * t + b if type(t) is float else a - b, 5),
    "scalar_parameter": (lambda a, b, x, t: torch.add(a, b, alpha=t), 5),
    "tensor_constructor": (lambda a, b, x, t: a * torch.tensor(t) + b, 5),
}


@pytest.mark.parametrize("name", FLOAT_USES)
def test_changing_float_matches_pytorch(name, compile_program, caplog):
    function, program_count = FLOAT_USES[name]
    assert_same_results(function, [1.0, 0.7, 0.3, 0.9, 0.15, 0.7, 1.0])
    assert compile_program.call_count == program_count
    assert caplog.text.count('needs "t" as a constant') == (program_count == 5)


def test_only_the_float_that_needs_a_constant_is_specialized(compile_program):
    values = [(1.0, 1.0), (0.5, 0.9), (0.5, 0.8), (0.5, 0.7)]
    assert_same_results(lambda a, b, x, t: a * math.exp(t[0]) + b * t[1], values)
    assert compile_program.call_count == 2


def test_each_value_and_type_of_other_scalars_has_a_program(compile_program):
    assert_same_results(lambda a, b, x, t: a * len(repr(t)) + b, [1, True, None, "1", 10, True, 1])
    assert compile_program.call_count == 5


@dataclasses.dataclass
class Options:
    scale: float
    sign: int


def test_assignment_to_the_example_object_is_a_change():
    module, options = FunctionModule(lambda a, b, x, t: a * t.scale + x.sum() * b * t.sign), Options(2.0, 1)
    trainer = meshwright.compile(module, {"x": X, "t": options})
    options.scale, options.sign = 3.0, -1
    for batch in ({"x": X + 1, "t": options}, {"x": X[:2], "t": Options(2.0, 1)}):
        assert trainer.evaluate(batch) == pytest.approx(module(**batch).item(), rel=1e-5)


def test_float_that_forward_rejects_leaves_trainer_usable(compile_program):
    module = FunctionModule(lambda a, b, x, t: a * (1 / t) + b)
    trainer = meshwright.compile(module, {"x": X, "t": 1.0})
    for value in (2.0, 3.0):
        assert trainer.evaluate({"x": X, "t": value}) == pytest.approx(module(x=X, t=value).item(), rel=1e-5)
        with pytest.raises(meshwright.InputError, match=r"with t=0\.0: .*division by zero"):
            trainer.evaluate({"x": X, "t": 0.0})
    assert compile_program.call_count == 2
