"""Converts the samples of PyTorch's operator database to test cases with several sets of operand values."""

import itertools
import math
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput, UnaryUfuncInfo
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

# PyTorch wraps random ops to reseed the generator. The wrapper cannot be traced, and hides that they are random.
database.wrapper_set_seed = lambda op, *arguments, **keywords: op(*arguments, **keywords)

OPS = {
    op.full_name: op
    for op in database.op_db
    # The elements of an empty tensor are unspecified.
    if torch.float32 in op.supported_dtypes("cpu") and "empty" not in op.name
}

TIE_VALUES = [-1.0, 0.0, 1.0]
BOUNDARY_VALUES = [-6.0, -3.0, -2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 3.0, 6.0]
SATURATING_VALUES = [-104.0, -89.0, -20.0, -17.0, 17.0, 20.0, 89.0, 104.0]
INFINITIES = [-math.inf, math.inf]
MAGNITUDES = [-1e30, -1e4, -1e-4, -1e-12, 1e-12, 1e-4, 1e4, 1e30]
EXTREME_VALUES = [*BOUNDARY_VALUES, *SATURATING_VALUES, *INFINITIES, *MAGNITUDES, math.nan]

#: Maps a name to the values that replace elements of the float operands, and the replacement probability.
VALUE_SETS = {
    "zeros": ([0.0], 1),
    "constant": ([0.75], 1),
    "zeros and ones": ([0.0, 1.0], 1),
    "ties": (TIE_VALUES, 1),
    "boundaries": (BOUNDARY_VALUES, 1),
    "saturation": (SATURATING_VALUES, 0.5),
    "masked": ([-math.inf], 0.2),
    "infinities": (INFINITIES, 0.2),
    "nan": ([math.nan], 0.1),
}

INPUT_TYPES = (torch.float32, torch.int64, torch.int32, torch.bool)


@dataclass
class Evaluation:
    """One set of operands, and eager PyTorch's results and gradients for it."""

    name: str
    operands: list
    cotangents: list
    results: list
    #: One per operand; None if PyTorch does not differentiate with respect to it.
    gradients: list


@dataclass
class Case:
    op_name: str
    sample_index: int
    description: str
    #: Takes the tensor operands, and returns the list of tensor results.
    function: Callable
    is_elementwise: bool
    evaluations: list = field(default_factory=list)


def is_elementwise_op(op):
    return isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo)


def list_samples(op):
    """Returns the samples of `op`, preceded for an element-wise op by one with all combinations of extreme values."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        samples = list(op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd))
    if samples and is_elementwise_op(op):
        first = samples[0]
        if isinstance(op, UnaryUfuncInfo):
            x, arguments = torch.tensor(EXTREME_VALUES), first.args
        else:
            x, y = (
                torch.tensor(column) for column in zip(*itertools.product(EXTREME_VALUES, EXTREME_VALUES), strict=True)
            )
            arguments = (y.requires_grad_(op.supports_autograd),)
        samples.insert(0, SampleInput(x.requires_grad_(op.supports_autograd), args=arguments, kwargs=first.kwargs))
    return samples


def create_case(op, sample_index, sample):
    """Returns None for a sample that is random, that PyTorch fails on, or whose tensors cannot be model inputs."""
    leaves, tree_spec = tree_flatten((sample.input, sample.args, sample.kwargs))
    tensor_indices = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    operands = [leaves[index] for index in tensor_indices]
    if not all(x.dtype in INPUT_TYPES and x.layout == torch.strided and x.numel() for x in operands):
        return None

    def call_op(*tensors):
        replacements = dict(zip(tensor_indices, tensors, strict=True))
        x, arguments, keywords = tree_unflatten([replacements.get(i, leaf) for i, leaf in enumerate(leaves)], tree_spec)
        results = [leaf for leaf in tree_leaves(op.op(x, *arguments, **keywords)) if isinstance(leaf, torch.Tensor)]
        return [result.real if result.is_complex() else result for result in results]

    case = Case(op.full_name, sample_index, sample.summary(), call_op, is_elementwise_op(op))
    random_state = torch.get_rng_state()
    original = evaluate_in_pytorch("original", call_op, operands)
    if original is None or not torch.equal(random_state, torch.get_rng_state()):
        return None
    case.evaluations.append(original)
    return case


def add_extreme_evaluations(case):
    """Adds an evaluation per entry of `VALUE_SETS`, or repeats the original where PyTorch rejects the values."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{case.op_name} {case.sample_index}".encode()))
    original = case.evaluations[0]
    for name, (values, probability) in VALUE_SETS.items():
        operands = [replace_elements(x, values, probability, generator) for x in original.operands]
        evaluation = evaluate_in_pytorch(name, case.function, operands, original.cotangents)
        case.evaluations.append(evaluation or original)
    # A masked gradient must stay 0 for an infinite cotangent, as in sqrt(relu(-1)).
    operands = [replace_elements(x, BOUNDARY_VALUES, 1, generator) for x in original.operands]
    cotangents = [replace_elements(x, [math.inf], 0.3, generator) for x in original.cotangents]
    case.evaluations.append(evaluate_in_pytorch("infinite cotangents", case.function, operands, cotangents) or original)


def evaluate_in_float64(case, evaluation):
    operands = [x.double() if x.is_floating_point() else x for x in evaluation.operands]
    return evaluate_in_pytorch(evaluation.name, case.function, operands, evaluation.cotangents)


def replace_elements(tensor, values, probability, generator):
    if not tensor.is_floating_point():
        return tensor
    replacements = torch.tensor(values)[torch.randint(len(values), tensor.shape, generator=generator)]
    is_replaced = torch.rand(tensor.shape, generator=generator) < probability
    return torch.where(is_replaced, replacements, tensor.detach()).requires_grad_(tensor.requires_grad)


def evaluate_in_pytorch(name, function, operands, cotangents=None):
    """Returns None if PyTorch raises an error, or returns no elements or shapes other than those of `cotangents`."""
    operands = [x.detach().contiguous().clone().requires_grad_(x.requires_grad) for x in operands]
    try:
        with warnings.catch_warnings(action="ignore"):
            results = function(*[x.clone() for x in operands])
            if not results or not all(x.layout == torch.strided and x.numel() for x in results):
                return None
            generator = torch.Generator().manual_seed(0)
            cotangents = cotangents or [torch.rand(x.shape, generator=generator) + 0.5 for x in results]
            if [x.shape for x in results] != [x.shape for x in cotangents]:
                return None
            loss = sum((x.float() * cotangent).sum() for x, cotangent in zip(results, cotangents, strict=True))
            if loss.requires_grad:
                loss.backward()
    except (RuntimeError, ValueError, AssertionError, IndexError):
        return None
    gradients = [(torch.zeros_like(x) if x.grad is None else x.grad) if x.requires_grad else None for x in operands]
    return Evaluation(name, operands, cotangents, [x.detach() for x in results], gradients)
