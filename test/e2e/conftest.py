"""End-to-end tests of the `meshwright` command, with PyTorch as the reference.

MESHWRIGHT_BIN names the directory of the tools, by default build/bin.
"""

import pytest
import torch

pytest.register_assert_rewrite("driver")

from driver import Driver  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: also run with --device cuda")
    config.addinivalue_line("markers", "slow: uses a full-size model; CTest deselects it")
    torch.set_num_threads(2)


@pytest.fixture
def driver(request, tmp_path):
    torch.manual_seed(0)
    return Driver(tmp_path, request.config.getoption("--device"))
