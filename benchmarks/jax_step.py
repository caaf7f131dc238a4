"""Times a training step in JAX on one device. Usage: jax_step.py WORKLOAD."""

import json
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax_models import BUILDERS, create_training_step
from workloads import WORKLOADS


def main(name: str) -> None:
    workload = WORKLOADS[name]
    shapes, batch, compute_loss = BUILDERS[type(workload)](workload)
    rng = np.random.default_rng(0)
    params = {
        k: jnp.asarray(0.02 * rng.standard_normal(s, np.float32) + k.endswith("scale")) for k, s in shapes.items()
    }
    state = (params, *({k: jnp.zeros(s) for k, s in shapes.items()} for _ in range(2)), jnp.int32(0))
    step = jax.jit(create_training_step(compute_loss), donate_argnums=0)
    start = time.perf_counter()
    state = jax.block_until_ready(step(state, *batch))
    first_step_s = time.perf_counter() - start
    times = []
    for _ in range(9):
        start = time.perf_counter()
        for _ in range(10):
            state = step(state, *batch)
        jax.block_until_ready(state)
        times.append((time.perf_counter() - start) / 10)
    seconds = statistics.median(times)
    memory = step.lower(state, *batch).compile().memory_analysis()
    peak_mib = (memory.temp_size_in_bytes + memory.argument_size_in_bytes) / 2**20
    print(json.dumps({"step_ms": 1e3 * seconds, "first_step_s": first_step_s, "peak_mib": peak_mib}))


if __name__ == "__main__":
    main(*sys.argv[1:])
