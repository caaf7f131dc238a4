"""Times an f32 training step in eager PyTorch on the CPU. Usage: torch_cpu_step.py WORKLOAD RANKS.

Multiple ranks are processes that share the cores under DDP over Gloo. Each rank processes a full batch.
"""

import json
import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.spawn import spawn
from torch_models import build_model
from workloads import WORKLOADS, get_timed_step_count


def run_rank(rank: int, name: str, rank_count: int, store_path: str) -> None:
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // rank_count))
    workload = WORKLOADS[name]
    model = build_model(workload, "cpu")
    forward: nn.Module = model
    if rank_count > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=rank_count)
        forward = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    times = []
    for _ in range(1 + get_timed_step_count(workload, "cpu")):
        start = time.perf_counter()
        optimizer.zero_grad()
        forward(*model.batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        times.append(time.perf_counter() - start)
    if rank == 0:
        print(json.dumps({"step_ms": 1e3 * statistics.median(times[1:])}))
    if rank_count > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    rank_count = int(sys.argv[2])
    with tempfile.TemporaryDirectory() as directory:
        spawn(run_rank, (sys.argv[1], rank_count, f"{directory}/store"), rank_count)
