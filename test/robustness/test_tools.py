"""Tests the installed tools, the language server, and `measure`."""

import json
import os
import subprocess

import pytest
from jobs import BIN, EXAMPLES, MPI_ENVIRONMENT, MPI_SINGLE_HOST_FLAGS


def test_installed_copy_finds_its_modules(workspace):
    prefix = workspace.directory / "my tools"
    subprocess.run(["cmake", "--install", BIN.parent, "--prefix", prefix], check=True)
    assert {file.name for file in (prefix / "bin").iterdir()} == {"meshwright", "meshwright-opt", "meshwright-lsp"}
    command = [prefix / "bin/meshwright", "verify", EXAMPLES / "two_stage/model.mlir", "--steps", "1"]
    if (BIN.parent / "lib/libmeshwright-mpi.so").exists():
        command = ["mpirun", *MPI_SINGLE_HOST_FLAGS, "-n", "2", *command]
    assert "verified" in subprocess.check_output(command, env=os.environ | MPI_ENVIRONMENT, text=True)


def get_diagnostics(text, *changed_texts):
    """Opens a document in the language server and changes it. Returns the diagnostics of each version."""
    uri = "file:///model.mlir"
    document = {"uri": uri, "languageId": "mlir", "version": 1, "text": text}
    changes = [
        {"textDocument": {"uri": uri, "version": version}, "contentChanges": [{"text": changed_text}]}
        for version, changed_text in enumerate(changed_texts, start=2)
    ]
    messages = [
        {"id": 0, "method": "initialize", "params": {"capabilities": {}}},
        {"method": "textDocument/didOpen", "params": {"textDocument": document}},
        *({"method": "textDocument/didChange", "params": change} for change in changes),
        {"id": 1, "method": "shutdown"},
        {"method": "exit"},
    ]
    bodies = [json.dumps({"jsonrpc": "2.0"} | message) for message in messages]
    requests = "".join(f"Content-Length: {len(body)}\r\n\r\n{body}" for body in bodies)
    responses = subprocess.check_output([BIN / "meshwright-lsp"], input=requests, text=True)
    replies = [json.loads(part.split("\n\n")[1]) for part in responses.split("Content-Length")[1:]]
    return [reply["params"]["diagnostics"] for reply in replies if "params" in reply]


def test_language_server_reports_invalid_placement():
    model = (EXAMPLES / "two_stage/model.mlir").read_text().replace("@first [replicate]", "@first [shard(5)]")
    ((diagnostic,),) = get_diagnostics(model)
    assert "dist.shard" in diagnostic["message"]
    assert "shard(5)" in model.splitlines()[diagnostic["range"]["start"]["line"]]


@pytest.mark.parametrize("prefix", ["\n\n", '"unterminated\n// -----\n'])
def test_language_server_reports_deep_nesting_and_continues(prefix):
    nested = prefix + "#a = " + "[" * 200_000
    opened, corrected, changed = get_diagnostics(nested, (EXAMPLES / "demo/model.mlir").read_text(), nested)
    (diagnostic,) = opened
    assert diagnostic["message"] == "brackets nest past the limit of 256"
    assert diagnostic["range"]["start"] == {"line": 2, "character": len("#a = ") + 256}
    assert corrected == []
    assert changed == opened


#: A mock CUDA driver that reports one or two A100s. It implements only the device queries.
MOCK_CUDA_DRIVER = """
#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return *getenv("CUDA_VISIBLE_DEVICES") ? 0 : 100; }
int cuDeviceGetCount(int *count) { *count = strchr(getenv("CUDA_VISIBLE_DEVICES"), ',') ? 2 : 1; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "A100"); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (size_t)40 << 30; return 0; }
int cuDeviceGetAttribute(int *value, int key, int device) { *value = key == 16 ? 108 : key == 75 ? 8 : 0; return 0; }
"""


@pytest.mark.parametrize(
    ("visible_devices", "expected"),
    [
        ("2,5", "2 A100 on one host: 108 SMs, compute capability 8.0, 40.0 GiB"),
        ("5", "1 A100 on one host: 108 SMs"),
        ("", "check CUDA_VISIBLE_DEVICES"),
    ],
)
def test_measure_describes_the_gpus_that_cuda_reports(workspace, tmp_path, visible_devices, expected):
    compile_command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compile_command, input=MOCK_CUDA_DRIVER, text=True, check=True)
    variables = ["env", f"LD_LIBRARY_PATH={tmp_path}", f"CUDA_VISIBLE_DEVICES={visible_devices}"]
    result = workspace.run_command(
        "measure", "--device", "cuda", "-o", "cluster.json", expected_status=2, command_prefix=variables
    )
    assert expected in result.stdout + result.stderr
