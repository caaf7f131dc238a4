"""Times only the matmuls and attention of a step, in cuBLAS and cuDNN. Usage: library_lower_bound.py WORKLOAD.

The result is a lower bound on the time of any step that uses these libraries.
"""

import json
import sys

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench_cudagraph
from workloads import WORKLOADS, Blocks, Gpt2, Llama, Mlp, Workload


def time_linear_ms(
    row_count: int, in_features: int, out_features: int, dtype: torch.dtype, input_gradient: bool = True
) -> float:
    x, w, dy = (
        torch.randn(s, device="cuda", dtype=dtype)
        for s in [(row_count, in_features), (out_features, in_features), (row_count, out_features)]
    )
    return do_bench_cudagraph(lambda: (x @ w.T, dy.T @ x, dy @ w if input_gradient else None), return_mode="median")


def time_attention_ms(workload: Gpt2 | Llama, kv_head_count: int) -> float:
    shapes = [
        (workload.batch_size, heads, workload.sequence_length, workload.width // workload.head_count)
        for heads in (workload.head_count, kv_head_count, kv_head_count, workload.head_count)
    ]
    *data, dy = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)

    def run_attention() -> None:
        q, k, v = (t.detach().requires_grad_() for t in data)
        attended = F.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=kv_head_count < workload.head_count
        )
        torch.autograd.grad(attended, (q, k, v), dy)

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return do_bench_cudagraph(run_attention, return_mode="median")


def time_library_calls_ms(workload: Workload) -> float:
    width = workload.width
    if isinstance(workload, Mlp):
        return sum(
            time_linear_ms(workload.batch_size, width, n, torch.float32, i > 0)
            for i, n in enumerate([width, width, workload.class_count])
        )

    def time_layer_ms(in_features: int, out_features: int) -> float:
        return time_linear_ms(workload.batch_size * workload.sequence_length, in_features, out_features, torch.bfloat16)

    if isinstance(workload, Blocks):
        return 3 * (time_layer_ms(width, 4 * width) + time_layer_ms(4 * width, width))
    if isinstance(workload, Llama):
        kv_width = width // workload.head_count * workload.kv_head_count
        block_ms = 2 * time_layer_ms(width, width) + 2 * time_layer_ms(width, kv_width)
        block_ms += time_layer_ms(width, 2 * workload.intermediate_size) + time_layer_ms(
            workload.intermediate_size, width
        )
        block_ms += time_attention_ms(workload, workload.kv_head_count)
    else:
        block_ms = time_layer_ms(width, 3 * width) + time_layer_ms(width, width)
        block_ms += time_layer_ms(width, 4 * width) + time_layer_ms(4 * width, width)
        block_ms += time_attention_ms(workload, workload.head_count)
    return workload.layer_count * block_ms + time_layer_ms(width, workload.vocabulary_size)


if __name__ == "__main__":
    print(json.dumps({"step_ms": time_library_calls_ms(WORKLOADS[sys.argv[1]])}))
