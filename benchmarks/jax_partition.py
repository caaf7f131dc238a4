"""Times JAX's partitioning of a GPT-2 training step on a dp x tp mesh. Usage: jax_partition.py LAYERS DP TP.

Runs on the CPU with DP x TP virtual devices. Reports tracing and compile time, and the
collectives in the partitioned program.
"""

import collections
import json
import re
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_models import build_gpt2, create_training_step
from workloads import Gpt2

TENSOR_PARALLEL_SPECS = {
    "qkv.w": P(None, "tp"),
    "qkv.b": P("tp"),
    "out.w": P("tp", None),
    "up.w": P(None, "tp"),
    "up.b": P("tp"),
    "down.w": P("tp", None),
    "tokens": P("tp", None),
}


def main(layer_count: int, dp: int, tp: int) -> None:
    jax.config.update("jax_num_cpu_devices", dp * tp)
    mesh = Mesh(np.array(jax.devices()).reshape(dp, tp), ("dp", "tp"))
    shapes, batch, compute_loss = build_gpt2(Gpt2(batch_size=8 * dp, layer_count=layer_count))

    def create_sharded_struct(shape: tuple[int, ...], dtype: type, spec: P) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    params = {
        k: create_sharded_struct(s, jnp.float32, TENSOR_PARALLEL_SPECS.get(k.split(".", 1)[-1], P()))
        for k, s in shapes.items()
    }
    state = (params, params, params, create_sharded_struct((), jnp.int32, P()))
    step = jax.jit(
        create_training_step(compute_loss), donate_argnums=0, out_shardings=jax.tree.map(lambda x: x.sharding, state)
    )
    start = time.perf_counter()
    lowered = step.lower(state, *(create_sharded_struct(x.shape, jnp.int32, P("dp")) for x in batch))
    trace_end = time.perf_counter()
    compiled = lowered.compile()
    compile_end = time.perf_counter()
    collectives = re.findall(
        r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\(", compiled.as_text()
    )
    print(
        json.dumps(
            {
                "compile_s": compile_end - start,
                "trace_s": trace_end - start,
                "collectives": collections.Counter(collectives),
            }
        )
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
