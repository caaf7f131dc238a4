"""Trains one linear layer, whose optimizer state is sharded along the mesh axis named "dp"."""

import argparse
from typing import Literal

import meshwright.distributed as dist
import torch
from torch import nn

MESHES = {
    "one_axis": dist.ProcessMesh([0, 1], dim_names=["dp"]),
    "two_axes": dist.ProcessMesh([[0, 1]], dim_names=["pp", "dp"]),
}
Batch = tuple[torch.Tensor, torch.Tensor]


def create_batches() -> list[Batch]:
    return [(torch.rand(10, 10), torch.rand(10, 10)) for _ in range(5)]


def compile_model(
    layer: nn.Module,
    batches: list[Batch],
    mesh: dist.ProcessMesh,
    dim: int | None = None,
    device: Literal["cpu", "cuda"] = "cpu",
) -> dist.DistModel:
    """Replicates the parameters of `layer`, and shards their optimizer state along tensor dimension `dim`, if given."""
    layer = dist.shard_layer(layer, mesh)
    loader = dist.shard_dataloader(batches, mesh, shard_dims="dp")
    optimizer = dist.shard_optimizer(torch.optim.AdamW(layer.parameters()), dist.ShardingStage1("dp", mesh, dim=dim))
    return dist.to_static(layer, loader, nn.MSELoss(), optimizer, device=device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mesh", choices=MESHES, default="one_axis")
    parser.add_argument("--dim", type=int, help="the tensor dimension to shard (default: flat buckets)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    batches = create_batches()
    model = compile_model(nn.Linear(10, 10), batches, MESHES[arguments.mesh], arguments.dim, arguments.device)
    for step, (x, label) in enumerate(batches, 1):
        print(f"step {step}: loss {model(x, label):.6g}")


if __name__ == "__main__":
    main()
