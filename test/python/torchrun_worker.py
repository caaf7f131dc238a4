"""Trains `RegressionModel` on one of two torchrun ranks, and saves the rank's results in the directory argv[1]."""

import os
import sys
from pathlib import Path

import meshwright
import meshwright.distributed as dist
import torch
from regression_model import ADAMW_STRATEGY, ZERO3_STRATEGY, RegressionModel, create_batches


def train_on_split_dataset(rank, batches):
    """Returns the losses, a prediction, the errors for two invalid batches, and the local shape of the first input."""
    parts = [{name: tensor.split([3, 1])[rank] for name, tensor in batch.items()} for batch in batches]
    loader = dist.shard_dataloader(parts, dist.ProcessMesh([0, 1], ["dp"]), shard_dims="dp", is_dataset_splitted=True)
    model, errors = dist.to_static(RegressionModel(), loader, strategy=ADAMW_STRATEGY, timeout=60), []
    for invalid_target in (None, parts[0]["target"][:, :9]):
        try:
            model.trainer.step(parts[0] | ({"target": invalid_target} if rank else {}))
        except meshwright.InputError as error:
            errors.append(str(error))
    losses = [model(batch).item() for batch in loader]
    model.predict()
    input_shapes = [op.result_shapes[0] for op in model.dist_main_program().ops if op.attributes.get("label") == "ids"]
    return losses, model(parts[0])["prediction"], errors, input_shapes


def main():
    output_directory, batches = Path(sys.argv[1]), create_batches(4)
    module, rank = RegressionModel(), int(os.environ["RANK"])
    # Only rank 0 has the reference weights.
    module.table.weight.data += rank
    module.head.bias.data += rank
    trainer = meshwright.compile(module, batches[0], ZERO3_STRATEGY, timeout=60)
    errors = []
    for invalid_batch in (batches[rank], batches[0] | ({"mask": 1} if rank else {})):
        try:
            trainer.step(invalid_batch)
        except meshwright.InputError as error:
            errors.append(str(error))
    losses = [trainer.step(batch).loss for batch in batches[:3]] + [trainer.evaluate(batches[3])]
    trainer.save(output_directory / "checkpoint")
    torch.save((losses, trainer.state_dict(), errors), output_directory / f"{trainer.rank}.pt")
    torch.save(train_on_split_dataset(rank, batches[:3]), output_directory / f"split-{rank}.pt")


if __name__ == "__main__":
    main()
