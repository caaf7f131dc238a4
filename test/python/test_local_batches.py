"""Tests how `local_batch` combines the parts of simulated processes. test_trainer.py runs it under torchrun."""

import threading
import types
from concurrent.futures import ThreadPoolExecutor

import meshwright
import meshwright.distributed as dist
import pytest
import torch
from meshwright import local_batches
from meshwright.batches import Batch
from oracle import FunctionModule

MODULE = FunctionModule(lambda a, b, x: a * x + b)


@pytest.fixture
def run_processes(monkeypatch):
    """Returns a function that calls `function(rank, all_gather)` on one thread per rank, and returns the futures."""

    def run_threads(count, function):
        barrier, messages, state = threading.Barrier(count, timeout=30), [b""] * count, threading.local()

        def all_gather(message, timeout=None):
            messages[state.rank] = message
            barrier.wait()
            result = list(messages)
            barrier.wait()
            return result

        def run_rank(rank):
            state.rank = rank
            return function(rank, all_gather)

        monkeypatch.setattr(local_batches, "Session", types.SimpleNamespace(all_gather_before_start=all_gather))
        with ThreadPoolExecutor(count) as executor:
            return [executor.submit(run_rank, rank) for rank in range(count)]

    return run_threads


def test_parts_are_concatenated_in_group_order_and_outputs_are_split(run_processes):
    tensors = {"x": torch.randn(6, 5).bfloat16().T, "mask": torch.rand(5, 2)[:, 1] > 0.5, "count": torch.tensor(5.0)}
    rows = [slice(4, 5), slice(0, 4), slice(4, 5), slice(0, 4), slice(4, 5)]

    def run_rank(rank, all_gather):
        part = {name: x[rows[rank]] if x.dim() else x for name, x in tensors.items()}
        gatherer = local_batches.BatchGatherer(MODULE, part, [[1, 3], [0, 2]], 1)
        torch.testing.assert_close(gatherer.global_example, tensors, rtol=0, atol=0)
        torch.testing.assert_close(gatherer.gather_batch(Batch(part), all_gather).tensors, tensors, rtol=0, atol=0)
        outputs = {"rows": tensors["x"], "columns": tensors["x"].T, "classes": torch.arange(5)}
        expected = {"rows": part["x"], "columns": part["x"].T, "classes": torch.arange(5)}
        shapes = {name: x.shape for name, x in expected.items()}
        torch.testing.assert_close(gatherer.select_outputs(outputs, shapes, rank), expected, rtol=0, atol=0)
        with pytest.raises(meshwright.InputError, match="no dimension is the batch"):
            gatherer.select_outputs({"flat": tensors["x"].flatten()}, {"flat": [part["x"].numel()]}, rank)

    for future in run_processes(len(rows), run_rank):
        future.result()


@pytest.mark.parametrize(
    ("changes", "local_batch", "message"),
    [
        ({"count": torch.tensor(3)}, True, r'"count" is 2 \(torch.int64\) on rank 0, but 3 \(torch.int64\) on rank 1'),
        ({"scale": 0.25}, True, '"scale" is 0.5 on rank 0, but 0.25 on rank 1'),
        ({"x": torch.ones(2, 3).half()}, True, "but a 2-dimensional torch.float16 on rank 1"),
        ({"x": torch.ones(2, 4)}, True, r"but \[2, 4\] on rank 1, and cannot be padded"),
        ({"x": torch.ones(0, 3)}, True, "the batch of rank 1 has no samples"),
        ({"x": torch.zeros(2, 3)}, [[0, 1]], "the batch of rank 1 differs from that of rank 0"),
        ({"x": torch.zeros(2, 3)}, [[0]], "the batch of rank 1 differs from that of rank 0"),
        ({}, [[0], [2]], "local_batch has the rank 2, but the job has 2 processes"),
        ({}, [[0], [0, 1]], "expected a bool, or disjoint lists of ranks"),
    ],
)
def test_incompatible_parts_are_rejected_on_all_ranks(changes, local_batch, message, run_processes):
    first = {"x": torch.ones(2, 3), "count": torch.tensor(2), "scale": 0.5}
    parts = [first, first | changes]
    for future in run_processes(2, lambda rank, _: local_batches.BatchGatherer(MODULE, parts[rank], local_batch, 1)):
        with pytest.raises(meshwright.InputError, match=message):
            future.result()


def test_different_scalars_in_a_later_batch_are_rejected(run_processes):
    def run_rank(rank, all_gather):
        gatherer = local_batches.BatchGatherer(MODULE, {"x": torch.ones(2), "scale": 0.5}, True, 1)
        gatherer.gather_batch(Batch({"x": torch.ones(2)}, scalars=(("scale", rank + 1.0),)), all_gather)

    for future in run_processes(2, run_rank):
        with pytest.raises(meshwright.InputError, match=r'"scale" is 1\.0 on rank 0, but 2\.0 on rank 1'):
            future.result()


def test_split_dataset_has_one_part_per_index_of_the_sharded_axis():
    meshes = [dist.ProcessMesh(ranks, ["tp", "dp"]) for ranks in ([[0, 1], [2, 3]], [[4, 5], [6, 7]])]
    loader = dist.shard_dataloader([], meshes, shard_dims="dp", is_dataset_splitted=True)
    assert loader.local_batch == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_single_process_passes_the_whole_batch():
    batch = {"x": torch.randn(3, 1, 6)}
    trainer = meshwright.compile(MODULE, batch, local_batch=True)
    assert trainer.step(batch).loss == pytest.approx(MODULE(**batch).item(), rel=1e-5)
