"""Runs the `meshwright` executable of the package under test, and scripts under torchrun."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import meshwright


def run_meshwright(directory, *arguments):
    program = Path(meshwright.__file__).with_name("bin") / "meshwright"
    return subprocess.run([program, *arguments], cwd=directory, capture_output=True, text=True, timeout=120)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run_two_ranks(script, *arguments):
    """Runs `script` under torchrun, and returns its standard error."""
    rendezvous = ["--master-addr", "127.0.0.1", "--master-port", find_free_port()]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *rendezvous, script, *arguments]
    environment = os.environ | {"MESHWRIGHT_PORT": find_free_port()}
    process = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    return process.stderr
