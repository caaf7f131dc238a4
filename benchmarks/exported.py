"""Benchmarks Hugging Face models through meshwright.export on one GPU.

Each RUN is MODEL:VARIANT, and executes in a separate process with cold caches. The variants are "ours" (exported to
Meshwright), "torch" (torch.compile, with the entire step in one CUDA graph) and, for gpt2, "written" (the MLIR in
examples/gpt2). A step is forward, backward, global-norm clipping and AdamW, in bf16 with f32 master weights.
The runs cpu:overhead and cuda:overhead time a tiny model through the Python API and through the command line.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from measure import CACHE_VARIABLES

ROOT = Path(__file__).resolve().parents[1]
STRATEGY_PATH = ROOT / "examples/gpt2/strategy.json"
DEFAULT_RUNS = ["gpt2:written", "gpt2:ours", "gpt2:torch", "llama:ours", "llama:torch", "bert:ours", "bert:torch"]
DEFAULT_RUNS += ["gpt2-stock:ours", "gpt2-stock:torch", "bert-stock:ours", "bert-stock:torch", "cuda:overhead"]

GPT2_CONFIG = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "use_cache": False}
BERT_CONFIG = {"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0}
SMOLLM2_CONFIG = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
SMOLLM2_CONFIG |= {"num_hidden_layers": 30, "vocab_size": 49152, "tie_word_embeddings": True, "use_cache": False}

#: Maps a name to the model class, its configuration and the batch shape. gpt2 has the sizes of examples/gpt2, and
#: llama those of SmolLM2-135M. The "-stock" models have the default dropout, and bert-stock has an attention mask.
MODELS: dict[str, tuple[str, dict[str, Any], tuple[int, int]]] = {
    "gpt2": ("GPT2LMHeadModel", GPT2_CONFIG | {"vocab_size": 50304}, (16, 1024)),
    "gpt2-50257": ("GPT2LMHeadModel", GPT2_CONFIG, (16, 1024)),
    "llama": ("LlamaForCausalLM", SMOLLM2_CONFIG, (8, 1024)),
    "bert": ("BertForMaskedLM", BERT_CONFIG, (32, 512)),
    "gpt2-stock": ("GPT2LMHeadModel", {"use_cache": False}, (16, 1024)),
    "bert-stock": ("BertForMaskedLM", {}, (32, 512)),
}


def create_model_and_batch(name: str, device: str) -> tuple[Any, dict[str, Any]]:
    import torch
    import transformers

    class_name, config, batch_shape = MODELS[name]
    model_class = getattr(transformers, class_name)
    with torch.device(device):
        module = model_class(model_class.config_class(**config)).train()
        ids = torch.randint(module.config.vocab_size, batch_shape)
    mask = {"attention_mask": torch.ones_like(ids)} if name == "bert-stock" else {}
    return module, {"input_ids": ids, "labels": ids.clone()} | mask


def time_mlir_model(meshwright: Path, model: Path, directory: Path) -> dict[str, float]:
    program = directory / "model.mw"
    start = time.perf_counter()
    subprocess.run(
        [meshwright, "compile", model, "--strategy", STRATEGY_PATH, "--device", "cuda", "-o", program], check=True
    )
    metrics = {"compile_s": time.perf_counter() - start}
    start = time.perf_counter()
    with subprocess.Popen([meshwright, "run", program, "--steps", "41", "--json"], stdout=subprocess.PIPE) as process:
        assert process.stdout
        first_line = process.stdout.readline()
        metrics["load_and_first_step_s"] = time.perf_counter() - start
        *_, last_line = process.stdout.readlines()
    return metrics | {"first_loss": json.loads(first_line)["loss"], "step_ms": json.loads(last_line)["step_ms"]}


def time_exported_model(name: str, meshwright: Path, directory: Path) -> dict[str, float]:
    from meshwright import export

    module, batch = create_model_and_batch(name, "cpu")
    start = time.perf_counter()
    export(module, batch, directory)
    metrics = {"export_s": time.perf_counter() - start}
    return metrics | time_mlir_model(meshwright, directory / "model.mlir", directory)


def time_torch(name: str) -> dict[str, float]:
    from torch_step import time_step

    module, batch = create_model_and_batch(name, "cuda")
    return time_step(module, lambda: module(**batch).loss, "graph", bf16=True, before_timing=wait_for_start_signal)


def time_overhead(device: Any, program: Path, directory: Path) -> dict[str, float]:
    import meshwright
    import safetensors.torch
    import torch

    class TinyClassifier(torch.nn.Linear):
        def forward(self, input: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
            return torch.nn.functional.cross_entropy(super().forward(input), labels)

    module, data = TinyClassifier(32, 8), {"input": torch.randn(1024, 32), "labels": torch.randint(8, (1024,))}
    batches = [{name: samples[start : start + 16] for name, samples in data.items()} for start in range(0, 1024, 16)]
    meshwright.export(module, batches[0], directory)
    safetensors.torch.save_file(data, directory / "data.safetensors")
    options = ["--device", device, "--data", "data.safetensors", "--steps", "4096", "--json"]
    lines = subprocess.check_output([program.absolute(), "run", "model.mlir", *options], cwd=directory).splitlines()
    metrics = {"command_us": 1e3 * json.loads(lines[-1])["step_ms"]}

    trainer = meshwright.compile(module, batches[0], device=device)
    for name, loss_read_slice in {"python_us": slice(-1, None), "python_reading_each_loss_us": slice(None)}.items():
        times, loss_read_indices = [], set(range(len(batches))[loss_read_slice])
        for _ in range(64):
            start = time.perf_counter()
            for index, batch in enumerate(batches):
                step = trainer.step(batch)
                if index in loss_read_indices:
                    metrics["last_loss"] = step.loss
            times.append((time.perf_counter() - start) / len(batches))
        metrics[name] = 1e6 * statistics.median(times)
    return metrics


def wait_for_start_signal() -> None:
    """Reports readiness and blocks on stdin, so that baselines compile concurrently but are timed one at a time."""
    print("ready", flush=True)
    sys.stdin.readline()


def measure_run(run_name: str, meshwright: Path, directory: Path) -> dict[str, float]:
    name, variant = run_name.split(":")
    if variant == "torch":
        return time_torch(name)
    if variant == "overhead":
        return time_overhead(name, meshwright, directory)
    if variant == "ours":
        return time_exported_model(name, meshwright, directory)
    return time_mlir_model(meshwright, ROOT / "examples" / name / "model.mlir", directory)


def run_concurrently(run_names: list[str], bin_directory: Path) -> bool:
    with tempfile.TemporaryDirectory() as temporary_directory:
        children = {}
        for index, run_name in enumerate(run_names):
            directory = Path(temporary_directory, str(index))
            directory.mkdir()
            caches = {variable: str(directory / variable.lower()) for variable in CACHE_VARIABLES}
            command = [sys.executable, __file__, run_name, "--bin", str(bin_directory), "--child", str(directory)]
            pipe = subprocess.PIPE
            children[run_name] = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | caches)
        for run_name, child in children.items():
            if run_name.endswith(":torch") and child.stdout:
                child.stdout.readline()
        for run_name, child in children.items():
            output, _ = child.communicate("\n")
            print(run_name, output.strip() if child.returncode == 0 else "failed", flush=True)
    return all(child.returncode == 0 for child in children.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", default=DEFAULT_RUNS, help=f"MODEL is one of {list(MODELS)}")
    parser.add_argument("--bin", type=Path, default=ROOT / "build/bin", help="the executable's directory")
    parser.add_argument("--together", action="store_true", help="compile the torch runs concurrently")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        metrics = measure_run(arguments.runs[0], arguments.bin / "meshwright", arguments.child)
        print(json.dumps({name: round(metric, 3) for name, metric in metrics.items()}))
        return 0
    baselines = [run_name for run_name in arguments.runs if arguments.together and run_name.endswith(":torch")]
    groups = [[run_name] for run_name in arguments.runs if run_name not in baselines] + [baselines]
    succeeded = [run_concurrently(group, arguments.bin) for group in groups]
    return 0 if all(succeeded) else 1


if __name__ == "__main__":
    sys.exit(main())
