"""Trains two stages on two meshes. The reshard between them becomes a send and a receive."""

import argparse

import meshwright.distributed as dist
import torch
from torch import nn


class Stage(nn.Module):
    """Two linear layers on `mesh`. The first is sharded by output features, and the second by input features."""

    def __init__(self, mesh: dist.ProcessMesh, output_width: int):
        super().__init__()
        self.first = nn.Linear(16, 16)
        self.second = nn.Linear(16, output_width)
        for dim, linear in enumerate([self.first, self.second]):
            nn.init.uniform_(linear.weight, 0, 1)
            nn.init.zeros_(linear.bias)
            linear.weight = dist.shard_tensor(linear.weight, mesh, [dist.Shard(dim)])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.second(self.first(x).relu())


class TwoStageNet(nn.Module):
    def __init__(self, ranks_per_stage: int = 1):
        super().__init__()
        self.meshes = list(dist.ProcessMesh(torch.arange(2 * ranks_per_stage).view(2, -1), dim_names=["pp", "x"]))
        self.stage0 = Stage(self.meshes[0], 16)
        self.stage1 = Stage(self.meshes[1], 8)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        hidden = dist.reshard(self.stage0(image), self.meshes[1], [dist.Replicate()])
        return self.stage1(hidden)


def compute_loss(prediction: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
    return (prediction - label).square().mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks-per-stage", type=int, default=1)
    parser.add_argument("--optimizer", choices=["adamw", "sgd"], default="adamw", help="SGD diverges within 3 steps")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    layer = TwoStageNet(arguments.ranks_per_stage)
    batches = [(torch.rand(4, 16), torch.rand(4, 8))] * arguments.steps
    loader = dist.shard_dataloader(batches, meshes=layer.meshes)
    optimizer: torch.optim.Optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    strategy = None
    if arguments.optimizer == "adamw":
        optimizer, strategy = torch.optim.AdamW(layer.parameters(), lr=0.01), {"optimizer": {"clip_norm": 1.0}}
    model = dist.to_static(layer, loader, compute_loss, optimizer, strategy, device=arguments.device)

    for rank in (0, arguments.ranks_per_stage):
        print(f"rank {rank}:", *(op.name for op in model.dist_main_program(rank=rank).ops))
    for step, (image, label) in enumerate(loader, 1):
        print(f"step {step}: loss {model(image, label):.6g}")


if __name__ == "__main__":
    main()
