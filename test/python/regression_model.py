"""A small regression model with tied weights, and strategies and batches for it."""

import torch
from torch import nn

ADAMW_STRATEGY = {"optimizer": {"type": "adamw", "lr": 0.01, "clip_norm": 1.0}}
ZERO3_STRATEGY = ADAMW_STRATEGY | {
    "meshes": {"world": {"axes": ["dp"], "shape": [2]}},
    "place": [{"match": "ids", "placements": ["shard(0)"]}],
    "zero": {"stage": 3},
    "micro_batches": 2,
}


class RegressionModel(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(10, 8)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(8, 10)
        self.head.weight = self.table.weight

    def forward(self, ids, target):
        prediction = self.head(self.dropout(self.table(ids).tanh()))
        return {"prediction": prediction, "loss": (prediction - target).square().mean()}


def create_batches(count):
    generator = torch.Generator().manual_seed(1)
    return [
        {"ids": torch.randint(10, (4,), generator=generator), "target": torch.randn(4, 10, generator=generator)}
        for _ in range(count)
    ]
