"""Implements `shard_optimizer` and the sharding stages, which select ZeRO for an optimizer."""

import dataclasses
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, TypeVar

import torch

from meshwright.distributed.mesh import ProcessMesh, get_mesh, resolve_mesh
from meshwright.errors import InputError
from meshwright.strategies import SHARDING_STAGE_ATTRIBUTE

OptimizerType = TypeVar("OptimizerType", bound=torch.optim.Optimizer)


@dataclass(frozen=True)
class ShardingStage:
    """The base class of the ZeRO stages, which shard along the axis `sharding_mesh_dim`, a name or an index.

    `mesh` defaults to `get_mesh()`. Without a mesh, the axis is looked up by name in the meshes of the model.
    """

    stage: ClassVar[int]

    sharding_mesh_dim: str | int
    mesh: ProcessMesh | None = None
    _: KW_ONLY
    #: The dimension along which each parameter is sharded. By default, flat buckets of parameters are sharded.
    dim: int | None = None
    #: Whether master weights and optimizer state are kept in host memory, and updated on the CPU.
    offload: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.sharding_mesh_dim, str | int):
            raise InputError(f"sharding_mesh_dim is {self.sharding_mesh_dim!r}; expected an axis name or index")
        if self.mesh is not None or get_mesh() is not None or not isinstance(self.sharding_mesh_dim, str):
            mesh = resolve_mesh(self.mesh)
            object.__setattr__(self, "mesh", mesh)
            object.__setattr__(self, "sharding_mesh_dim", mesh.dim_names[mesh.get_dim_index(self.sharding_mesh_dim)])

    def describe_zero(self) -> dict[str, Any]:
        """Returns the equivalent "zero" mapping of a strategy."""
        settings = {"stage": self.stage, "axis": self.sharding_mesh_dim}
        return settings | ({} if self.dim is None else {"dim": self.dim}) | ({"offload": True} if self.offload else {})


class ShardingStage1(ShardingStage):
    """Shards the optimizer state."""

    stage = 1


class ShardingStage2(ShardingStage):
    """Shards the optimizer state and the gradients."""

    stage = 2


class ShardingStage3(ShardingStage):
    """Shards the optimizer state, the gradients and the weights."""

    stage = 3


def shard_optimizer(
    optimizer: OptimizerType, shard_fn: ShardingStage | None = None, *, offload: bool = False
) -> OptimizerType:
    """Selects the ZeRO stage `shard_fn` for `optimizer`, and returns `optimizer`, which still works in eager mode.

    Without `shard_fn`, the state of each parameter has the parameter's placements. `offload` keeps the master weights
    and the optimizer state in host memory.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"optimizer is a {type(optimizer).__name__}; expected a torch.optim.Optimizer")
    if (shard_fn is not None or offload) and not (isinstance(shard_fn, ShardingStage) and hasattr(shard_fn, "stage")):
        raise InputError(
            f"shard_fn is {shard_fn!r}; expected an instance of ShardingStage1, ShardingStage2 or ShardingStage3"
        )
    stage = dataclasses.replace(shard_fn, offload=True) if shard_fn and offload else shard_fn
    setattr(optimizer, SHARDING_STAGE_ATTRIBUTE, stage)
    return optimizer
