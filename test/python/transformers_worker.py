"""Builds the trainers of test_transformers_trainer.py. Under torchrun, runs both classes and saves their results."""

import sys
from pathlib import Path

import meshwright.transformers
import torch
import transformers
from tiny_models import VOCABULARY_SIZE, create_tiny_model


def create_samples(count, max_length=12):
    generator = torch.Generator().manual_seed(count)
    lengths = torch.randint(3, max_length + 1, (count,), generator=generator)
    sequences = [torch.randint(1, VOCABULARY_SIZE, (length,), generator=generator) for length in lengths]
    return [{"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids} for ids in sequences]


def collate_samples(samples):
    """Pads to the longest sample, like the collators of transformers."""
    batch = {}
    for name, value in samples[0].items():
        values, padding_value = [sample[name] for sample in samples], -100 if name == "labels" else 0
        batch[name] = (
            torch.nn.utils.rnn.pad_sequence(values, True, padding_value) if value.dim() else torch.stack(values)
        )
    return batch


def create_llama():
    return create_tiny_model("llama", num_hidden_layers=1)


def create_trainer(trainer_class, output_directory, model=None, options=None, **keywords):
    defaults = {
        "max_steps": 4,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,
        "weight_decay": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    args = transformers.TrainingArguments(str(output_directory), **defaults | (options or {}))
    data = {"data_collator": collate_samples, "train_dataset": create_samples(24), "eval_dataset": create_samples(8)}
    return trainer_class(model or create_llama(), args, **data | keywords)


def read_logs(trainer):
    """Returns the logged values other than timings, by step and name."""
    return {
        (entry["step"], name): value
        for entry in trainer.state.log_history
        for name, value in entry.items()
        if not name.endswith(("_runtime", "_per_second", "_time"))
    }


def compute_accuracy(prediction):
    labels = prediction.label_ids[:, 1:]
    is_correct = prediction.predictions[:, :-1].argmax(-1) == labels
    return {"accuracy": is_correct[labels != -100].mean()}


class WeightNormCallback(transformers.TrainerCallback):
    """Reads the model in process 0 only."""

    def __init__(self):
        self.norms = []

    def on_evaluate(self, args, state, control, model, **keywords):
        if state.is_world_process_zero:
            self.norms.append(model.lm_head.weight.norm().item())


def run_job(directory):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    options |= {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    results = []
    for name, trainer_class in [("expected", transformers.Trainer), ("actual", meshwright.transformers.Trainer)]:
        callback = WeightNormCallback()
        keywords = {"compute_metrics": compute_accuracy, "callbacks": [callback]}
        trainer = create_trainer(trainer_class, directory / name, options=options, **keywords)
        trainer.train()
        predictions = trainer.predict(create_samples(7)).predictions
        results.append(
            (read_logs(trainer), trainer.model.cpu().state_dict(), callback.norms, torch.tensor(predictions))
        )
    torch.save(results, directory / f"{trainer.args.process_index}.pt")


if __name__ == "__main__":
    run_job(Path(sys.argv[1]))
