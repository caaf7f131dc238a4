"""The benchmark cases: a workload, a strategy, the baselines, and a target ratio for each metric."""

from dataclasses import dataclass, replace
from typing import Any

import sources
from workloads import WORKLOADS, Gpt2, Workload


@dataclass(frozen=True)
class Case:
    name: str
    device: str
    workload: Workload
    strategy: dict[str, Any]
    #: Maps a baseline's name to its script and arguments.
    baselines: dict[str, list[str]]
    #: The fastest baselines, which run unless --baselines is given.
    default_baselines: list[str]
    #: Maps a metric to the target for the best baseline's value divided by Meshwright's.
    targets: dict[str, float]

    @property
    def compiles_only(self) -> bool:
        return "compile_s" in self.targets


#: Times only part of a step, so it is printed but excluded from the ratios.
LIBRARY_LOWER_BOUND = "library-floor"


def create_gpu_step_case(name: str, default_baselines: list[str], **targets: float) -> Case:
    baselines = {f"torch-{mode}": ["torch_step.py", name, mode] for mode in ("eager", "compile", "graph")}
    baselines[LIBRARY_LOWER_BOUND] = ["library_lower_bound.py", name]
    if "jax" in default_baselines:
        baselines["jax"] = ["jax_step.py", name]
    workload = WORKLOADS[name]
    return Case(
        name, "cuda", workload, sources.create_step_strategy(workload, "cuda", 1), baselines, default_baselines, targets
    )


def create_cpu_step_case(name: str, rank_count: int = 1, target: float = 1) -> Case:
    workload = replace(WORKLOADS[name], batch_size=rank_count * WORKLOADS[name].batch_size)
    strategy = sources.create_step_strategy(workload, "cpu", rank_count)
    baseline, suffix = ("torch-ddp", f"-dp{rank_count}") if rank_count > 1 else ("torch-eager", "")
    baselines = {baseline: ["torch_cpu_step.py", name, str(rank_count)]}
    return Case(f"cpu-{name}{suffix}", "cpu", workload, strategy, baselines, [baseline], {"step_ms": target})


def create_compile_time_case(layer_count: int, dp: int, tp: int, target: float) -> Case:
    workload, strategy = Gpt2(batch_size=8 * dp, layer_count=layer_count), sources.create_dp_tp_strategy(dp, tp)
    baselines = {"jax": ["jax_partition.py", str(layer_count), str(dp), str(tp)]}
    return Case(
        f"compile-{layer_count}x{dp * tp}", "cpu", workload, strategy, baselines, ["jax"], {"compile_s": target}
    )


CASES = [
    create_gpu_step_case("mlp", ["torch-graph", "jax"], step_ms=1.3),
    create_gpu_step_case("blocks", ["torch-graph", "jax"], step_ms=1.35),
    create_gpu_step_case("gpt2-short", ["torch-graph", "jax"], step_ms=1.5),
    create_gpu_step_case("gpt2", ["torch-graph", "jax"], step_ms=1.25, peak_mib=1.5, first_step_s=3),
    create_gpu_step_case("llama", ["torch-graph"], step_ms=1),
    create_gpu_step_case("gpt2-odd", ["torch-graph"], step_ms=1),
    create_gpu_step_case("gpt2-batch1", ["torch-graph"], step_ms=1),
    create_compile_time_case(12, 2, 4, target=5),
    create_compile_time_case(96, 128, 4, target=30),
    create_cpu_step_case("mlp"),
    create_cpu_step_case("blocks"),
    create_cpu_step_case("gpt2-small"),
    create_cpu_step_case("mlp", rank_count=2, target=2),
]
