"""Times the start-up and the steps of a 1B Llama on one GPU, beside per-layer torch.compile and `meshwright run`."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import meshwright
import torch
from gpu_memory import read_used_mib
from transformers import LlamaConfig, LlamaForCausalLM

LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
SHAPE, NEW_SHAPES = (4, 2048), [(4, 1024), (3, 777), (5, 2048)]
STEP_COUNT = 12


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def create_batch(shape: tuple[int, int]) -> dict[str, torch.Tensor]:
    tokens = torch.randint(LLAMA_1B["vocab_size"], shape)
    return {"input_ids": tokens, "labels": tokens}


def create_model(device: str) -> LlamaForCausalLM:
    with torch.device(device):
        config = LlamaConfig.from_dict(LLAMA_1B | {"tie_word_embeddings": True, "use_cache": False})
        return LlamaForCausalLM(config).train()


def time_pytorch() -> dict[str, object]:
    batch, start_time = create_batch(SHAPE), time.perf_counter()
    model = create_model("cuda")
    for layer in model.model.layers:
        layer.compile()
    compute_loss = torch.compile(lambda x, labels: torch.nn.functional.cross_entropy(model.lm_head(x).float(), labels))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    tokens = batch["input_ids"].cuda()
    with torch.autocast("cuda", torch.bfloat16):
        hidden = model.model(tokens).last_hidden_state
        loss = compute_loss(hidden.flatten(0, 1), torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=-100).flatten())
    torch.autograd.backward(loss)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    torch.cuda.synchronize()
    return {"first_step_s": time.perf_counter() - start_time, "first_loss": loss.item()}


def time_trainer(*, only_first_step: bool) -> dict[str, object]:
    batch, start_time = create_batch(SHAPE), time.perf_counter()
    model = create_model("meta")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    strategy = {"precision": "bf16", "optimizer": {"clip_norm": 1.0}}
    trainer = meshwright.compile(model, batch, strategy, optimizer=optimizer, device="cuda")
    first_loss = trainer.step(batch).loss
    results: dict[str, object] = {"first_step_s": time.perf_counter() - start_time, "first_loss": first_loss}
    if only_first_step:
        return results

    def time_steps(batches: list[dict[str, torch.Tensor]]) -> float:
        return measure_seconds(lambda: [trainer.step(x) for x in batches][-1].loss)

    results["step_ms"] = 1e3 * statistics.median(time_steps([batch] * STEP_COUNT) for _ in range(3)) / STEP_COUNT
    training_mib = read_used_mib()
    trainer.evaluate(batch)
    results |= {"training_mib": training_mib, "added_by_evaluation_mib": read_used_mib() - training_mib}
    new_batches = [create_batch(shape) for shape in NEW_SHAPES]
    results["new_shape_s"] = [time_steps([x]) for x in new_batches]
    results["grouped_shapes_s"] = time_steps([x for x in new_batches for _ in range(4)])
    results["alternating_shapes_s"] = time_steps(new_batches * 4)
    return results


def time_command() -> dict[str, object]:
    strategy = {"precision": "bf16", "optimizer": {"type": "adamw", "lr": 1e-4, "clip_norm": 1.0}}
    with tempfile.TemporaryDirectory() as directory:
        meshwright.export(create_model("meta"), create_batch(SHAPE), directory)
        Path(directory, "strategy.json").write_text(json.dumps(strategy))
        arguments = f"run model.mlir --strategy strategy.json --device cuda --json --steps {3 * STEP_COUNT}".split()
        command = [str(Path(meshwright.__file__).parent / "bin/meshwright"), *arguments]
        output = subprocess.run(command, cwd=directory, check=True, stdout=subprocess.PIPE, text=True).stdout
    return {"step_ms": json.loads(output.splitlines()[-1])["step_ms"]}


WORKERS: dict[str, Callable[[], dict[str, object]]] = {
    "pytorch": time_pytorch,
    "trainer": lambda: time_trainer(only_first_step=False),
    "trainer-start": lambda: time_trainer(only_first_step=True),
    "command": time_command,
}
#: Each worker finds the caches of the earlier ones.
RUNS = [("trainer", "cold"), ("trainer-start", "warm"), ("command", "warm"), ("pytorch", "cold"), ("pytorch", "warm")]
CACHE_VARIABLES = ("XDG_CACHE_HOME", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worker", choices=WORKERS, help="run one measurement, with the caches as they are")
    if worker := parser.parse_args().worker:
        print(json.dumps(WORKERS[worker]()))
        return
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {name: str(Path(directory, name)) for name in CACHE_VARIABLES}
        for name in CACHE_VARIABLES:
            Path(directory, name).mkdir()
        for worker, caches in RUNS:
            output = subprocess.check_output([sys.executable, __file__, "--worker", worker], env=environment, text=True)
            print(f"{worker}, {caches} caches: {output.splitlines()[-1]}", flush=True)


if __name__ == "__main__":
    main()
