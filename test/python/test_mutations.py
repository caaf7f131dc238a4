"""Tests that mutations in `forward` match eager PyTorch or are rejected, and that export restores the module."""

import itertools
import random
import types

import meshwright
import numpy
import pytest
import torch
from oracle import FunctionModule, assert_same_gradients
from torch import nn

BATCH = {"x": torch.tensor(1.0)}
SGD_STRATEGY = {"optimizer": {"type": "sgd", "lr": 0.1}}
call_count = 0


class StatefulModule(nn.Module):
    """Has the weight w = 2, and state of several kinds. The loss is `function(self, x)`."""

    instance_count = 0

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.w = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("n", torch.tensor(0.0))
        self.register_buffer("transient", torch.tensor(0.0), persistent=False)
        self.plain = torch.tensor(0.0)
        self.count = 0
        self.cache = None
        self.history = []
        self.options = types.SimpleNamespace(step=0)
        self.array = numpy.zeros(1)
        self.counter = itertools.count()

    def forward(self, x):
        return self.function(self, x)


def reassign_buffer(self, x):
    self.n = self.n + 1
    return self.w * x * self.n


def reassign_unused_buffer(self, x):
    self.n = self.n + 1
    return self.w * x


def reassign_transient_buffer(self, x):
    self.transient = self.transient + 1
    return self.w * x * (self.transient < 100)


def reassign_plain_tensor(self, x):
    self.plain = self.plain + 1
    return self.w * x * self.plain


def increment_plain_tensor(self, x):
    return self.w * x * self.plain.add_(1)


def increment_counter(self, x):
    self.count += 1
    return self.w * x * (self.count < 100)


def increment_nested_counter(self, x):
    self.options.step += 1
    return self.w * x * self.options.step


def increment_array(self, x):
    self.array += 1
    return self.w * x * float(self.array[0])


def increment_global(self, x):
    global call_count
    call_count += 1
    return self.w * x * call_count


def increment_class_attribute(self, x):
    StatefulModule.instance_count += 1
    return self.w * x * StatefulModule.instance_count


def append_to_list(self, x):
    self.history.append(x)
    return self.w * x * len(self.history)


def branch_on_first_call(self, x):
    scale, self.count = 1 if self.count else 5, 1
    return self.w * x * scale


def cache_initial_weight(self, x):
    if self.cache is None:
        self.cache = self.w.detach().clone()
    return self.w * x * self.cache


def read_previous_input(self, x):
    previous, self.cache = x if self.cache is None else self.cache, x * 1
    return self.w * previous


def increment_cached_tensor(self, x):
    if self.cache is None:
        self.cache = torch.zeros(())
    return self.w * x * (self.cache.add_(1) < 100)


def replace_parameter(self, x):
    self.w = nn.Parameter(self.w.detach() / 2)
    return self.w * x


def assign_data(self, x):
    self.w.data = self.w.data.clamp(max=1)
    return self.w * x


def clamp_weight_data(self, x):
    self.w.data.clamp_(max=1)
    return self.w * x


def clamp_intermediate_data(self, x):
    h = self.w * x
    h.data.clamp_(max=10)
    return h + self.w


def clamp_loss_data(self, x):
    loss = self.w * x
    torch.clamp(x, max=10, out=loss.detach())
    return loss


def clamp_saved_view(self, x):
    h = self.w * x
    loss = h * h
    with torch.no_grad():
        view = h.view(1)
    view.clamp_(max=1)
    return loss


def freeze_weight(self, x):
    self.w.requires_grad_(False)
    return self.w * x


@pytest.mark.parametrize("function", [reassign_buffer, reassign_unused_buffer])
def test_rebound_buffer_changes_in_each_step(function):
    module = StatefulModule(function)
    trainer = meshwright.compile(module, BATCH, {"optimizer": {"lr": 0}})
    assert module.n == 0
    assert [trainer.step(BATCH).loss for _ in range(3)] == [module(**BATCH).item() for _ in range(3)]
    assert trainer.state_dict()["n"] == 3


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (reassign_transient_buffer, 'changing "transient" in forward'),
        (reassign_plain_tensor, 'changing "plain" in forward'),
        (increment_plain_tensor, r"test_mutations.py:\d+: changing a tensor that outlives the call"),
        (lambda self, x: self.w * self.plain.view(1).add_(x), 'changing (a tensor that outlives|"plain")'),
        (increment_counter, 'changing "count" in forward'),
        (increment_nested_counter, 'changing "options.step" in forward'),
        (increment_array, 'changing "array" in forward'),
        (increment_global, 'changing "test_mutations.call_count" in forward'),
        (increment_class_attribute, 'changing "StatefulModule.instance_count" in forward'),
        (append_to_list, r'changing "len\(self.history\)" in forward'),
        (branch_on_first_call, 'changing "count" in forward'),
        (cache_initial_weight, 'changing "cache" in forward'),
        (read_previous_input, 'changing "cache" in forward'),
        (increment_cached_tensor, 'changing "cache" in forward'),
        (replace_parameter, 'changing "w" in forward'),
        (lambda self, x: self.w * x * next(self.counter), 'changing "counter" in forward'),
        (lambda self, x: self.w * x * random.random(), "drawing from random in forward"),
        (lambda self, x: self.w * x * numpy.random.rand(), "drawing from numpy.random in forward"),
        (assign_data, r"test_mutations.py:\d+: assigning to a tensor's .data"),
        (clamp_weight_data, r"test_mutations.py:\d+: changing a tensor that has a gradient through .data"),
        (clamp_intermediate_data, r"test_mutations.py:\d+: changing a tensor that has a gradient through .data"),
        (clamp_loss_data, "changing a tensor that has a gradient through"),
        (clamp_saved_view, "changing a tensor that has a gradient through"),
        (freeze_weight, "changing a parameter's requires_grad"),
    ],
)
def test_rejects_state_carried_between_calls(function, message, tmp_path):
    module = StatefulModule(function)
    attributes, weight, random_state = dict(vars(module)), module.w, random.getstate()
    with pytest.raises(meshwright.ExportError, match=message):
        meshwright.export(module, BATCH, tmp_path)
    assert vars(module).keys() == attributes.keys()
    assert all(vars(module)[name] is value for name, value in attributes.items())
    assert module.w is weight
    assert [x.item() for x in (module.w, module.n, module.transient, module.plain, module.array)] == [2, 0, 0, 0, 0]
    assert (module.history, module.options.step, call_count, StatefulModule.instance_count) == ([], 0, 0, 0)
    assert random.getstate() == random_state


def cache_constant(self, x):
    if self.cache is None:
        self.cache = torch.arange(2.0).sum()
    return self.w * x * self.cache


def store_activation(self, x):
    self.activation = self.w * x
    self.count = x.dim() + 1
    return self.activation


def move_buffer(self, x):
    self.n = self.n.to(x.device)
    return self.w * x + self.n


def scale_new_constant(self, x):
    return self.w * x * torch.from_numpy(numpy.full(1, 0.25, "f4")).mul_(2) * torch.tensor(1.0).add_(1)


def scale_detached_temporary(self, x):
    return self.w * x + (self.w * x).detach().mul_(0)


@pytest.mark.parametrize(
    "function", [cache_constant, store_activation, move_buffer, scale_new_constant, scale_detached_temporary]
)
def test_accepts_mutation_without_effect_on_later_calls(function):
    module = StatefulModule(function)
    names = set(vars(module))
    trainer = meshwright.compile(module, BATCH, SGD_STRATEGY)
    assert [trainer.step(BATCH).loss for _ in range(3)] == pytest.approx([2, 1.9, 1.8])
    assert (set(vars(module)), module.cache, module.count) == (names, None, 0)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("create_alias", [nn.Parameter, nn.Buffer, torch.Tensor.detach])
def test_rejects_distinct_tensors_that_share_memory(create_alias, device, tmp_path):
    with torch.device(device):
        module = StatefulModule(lambda self, x: self.w * x * self.v)
    module.v = create_alias(module.w.data)
    with pytest.raises(meshwright.ExportError, match='"v" and "w" are different tensors that share memory'):
        meshwright.export(module, BATCH, tmp_path)


def test_accepts_tied_weights_and_disjoint_slices():
    module = StatefulModule(lambda self, x: self.w * x * self.v + 0 * (self.left + self.right).sum())
    module.v = module.w
    module.left, module.right = (nn.Parameter(column) for column in torch.ones(3, 2).unbind(1))
    trainer = meshwright.compile(module, BATCH, SGD_STRATEGY)
    assert [trainer.step(BATCH).loss for _ in range(2)] == pytest.approx([4, 2.56])


def use_identity_result_of_no_grad(weight, other):
    hidden = weight * other
    with torch.no_grad():
        same_tensor, view = hidden.float().contiguous(), hidden.view(hidden.shape)
    return hidden * same_tensor * view


def write_through_inactive_dropout(weight, other):
    hidden = weight * other
    torch.nn.functional.dropout(hidden, 0.0).add_(1)
    torch.dropout(hidden, 0.5, False).mul_(2)
    return hidden


@pytest.mark.parametrize("function", [use_identity_result_of_no_grad, write_through_inactive_dropout])
def test_op_that_returns_its_operand_preserves_the_alias(function):
    assert_same_gradients(FunctionModule(function), {})
