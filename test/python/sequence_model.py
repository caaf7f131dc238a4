"""A small sequence classifier that accepts any batch size and length, and batches and an eager loop for it."""

import torch
from torch import nn

#: Shards the batch along dp and the hidden units along tp.
ZERO3_TP_STRATEGY = {
    "meshes": {"world": {"axes": ["dp", "tp"], "shape": [2, 2]}},
    "place": [
        {"match": "ids", "placements": ["shard(0)", "replicate"]},
        {"match": "up.weight", "placements": ["replicate", "shard(0)"]},
        {"match": "down.weight", "placements": ["replicate", "shard(1)"]},
    ],
    "zero": {"stage": 3, "axis": "dp"},
}
SHAPES = [(4, 12), (6, 3), (4, 12), (2, 20), (6, 3), (2, 20), (4, 12), (6, 3)]


class SequenceModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(20, 16)
        self.up, self.down = nn.Linear(16, 24), nn.Linear(24, 5)
        self.unused = nn.Linear(2, 2)
        self.temperature = 1.0
        # Its sorted slice is a constant, which is a weight of the program only for lengths above 8.
        self.register_buffer("positions", torch.randn(32, 16), persistent=False)

    def forward(self, ids, labels=None):
        hidden = self.table(ids) + self.positions[: ids.shape[1]].sort().values
        logits = self.down(self.up(hidden).tanh()).mean(1) / self.temperature
        if labels is None:
            return logits
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def create_batches(shapes=SHAPES):
    generator = torch.Generator().manual_seed(1)
    return [
        {
            "ids": torch.randint(20, shape, generator=generator),
            "labels": torch.randint(5, shape[:1], generator=generator),
        }
        for shape in shapes
    ]


def train_eagerly(module, batches, optimizers, schedulers=(), clip_norm=None):
    losses = []
    for batch in batches:
        module.zero_grad()
        loss = module(**batch)["loss"]
        loss.backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(module.parameters(), clip_norm)
        for updater in [*optimizers, *schedulers]:
            updater.step()
        losses.append(loss.item())
    return losses


def train_compiled(trainer, batches, schedulers=()):
    steps = []
    for batch in batches:
        steps.append(trainer.step(batch))
        for scheduler in schedulers:
            scheduler.step()
    return [step.loss for step in steps]


def assert_same_weights(trainer, module):
    torch.testing.assert_close(trainer.state_dict(), dict(module.state_dict()), rtol=1e-4, atol=2e-5)
