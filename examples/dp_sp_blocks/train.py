"""Trains three blocks on eight ranks, with activations that are sharded by batch, by sequence, and by both.

Each parameter's gradient is reduced only over the axes that shard its own block.
"""

import argparse

import meshwright.distributed as dist
import torch
from torch import nn
from torch.nn import functional

MESH = dist.ProcessMesh([[0, 1, 2, 3], [4, 5, 6, 7]], dim_names=["x", "y"])


class Block(nn.Module):
    def __init__(self, width: int, dropout: float):
        super().__init__()
        self.norm = nn.LayerNorm(width, eps=1e-5)
        self.up_weight = nn.Parameter(0.02 * torch.randn(width, 4 * width))
        self.up_bias = nn.Parameter(torch.zeros(4 * width))
        self.down_weight = nn.Parameter(0.02 * torch.randn(4 * width, width))
        self.down_bias = nn.Parameter(torch.zeros(width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = functional.gelu(self.norm(x) @ self.up_weight + self.up_bias, approximate="tanh")
        return self.dropout(hidden @ self.down_weight + self.down_bias)


class BlocksNet(nn.Module):
    def __init__(self, width: int = 1024, dropout: float = 0.1):
        super().__init__()
        self.block0, self.block1, self.block2 = (Block(width, dropout) for _ in range(3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = dist.shard_tensor(x, MESH, ["x", None, None])
        x = dist.shard_tensor(self.block0(x), MESH, ["x", None, None])

        x = dist.shard_tensor(functional.gelu(x, approximate="tanh"), MESH, [None, "y", None])
        x = dist.shard_tensor(self.block1(x), MESH, [None, "y", None])

        x = dist.shard_tensor(functional.gelu(x, approximate="tanh"), MESH, ["x", "y", None])
        return self.block2(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--average", action="store_true", help="divide each gradient by the sizes of its groups")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    layer = BlocksNet(arguments.width)
    loader = [torch.randn(4, arguments.length, arguments.width) for _ in range(arguments.steps)]
    optimizer = torch.optim.AdamW(layer.parameters(), lr=1e-5)
    strategy = {"gradient_sync": {"average": arguments.average}}
    model = dist.to_static(layer, loader, torch.sum, optimizer, strategy, device=arguments.device)

    all_reduces = [op for op in model.dist_main_program(rank=2).ops if op.name == "comm.all_reduce"]
    print("all-reduces of rank 2:", *(op.attributes["axes"][0] for op in all_reduces))
    for step, x in enumerate(loader, 1):
        print(f"step {step}: loss {model(x):.6g}")


if __name__ == "__main__":
    main()
