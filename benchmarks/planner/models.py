"""Generates unannotated models of any size, and standard manual strategies for them. test/planner also uses it."""

import re
from pathlib import Path
from typing import Any

Strategy = dict[str, Any]

EXAMPLES_DIRECTORY = Path(__file__).resolve().parents[2] / "examples"
TRAINING_SETTINGS: Strategy = {"optimizer": {"type": "adamw", "lr": 1e-4, "clip_norm": 1.0}, "precision": "bf16"}


def resize_example(example: str, shape_map: dict[str, str], size_map: dict[int, int], layer_count: int) -> str:
    """Returns the model in examples/`example` with other dimensions.

    In tensor types and `sizes` attributes, substrings in `shape_map` are replaced, and then the remaining numbers that
    are in `size_map`.
    """
    model = re.sub(r"(?m)^//.*\n", "", (EXAMPLES_DIRECTORY / example / "model.mlir").read_text())
    size_pattern = "|".join([*map(re.escape, shape_map), r"(?<![fi\d])\d+"])

    def replace_size(match: re.Match[str]) -> str:
        return shape_map.get(match[0]) or str(size_map.get(int(match[0]), match[0]))

    model = re.sub(
        r"tensor<[^>]*>|sizes = \[[^\]]*\]", lambda match: re.sub(size_pattern, replace_size, match[0]), model
    )
    return re.sub(r"\d+ times", f"{layer_count} times", model)


def create_gpt2(
    batch_size: int = 16,
    sequence_length: int = 1024,
    width: int = 768,
    head_count: int = 12,
    layer_count: int = 12,
    vocab_size: int = 50304,
) -> str:
    size_map = {16: batch_size, 1024: sequence_length, 50304: vocab_size, 12: head_count, 64: width // head_count}
    return resize_example("gpt2", {}, size_map | {768 * k: width * k for k in (1, 3, 4)}, layer_count)


def create_bert(
    batch_size: int = 256,
    sequence_length: int = 512,
    width: int = 1024,
    head_count: int = 16,
    layer_count: int = 24,
    vocab_size: int = 30522,
) -> str:
    """Returns GPT-2 with bidirectional attention and post-norm layers. The default sizes are those of BERT-large."""
    layer = """func.func @layer(%x: !tokens) -> !tokens {
      %attention_output = nn.call "attention" @attention(%x) : (!tokens) -> !tokens
      %sum0 = nn.add %x, %attention_output {nn.name = "residual"} : !tokens
      %hidden = nn.call "attention_norm" @norm(%sum0) : (!tokens) -> !tokens
      %mlp_output = nn.call "mlp" @mlp(%hidden) : (!tokens) -> !tokens
      %sum1 = nn.add %hidden, %mlp_output {nn.name = "final_residual"} : !tokens
      %y = nn.call "mlp_norm" @norm(%sum1) : (!tokens) -> !tokens
      return %y : !tokens
    }"""
    model = create_gpt2(batch_size, sequence_length, width, head_count, layer_count, vocab_size)
    model = model.replace("causal = true", "causal = false")
    return re.sub(r"(?s)func.func @layer.*?\n}", layer, model, count=1)


def create_llama(
    batch_size: int = 4,
    sequence_length: int = 2048,
    width: int = 2048,
    head_count: int = 32,
    kv_head_count: int = 4,
    hidden_size: int = 5632,
    layer_count: int = 22,
    vocab_size: int = 32000,
) -> str:
    head_dim = width // head_count
    shape_map = {
        "<4x2048x32x64": f"<{batch_size}x{sequence_length}x{head_count}x{head_dim}",
        "<4x2048x4x64": f"<{batch_size}x{sequence_length}x{kv_head_count}x{head_dim}",
        "<4x32x2048x64": f"<{batch_size}x{head_count}x{sequence_length}x{head_dim}",
        "<4x4x2048x64": f"<{batch_size}x{kv_head_count}x{sequence_length}x{head_dim}",
        "<4x2048": f"<{batch_size}x{sequence_length}",
    }
    size_map = {
        2048: width,
        256: kv_head_count * head_dim,
        5632: hidden_size,
        11264: 2 * hidden_size,
        32000: vocab_size,
    }
    return resize_example("llama", shape_map, size_map, layer_count)


def create_llama_8b(batch_size: int = 128) -> str:
    return create_llama(batch_size, 8192, 4096, 32, 8, 14336, 32, 128256)


def create_llama_70b(batch_size: int = 1024) -> str:
    return create_llama(batch_size, 8192, 8192, 64, 8, 28672, 80, 128256)


def create_mlp(batch_size: int = 4096, width: int = 8192, hidden_size: int = 32768, layer_count: int = 8) -> str:
    return f"""!x = tensor<{batch_size}x{width}xf32>
!h = tensor<{batch_size}x{hidden_size}xf32>
!up = tensor<{hidden_size}x{width}xf32>
!down = tensor<{width}x{hidden_size}xf32>
func.func @layer(%x: !x) -> !x {{
  %up = nn.parameter "up.weight" normal(0.0, 0.02) : !up
  %down = nn.parameter "down.weight" normal(0.0, 0.02) : !down
  %h = nn.linear %x, %up : (!x, !up) -> !h
  %activation = nn.gelu %h : !h
  %mlp_output = nn.linear %activation, %down : (!h, !down) -> !x
  %y = nn.add %x, %mlp_output {{nn.name = "residual"}} : !x
  return %y : !x
}}
func.func @model(%x: !x {{nn.name = "x"}}) -> tensor<f32> {{
  %y = nn.repeat "h" {layer_count} times @layer(%x) : (!x) -> !x
  %squares = nn.square %y : !x
  %loss = nn.mean %squares : (!x) -> tensor<f32>
  return %loss : tensor<f32>
}}
"""


def create_manual_strategy(
    model: str,
    dp: int,
    tp: int = 1,
    pp: int = 1,
    zero_stage: int = 0,
    micro_batch_count: int = 1,
    sequence_parallel: bool = False,
    recompute: bool = False,
) -> Strategy:
    """Returns `dp`-way data parallelism, Megatron tensor parallelism over `tp` ranks, and 1F1B over `pp` stages."""
    is_mlp = "embedding" not in model
    rules = [("x" if is_mlp else "{ids,target}", "shard(0)", "replicate")]
    if tp > 1:
        rules.append(("*.{qkv,q,k,v,up,gate_up}.weight", "replicate", "shard(0)"))
        rules.append(("*.{out,down}.weight", "replicate", "shard(1)"))
    if tp > 1 and not is_mlp:
        rules.append(("{tokens,head}", "replicate", "shard(0)"))
    if sequence_parallel:
        rules.append(("*residual", "shard(0)", "shard(1)"))
    return TRAINING_SETTINGS | {
        "meshes": {"world": {"axes": ["dp", "tp"], "shape": [dp, tp]}},
        "place": [{"match": pattern, "placements": placements} for pattern, *placements in rules],
        "zero": {"stage": zero_stage},
        "micro_batches": micro_batch_count,
        "pipeline": {"stages": pp},
        "recompute": ["h.*"] if recompute else [],
    }
