"""Trains in f16 under ZeRO stage 2, optionally with the master weights and optimizer state in host memory."""

import argparse
from typing import Literal

import meshwright.distributed as dist
import torch
from torch import nn

MESH = dist.ProcessMesh([0, 1], dim_names=["dp"])
Batch = tuple[torch.Tensor, torch.Tensor]


class Classifier(nn.Module):
    """A frozen input layer, a wide layer with most of the parameters, and a small output layer."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Linear(50, 200, bias=False).requires_grad_(False)
        self.wide = nn.Linear(200, 1000)
        self.head = nn.Linear(1000, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(nn.functional.gelu(self.wide(self.stem(x))))


def create_batches(step_count: int) -> list[Batch]:
    return [(torch.randn(32, 50), torch.randint(10, (32,))) for _ in range(step_count)]


def compile_model(
    layer: nn.Module, batches: list[Batch], offload: bool, device: Literal["cpu", "cuda"] = "cpu"
) -> dist.DistModel:
    loader = dist.shard_dataloader(batches, MESH, shard_dims="dp")
    optimizer = torch.optim.AdamW([x for x in layer.parameters() if x.requires_grad], lr=1e-3)
    optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage2("dp", MESH), offload=offload)
    strategy = {"optimizer": {"clip_norm": 1.0}, "precision": "f16", "micro_batches": 2}
    return dist.to_static(layer, loader, nn.CrossEntropyLoss(), optimizer, strategy, device=device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--offload", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    batches = create_batches(arguments.steps)
    model = compile_model(Classifier(), batches, arguments.offload, arguments.device)
    for step, (x, label) in enumerate(batches, 1):
        print(f"step {step}: loss {model(x, label):.6g}")


if __name__ == "__main__":
    main()
