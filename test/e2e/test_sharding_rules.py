"""Compares completion with the layouts that PaddlePaddle's SPMD rules infer.

The cases restate those in PaddlePaddle's test/auto_parallel/spmd_rules and test/cpp/auto_parallel (Apache-2.0, the
PaddlePaddle Authors), in this project's operand layouts. "64x 32yz +w" is a 64 x 32 tensor whose rows are sharded
along the axis x, whose columns are sharded along y and then z, and which is partial along w.
"""

import re

import pytest
import torch
from builder import REPLICATE, Model, shard_dim

# The mesh shape, the op, its attributes, the annotated operand layouts, and the expected layouts after completion.
FORWARD_CASES = {
    "mm_n_only": ([2, 3], "matmul", {}, "64 32, 32 48x", "64 32, 32 48x -> 64 48x"),
    "mm_k_from_lhs": ([2, 3], "matmul", {}, "64y 32x, 32 48", "64y 32x, 32x 48 -> 64y 48 +x"),
    "mm_batch_dims": ([2, 3], "matmul", {}, "512x 48y 64 32, 32 48", "512x 48y 64 32, 32 48 -> 512x 48y 64 48"),
    "mm_batch_and_k": ([2, 3], "matmul", {}, "512y 48 64 32x, 32 48", "512y 48 64 32x, 32x 48 -> 512y 48 64 48 +x"),
    "mm_trans_y": (
        [2, 3],
        "matmul",
        {"transpose_rhs": True},
        "512 48 64 32, 48y 32x",
        "512 48 64 32x, 48y 32x -> 512 48 64 48y +x",
    ),
    "mm_multi_k_from_rhs": ([2, 2, 2], "matmul", {}, "64 32, 32xy 48z", "64 32xy, 32xy 48z -> 64 48z +x +y"),
    "mm_multi_broadcast": (
        [2, 2, 2],
        "matmul",
        {},
        "512xy 48z 64 32, 1 32 48",
        "512xy 48z 64 32, 1 32 48 -> 512xy 48z 64 48",
    ),
    "add_one_side_sharded": ([4], "add", {}, "64x 36, 64 36", "64x 36, 64x 36 -> 64x 36"),
    "reduce_sharded_dim": ([4], "max", {"dims": [0], "keepdim": False}, "64x 32", "64x 32 -> 32 +x"),
    "reduce_other_dim_keep": ([4], "max", {"dims": [1], "keepdim": True}, "64x 32", "64x 32 -> 64x 1"),
    "reduce_two_partial": ([2, 3], "max", {"dims": [1, 2], "keepdim": False}, "96 24x 48y", "96 24x 48y -> 96 +x +y"),
    "reduce_shard_and_partial": (
        [2, 3],
        "max",
        {"dims": [1, 2], "keepdim": True},
        "96x 24y 48",
        "96x 24y 48 -> 96x 1 1 +y",
    ),
    "reshape_merge_and_split": (
        [2, 3],
        "reshape",
        {"shape": [1, 72, 48, 4, 6]},
        "6y 12 48 24x",
        "6y 12 48 24x -> 1 72y 48 4x 6",
    ),
    "transpose_4d": ([2, 3], "transpose", {"dims": [0, 2, 3, 1]}, "64 48x 36y 24", "64 48x 36y 24 -> 64 36y 24 48x"),
    "emb_hidden": ([2, 4], "embedding", {}, "4y 1024, 512 768x", "4y 1024, 512 768x -> 4y 1024 768x"),
    "ce_batch_and_seq": (
        [2, 4],
        "cross_entropy",
        {"reduction": "none"},
        "8y 1024 50304, 8 1024x",
        "8y 1024x 50304, 8y 1024x -> 8y 1024x",
    ),
    "split_other_dim": ([4], "split", {"dim": 1, "sizes": [16, 16]}, "64x 32 48", "64x 32 48 -> 64x 16 48, 64x 16 48"),
    "slice_other_dim": ([2, 4], "slice", {"dim": -1, "start": 4, "end": 8}, "8 8x 16y 16", "8 8x 16y 16 -> 8 8x 16y 4"),
    "attn_batch_heads": (
        [2, 3],
        "attention",
        {},
        "2x 64y 512 1024, 2x 64 1024 1024, 2x 64 1024 512",
        "2x 64y 512 1024, 2x 64y 1024 1024, 2x 64y 1024 512 -> 2x 64y 512 512",
    ),
}

# Only the result is annotated, and completion must infer the operand layouts.
BACKWARD_CASES = {
    "mm_reverse_2d": ([2, 3], "matmul", {}, "64y 32, 32 48x -> 64y 48x"),
    "mm_reverse_broadcast": ([2, 3], "matmul", {}, "1 64 32, 512y 48x 32 48 -> 512y 48x 64 48"),
    "emb_reverse": ([2, 4], "embedding", {}, "4 1024x, 512 768y -> 4 1024x 768y"),
    "attn_reverse": ([2, 3], "attention", {}, "2x 64y 512 1024, 2x 64y 1024 1024, 2x 64y 1024 512 -> 2x 64y 512 512"),
}

# The annotations conflict, so several layouts are valid. PaddlePaddle rejects the soft-label case.
CONFLICT_CASES = {
    "mm_axis_on_m_and_n": ([2, 3], "matmul", {"transpose_lhs": True, "transpose_rhs": True}, "512 48 32x 64y, 48y 32x"),
    "add_axis_conflict": ([4], "add", {}, "64x 36, 64 36x"),
    "add_2d_conflict": ([2, 3], "add", {}, "96x 24 48, 96 24y 48x"),
    "add_bias_loses": ([2, 3], "add", {}, "96x 24y 48, 48x"),
    "reshape_minor_and_indivisible": ([2, 3], "reshape", {"shape": [1, 72, 48, 4, 6]}, "6 12x 48 24y"),
    "reshape_drop_one_axis": ([2, 3], "reshape", {"shape": [72, 3, 16, 24]}, "6y 12 48x 24"),
    "softmax_last": ([2, 4], "softmax", {"dim": -1}, "8y 16 48x"),
    "softmax_middle": ([2, 4], "softmax", {"dim": 1}, "8 16y 48x"),
    "ln_from_dim1": ([2, 3], "layer_norm", {}, "64x 32768, 32768, 32768y"),
    "ce_vocab_soft_label": ([2, 4], "soft_labels", {}, "8 1024 50304x, 8y 1024 50304"),
    "concat_disagreeing": ([2, 2], "concat", {"dim": 0}, "16 16x 16y, 4 16y 16x, 2 16 16x"),
}

REDUCED_SIZES = {512: 5, 768: 9, 1024: 10, 32768: 40, 50304: 21}
INDEX_OPERANDS = {("embedding", 0), ("cross_entropy", 1)}


def parse_tensor_spec(spec, axes):
    dims = re.findall(r"(\d+)([xyz]*)", spec)
    placement_by_axis = {axis: shard_dim(dim) for dim, (_, sharded_axes) in enumerate(dims) for axis in sharded_axes}
    return [int(size) for size, _ in dims], [placement_by_axis.get(axis, REPLICATE) for axis in axes]


def build_model(mesh, op, attributes, signature, *_, sizes=None):
    axes = dict(zip("xyz", mesh, strict=False))
    operand_specs, _, result_spec = signature.partition(" -> ")
    model, operands = Model(**axes), []
    for index, spec in enumerate(operand_specs.split(", ")):
        shape, placements = parse_tensor_spec(spec, axes)
        shape, placements = [(sizes or {}).get(size, size) for size in shape], [] if result_spec else placements
        if (op, index) in INDEX_OPERANDS:
            operands.append(model.input(torch.randint(5, shape), *placements))
        else:
            operands.append(model.parameter(f"operand{index}", torch.randn(shape), *placements))
    if op == "soft_labels":
        op, operands[0] = "multiply", model.log_softmax(operands[0])
    results = model.add_op(op, *operands, **attributes)
    return model, [
        model.shard(results, *parse_tensor_spec(result_spec, axes)[1])
    ] if result_spec else results if op == "split" else [results]


def format_tensor_spec(tensor_type):
    dims, partial = re.search(r">, \[(.*)\](.*)>>", tensor_type).groups()
    shape = re.match(r"([\dx]*)x[fi]", tensor_type)[1].split("x")
    sharded_axes = ["".join(re.findall(r'"(\w)"', dim)) for dim in re.split(r", (?=\d)", dims)]
    partial_axes = [f"+{axis}" for axis in re.findall(r'"(\w)"', partial)]
    return " ".join([size + axes for size, axes in zip(shape, sharded_axes, strict=True)] + partial_axes)


@pytest.mark.parametrize("name", FORWARD_CASES | BACKWARD_CASES)
def test_completion_matches_expected_layouts(driver, name):
    _, op, *_, expected = case = (FORWARD_CASES | BACKWARD_CASES)[name]
    with torch.device("meta"):
        model, results = build_model(*case)
    for y in results:
        model.add_loss_term(model.sum(y))
    ir = driver.run_opt(model, "--annotate", "--complete", "--mlir-print-local-scope")
    line = next(line for line in ir.splitlines() if f"= nn.{op} " in line)
    actual_specs, expected_specs = (
        [format_tensor_spec(tensor_type) for tensor_type in line.split("tensor<")[1:]],
        re.split(", | -> ", expected),
    )
    # An op whose types are all equal prints only one type.
    assert actual_specs == expected_specs or set(actual_specs) == set(expected_specs) == {actual_specs[0]}


@pytest.mark.parametrize("name", FORWARD_CASES | BACKWARD_CASES | CONFLICT_CASES)
def test_plan_matches_pytorch(driver, name):
    model, results = build_model(*(FORWARD_CASES | BACKWARD_CASES | CONFLICT_CASES)[name], sizes=REDUCED_SIZES)
    for index, y in enumerate(results):
        model.add_output(f"result{index}", y)
    driver.check_step(model)
