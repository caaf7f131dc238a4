"""Implements `plan` and `explain`, which run the planner on a PyTorch module."""

import functools
import html
import json
import re
from collections.abc import Mapping
from typing import Any, Literal

import torch

from meshwright import tools
from meshwright.clusters import describe_job, get_job_size
from meshwright.command_inputs import JsonArgument, create_input_directory, read_json_argument
from meshwright.importer import ImportedModule, import_model
from meshwright.importer.arguments import Inputs
from meshwright.optimizers import Optimizers
from meshwright.strategies import complete_strategy, format_update_functions, list_mesh_definitions

_INPUT_ARGUMENTS = ("model.mlir", "--strategy", "strategy", "--cluster", "cluster")
#: The planner's summary line, as in "per step on 2 of 4 GPUs".
_RANK_COUNT_PATTERN = re.compile(r"per step on (\d+) of ")


def plan(
    module: torch.nn.Module,
    inputs: Inputs,
    cluster: JsonArgument = None,
    strategy: JsonArgument = None,
    *,
    optimizer: Optimizers | None = None,
    device: Literal["cpu", "cuda"] | None = None,
    effort: float = 1,
) -> dict[str, Any]:
    """Returns the fastest strategy that the planner finds for `module(**inputs)`. The keys of `strategy` stay fixed.

    `cluster` defaults to this job, whose ranks the result then all uses. `device` overrides the cluster's device. The
    planner compiles `effort` times as many candidates as by default. Raises `RunError` if no plan fits in memory.
    """
    given_keys = read_json_argument("strategy", strategy)
    imported = import_model(module, inputs, supplies_weights=True)
    return _plan_imported(module, imported, given_keys, optimizer, cluster, device, effort)


def plan_for_launcher(
    module: torch.nn.Module,
    imported: ImportedModule,
    strategy: dict[str, Any],
    optimizer: Optimizers | None,
    device: str,
) -> dict[str, Any] | None:
    """Returns a plan for the ranks of this job, or None if there is one rank or the user has determined the ranks."""
    if get_job_size()[0] == 1 or strategy.get("meshes") or list_mesh_definitions(imported):
        return None
    pipeline = strategy.get("pipeline", {})
    if not isinstance(pipeline, Mapping) or pipeline.get("stages") == get_job_size()[0]:
        return None
    return _plan_imported(module, imported, strategy, optimizer, cluster=None, device=device, effort=1)


def _plan_imported(
    module: torch.nn.Module,
    imported: ImportedModule,
    given_keys: Mapping[str, Any],
    optimizer: Optimizers | None,
    cluster: JsonArgument,
    device: str | None,
    effort: float,
) -> dict[str, Any]:
    description = describe_job(device) if cluster is None else _read_cluster(cluster, device)
    model_text = imported.training.text + format_update_functions(module, optimizer)
    fixed_keys = complete_strategy(given_keys, module, imported, optimizer)
    job_rank_count, _ = get_job_size()
    has_meshes = bool(fixed_keys.get("meshes") or list_mesh_definitions(imported))
    if cluster is None and job_rank_count == 1 and has_meshes:
        # Without a launcher, the meshes determine the number of ranks.
        del description["hosts"], description["gpus_per_host"]
    result, rank_count = _search_strategy(model_text, fixed_keys, description, effort)
    if cluster is None and rank_count < job_rank_count and not has_meshes:
        # The planner leaves ranks idle if that is faster, but every process of a job must have a rank.
        stage_count = fixed_keys.get("pipeline", {}).get("stages", 1)
        axis = fixed_keys.get("zero", {}).get("axis", "dp")
        meshes = {"world": {"axes": [axis], "shape": [job_rank_count // stage_count]}}
        result, _ = _search_strategy(model_text, fixed_keys | {"meshes": meshes}, description, effort)
    if optimizer is not None:
        # `compile` derives these keys from its own optimizer argument.
        derived_keys = ("optimizer", "frozen")
        result = {key: value for key, value in result.items() if key not in derived_keys}
        result |= {key: given_keys[key] for key in derived_keys if key in given_keys}
    return result


def _search_strategy(
    model_text: str, fixed_keys: Mapping[str, Any], cluster: Mapping[str, Any], effort: float
) -> tuple[dict[str, Any], int]:
    """Returns the planner's strategy, and the number of ranks that it uses."""
    with create_input_directory(_format_files(model_text, fixed_keys, cluster)) as directory:
        summary = tools.run_command("plan", *_INPUT_ARGUMENTS, f"--effort={effort}", "-o", "plan", directory=directory)
        return json.loads((directory / "plan").read_bytes()), int(_RANK_COUNT_PATTERN.findall(summary)[0])


class Report:
    """The result of `explain`. `print` shows it as text, and a notebook shows it as an interactive page."""

    def __init__(self, files: Mapping[str, str]):
        self._files = files
        with create_input_directory(files) as directory:
            #: The report as `meshwright explain` prints it.
            self.text = tools.run_command("explain", *_INPUT_ARGUMENTS, directory=directory).rstrip("\n")

    @functools.cached_property
    def data(self) -> dict[str, Any]:
        """The keys of `meshwright explain --json`."""
        with create_input_directory(self._files) as directory:
            return json.loads(tools.run_command("explain", *_INPUT_ARGUMENTS, "--json", directory=directory))

    @functools.cached_property
    def html(self) -> str:
        """A self-contained HTML page."""
        with create_input_directory(self._files) as directory:
            tools.run_command("explain", *_INPUT_ARGUMENTS, "--html", "report.html", directory=directory)
            return (directory / "report.html").read_text(encoding="utf-8")

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        """Embeds the page in a sandboxed frame, which isolates its styles and its script from the notebook."""
        attributes = 'title="Meshwright report" sandbox="allow-scripts" style="width: 100%; height: 720px; border: 0"'
        return f'<iframe {attributes} srcdoc="{html.escape(self.html)}"></iframe>'


def explain(
    module: torch.nn.Module,
    inputs: Inputs,
    strategy: JsonArgument = None,
    *,
    optimizer: Optimizers | None = None,
    cluster: JsonArgument = None,
    device: Literal["cpu", "cuda"] | None = None,
) -> Report:
    """Reports the placements, communication, memory and simulated time of `module(**inputs)` under `strategy`.

    `cluster` defaults to this job under a launcher, and otherwise to one host with eight H100s. `device` overrides the
    cluster's device.
    """
    settings = read_json_argument("strategy", strategy)
    is_launched = get_job_size()[0] > 1
    description = describe_job(device) if cluster is None and is_launched else _read_cluster(cluster, device)
    imported = import_model(module, inputs, supplies_weights=True)
    settings = complete_strategy(settings, module, imported, optimizer)
    model_text = imported.training.text + format_update_functions(module, optimizer)
    return Report(_format_files(model_text, settings, description))


def _read_cluster(cluster: JsonArgument, device: str | None) -> dict[str, Any]:
    defaults = {"name": "one host with 8 H100s"} if cluster is None else {}
    return defaults | read_json_argument("cluster", cluster) | ({"device": device} if device else {})


def _format_files(model_text: str, strategy: Mapping[str, Any], cluster: Mapping[str, Any]) -> dict[str, str]:
    return {"model.mlir": model_text, "strategy": json.dumps(strategy), "cluster": json.dumps(cluster)}
