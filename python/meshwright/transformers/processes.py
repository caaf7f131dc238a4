"""Reduces integers over the processes of a job on the host, so that no call waits for a GPU."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as distributed

from meshwright.clusters import get_job_size


def sum_over_processes(value: int) -> int:
    return _reduce_values([value], "SUM")[0]


def max_over_processes(values: Sequence[int]) -> list[int]:
    return _reduce_values(values, "MAX")


def _reduce_values(values: Sequence[int], operation_name: str) -> list[int]:
    if get_job_size()[0] == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
    operation = getattr(distributed.ReduceOp, operation_name)
    distributed.all_reduce(tensor, operation, _get_host_group(distributed.group.WORLD))
    return tensor.tolist()


@functools.lru_cache(maxsize=1)
def _get_host_group(default_group: Any) -> Any:
    return default_group if distributed.get_backend(default_group) == "gloo" else distributed.new_group(backend="gloo")
