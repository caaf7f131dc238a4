"""Adds to the user's strategy the keys that a module and its optimizers imply."""

import contextlib
import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from meshwright.errors import InputError
from meshwright.importer import ImportedModule
from meshwright.optimizers import OptimizerBinding, Optimizers, list_optimizers

if TYPE_CHECKING:
    from meshwright.distributed.optimizer import ShardingStage

#: The attribute in which `shard_optimizer` stores an optimizer's `ShardingStage`.
SHARDING_STAGE_ATTRIBUTE = "_meshwright_sharding_stage"

_MESH_PATTERN = re.compile(r"(?m)^dist\.mesh @\S+ (.*)$")


def complete_strategy(
    strategy: Mapping[str, Any], module: torch.nn.Module, imported: ImportedModule, optimizer: Optimizers | None
) -> dict[str, Any]:
    """Returns the strategy for a command: `strategy` with the module's precision and the current `optimizer`."""
    result = add_implied_keys(strategy, imported, optimizer)
    if optimizer is None:
        return result
    binding = OptimizerBinding(module, optimizer)
    return binding.extend_strategy(result, imported.training.parameter_names, reads_input=False)


def format_update_functions(module: torch.nn.Module, optimizer: Optimizers | None) -> str:
    """Returns the text that the model's file needs for `complete_strategy`: the user-defined optimizers."""
    return "" if optimizer is None else OptimizerBinding(module, optimizer).format_constant_functions()


def add_implied_keys(
    strategy: Mapping[str, Any], imported: ImportedModule, optimizer: Optimizers | None, load: Path | None = None
) -> dict[str, Any]:
    """Returns `strategy` with the module's precision and the optimizer's sharding stage."""
    result = add_sharding_stage(strategy, optimizer, list_mesh_definitions(imported))
    if imported.precision:
        result.setdefault("precision", imported.precision)
    memory = result.get("memory", {})
    # The patterns in "frozen" may select matrices of other types.
    if (
        isinstance(memory, Mapping)
        and "frozen" not in result
        and _can_round_frozen_weights(imported, result.get("precision"), load)
    ):
        result["memory"] = {"round_frozen_weights": True, **memory}
    return result


def _can_round_frozen_weights(imported: ImportedModule, precision: object, load: Path | None) -> bool:
    """Returns whether there are frozen matrices, and whether rounding them to `precision` loses nothing."""
    matrices = {name: x for name, x in imported.state.items() if x.dim() >= 2 and x.is_floating_point()}
    dtype = torch.bfloat16 if precision in ("bf16", "fp8") else torch.float16 if precision == "f16" else None
    frozen_names = {name for name, x in matrices.items() if not x.requires_grad}
    if not frozen_names or any(matrices[name].dtype != dtype for name in frozen_names):
        return False
    # A checkpoint has the f32 master weights of those that it trained. The runtime reports an invalid one.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        entries = json.loads((load / "index.json").read_bytes())["tensors"] if load else []
        return not any(x["name"] in frozen_names and x["type"] == "F32" and "in_base" not in x for x in entries)
    return True


def list_mesh_definitions(imported: ImportedModule) -> list[str]:
    """Returns the axes and ranks of each mesh that the module's annotations use, in MLIR syntax."""
    return _MESH_PATTERN.findall(imported.training.text)


def add_sharding_stage(
    strategy: Mapping[str, Any], optimizer: Optimizers | None, mesh_definitions: Collection[str]
) -> dict[str, Any]:
    """Returns `strategy` with the stage that `shard_optimizer` selected for `optimizer`, if any.

    If the model has no `mesh_definitions` and `strategy` has no meshes, the result declares the stage's mesh.
    """
    stages: set[ShardingStage | None] = {getattr(x, SHARDING_STAGE_ATTRIBUTE, None) for x in list_optimizers(optimizer)}
    if len(stages) > 1:
        raise InputError("the optimizers have different sharding stages; pass one stage to shard_optimizer for all")
    stage = next(iter(stages), None)
    if stage is None:
        return dict(strategy)
    zero, given_zero = stage.describe_zero(), strategy.get("zero", {})
    if not isinstance(given_zero, Mapping) or any(given_zero.get(key, x) != x for key, x in zero.items()):
        raise InputError(f'"zero" is {given_zero} in the strategy, but shard_optimizer selected {zero}; remove one')
    result = {**strategy, "zero": {**given_zero, **zero}}
    if stage.mesh is None or "meshes" in strategy:
        return result
    if not mesh_definitions:
        mesh = {"axes": stage.mesh.dim_names, "shape": stage.mesh.shape, "ranks": stage.mesh.process_ids}
        return result | {"meshes": {stage.mesh.name: mesh}}
    axis, size = stage.sharding_mesh_dim, stage.mesh.get_dim_size(stage.sharding_mesh_dim)
    if not any(re.search(rf'"{axis}" = {size}\b', definition) for definition in mesh_definitions):
        raise InputError(
            f'{type(stage).__name__} shards along the axis "{axis}" of size {size}, which the meshes of the model '
            f"lack: {', '.join(sorted(mesh_definitions))}; use one of these meshes"
        )
    return result
