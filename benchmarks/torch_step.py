"""Times a training step in PyTorch on one GPU. Usage: torch_step.py WORKLOAD MODE.

A step is forward, backward, global-norm clipping and AdamW, with f32 master weights.
MODE is eager, compile (torch.compile) or graph (torch.compile, with the entire step in one CUDA graph).
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import nn
from torch_models import build_model
from workloads import WORKLOADS, uses_bf16


def time_step(
    model: nn.Module,
    compute_loss: Callable[[], torch.Tensor],
    mode: str,
    bf16: bool,
    before_timing: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True, capturable=mode == "graph")
    forward = compute_loss if mode == "eager" else torch.compile(compute_loss)

    def run_step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=bf16, cache_enabled=False):
            loss = forward()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    run_timed_step: Callable[[], None] = run_step
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        start = time.perf_counter()
        run_step()
        torch.cuda.synchronize()
        first_step_s = time.perf_counter() - start
        run_step()
        peak_mib = torch.cuda.max_memory_allocated() / 2**20
        if mode == "graph":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                run_step()
            run_timed_step = graph.replay
        before_timing()
        times = []
        for _ in range(9):
            start = time.perf_counter()
            for _ in range(10):
                run_timed_step()
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) / 10)
    return {"step_ms": 1e3 * statistics.median(times), "first_step_s": first_step_s, "peak_mib": peak_mib}


def main(name: str, mode: str) -> None:
    model = build_model(WORKLOADS[name], "cuda")
    print(json.dumps(time_step(model, lambda: model(*model.batch), mode, uses_bf16(WORKLOADS[name], "cuda"))))


if __name__ == "__main__":
    main(*sys.argv[1:])
