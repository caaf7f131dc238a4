"""Runs Meshwright or a baseline on one case in a subprocess, and returns the metrics."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sources
from cases import Case
from workloads import get_timed_step_count

Metrics = dict[str, Any]
CACHE_VARIABLES = ["XDG_CACHE_HOME", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"]


class RunError(Exception):
    """A benchmark process exited with a nonzero status."""


@dataclass(frozen=True)
class ProcessResult:
    lines: list[str]
    first_line_s: float
    total_s: float
    resident_mib: float


def run_process(command: list[str], cache: Path) -> ProcessResult:
    environment = os.environ | {variable: str(cache / variable.lower()) for variable in CACHE_VARIABLES}
    with tempfile.TemporaryFile("w+") as stderr_file:
        start = time.perf_counter()
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=stderr_file, text=True, env=environment
        ) as process:
            assert process.stdout
            lines = [process.stdout.readline()]
            first_line_s = time.perf_counter() - start
            lines += process.stdout.readlines()
            _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            stderr_file.seek(0)
            raise RunError(
                f"{' '.join(command)}: status {os.waitstatus_to_exitcode(status)}\n{stderr_file.read()[-2000:]}"
            )
    return ProcessResult(lines, first_line_s, time.perf_counter() - start, usage.ru_maxrss / 1024)


def write_sources(case: Case, directory: Path) -> list[str]:
    """Writes the model and strategy of `case`, and returns the `meshwright` arguments that select them."""
    model, strategy = directory / f"{case.name}.mlir", directory / f"{case.name}.json"
    model.write_text(sources.create_model_text(case.workload))
    strategy.write_text(json.dumps(case.strategy, indent=2) + "\n")
    return [str(model), "--strategy", str(strategy), "--device", case.device]


def measure_meshwright(case: Case, meshwright: Path, directory: Path, cache: Path, trace: bool) -> Metrics:
    arguments = write_sources(case, directory)
    if case.compiles_only:
        result = run_process([str(meshwright), "compile", *arguments, "-o", str(directory / f"{case.name}.mw")], cache)
        return {"compile_s": result.total_s, "resident_mib": result.resident_mib}
    run_command = [str(meshwright), "run", *arguments, "--json", "--steps"]
    # The runtime times batches of up to 64 steps, so short steps need a higher count for a median.
    is_short = case.device == "cuda" and case.workload.count_flops() < 1e11
    result = run_process(
        [*run_command, str(1 + (640 if is_short else get_timed_step_count(case.workload, case.device)))], cache
    )
    if trace:
        run_process([*run_command, "8", "--trace", str(directory / f"{case.name}.trace.json")], cache)
    summary = json.loads(result.lines[-1])
    return {
        "step_ms": summary["step_ms"],
        # Measured from process start, whereas a baseline excludes its imports and weight initialization.
        "first_step_s": result.first_line_s,
        "peak_mib": summary["peak_bytes"] / 2**20,
        "last_loss": json.loads(result.lines[-2])["loss"],
    }


def measure_baseline(case: Case, baseline: str, cache: Path) -> Metrics:
    script, *arguments = case.baselines[baseline]
    result = run_process([sys.executable, str(Path(__file__).with_name(script)), *arguments], cache)
    metrics: Metrics = json.loads(result.lines[-1])
    return metrics | {"resident_mib": result.resident_mib} if case.compiles_only else metrics
