"""The example models in PyTorch, without dropout. `weights` and `batch` are dicts of tensors by name."""

import torch
import torch.nn.functional as F
from oracle import apply_rotary


def apply_linear(weights, name, x):
    return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def apply_layer_norm(weights, name, x):
    return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])


def compute_two_stage_loss(weights, batch):
    x = batch["image"]
    for stage in ("stage0", "stage1"):
        x = apply_linear(weights, f"{stage}.out", apply_linear(weights, f"{stage}.in", x).relu())
    return F.mse_loss(x, batch["label"])


def compute_dp_sp_blocks_loss(weights, batch):
    x = batch["input"]
    for block in ("block0", "block1", "block2"):
        x = x if block == "block0" else F.gelu(x, approximate="tanh")
        x = apply_layer_norm(weights, f"{block}.norm", x) @ weights[f"{block}.up.weight"] + weights[f"{block}.up.bias"]
        x = F.gelu(x, approximate="tanh") @ weights[f"{block}.down.weight"] + weights[f"{block}.down.bias"]
    return x.sum()


def compute_zero_mlp_loss(weights, batch):
    x = batch["x"]
    for layer in range(3):
        x = apply_linear(weights, f"layers.{layer}", x)
    return F.cross_entropy(x, batch["label"])


def compute_pure_sharding_loss(weights, batch):
    return F.mse_loss(F.linear(batch["x"], weights["weight"], weights["bias"]), batch["label"])


def compute_offload_loss(weights, batch):
    x = F.gelu(apply_linear(weights, "wide", apply_linear(weights, "stem", batch["x"])))
    return F.cross_entropy(apply_linear(weights, "head", x), batch["label"])


def split_heads(x):
    return x.unflatten(-1, (-1, 8)).transpose(1, 2)


def apply_causal_attention(q, k, v):
    y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return y.transpose(1, 2).flatten(2)


def compute_gpt2_loss(weights, batch):
    x = weights["tokens"][batch["ids"]] + weights["positions"]
    for scope in (f"h.{layer}" for layer in range(4)):
        qkv = apply_linear(weights, f"{scope}.attention.qkv", apply_layer_norm(weights, f"{scope}.attention_norm", x))
        x = x + apply_linear(
            weights, f"{scope}.attention.out", apply_causal_attention(*map(split_heads, qkv.chunk(3, -1)))
        )
        up = apply_linear(weights, f"{scope}.mlp.up", apply_layer_norm(weights, f"{scope}.mlp_norm", x))
        x = x + apply_linear(weights, f"{scope}.mlp.down", F.gelu(up, approximate="tanh"))
    logits = apply_layer_norm(weights, "norm", x) @ weights["tokens"].T
    return F.cross_entropy(logits.flatten(0, 1), batch["target"].flatten())


def compute_llama_loss(weights, batch):
    def apply_rms_norm(name, x):
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], 1e-5)

    x = weights["tokens"][batch["ids"]]
    for scope in (f"h.{layer}" for layer in range(4)):
        normed = apply_rms_norm(f"{scope}.attention_norm", x)
        q, k, v = (split_heads(apply_linear(weights, f"{scope}.attention.{name}", normed)) for name in "qkv")
        x = x + apply_linear(
            weights, f"{scope}.attention.out", apply_causal_attention(apply_rotary(q), apply_rotary(k), v)
        )
        gate, up = apply_linear(weights, f"{scope}.mlp.gate_up", apply_rms_norm(f"{scope}.mlp_norm", x)).chunk(2, -1)
        x = x + apply_linear(weights, f"{scope}.mlp.down", F.silu(gate) * up)
    logits = apply_rms_norm("norm", x) @ weights["head"].T
    return F.cross_entropy(logits.flatten(0, 1), batch["target"].flatten())


def create_token_data(steps):
    """Returns `steps` batches of random tokens for the tiny GPT-2 and Llama."""
    return {name: torch.randint(101, (8 * steps, 12)) for name in ("ids", "target")}
