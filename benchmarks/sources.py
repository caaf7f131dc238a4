"""Generates Meshwright models and strategies for the workloads by resizing the examples."""

import json
import re
from pathlib import Path
from typing import Any

from workloads import Blocks, Gpt2, Llama, Mlp, Workload, uses_bf16

EXAMPLES_DIRECTORY = Path(__file__).resolve().parents[1] / "examples"


def resize_example(example: str, sizes: dict[int, int], layer_count: int | None = None) -> str:
    """Returns the model of `example` without comments, with each dimension size mapped through `sizes`."""

    def replace_sizes(shape: re.Match[str]) -> str:
        return re.sub(r"(?<![fi\d])\d+", lambda size: str(sizes.get(int(size[0]), size[0])), shape[0])

    text = re.sub(r"(?m)^//.*\n", "", (EXAMPLES_DIRECTORY / example / "model.mlir").read_text())
    text = re.sub(r"tensor<[^>]*>|sizes = \[[^\]]*\]", replace_sizes, text)
    return text if layer_count is None else re.sub(r"\d+ times", f"{layer_count} times", text)


def remove_sharding_annotations(text: str) -> str:
    for result, operand in re.findall(r"(%\w+) = dist\.shard (%\w+)", text):
        text = re.sub(rf"{result}\b", operand, text)
    return re.sub(r"(?m)^.*\bdist\..*\n", "", text)


def create_model_text(workload: Workload) -> str:
    match workload:
        case Mlp():
            return resize_example(
                "zero_mlp", {400: workload.batch_size, 1000: workload.width, 10: workload.class_count}
            )
        case Blocks():
            sizes = {
                4: workload.batch_size,
                512: workload.sequence_length,
                1024: workload.width,
                4096: 4 * workload.width,
            }
            return remove_sharding_annotations(resize_example("dp_sp_blocks", sizes))
        case Gpt2():
            sizes = {
                16: workload.batch_size,
                1024: workload.sequence_length,
                50304: workload.vocabulary_size,
                12: workload.head_count,
                64: workload.width // workload.head_count,
            }
            return resize_example(
                "gpt2", sizes | {768 * k: workload.width * k for k in (1, 3, 4)}, workload.layer_count
            )
        case Llama():
            return resize_example("llama", {})


def create_step_strategy(workload: Workload, device: str, rank_count: int) -> dict[str, Any]:
    """Returns a strategy with the baselines' optimizer and precision. Multiple ranks shard the batch of an `Mlp`."""
    strategy: dict[str, Any] = {
        "optimizer": {"type": "adamw", "lr": 1e-4, "clip_norm": 1.0},
        "precision": "bf16" if uses_bf16(workload, device) else "f32",
    }
    if rank_count > 1:
        strategy["meshes"] = {"world": {"axes": ["dp"], "shape": [rank_count]}}
        strategy["place"] = [{"match": "x", "placements": ["shard(0)"]}]
    return strategy


def create_dp_tp_strategy(dp: int, tp: int) -> dict[str, Any]:
    strategy: dict[str, Any] = json.loads((EXAMPLES_DIRECTORY / "gpt2" / "dp_tp.json").read_text())
    strategy["meshes"]["world"]["shape"] = [dp, tp]
    return strategy
