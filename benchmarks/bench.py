"""Benchmarks Meshwright against PyTorch and JAX baselines in one run, and prints a table of ratios.

The baselines run under the same Python interpreter as this script. Every process starts with cold caches.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from cases import CASES, LIBRARY_LOWER_BOUND, Case
from measure import Metrics, RunError, measure_baseline, measure_meshwright, write_sources

MESHWRIGHT = "meshwright"
METRIC_LABELS = {
    "step_ms": "step, ms",
    "peak_mib": "peak memory, MiB",
    "first_step_s": "source to step 1, s",
    "compile_s": "compile, s",
    "resident_mib": "compiler peak RSS, MiB",
}


def parse_arguments() -> argparse.Namespace:
    baselines = sorted({baseline for case in CASES for baseline in case.baselines})
    names = ", ".join(case.name for case in CASES)
    default_bin_directory = Path(__file__).resolve().parents[1] / "build" / "bin"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"cuda, cpu, or any of {names} (default: cuda if there is a GPU)"
    )
    parser.add_argument(
        "--baselines", nargs="*", choices=baselines, help="no value runs none (default: the fastest for each case)"
    )
    parser.add_argument(
        "--bin",
        type=Path,
        default=default_bin_directory,
        metavar="DIR",
        help="the executable's directory (default: build/bin)",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="output for models, strategies, traces, results.json")
    parser.add_argument("--trace", action="store_true", help="also write step timelines to --out, from a second run")
    parser.add_argument("--write-only", action="store_true", help="write models and strategies to --out; run nothing")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="persistent cache directory (default: cold caches)")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - {selector for case in CASES for selector in (case.name, case.device)}:
        parser.error(f'unknown case "{min(unknown)}"; expected cuda, cpu, or one of {names}')
    if (arguments.trace or arguments.write_only) and not arguments.out:
        parser.error("--trace and --write-only require --out DIR")
    if not arguments.write_only and not (arguments.bin / MESHWRIGHT).exists():
        parser.error(f"{arguments.bin / MESHWRIGHT} does not exist; run `make build`, or pass --bin DIR")
    return arguments


def get_gpu_name() -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    query = subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], capture_output=True, text=True)
    return query.stdout.partition("\n")[0] if query.returncode == 0 else ""


def measure_case(case: Case, arguments: argparse.Namespace, directory: Path) -> dict[str, Metrics]:
    """Returns the metrics of Meshwright and of each baseline. The metrics of a failed run are empty."""
    baselines = case.default_baselines
    if arguments.baselines is not None:
        baselines = [name for name in arguments.baselines if name in case.baselines]
    results: dict[str, Metrics] = {}
    for framework in [MESHWRIGHT, *baselines]:
        with tempfile.TemporaryDirectory() as empty_cache_directory:
            cache = (arguments.cache or Path(empty_cache_directory)).resolve()
            try:
                if framework == MESHWRIGHT:
                    results[framework] = measure_meshwright(
                        case, arguments.bin / MESHWRIGHT, directory, cache, arguments.trace
                    )
                else:
                    results[framework] = measure_baseline(case, framework, cache)
                summary = "  ".join(f"{k} {v:.5g}" for k, v in results[framework].items() if isinstance(v, float))
            except RunError as error:
                results[framework], summary = {}, f"failed: {error}"
        print(f"{case.name}: {framework}: {summary}", file=sys.stderr, flush=True)
    return results


def create_table_row(case: Case, metric: str, results: dict[str, Metrics]) -> list[str]:
    def format_metric(value: float | None) -> str:
        return "failed" if value is None else f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"

    meshwright_value = results[MESHWRIGHT].get(metric)
    row = [case.name, METRIC_LABELS[metric], format_metric(meshwright_value)]
    baselines = {
        framework: metrics[metric]
        for framework, metrics in results.items()
        if framework not in (MESHWRIGHT, LIBRARY_LOWER_BOUND) and metric in metrics
    }
    if not baselines or meshwright_value is None:
        return [*row, "", "", ""]
    best_baseline = min(baselines, key=lambda framework: baselines[framework])
    ratio, target = baselines[best_baseline] / meshwright_value, case.targets.get(metric)
    target_status = f"{target:g}x, {'met' if ratio >= target else 'missed'}" if target else ""
    return [*row, f"{format_metric(baselines[best_baseline])} ({best_baseline})", f"{ratio:.2f}x", target_status]


def print_table(rows: list[list[str]]) -> None:
    rows = [["Case", "Metric", "Meshwright", "Best baseline", "Ratio", "Target"], *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")


def main() -> int:
    arguments = parse_arguments()
    gpu = get_gpu_name()
    requested = arguments.cases or ["cuda" if gpu else "cpu"]
    cases = [case for case in CASES if case.name in requested or case.device in requested]
    results, rows = {}, []
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.out or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        if arguments.write_only:
            for case in cases:
                write_sources(case, directory)
            return 0
        for case in cases:
            results[case.name] = measure_case(case, arguments, directory)
            (directory / "results.json").write_text(json.dumps(results, indent=2) + "\n")
            metrics = [*case.targets, "resident_mib"] if case.compiles_only else list(case.targets)
            rows += [create_table_row(case, metric, results[case.name]) for metric in metrics]
    if gpu:
        print(f"GPU: {gpu}\n")
    print_table(rows)
    return 0 if all(metrics for by_framework in results.values() for metrics in by_framework.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
