"""Compares Meshwright's losses and gradients with those of eager PyTorch, the test oracle."""

import copy

import meshwright
import pytest
import torch


def compute_loss(module, batch):
    result = module(**batch)
    return result if isinstance(result, torch.Tensor) else result["loss"]


def compute_gradients(module, loss):
    module.zero_grad()
    loss.backward()
    return {name: weight.grad for name, weight in module.named_parameters() if weight.grad is not None}


def compute_global_norm(gradients):
    return torch.stack([gradient.double().norm() for gradient in gradients.values()]).norm().item()


def compute_relative_errors(actual, expected):
    """Returns each gradient's L2 error, relative to its norm or 1% of the global norm if larger, as `verify` does."""
    assert actual.keys() == expected.keys()
    min_norm = 0.01 * compute_global_norm(expected)
    return {
        name: ((actual[name] - gradient).double().norm() / max(gradient.double().norm(), min_norm)).item()
        for name, gradient in expected.items()
    }


def assert_same_gradients(module, batch, strategy=None, tolerance=1e-4):
    trainer = meshwright.compile(module, batch, strategy)
    loss = compute_loss(module, batch)
    expected = compute_gradients(module, loss)
    errors = compute_relative_errors(trainer.gradients(batch), expected)
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}
    step = trainer.step(batch)
    assert step.loss == pytest.approx(loss.item(), rel=tolerance)
    assert step.grad_norm == pytest.approx(compute_global_norm(expected), rel=tolerance)


def train_in_pytorch(module, batches, lr):
    """Trains a copy of `module` with AdamW and gradient clipping. Returns the copy and the loss of each step."""
    module = copy.deepcopy(module)
    optimizer = torch.optim.AdamW(module.parameters(), lr=lr)
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = compute_loss(module, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return module, losses


def create_adamw_strategy(lr):
    return {"optimizer": {"type": "adamw", "lr": lr, "clip_norm": 1.0}}


class FunctionModule(torch.nn.Module):
    """Applies `function` to two weights and the inputs. A non-scalar result is reduced to a weighted mean."""

    def __init__(self, function, shape=(3, 4, 6)):
        super().__init__()
        self.function = function
        self.a = torch.nn.Parameter(torch.randn(shape))
        self.b = torch.nn.Parameter(torch.randn(shape))

    def forward(self, **inputs):
        return compute_weighted_mean_square(self.function(self.a, self.b, **inputs))


def compute_weighted_mean_square(result):
    if result.dim() == 0:
        return result
    return (result.flatten() * (2 + torch.arange(result.numel()).cos())).square().mean()
