"""Compares imported ops with eager PyTorch on the samples of its operator database, and on extreme values.

A sample must either match, in value and gradient, or be rejected with an ExportError. opinfo_supported.txt lists
the supported ops, each with the indices of its rejected samples; no other sample of those ops may be rejected.

By default a seeded subset runs. These environment variables change that:

    MESHWRIGHT_OPINFO=REGEX     Runs the samples of all ops whose names match; "." selects every op.
    MESHWRIGHT_OPINFO_UPDATE=1  Also rewrites the entries of those ops in opinfo_supported.txt.
    MESHWRIGHT_OPINFO_SEED=N    Selects a different random subset.
"""

import collections
import gc
import itertools
import os
import random
import re
from pathlib import Path

import pytest
from opinfo_runner import UNTRACEABLE_OPS, run_cases
from opinfo_samples import OPS, create_case, is_elementwise_op, list_samples

MANIFEST_PATH = Path(__file__).with_name("opinfo_supported.txt")
OP_PATTERN = os.environ.get("MESHWRIGHT_OPINFO")
SEED = os.environ.get("MESHWRIGHT_OPINFO_SEED", "0")

#: The number of unsupported ops from which the seeded subset takes one sample each.
UNSUPPORTED_OP_COUNT = 6

#: If this many samples of an op all need a missing rule or element type, its other samples are skipped.
PROBE_COUNT = 4
MISSING_RULE = re.compile(r"\S+( \(in \S+\))? is not supported|tensors of \S+ are not supported; .*")


@pytest.fixture(autouse=True)
def reduce_garbage_collection():
    """Tracing allocates many objects, and each collection would scan the whole operator database."""
    gc.freeze()
    yield
    gc.unfreeze()


def read_manifest():
    rejected_indices = {}
    for line in MANIFEST_PATH.read_text().splitlines():
        name, *ranges = line.split()
        bounds = [[int(bound) for bound in text.split("-")] for text in ranges]
        rejected_indices[name] = {index for pair in bounds for index in range(pair[0], pair[-1] + 1)}
    return rejected_indices


def write_manifest(rejected_indices):
    lines = []
    for name, indices in sorted(rejected_indices.items()):
        groups = itertools.groupby(enumerate(sorted(indices)), lambda pair: pair[1] - pair[0])
        runs = [[index for _, index in group] for _, group in groups]
        lines.append(" ".join([name, *(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)]))
    MANIFEST_PATH.write_text("\n".join(lines) + "\n")


def generate_cases(name, excluded_indices=()):
    """Yields the op's cases in a seeded order."""
    samples = [pair for pair in enumerate(list_samples(OPS[name])) if pair[0] not in excluded_indices]
    random.Random(f"{SEED} {name}").shuffle(samples)
    yield from filter(None, (create_case(OPS[name], index, sample) for index, sample in samples))


def list_failures(outcomes, manifest):
    failures = []
    for case, outcome, message in outcomes:
        may_be_rejected = case.op_name not in manifest or case.sample_index in manifest[case.op_name]
        is_rejected = outcome == "rejected" or (outcome == "fails" and case.op_name in UNTRACEABLE_OPS)
        if outcome != "matches" and not (is_rejected and may_be_rejected):
            failures.append(f"{case.op_name} sample {case.sample_index} ({outcome}): {case.description}\n    {message}")
    return failures


@pytest.mark.skipif(OP_PATTERN is not None, reason="MESHWRIGHT_OPINFO selects the full test")
def test_seeded_samples_match_pytorch():
    manifest = read_manifest()
    cases = []
    for name, rejected_indices in manifest.items():
        # Sample 0 of an element-wise op is the grid of extreme values.
        uses_grid = is_elementwise_op(OPS[name]) and 0 not in rejected_indices
        grid_case = create_case(OPS[name], 0, list_samples(OPS[name])[0]) if uses_grid else None
        cases.append(grid_case or next(generate_cases(name, rejected_indices)))
    for name in random.Random(SEED).sample(sorted(OPS.keys() - manifest.keys()), UNSUPPORTED_OP_COUNT):
        cases += itertools.islice(generate_cases(name), 1)
    failures = list_failures(run_cases(cases), manifest)
    assert not failures, "\n".join(failures)


@pytest.mark.skipif(OP_PATTERN is None, reason="set MESHWRIGHT_OPINFO=. to run every op")
def test_all_samples_match_pytorch():
    manifest = read_manifest()
    generators = {name: generate_cases(name) for name in OPS if re.search(OP_PATTERN, name)}
    assert generators, f"MESHWRIGHT_OPINFO is {OP_PATTERN!r}, which matches no op"
    outcomes = list(
        run_cases([case for generator in generators.values() for case in itertools.islice(generator, PROBE_COUNT)])
    )
    names = manifest.keys() & generators.keys() | {
        case.op_name
        for case, outcome, message in outcomes
        if case.op_name not in UNTRACEABLE_OPS and not (outcome == "rejected" and MISSING_RULE.fullmatch(message))
    }
    outcomes += run_cases([case for name in sorted(names) for case in generators[name]])

    indices = collections.defaultdict(lambda: collections.defaultdict(set))
    for case, outcome, _ in outcomes:
        indices[case.op_name][outcome].add(case.sample_index)
    print("\nsamples:", dict(collections.Counter(outcome for _, outcome, _ in outcomes)))
    for label, is_differentiable in (("differentiable", True), ("other", False)):
        kinds = [
            " and ".join(sorted(x)) for name, x in indices.items() if OPS[name].supports_autograd == is_differentiable
        ]
        print(f"{label} ops:", dict(collections.Counter(kinds)))

    if os.environ.get("MESHWRIGHT_OPINFO_UPDATE"):
        manifest = {name: rejected for name, rejected in manifest.items() if name not in generators}
        manifest |= {
            name: by_outcome["rejected"] | by_outcome["fails"]
            for name, by_outcome in indices.items()
            if "matches" in by_outcome
        }
        write_manifest(manifest)
    failures = list_failures(outcomes, manifest)
    assert not failures, "\n".join(failures)
