"""Fixtures and command-line options for the tests of the Python package."""

import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("oracle")


@pytest.fixture(autouse=True)
def make_torch_deterministic():
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def isolate_disk_cache(tmp_path_factory):
    """Redirects Meshwright's caches, but not the downloads of Hugging Face, to a temporary directory."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", str(cache_home / "huggingface")))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: tests that also run with --device cuda")


@pytest.fixture
def device(request):
    return request.config.getoption("--device")
