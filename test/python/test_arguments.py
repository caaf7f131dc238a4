"""Tests that each element of the example inputs and of a batch is either used or rejected."""

import collections
import dataclasses

import meshwright
import numpy
import pytest
import torch
import transformers
from torch import nn

Pair = collections.namedtuple("Pair", ["first", "second"])


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor
    scale: float


class WeightedSum(nn.Module):
    """The loss is 2 times the sum of `function` of the arguments."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.w = nn.Parameter(torch.tensor(2.0))

    def forward(self, x, extra=None, mask=None):
        return self.w * self.function(x, extra).sum()


def create_vector(value):
    return torch.full((2,), float(value))


def test_unknown_key_and_changed_structure_are_rejected():
    x, options = create_vector(1), {"scales": [3.0]}
    module = WeightedSum(lambda x, extra: x * extra["scales"][0])
    trainer = meshwright.compile(module, {"x": x, "extra": options}, {"optimizer": {"type": "sgd", "lr": 0.1}})
    options["scales"][0] = [4.0]
    for batch, message in [
        ({"x": x, "mask": x}, 'the batch has "mask", which the example inputs lacked'),
        ({"x": x, "note": None}, 'the batch has "note"'),
        ({"x": x, "extra": options}, '"extra.scales.0" is .4.0., but the model was compiled with 3.0'),
        ({"x": x, "extra": {"scales": [x]}}, '"extra.scales.0" is a tensor'),
        ({"x": x, "extra": {"scales": [3.0, 3.0]}}, r'"extra.scales" has the keys \[0, 1\]'),
        ({"x": x, "extra": None}, '"extra" is a NoneType'),
        ({"x": None}, '"x" cannot be converted'),
        ((x,), r"the batch is a tuple; expected a mapping with the keys \['x', 'extra'\]"),
    ]:
        for call in (trainer.step, trainer.evaluate, trainer.gradients):
            with pytest.raises(meshwright.InputError, match=message):
                call(batch)
    assert trainer.evaluate({"x": x}) == 12
    step = trainer.step({"x": x, "extra": {"scales": [3.0]}, "mask": None})
    assert (step.number, step.loss) == (1, 12)


def test_nested_tensors_and_numpy_arrays_are_inputs(tmp_path):
    def create_batch(value):
        vector = create_vector(value)
        extra = {
            "list": [vector, Pair(2 * vector, "text")],
            "record": Record(vector, 10.0),
            "encoding": transformers.BatchEncoding({"ids": 100 * vector}),
        }
        return {"x": numpy.full(2, 1000 * value, ">f4")[::-1], "extra": extra}

    def add_nested_tensors(x, extra):
        record = extra["record"]
        nested = extra["list"][0] + extra["list"][1].first + record.value * record.scale + extra["encoding"].ids
        return torch.from_numpy(x) + nested

    example = create_batch(1)
    trainer = meshwright.compile(WeightedSum(add_nested_tensors), example)
    assert trainer.step(create_batch(2)).loss == 2 * 2 * 2 * 1113
    assert example["extra"]["encoding"].ids.tolist() == [100, 100]
    meshwright.export(WeightedSum(add_nested_tensors), example, tmp_path)
    for name in ("x", "extra.list.0", "extra.list.1.first", "extra.record.value", "extra.encoding.ids"):
        assert f'{{nn.name = "{name}"}}' in (tmp_path / "model.mlir").read_text()


def test_reordered_nested_keys_are_rejected():
    module = WeightedSum(lambda x, extra: next(iter(x.values())))
    trainer = meshwright.compile(module, {"x": {"a": create_vector(1), "b": create_vector(2)}})
    assert trainer.step({"x": {"a": create_vector(3), "b": create_vector(2)}}).loss == 12
    with pytest.raises(meshwright.InputError, match='"x" has the key order'):
        trainer.step({"x": {"b": create_vector(2), "a": create_vector(1)}})


def test_positional_inputs_accept_sequences_and_mappings():
    trainer = meshwright.compile(WeightedSum(torch.sub), (create_vector(0), create_vector(0)))
    assert trainer.evaluate({"extra": create_vector(1), "x": create_vector(5)}) == 16
    with pytest.raises(meshwright.InputError, match="the batch has 1 elements; expected 2"):
        trainer.step([create_vector(1)])
    assert trainer.step([create_vector(4), create_vector(1)]).loss == 12


SHARED_TENSOR = create_vector(1)


@pytest.mark.parametrize(
    ("function", "inputs", "message"),
    [
        (torch.add, SHARED_TENSOR, "inputs is a Tensor; expected a mapping"),
        (torch.add, (SHARED_TENSOR,) * 4, "4 positional arguments, but forward takes at most 3"),
        (torch.add, {"x": {"a.b": SHARED_TENSOR, "a": {"b": SHARED_TENSOR}}}, 'the dotted name "x.a.b"'),
        (lambda x, extra: x.astype("f4"), {"x": numpy.ones(2, "f4")}, "forward receives as tensors"),
        (
            lambda x, extra: x.mul_(2) + extra,
            {"x": SHARED_TENSOR, "extra": SHARED_TENSOR},
            'the same tensor as "extra"',
        ),
    ],
)
def test_rejects_invalid_example(function, inputs, message, tmp_path):
    with pytest.raises(meshwright.ExportError, match=message):
        meshwright.export(WeightedSum(function), inputs, tmp_path)


def test_forward_that_pops_dict_argument_leaves_batch_unchanged():
    batch = {"x": create_vector(1), "extra": {"scale": 3}}
    trainer = meshwright.compile(WeightedSum(lambda x, extra: x * extra.pop("scale")), batch)
    assert (trainer.step(batch).loss, batch["extra"]) == (12, {"scale": 3})
