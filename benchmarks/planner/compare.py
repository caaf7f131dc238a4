"""Compares the result of `meshwright plan` with standard manual strategies. All times are simulated.

    python3 benchmarks/planner/compare.py build/bin/meshwright

Each baseline uses its fastest configuration that fits in memory. The exit status is 1 if a baseline is faster than
the planner's strategy.
"""

import itertools
import json
import math
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import models

#: Each case is a model, its batch size, and the per-rank micro-batch sizes that the baselines try.
CASES: dict[str, tuple[str, int, tuple[int, ...]]] = {
    "GPT-2": (models.create_gpt2(batch_size=512), 512, (8, 32, 64)),
    "Llama 8B": (models.create_llama_8b(batch_size=128), 128, (1, 2)),
    "BERT-large": (models.create_bert(batch_size=256), 256, (8, 32)),
    "Wide MLP": (models.create_mlp(batch_size=4096), 4096, (256, 1024, 4096)),
}
BASELINES = ["dp", "ZeRO-3", "Megatron", "3-D"]


def generate_configurations(
    baseline: str, gpu_count: int, batch_size: int, micro_batch_sizes: tuple[int, ...], has_sequence_dim: bool
) -> Iterator[dict[str, Any]]:
    """Yields keyword arguments for `models.create_manual_strategy`."""
    if baseline == "dp":
        layouts = [{"dp": gpu_count}]
    elif baseline == "ZeRO-3":
        layouts = [{"dp": gpu_count, "zero_stage": 3}]
    elif baseline == "Megatron":
        layouts = [{"dp": gpu_count // tp, "tp": tp, "zero_stage": 1} for tp in (2, 4, 8)]
    else:
        shapes = [(tp, pp) for tp in (2, 4, 8) for pp in (2, 4) if tp * pp <= gpu_count]
        layouts = [{"dp": gpu_count // tp // pp, "tp": tp, "pp": pp, "zero_stage": 1} for tp, pp in shapes]
    for layout, sequence_parallel in itertools.product(layouts, (False, True)):
        if not sequence_parallel or (has_sequence_dim and "tp" in layout):
            for count in {max(1, batch_size // layout["dp"] // size) for size in micro_batch_sizes}:
                yield layout | {"sequence_parallel": sequence_parallel, "micro_batch_count": count}


class PlannerRunner:
    """Runs `plan` and `explain` for one model on one cluster."""

    def __init__(self, executable: str, directory: Path, model: str, cluster_name: str) -> None:
        self.executable, self.model = executable, model
        self.cluster_path = models.EXAMPLES_DIRECTORY / "clusters" / cluster_name
        self.model_path, self.strategy_path = directory / "model.mlir", directory / "strategy.json"
        self.model_path.write_text(model)

    def run_command(self, command: str, strategy: models.Strategy, *flags: str) -> Any:
        self.strategy_path.write_text(json.dumps(strategy))
        arguments = [command, self.model_path, "--strategy", self.strategy_path, "--cluster", self.cluster_path, *flags]
        command_line = [self.executable, *map(str, arguments)]
        return json.loads(subprocess.run(command_line, capture_output=True, check=True).stdout)

    def simulate_step_ms(self, strategy: models.Strategy) -> float:
        """Returns infinity if `strategy` does not fit in memory."""
        report = self.run_command("explain", strategy, "--json")
        return report["step_ms"] if report["fits"] else math.inf

    def simulate_baseline_ms(self, configuration: dict[str, Any]) -> float:
        """Recomputes every layer if `configuration` does not fit in memory otherwise."""
        step_ms = self.simulate_step_ms(models.create_manual_strategy(self.model, **configuration))
        if step_ms < math.inf:
            return step_ms
        return self.simulate_step_ms(models.create_manual_strategy(self.model, **configuration, recompute=True))


def main(executable: str) -> bool:
    print("| Model | GPUs |", " | ".join(BASELINES), "| `plan` | Selected strategy | CPU time |")
    is_any_baseline_faster = False
    with tempfile.TemporaryDirectory() as directory:
        for (name, (model, batch_size, micro_batch_sizes)), gpu_count in itertools.product(CASES.items(), (8, 64)):
            runner = PlannerRunner(executable, Path(directory), model, f"h100x{gpu_count}.json")
            start_seconds = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
            plan = runner.run_command("plan", models.TRAINING_SETTINGS)
            cpu_seconds = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - start_seconds
            step_times = []
            for baseline in BASELINES:
                configurations = generate_configurations(
                    baseline, gpu_count, batch_size, micro_batch_sizes, has_sequence_dim="attention" in model
                )
                step_times.append(min(map(runner.simulate_baseline_ms, configurations)))
            step_times.append(runner.simulate_step_ms(plan))
            is_any_baseline_faster |= step_times[-1] > min(step_times)
            selected = {key: value for key, value in plan.items() if key not in [*models.TRAINING_SETTINGS, "place"]}
            cells = [f"{step_ms:.1f}" if step_ms < math.inf else "out of memory" for step_ms in step_times]
            row = [name, str(gpu_count), *cells, json.dumps(selected), f"{cpu_seconds:.2f} s"]
            print("|", " | ".join(row), "|", flush=True)
    return is_any_baseline_faster


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
