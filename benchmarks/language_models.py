"""Measures pretraining and fine-tuning throughput on one GPU, in real tokens per second, with host time included.

Each RUN is CASE:SIDE. The sides are "ours" (`Trainer.step` on padded batches), "ours-unmasked" (without the attention
mask), "baseline" (see language_model_baseline.py) and "trainer" (a plain transformers.Trainer script), all in bf16, and
"ours-fp8" and "baseline-fp8", which needs torchao. A step is forward, backward, global-norm clipping and AdamW. The
runs start together, and are then timed one at a time.
"""

import argparse
import gc
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import language_model_baseline as baseline
import meshwright
import torch
import transformers
from gpu_memory import read_used_mib
from language_model_cases import CASES, IGNORED_LABEL, LEARNING_RATE, Batch, Case

BATCH_COUNT = 24
#: The plain script's micro-batches keep its padded activations within the GPU's memory.
TRAINER_BATCH_SIZE, TRAINER_ACCUMULATION_COUNT, TRAINER_STEP_COUNT = 4, 4, 5
DEFAULT_RUNS = [f"{name}:{side}" for name, case in CASES.items() for side in sorted(set().union(*case.targets))]
DEFAULT_RUNS += [f"{name}:trainer" for name, case in CASES.items() if case.targets and not case.dense_shape]
DEFAULT_RUNS += ["gemma3-1b:ours-unmasked", "sft-lora-8b:ours"]


def wait_for_turn() -> None:
    print("ready", flush=True)
    sys.stdin.readline()


def measure_throughput(
    case: Case, run_batches: Callable[[list[Batch]], object], batches: list[Batch]
) -> dict[str, float]:
    """`run_batches` must wait for its last step. The first batches warm up the GPU."""
    run_batches(batches[:4])
    start_time = time.perf_counter()
    run_batches(batches)
    step_seconds = (time.perf_counter() - start_time) / len(batches)
    return {"tokens_per_s": case.token_count / step_seconds, "step_ms": 1e3 * step_seconds}


def time_meshwright(case: Case, precision: str, *, has_mask: bool = True) -> dict[str, float]:
    batches = case.create_batches(BATCH_COUNT)
    if not has_mask:
        batches = [{name: batch[name] for name in ("input_ids", "labels")} for batch in batches]
    model = case.create_model("meta", torch.bfloat16)
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=LEARNING_RATE)
    strategy: dict[str, Any] = {"precision": precision, "optimizer": {"clip_norm": 1.0}}
    if case.recomputes_layers:
        strategy["recompute"] = ["*.layers.?", "*.layers.??"]
        batches = batches[:6]
    wait_for_turn()
    initial_mib, start_time = read_used_mib(), time.perf_counter()
    trainer = meshwright.compile(model, batches[0], strategy, optimizer=optimizer, device="cuda")
    results = {"first_loss": trainer.step(batches[0]).loss, "first_step_s": time.perf_counter() - start_time}
    steps: list[meshwright.Step] = []

    def run_batches(part: list[Batch]) -> float:
        steps.extend(trainer.step(batch) for batch in part)
        return steps[-1].loss

    results |= measure_throughput(case, run_batches, batches)
    results |= {"last_loss": steps[-1].loss, "skipped_count": sum(step.skipped for step in steps)}
    return results | {"used_mib": read_used_mib() - initial_mib}


def time_baseline(case: Case, *, uses_fp8: bool) -> dict[str, float]:
    batches = case.create_batches(BATCH_COUNT)
    # Gemma's first layer without a window is the sixth.
    layer_count = 6 if "sliding_window" in case.config else 2
    gradient_error = baseline.measure_gradient_error(case, batches[0], layer_count, uses_fp8=uses_fp8)
    gc.collect()
    torch.cuda.empty_cache()
    wait_for_turn()
    step = baseline.BaselineStep(case, case.create_model("cuda", torch.bfloat16), batches[0], uses_fp8=uses_fp8)
    step.capture_graph()

    def run_batches(packed_batches: list[Batch]) -> None:
        for packed_batch in packed_batches:
            step.enqueue_step(packed_batch)
        torch.cuda.synchronize()

    results = measure_throughput(case, run_batches, [baseline.pack_batch(case, batch) for batch in batches])
    return results | {"gradient_error": gradient_error, "used_mib": torch.cuda.memory_reserved() / 2**20}


def time_transformers_trainer(case: Case) -> dict[str, float]:
    """Both epochs have the same micro-batches. Only the first pays the libraries' set-up cost for each new length."""
    samples = [
        {name: tensor[index, :length] for name, tensor in batch.items()}
        for batch in case.create_batches(BATCH_COUNT)
        for index, length in enumerate(batch["attention_mask"].sum(1))
    ][: TRAINER_BATCH_SIZE * TRAINER_ACCUMULATION_COUNT * TRAINER_STEP_COUNT]
    end_times: list[float] = []

    def pad_samples(group: list[Batch]) -> Batch:
        return {
            name: torch.nn.utils.rnn.pad_sequence([x[name] for x in group], True, IGNORED_LABEL * (name == "labels"))
            for name in group[0]
        }

    class StepTimer(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            torch.cuda.synchronize()
            end_times.append(time.perf_counter())

    trainer_class = transformers.Trainer
    wait_for_turn()
    with tempfile.TemporaryDirectory() as directory:
        arguments = transformers.TrainingArguments(
            directory,
            per_device_train_batch_size=TRAINER_BATCH_SIZE,
            gradient_accumulation_steps=TRAINER_ACCUMULATION_COUNT,
            num_train_epochs=2,
            train_sampling_strategy="sequential",
            learning_rate=LEARNING_RATE,
            bf16=True,
            save_strategy="no",
            remove_unused_columns=False,
            disable_tqdm=True,
        )
        model = case.create_model("cuda", torch.bfloat16 if case.lora_rank else torch.float32)
        trainer_class(model, arguments, pad_samples, samples, callbacks=[StepTimer()]).train()
    # Each epoch is timed from the end of its first step.
    token_count = sum(len(sample["labels"]) for sample in samples[TRAINER_BATCH_SIZE * TRAINER_ACCUMULATION_COUNT :])
    return {
        "tokens_per_s": token_count / (end_times[-1] - end_times[TRAINER_STEP_COUNT]),
        "first_epoch_tokens_per_s": token_count / (end_times[TRAINER_STEP_COUNT - 1] - end_times[0]),
    }


SIDES: dict[str, Callable[[Case], dict[str, float]]] = {
    "ours": lambda case: time_meshwright(case, "bf16"),
    "ours-fp8": lambda case: time_meshwright(case, "fp8"),
    "ours-unmasked": lambda case: time_meshwright(case, "bf16", has_mask=False),
    "baseline": lambda case: time_baseline(case, uses_fp8=False),
    "baseline-fp8": lambda case: time_baseline(case, uses_fp8=True),
    "trainer": time_transformers_trainer,
}


def run_workers(run_names: list[str]) -> dict[str, dict[str, float]]:
    """Returns the results of the runs that succeed."""
    pipe = subprocess.PIPE
    workers = {
        name: subprocess.Popen([sys.executable, __file__, "--worker", name], stdin=pipe, stdout=pipe, text=True)
        for name in run_names
    }
    for worker in workers.values():
        assert worker.stdout
        worker.stdout.readline()
    results = {}
    for name, worker in workers.items():
        output, _ = worker.communicate("\n")
        if worker.returncode == 0:
            results[name] = json.loads(output.splitlines()[-1])
        print(name, results.get(name, "failed"), flush=True)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", default=DEFAULT_RUNS, help=f"CASE is one of {list(CASES)}")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        name, side = arguments.runs[0].split(":")
        print(json.dumps({metric: round(value, 3) for metric, value in SIDES[side](CASES[name]).items()}))
        return 0
    results = run_workers(arguments.runs)
    for first, second in itertools.permutations(results, 2):
        (name, side), (other_name, other_side) = first.split(":"), second.split(":")
        if name == other_name and side in ("ours", "ours-fp8") and other_side != "ours-fp8":
            ratio = results[first]["tokens_per_s"] / results[second]["tokens_per_s"]
            target = CASES[name].targets.get((side, other_side))
            print(f"{name}: {side} / {other_side} = {ratio:.3f}" + (f" (target {target})" if target else ""))
    return 0 if len(results) == len(arguments.runs) else 1


if __name__ == "__main__":
    sys.exit(main())
