"""Trains a small Llama with no strategy, on the ranks of torchrun. The arguments are a directory and a device."""

import sys
from pathlib import Path

import meshwright
import torch
from tiny_models import VOCABULARY_SIZE, create_tiny_model


def create_training_objects():
    model = create_tiny_model("llama")
    tokens = [torch.randint(VOCABULARY_SIZE, shape) for shape in [(4, 8), (2, 11), (4, 8), (3, 5)]]
    return model, torch.optim.SGD(model.parameters(), 0.1, 0.9), [{"input_ids": x, "labels": x} for x in tokens]


def create_local_parts(shapes):
    """Returns one batch for each rank, and the global batch, which has the larger length."""
    generator, length = torch.Generator().manual_seed(shapes[0][1]), max(shape[1] for shape in shapes)
    tokens = [torch.randint(VOCABULARY_SIZE, shape, generator=generator) for shape in shapes]
    parts = [{"input_ids": x, "attention_mask": torch.ones_like(x), "labels": x} for x in tokens]
    global_batch = {
        name: torch.cat([torch.nn.functional.pad(x[name], (0, length - x[name].shape[1]), value=value) for x in parts])
        for name, value in [("input_ids", 9), ("attention_mask", 0), ("labels", -100)]
    }
    return parts, global_batch


def create_local_training_objects():
    model = create_tiny_model("llama", pad_token_id=0, num_hidden_layers=1)
    batches = [create_local_parts(shapes) for shapes in ([(2, 5), (2, 7)], [(3, 7), (1, 4)], [(1, 6), (2, 3)])]
    return model, torch.optim.SGD(model.parameters(), 0.1), batches


def train_on_local_batches(rank, device):
    model, optimizer, batches = create_local_training_objects()
    parts = [parts[rank] for parts, _ in batches]
    trainer = meshwright.compile(model, parts[0], optimizer=optimizer, device=device, timeout=120, local_batch=True)
    losses = [trainer.step(part).loss for part in parts] + [trainer.evaluate(parts[0])]
    logits = trainer.predict({name: parts[1][name] for name in ("input_ids", "attention_mask")})["logits"]
    return losses, logits, trainer.gradients(parts[0])


def main():
    output_directory, (model, optimizer, batches) = Path(sys.argv[1]), create_training_objects()
    trainer = meshwright.compile(model, batches[0], optimizer=optimizer, device=sys.argv[2], timeout=120)
    losses = [trainer.step(batch).loss for batch in batches]
    error_message = None
    try:
        trainer.step(batches[trainer.rank + 1])
    except meshwright.InputError as error:
        error_message = str(error)
    losses.append(trainer.evaluate(batches[0]))
    trainer.save_pretrained(output_directory / "model")
    is_saved = (output_directory / "model/model.safetensors").exists()
    torch.save((losses, error_message, is_saved), output_directory / f"{trainer.rank}.pt")
    torch.save(train_on_local_batches(trainer.rank, sys.argv[2]), output_directory / f"local-{trainer.rank}.pt")


if __name__ == "__main__":
    main()
