"""Tests scalar outputs, assignments, and the optimizers that a model's file or a whole tensor defines."""

import pytest
import torch
from builder import REPLICATE, shard_dim
from driver import configure_mesh, configure_zero

MODEL = """
func.func @bounded_momentum(%w: tensor<f32> {nn.name = "weight"}, %g: tensor<f32> {nn.name = "gradient"},
                         %m: tensor<f32> {nn.name = "average"}, %lr: tensor<f32> {nn.name = "lr"},
                         %beta: tensor<f32> {nn.name = "momentum"})
    -> (tensor<f32> {nn.name = "weight"}, tensor<f32> {nn.name = "average"}) {
  %decayed = nn.multiply %m, %beta : tensor<f32>
  %new_m = nn.add %decayed, %g : tensor<f32>
  %direction = nn.tanh %new_m : tensor<f32>
  %delta = nn.multiply %direction, %lr : tensor<f32>
  %new_w = nn.subtract %w, %delta : tensor<f32>
  return %new_w, %new_m : tensor<f32>, tensor<f32>
}

func.func @model(%x: tensor<6x9xf32> {nn.name = "x"})
    -> (tensor<f32>, tensor<f32> {nn.name = "total"}, tensor<7xf32> {nn.assign = "sums"}) {
  %w = nn.parameter "w" zeros : tensor<7x9xf32>
  %b = nn.parameter "b" zeros : tensor<7xf32>
  %sums = nn.parameter "sums" zeros frozen : tensor<7xf32>
  %y = nn.linear %x, %w, %b : (tensor<6x9xf32>, tensor<7x9xf32>, tensor<7xf32>) -> tensor<6x7xf32>
  %squares = nn.square %y : tensor<6x7xf32>
  %loss = nn.mean %squares : (tensor<6x7xf32>) -> tensor<f32>
  %total = nn.sum %y : (tensor<6x7xf32>) -> tensor<f32>
  %columns = nn.sum %y {dims = [0]} : (tensor<6x7xf32>) -> tensor<7xf32>
  %new_sums = nn.add %sums, %columns : tensor<7xf32>
  return %loss, %total, %new_sums : tensor<f32>, tensor<f32>, tensor<7xf32>
}
"""
CUSTOM = {"type": "custom", "function": "bounded_momentum", "lr": 0.05, "momentum": 0.5}
#: The 7 rows of "w" have uneven shards.
MESH = configure_mesh({"x": [shard_dim(0), REPLICATE], "w": [REPLICATE, shard_dim(0)]}, dp=2, tp=2)
PLANS = [
    pytest.param({"precision": "f32"}, id="one-rank"),
    pytest.param(MESH, id="replicas"),
    pytest.param(MESH | configure_zero(3), id="zero3", marks=pytest.mark.gpu),
    pytest.param(MESH | configure_zero(1, offload=True), id="offload"),
]


def create_tensors():
    generator = torch.Generator().manual_seed(0)
    x, w, b = (torch.randn(shape, generator=generator) for shape in [(6, 9), (7, 9), (7,)])
    return {"x": x}, {"w": w, "b": b, "sums": torch.zeros(7)}


@pytest.mark.parametrize("plan", PLANS)
def test_custom_optimizer_outputs_and_assignments_match_pytorch(driver, plan):
    data, weights = create_tensors()
    optimizer = CUSTOM | {"groups": [{"match": "b", "type": "adafactor", "lr": 0.1}]}
    run = driver.run_training(MODEL, plan | {"optimizer": optimizer}, steps=3, data=data, load=weights)
    w, b, sums = weights["w"].requires_grad_(), weights["b"].requires_grad_(), weights["sums"]
    average, adafactor = torch.zeros_like(w), torch.optim.Adafactor([b], lr=0.1)
    for step in run.steps:
        y = data["x"] @ w.T + b
        w.grad, b.grad = torch.autograd.grad(y.square().mean(), [w, b])
        assert step["outputs"] == {"total": pytest.approx(y.sum().item(), rel=1e-4)}
        with torch.no_grad():
            sums += y.sum(0)
            w -= 0.05 * average.mul_(0.5).add_(w.grad).tanh()
        adafactor.step()
    expected = {"w": w, "b": b, "sums": sums, "average/w": average, "variance/b": adafactor.state[b]["variance"]}
    torch.testing.assert_close({name: run.state[name] for name in expected}, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("name", ["adafactor", "muon"])
def test_per_tensor_optimizer_matches_pytorch(driver, plan, name):
    data, weights = create_tensors()
    strategy = plan | {"optimizer": {"type": name, "lr": 0.05}, "frozen": ["b"]}
    run = driver.run_training(MODEL, strategy, steps=3, data=data, load=weights)
    w = weights["w"].clone().requires_grad_()
    optimizer = {"adafactor": torch.optim.Adafactor, "muon": torch.optim.Muon}[name]([w], lr=0.05)
    for _ in range(3):
        (w.grad,) = torch.autograd.grad((data["x"] @ w.T + weights["b"]).square().mean(), w)
        optimizer.step()
    # Muon iterates in bf16, whose rounding errors the iteration amplifies.
    assert (run.state["w"] - w).norm() < (0.05 if name == "muon" else 1e-4) * (w - weights["w"]).norm()


def test_resumed_run_trains_a_weight_that_was_frozen(driver):
    data, weights = create_tensors()
    strategy = {"optimizer": {"type": "adam", "lr": 0.25}}
    first = driver.run_training(MODEL, strategy | {"frozen": ["b"]}, steps=5, data=data, load=weights)
    second = driver.run_training(MODEL, strategy, data=data, load=first.checkpoint)
    # Adam's first update has the magnitude of the learning rate.
    torch.testing.assert_close((second.state["b"] - weights["b"]).abs(), torch.full((7,), 0.25))
    driver.run_command("compile", MODEL, strategy, "-o", program := driver.create_path(".mw"))
    message = driver.run_command("run", program, data=data, load=first.checkpoint, expected_status=2)
    assert '"b" was frozen for 5 updates, but the program was compiled for 0' in message
    driver.verify_plan(MODEL, strategy | MESH, data=data, load=second.checkpoint)


@pytest.mark.parametrize(
    "old, new, optimizer, message",
    [
        ('assign = "sums"', 'assign = "b"', {}, "expected the name of a frozen parameter"),
        ("", "", {"type": "muon"}, 'Muon updates only matrices, but "b" has the shape [7]'),
        ("", "", CUSTOM | {"function": "lion"}, 'the optimizer\'s function is "lion"'),
        ('"momentum"', '"velocity"', CUSTOM, 'has the name "velocity" for argument 4'),
        ('"momentum"', '"coefficient.0"', CUSTOM, "needs the optimizer key input_row"),
        ("nn.tanh %new_m", "nn.dropout %new_m {p = 0.5}", CUSTOM, "'nn.dropout' is not allowed in an optimizer"),
    ],
)
def test_invalid_definition_is_rejected(driver, old, new, optimizer, message):
    assert message in driver.run_command("run", MODEL.replace(old, new), {"optimizer": optimizer}, expected_status=2)
