"""Describes the current job as a cluster, for the planner."""

import os
from typing import Any

import torch

_GIB = 2**30

#: For torchrun, Open MPI, MPICH and srun: the variables with the job's size and with its size on this host.
_SIZE_VARIABLES = (
    ("WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_SIZE", "MPI_LOCALNRANKS"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS_PER_NODE"),
)


def get_job_size() -> tuple[int, int]:
    """Returns the number of processes that a launcher started, in total and per host, or (1, 1)."""
    # Launchers can be nested, with one inner launcher per host, so the largest size is that of the innermost job.
    size_variable, local_size_variable = max(_SIZE_VARIABLES, key=lambda variables: _read_count(variables[0]) or 1)
    rank_count = _read_count(size_variable) or 1
    local_rank_count = _read_count(local_size_variable) or rank_count // (_read_count("SLURM_STEP_NUM_NODES") or 1)
    return rank_count, local_rank_count if local_rank_count and rank_count % local_rank_count == 0 else 1


def _read_count(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None


def describe_job(device: str | None) -> dict[str, Any]:
    """Returns the cluster keys for this job's ranks and memory. `device` defaults to "cuda" if there is a GPU.

    Throughputs and latencies are omitted, so they are those of the built-in cluster.
    """
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    rank_count, local_rank_count = get_job_size()
    cluster: dict[str, Any] = {
        "name": "this job, with the throughputs of an H100",
        "device": device,
        "hosts": rank_count // local_rank_count,
        "gpus_per_host": local_rank_count,
    }
    if device == "cpu":
        cluster["memory_gib"] = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / local_rank_count / _GIB
    elif torch.cuda.is_available():
        properties = torch.cuda.get_device_properties(0)
        cluster["memory_gib"] = properties.total_memory / _GIB
        cluster["compute_capability"] = properties.major + properties.minor / 10
        cluster["processors"] = properties.multi_processor_count
    return cluster
