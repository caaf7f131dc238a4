"""Measures how each command scales: on a small job, a base job, and one that is 10 times larger in one dimension.

Prints a table of CPU seconds and peak resident memory, which are insensitive to other load on the machine.
Fails if a command's time or memory grows much faster than the job size.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
#: The limit for a 10 times larger job. The excess allows for O(n log n) sorting and for cache misses.
MAX_GROWTH_FACTOR = 15
#: Shorter times are dominated by measurement noise.
MIN_MEASURABLE_SECONDS = 0.05

MODEL_ARGUMENTS = "model.mlir --strategy strategy.json"
#: Ordered so that each command's input files are written by an earlier command.
COMMANDS = {
    "compile": f"meshwright compile {MODEL_ARGUMENTS} -o program",
    "compile for CUDA": f"meshwright compile {MODEL_ARGUMENTS} --device cuda -o cuda-program",
    "meshwright-opt": "meshwright-opt model.mlir --parallelize=strategy=strategy.json -o parallel.mlir",
    "explain": f"meshwright explain {MODEL_ARGUMENTS} --cluster cluster.json --html page.html",
    "plan": "meshwright plan model.mlir --strategy training.json --cluster cluster.json",
    "run": "meshwright run program --steps 2 --data tokens.bin --shuffle",
    "save": "meshwright run program --steps 1 --save checkpoint",
    "resume": "meshwright run program --steps 2 --load checkpoint --save checkpoint",
    "merge": "meshwright merge checkpoint -o weights.safetensors",
    "load": "meshwright run program --steps 0 --load weights.safetensors",
    "evaluate": f"meshwright evaluate {MODEL_ARGUMENTS} --data tokens.bin --load checkpoint",
    "verify": f"meshwright verify {MODEL_ARGUMENTS} --steps 1",
}
COMPILE_ONLY_COMMANDS = list(COMMANDS)[:5]


@dataclass(frozen=True)
class Job:
    """A resized examples/gpt2/tiny.mlir under data, tensor and pipeline parallelism."""

    layers: int = 2
    hidden: int = 128
    dp: int = 1
    stages: int = 1
    micro_batches: int = 1
    #: The size of the token file. 0 selects the minimum for one batch.
    data_bytes: int = 0

    def write_files(self, directory: Path) -> None:
        batch = 2 * self.dp * self.micro_batches
        model = (ROOT / "examples/gpt2/tiny.mlir").read_text().replace("128", str(self.hidden))
        (directory / "model.mlir").write_text(
            model.replace("<8x", f"<{batch}x").replace("4 times", f"{self.layers} times")
        )
        strategy = json.loads((ROOT / "examples/gpt2/pp_dp_tp.json").read_text())
        strategy["meshes"]["world"]["shape"] = [self.dp, 2]
        strategy |= {"precision": "f32", "micro_batches": self.micro_batches, "pipeline": {"stages": self.stages}}
        cluster = {"hosts": self.dp * self.stages, "gpus_per_host": 2}
        training = {"optimizer": strategy["optimizer"]}
        for name, content in {"strategy": strategy, "cluster": cluster, "training": training}.items():
            (directory / f"{name}.json").write_text(json.dumps(content))
        with (directory / "tokens.bin").open("wb") as tokens:
            tokens.truncate(self.data_bytes or 2 * (12 * batch + 1))


#: Maps a dimension's name to the base job, the `Job` field to scale, and the commands to measure.
SCALING_DIMENSIONS = {
    "ops": (Job(layers=24, dp=2, stages=2, micro_batches=2), "layers", list(COMMANDS)),
    "parameters": (Job(hidden=65536, dp=2), "hidden", list(COMMANDS)),
    "ranks": (Job(dp=8), "dp", list(COMMANDS)),
    "many-ranks": (Job(dp=256, stages=2), "dp", COMPILE_ONLY_COMMANDS),
    "stages": (Job(layers=40, stages=4, micro_batches=4), "stages", list(COMMANDS)),
    "micro-batches": (Job(layers=4, dp=2, stages=2, micro_batches=32), "micro_batches", list(COMMANDS)),
    "data": (Job(data_bytes=1 << 30), "data_bytes", ["compile", "run"]),
    "epoch": (Job(data_bytes=1 << 14), "data_bytes", ["compile", "save", "evaluate"]),
}


def measure_commands(job: Job, commands: list[str], bin_directory: Path) -> list[tuple[float, float]]:
    """Returns the CPU seconds and peak resident MiB of each of `commands`."""
    costs = []
    # Spin-waiting OpenMP threads would inflate the CPU time.
    environment = os.environ | {"OMP_THREAD_LIMIT": "1"}
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as log:
        job.write_files(Path(directory))
        for command in commands:
            program, *arguments = COMMANDS[command].split()
            process = subprocess.Popen(
                [bin_directory / program, *arguments], cwd=directory, env=environment, stdout=log, stderr=log
            )
            _, status, usage = os.wait4(process.pid, 0)
            if status != 0:
                log.seek(0)
                sys.exit(f'{log.read()}\n"{command}" exited with status {os.waitstatus_to_exitcode(status)} for {job}')
            costs.append((usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024))
    return costs


def measure_best_of_two(job: Job, commands: list[str], bin_directory: Path) -> list[tuple[float, float]]:
    """Returns the lower of two measurements, since first-touch page faults can dominate in a virtual machine."""
    return list(
        map(min, measure_commands(job, commands, bin_directory), measure_commands(job, commands, bin_directory))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "dimensions", nargs="*", metavar="DIMENSION", help=f"{', '.join(SCALING_DIMENSIONS)} (default: all)"
    )
    parser.add_argument("--bin", type=Path, default=ROOT / "build/bin", help="the directory of the executables")
    arguments = parser.parse_args()
    if unknown := set(arguments.dimensions) - set(SCALING_DIMENSIONS):
        parser.error(f"unknown dimension {', '.join(unknown)}; expected one of {', '.join(SCALING_DIMENSIONS)}")
    bin_directory = arguments.bin.resolve()

    small_costs = dict(zip(COMMANDS, measure_commands(Job(), list(COMMANDS), bin_directory), strict=True))
    print("| Dimension | Command | Small | Base | 10x | Growth |\n|---|---|--:|--:|--:|--:|")
    failures = []
    for dimension in arguments.dimensions or SCALING_DIMENSIONS:
        job, field, commands = SCALING_DIMENSIONS[dimension]
        jobs = job, replace(job, **{field: 10 * getattr(job, field)})
        costs = [measure_best_of_two(scaled_job, commands, bin_directory) for scaled_job in jobs]
        for command, base_cost, large_cost in zip(commands, *costs, strict=True):
            time_growth, memory_growth = (
                large_cost[0] / max(base_cost[0], MIN_MEASURABLE_SECONDS),
                large_cost[1] / base_cost[1],
            )
            cells = [
                f"{seconds:.2f} s, {mib:.0f} MiB" for seconds, mib in (small_costs[command], base_cost, large_cost)
            ]
            print(
                f"| {dimension} | {command} | {' | '.join(cells)} | {time_growth:.1f}x, {memory_growth:.1f}x |",
                flush=True,
            )
            if max(time_growth, memory_growth) > MAX_GROWTH_FACTOR:
                failures.append(
                    f'"{command}" takes {time_growth:.1f}x the time and {memory_growth:.1f}x the memory for 10x the '
                    f"{dimension}; expected at most {MAX_GROWTH_FACTOR}x"
                )
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
