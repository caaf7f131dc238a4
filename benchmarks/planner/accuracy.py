"""Compares simulated step times and memory with measurements on one GPU.

    python3 benchmarks/planner/accuracy.py build/bin/meshwright DIR

No parameter of the cost model was fitted to these models. The models, the strategies and the cluster file from
`meshwright measure` are written to DIR. The exit status is 1 if a step time has an error above 10%.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import models

#: Each case is a model, and overrides of `models.TRAINING_SETTINGS`.
CASES: dict[str, tuple[str, models.Strategy]] = {
    "gpt2-medium": (models.create_gpt2(8, 1024, 1024, 16, 24), {}),
    "gpt2-6-layers": (models.create_gpt2(8, 256, 512, 8, 6, 16384), {}),
    "gpt2-recomputed": (models.create_gpt2(16, 2048, 1280, 20, 6), {"micro_batches": 4, "recompute": ["h.*"]}),
    "bert-base": (models.create_bert(64, 128, 768, 12, 12, 30528), {}),
    "llama-narrow": (models.create_llama(8, 1024, 1024, 16, 4, 2816, 12), {}),
    "llama-wide": (models.create_llama(2, 4096, 4096, 32, 8, 14336, 3), {}),
    "mlp-tf32": (models.create_mlp(4096, 2048, 8192, 4), {"precision": "tf32"}),
    "mlp-f32": (models.create_mlp(1024, 1024, 4096, 4), {"precision": "f32"}),
}
SECONDS_PER_CASE = 1.5
MAX_RELATIVE_ERROR = 0.1


def main(executable: str, output_directory: Path) -> bool:
    def run_json_command(command: str, *arguments: object) -> Any:
        command_line = [executable, command, *map(str, arguments), "--json"]
        output = subprocess.run(command_line, stdout=subprocess.PIPE, check=True).stdout
        return json.loads(output.splitlines()[-1] if command == "run" else output)

    output_directory.mkdir(parents=True, exist_ok=True)
    cluster_path = output_directory / "measured.json"
    is_calibrated = subprocess.run([executable, "measure", "-o", cluster_path], check=False).returncode == 0
    print(cluster_path.read_text() if is_calibrated else "measure failed", flush=True)
    print("model: measured ms; error with h100x8.json, with measured.json; arenas equal; overhead MiB, estimated")
    max_error = 0.0
    for name, (model, overrides) in CASES.items():
        model_path, strategy_path = output_directory / f"{name}.mlir", output_directory / f"{name}.json"
        model_path.write_text(model)
        strategy_path.write_text(json.dumps(models.TRAINING_SETTINGS | overrides))
        arguments = [model_path, "--strategy", strategy_path, "--device", "cuda"]
        default = run_json_command("explain", *arguments)
        calibrated = run_json_command("explain", *arguments, "--cluster", cluster_path) if is_calibrated else default
        step_count = max(10, int(1000 * SECONDS_PER_CASE / default["step_ms"]))
        measured = run_json_command("run", *arguments, "--steps", step_count)
        errors = [report["step_ms"] / measured["step_ms"] - 1 for report in (default, calibrated)]
        max_error = max(max_error, abs(errors[0]))
        overhead_bytes = measured["peak_bytes"] - measured["arena_bytes"]
        print(
            f"{name}: {measured['step_ms']:.3f}; {errors[0]:+.1%}, {errors[1]:+.1%};",
            f"{measured['arena_bytes'] == default['arena_bytes']};",
            f"{overhead_bytes >> 20}, {default['rank_classes'][0]['overhead_bytes'] >> 20}",
            flush=True,
        )
    return max_error > MAX_RELATIVE_ERROR


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))
