"""Trains three linear layers with data parallelism or ZeRO. Every stage ends with bitwise equal weights."""

import argparse
from collections.abc import Iterable
from typing import Any, Literal

import meshwright.distributed as dist
import torch
from torch import nn

SHARDING_STAGES = {1: dist.ShardingStage1, 2: dist.ShardingStage2, 3: dist.ShardingStage3}
Batch = tuple[torch.Tensor, torch.Tensor]


def create_layer(width: int = 1000) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, 10))


def create_batches(step_count: int, rank_count: int, width: int = 1000) -> list[Batch]:
    """Returns batches with 100 samples per rank."""
    inputs = torch.randn(step_count, 100 * rank_count, width)
    return [(x, x[:, :10].argmax(1)) for x in inputs]


def create_optimizer(parameters: Iterable[Any]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=1e-3, weight_decay=1e-5)


def compile_model(
    layer: nn.Module,
    batches: list[Batch],
    optimizer: torch.optim.Optimizer,
    *,
    stage: int,
    rank_count: int = 4,
    micro_batch_count: int = 1,
    device: Literal["cpu", "cuda"] = "cpu",
) -> dist.DistModel:
    """Compiles `layer` for ZeRO `stage`, where 0 is plain data parallelism."""
    mesh = dist.ProcessMesh(list(range(rank_count)), dim_names=["dp"])
    loader = dist.shard_dataloader(batches, mesh, shard_dims="dp")
    optimizer = dist.shard_optimizer(optimizer, SHARDING_STAGES[stage]("dp", mesh) if stage else None)
    strategy = {
        "optimizer": {"clip_norm": 1.0},
        "gradient_sync": {"bucket_bytes": 2_000_000},
        "micro_batches": micro_batch_count,
        "deterministic": True,
    }
    return dist.to_static(layer, loader, nn.CrossEntropyLoss(), optimizer, strategy, device=device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", type=int, choices=[0, 1, 2, 3], default=2)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--width", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    layer, batches = create_layer(arguments.width), create_batches(arguments.steps, arguments.ranks, arguments.width)
    optimizer = create_optimizer(layer.parameters())
    model = compile_model(
        layer, batches, optimizer, stage=arguments.stage, rank_count=arguments.ranks, device=arguments.device
    )
    for step, (x, label) in enumerate(batches, 1):
        print(f"step {step}: loss {model(x, label):.9g}")


if __name__ == "__main__":
    main()
