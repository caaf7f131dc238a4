"""Tests of the `meshwright` command when ranks, files and disks fail.

MESHWRIGHT_BIN names the directory of the tools, by default build/bin.
"""

import pytest

pytest.register_assert_rewrite("jobs")

from jobs import Workspace  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu")
    parser.addoption("--kills", type=int, default=4, help="the number of random kills of a job that saves")
    parser.addoption("--long-run", type=int, default=10_000, help="steps over which memory must not grow")
    parser.addoption("--fuzz-seconds", type=int, help="the duration per reader (default: 1,000 fixed inputs)")
    parser.addoption("--fuzzers", help="the directory of the fuzzers, if it is not MESHWRIGHT_BIN")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: also run with --device cuda")


@pytest.fixture
def workspace(request, tmp_path, monkeypatch):
    # A rank's thread count depends on the launcher, and can change the low-order bits of a matmul.
    monkeypatch.setenv("OMP_THREAD_LIMIT", "1")
    test_workspace = Workspace(tmp_path, request.config.getoption("--device"))
    yield test_workspace
    for job in test_workspace.jobs:
        job.kill_processes()
