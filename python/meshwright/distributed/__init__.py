"""PaddlePaddle's semi-automatic parallel API, for PyTorch modules: placements are written in the model's own code."""

from meshwright.distributed.dataloader import ShardDataloader, shard_dataloader
from meshwright.distributed.dist_model import DistModel, to_static
from meshwright.distributed.layers import shard_layer
from meshwright.distributed.mesh import ProcessMesh, get_mesh, set_mesh
from meshwright.distributed.optimizer import ShardingStage1, ShardingStage2, ShardingStage3, shard_optimizer
from meshwright.distributed.placements import Partial, Placement, Replicate, Shard
from meshwright.distributed.program import Operation, Program
from meshwright.distributed.tensors import reshard, shard_tensor

__all__ = [
    "DistModel",
    "Operation",
    "Partial",
    "Placement",
    "ProcessMesh",
    "Program",
    "Replicate",
    "Shard",
    "ShardDataloader",
    "ShardingStage1",
    "ShardingStage2",
    "ShardingStage3",
    "get_mesh",
    "reshard",
    "set_mesh",
    "shard_dataloader",
    "shard_layer",
    "shard_optimizer",
    "shard_tensor",
    "to_static",
]
