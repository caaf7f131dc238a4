"""Autotuning may select any cuBLASLt algorithm for a matmul, so all candidates must give the same result."""

import pytest
import torch
from builder import Model
from torch import randn

pytestmark = pytest.mark.gpu


def test_all_candidate_algorithms_give_same_gradients(driver, monkeypatch):
    if driver.device != "cuda":
        pytest.skip("needs --device cuda")
    cache_directory = driver.create_path()
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_directory))
    model = Model()
    # The weight-gradient GEMMs have small m and n and a large k, so cuBLASLt offers split-K algorithms.
    y = model.parameter("x", randn(9001, 264))
    for width in (1400, 776, 72):
        input_width = y.example.shape[1]
        weight = model.parameter(f"weight{width}", randn(width, input_width) / input_width**0.5)
        y = model.linear(y, weight, model.parameter(f"bias{width}", randn(width)))
    model.add_loss_term(model.sum(model.multiply(y, model.input(randn(9001, 72)))))
    expected = driver.compute_gradients(model)
    driver.compute_gradients(model, {"precision": "bf16"})
    # A cache entry starts with the selected index, and ends with the number of candidates.
    candidate_counts = {
        entry: int(entry.read_text().split()[-1]) for entry in cache_directory.glob("meshwright/matmul/*")
    }
    assert len(candidate_counts) >= 9
    for candidate in range(max(candidate_counts.values())):
        for entry, count in candidate_counts.items():
            entry.write_text(str(candidate % count))
        actual = driver.compute_gradients(model, {"precision": "bf16"})
        for name in model.weights:
            for dim in range(expected[name].dim()):
                error, expected_norm = (actual[name] - expected[name]).norm(dim=dim), expected[name].norm(dim=dim)
                assert (error <= torch.finfo(torch.bfloat16).eps * (expected_norm + expected_norm.mean())).all(), (
                    name,
                    candidate,
                )
