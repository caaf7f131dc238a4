"""Runs each file reader under libFuzzer, with valid files as the seed corpus."""

import json
import os
import re
import shutil
import struct
import subprocess
from pathlib import Path

import numpy
import pytest
from jobs import BIN, EXAMPLES, ROOT
from safetensors.numpy import save_file

IDS = numpy.arange(12).reshape(6, 2)


def create_model_seeds(workspace):
    """Returns the example models, and each case of the dialect and import lit tests."""
    seeds = list(EXAMPLES.glob("*/*.mlir"))
    for file in sorted([*ROOT.glob("test/dialects/*/*.mlir"), *ROOT.glob("test/passes/import/*.mlir")]):
        for case in file.read_text().split("// -----"):
            seeds.append(workspace.directory / f"{len(seeds)}.mlir")
            seeds[-1].write_text(re.sub(r"//.*", "", case))
    return seeds


def create_strategy_seeds(workspace):
    shutil.copy(EXAMPLES / "gpt2/tiny.mlir", workspace.directory / "model.mlir")
    return set(EXAMPLES.glob("*/*.json")) - set(list_cluster_seeds(workspace))


def list_cluster_seeds(workspace):
    return list(EXAMPLES.glob("clusters/*.json"))


def create_program_seeds(workspace):
    return [
        workspace.compile_program("two_stage/model.mlir", {"micro_batches": 2}, "stages"),
        workspace.compile_demo(2)[0],
    ]


def create_checkpoint_seeds(workspace):
    workspace.run_command("run", *workspace.compile_demo(2, optimizer={"type": "sgd"}), "--steps", 1, "--save", "ckpt")
    shutil.copytree(workspace.directory / "ckpt", workspace.directory, dirs_exist_ok=True)
    return ["ckpt/index.json"]


def create_safetensors_seeds(workspace):
    save_file({"ids": IDS, "half": IDS.astype("f2")}, workspace.directory / "valid.safetensors", {"format": "pt"})
    return ["valid.safetensors"]


def create_weight_map_seeds(workspace):
    (file,) = create_safetensors_seeds(workspace)
    (workspace.directory / "valid.json").write_text(json.dumps({"weight_map": {"ids": file, "half": file}}))
    return ["valid.json"]


def create_npy_seeds(workspace):
    numpy.save(workspace.directory / "valid.npy", IDS)
    return ["valid.npy"]


def create_npz_seeds(workspace):
    numpy.savez(workspace.directory / "stored.npz", ids=IDS)
    numpy.savez_compressed(workspace.directory / "deflated.npz", ids=numpy.asfortranarray(IDS.astype(">i4")))
    return ["stored.npz", "deflated.npz"]


def create_token_seeds(workspace):
    (workspace.directory / "headerless").write_bytes(IDS.astype("u2").tobytes())
    header = struct.pack("<3i", 20240801, 7, IDS.size).ljust(1024, b"\0")
    (workspace.directory / "with-header").write_bytes(header + IDS.astype("u4").tobytes())
    return ["headerless", "with-header"]


READERS = {
    "model": ("fuzz-sources", create_model_seeds),
    "strategy": ("fuzz-sources", create_strategy_seeds),
    "cluster": ("fuzz-sources", list_cluster_seeds),
    "program": ("fuzz-files", create_program_seeds),
    "checkpoint": ("fuzz-files", create_checkpoint_seeds),
    "safetensors": ("fuzz-files", create_safetensors_seeds),
    "weight-map": ("fuzz-files", create_weight_map_seeds),
    "npy": ("fuzz-files", create_npy_seeds),
    "npz": ("fuzz-files", create_npz_seeds),
    "tokens": ("fuzz-files", create_token_seeds),
}


@pytest.mark.parametrize("reader", READERS)
def test_reader_does_not_crash(workspace, request, reader):
    fuzzer_name, create_seeds = READERS[reader]
    fuzzer = Path(request.config.getoption("--fuzzers") or BIN).resolve() / fuzzer_name
    assert fuzzer.exists(), f"{fuzzer} was not built"
    (workspace.directory / "corpus").mkdir()
    for index, seed in enumerate(sorted(create_seeds(workspace))):
        shutil.copy(workspace.directory / seed, workspace.directory / "corpus" / str(index))
    seconds = request.config.getoption("--fuzz-seconds")
    duration_flags = [f"-max_total_time={seconds}"] if seconds else ["-runs=1000", "-seed=1"]
    command = [fuzzer, "corpus", "-keep_seed=1", "-timeout=60", "-verbosity=0", "-print_final_stats=1", *duration_flags]
    result = subprocess.run(command, cwd=workspace.directory, env=os.environ | {"READER": reader}, capture_output=True)
    report = result.stderr.decode(errors="replace")[-4000:]
    assert result.returncode == 0, f"the failing input is in {workspace.directory}\n{report}"
    print(reader, *(line for line in report.splitlines() if "executed_units" in line))
