"""Compiles batches of operator samples into one model each, and compares them with eager PyTorch."""

import re
import traceback
import types
import warnings

import meshwright
import torch
from opinfo_samples import add_extreme_evaluations, evaluate_in_float64
from torch import nn

BATCH_SIZE = 32
RELATIVE_TOLERANCE = {torch.bfloat16: 2**-7, torch.float16: 2**-10}
DEFAULT_RELATIVE_TOLERANCE = 2e-5
ABSOLUTE_TOLERANCE = 1e-5


#: Ops with data-dependent shapes or branches, on which torch.export itself raises an error.
UNTRACEABLE_OPS = {
    *("combinations", "corrcoef", "cov", "masked_select", "linalg.lstsq", "linalg.lstsq.grad_oriented"),
    *("nn.functional.ctc_loss", "nn.functional.gaussian_nll_loss", "narrow", "unique_consecutive"),
}

NON_FINITE_VALUE_SETS = {"masked", "infinities", "nan"}


def is_unspecified(case, evaluation, attribute, tensor_index):
    """Returns whether `attribute[tensor_index]` of `evaluation` depends on PyTorch's backend or evaluation order."""
    if case.op_name in ("int", "long"):
        # Converting a float outside the integer range is undefined. PyTorch saturates on CUDA, but not on x86.
        return not evaluation.operands[0].abs().lt(2**31).all()
    if case.op_name.startswith(("std_mean", "var_mean")) and (attribute, tensor_index) == ("results", 1):
        # Welford's running mean of an infinity is NaN unless that element comes last.
        return evaluation.name in ("masked", "infinities")
    if case.op_name in ("argsort", "msort", "sort", "topk") and "'stable': 'True'" not in case.description:
        # The order of equal elements determines the indices and the gradient, but not the values.
        keys = evaluation.operands[0].detach()
        is_values = case.op_name != "argsort" and (attribute, tensor_index) == ("results", 0)
        return not is_values and (keys.unique().numel() < keys.numel() or keys.isnan().sum() > 1)
    is_attention = case.op_name == "nn.functional.scaled_dot_product_attention"
    if evaluation.name == "infinite cotangents":
        # The backward pass of a softmax subtracts infinities: whether that gives inf or NaN depends on the order.
        return attribute == "gradients" and (is_attention or case.op_name == "nn.functional.linear_cross_entropy")
    if is_attention:
        if evaluation.name == "saturation":
            # Scores reach 1e4, where one float32 rounding changes a probability by more than the tolerance.
            return attribute == "gradients"
        # A non-finite score at a masked position gives NaN only in the backends that add the mask to it.
        is_masked = "'is_causal': 'True'" in case.description or "attn_mask" in case.description
        return is_masked and evaluation.name in NON_FINITE_VALUE_SETS
    return False


class CaseModule(nn.Module):
    """Exposes a case's results and gradients as gradients of parameters, so that one program returns both.

    Each differentiable operand is an input plus a parameter of zeros. Each result is multiplied by an input, its
    cotangent, plus another parameter of zeros, whose gradient is therefore that result.
    """

    def __init__(self, case, index):
        super().__init__()
        evaluation = case.evaluations[0]
        self.function = case.function
        self.offsets = nn.ParameterDict(
            {str(i): torch.zeros(x.shape) for i, x in enumerate(evaluation.operands) if x.requires_grad}
        )
        self.probes = nn.ParameterList([torch.zeros(x.shape) for x in evaluation.results])
        # An ExportError names the file of each unsupported op, so a unique file name identifies the case.
        code = CaseModule.forward.__code__.replace(co_filename=f"case_{index}.py")
        self.forward = types.MethodType(types.FunctionType(code, globals()), self)

    def forward(self, operands, cotangents):
        operands = [x + self.offsets[str(i)] if str(i) in self.offsets else x for i, x in enumerate(operands)]
        terms = zip(self.function(*operands), cotangents, self.probes, strict=True)
        return [(result * (cotangent + probe)).sum() for result, cotangent, probe in terms]


class BatchModule(nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases = nn.ModuleList(CaseModule(case, index) for index, case in enumerate(cases))

    def forward(self, **inputs):
        losses = []
        for index, case in enumerate(self.cases):
            groups = [[x for name, x in inputs.items() if name.startswith(f"{kind}{index}_")] for kind in "xc"]
            losses += case(*groups)
        return torch.stack(losses).sum()


def create_inputs(cases, evaluation_index):
    inputs = {}
    for index, case in enumerate(cases):
        evaluation = case.evaluations[evaluation_index]
        inputs |= {f"x{index}_{i}": x.detach() for i, x in enumerate(evaluation.operands)}
        inputs |= {f"c{index}_{i}": x for i, x in enumerate(evaluation.cotangents)}
    return inputs


def find_mismatches(actual, expected, is_elementwise):
    relative_tolerance = RELATIVE_TOLERANCE.get(expected.dtype, DEFAULT_RELATIVE_TOLERANCE)
    expected = expected.float()
    # The rounding error of a sum is relative to its largest term rather than to its result.
    scale = 1 if is_elementwise else max(1, expected.nan_to_num(0, 0, 0).abs().max().item())
    return ~torch.isclose(actual, expected, relative_tolerance, ABSOLUTE_TOLERANCE * scale, equal_nan=True)


def describe_differences(case, evaluation, gradients, prefix):
    """Yields a message for each result or gradient that differs from PyTorch's.

    A gradient is not compared where the operand or PyTorch's gradient is NaN: there it is undefined, and
    PyTorch's own scalar and vectorized kernels disagree. An element may equal PyTorch's float64 result
    instead of its float32 result, which can suffer from overflow or cancellation.
    """
    for attribute, parameters in (("results", "probes"), ("gradients", "offsets")):
        for tensor_index, expected in enumerate(getattr(evaluation, attribute)):
            if expected is None or is_unspecified(case, evaluation, attribute, tensor_index):
                continue
            actual = gradients.get(f"{prefix}.{parameters}.{tensor_index}", torch.zeros(expected.shape))
            mismatches = find_mismatches(actual, expected, case.is_elementwise)
            if attribute == "gradients":
                mismatches &= ~expected.isnan() & ~evaluation.operands[tensor_index].isnan()
            if mismatches.any() and (float64_evaluation := evaluate_in_float64(case, evaluation)):
                mismatches &= find_mismatches(
                    actual, getattr(float64_evaluation, attribute)[tensor_index], case.is_elementwise
                )
            if indices := mismatches.flatten().nonzero().flatten()[:4].tolist():
                yield (
                    f"{evaluation.name}: {attribute}[{tensor_index}] at {indices} "
                    f"is {actual.flatten()[indices].tolist()}, "
                    f"expected {expected.flatten()[indices].tolist()}"
                )


def compare_cases(trainer, cases):
    """Yields (case, outcome, message) for the cases that `trainer` was compiled from."""
    differences = [[] for _ in cases]
    for case in cases:
        add_extreme_evaluations(case)
    for evaluation_index in range(len(cases[0].evaluations)):
        gradients = trainer.gradients(create_inputs(cases, evaluation_index))
        for index, case in enumerate(cases):
            evaluation = case.evaluations[evaluation_index]
            differences[index] += describe_differences(case, evaluation, gradients, f"cases.{index}")
    for case, messages in zip(cases, differences, strict=True):
        del case.evaluations[1:]
        yield case, "differs" if messages else "matches", "\n    ".join(messages)


def run_batch(cases):
    if not cases:
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            trainer = meshwright.compile(BatchModule(cases), create_inputs(cases, 0))
    except Exception as error:
        is_rejection = isinstance(error, meshwright.ExportError)
        messages = dict(re.findall(r"case_(\d+)\.py:\d+: (.*)", str(error))) if is_rejection else {}
        if messages:
            yield from ((cases[int(index)], "rejected", message) for index, message in messages.items())
            yield from run_batch([case for index, case in enumerate(cases) if str(index) not in messages])
        elif len(cases) == 1:
            yield cases[0], "rejected" if is_rejection else "fails", traceback.format_exc()[-600:]
        else:
            yield from run_batch(cases[: len(cases) // 2])
            yield from run_batch(cases[len(cases) // 2 :])
        return
    yield from compare_cases(trainer, cases)


def run_cases(cases):
    """Yields (case, outcome, message), where outcome is "matches", "differs", "rejected" or "fails"."""
    # Run untraceable cases separately, or `run_batch` would bisect every batch that contains one.
    untraceable = [case for case in cases if case.op_name in UNTRACEABLE_OPS]
    for case in untraceable:
        yield from run_batch([case])
    cases = [case for case in cases if case.op_name not in UNTRACEABLE_OPS]
    for start in range(0, len(cases), BATCH_SIZE):
        yield from run_batch(cases[start : start + BATCH_SIZE])
