"""The workloads as JAX training steps: forward, backward, global-norm clip and AdamW."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from workloads import Blocks, Gpt2, Mlp

PyTree = Any
Shapes = dict[str, tuple[int, ...]]
#: The parameter shapes, a batch, and the loss as a function of the parameters, a random key and the batch.
JaxModel = tuple[Shapes, tuple[Any, ...], Callable[..., jax.Array]]


def get_linear_shapes(name: str, in_features: int, out_features: int) -> Shapes:
    return {f"{name}.w": (in_features, out_features), f"{name}.b": (out_features,)}


def get_norm_shapes(name: str, width: int) -> Shapes:
    return {f"{name}.scale": (width,), f"{name}.b": (width,)}


def get_feed_forward_shapes(name: str, width: int) -> Shapes:
    return (
        get_norm_shapes(f"{name}.norm", width)
        | get_linear_shapes(f"{name}.up", width, 4 * width)
        | get_linear_shapes(f"{name}.down", 4 * width, width)
    )


def linear(params: PyTree, name: str, x: jax.Array) -> jax.Array:
    return x @ params[f"{name}.w"].astype(x.dtype) + params[f"{name}.b"].astype(x.dtype)


def layer_norm(params: PyTree, name: str, x: jax.Array) -> jax.Array:
    y = jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-5)
    return (y * params[f"{name}.scale"] + params[f"{name}.b"]).astype(jnp.bfloat16)


def apply_feed_forward(params: PyTree, name: str, x: jax.Array) -> jax.Array:
    return linear(
        params, f"{name}.down", jax.nn.gelu(linear(params, f"{name}.up", layer_norm(params, f"{name}.norm", x)))
    )


def cross_entropy(logits: jax.Array, label: jax.Array) -> jax.Array:
    label_logits = jnp.take_along_axis(logits, label[..., None], -1)[..., 0]
    return (jax.nn.logsumexp(logits.astype(jnp.float32), -1) - label_logits).mean()


def build_mlp(workload: Mlp) -> JaxModel:
    shapes = (
        get_linear_shapes("0", workload.width, workload.width)
        | get_linear_shapes("1", workload.width, workload.width)
        | get_linear_shapes("2", workload.width, workload.class_count)
    )
    key = jax.random.key(0)

    def compute_loss(params: PyTree, _key: jax.Array, x: jax.Array, label: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return cross_entropy(linear(params, "2", linear(params, "1", linear(params, "0", x))), label)

    return (
        shapes,
        (
            jax.random.uniform(key, (workload.batch_size, workload.width)),
            jax.random.randint(key, (workload.batch_size,), 0, workload.class_count),
        ),
        compute_loss,
    )


def build_blocks(workload: Blocks) -> JaxModel:
    shapes = {k: v for i in range(3) for k, v in get_feed_forward_shapes(str(i), workload.width).items()}

    def compute_loss(params: PyTree, key: jax.Array, x: jax.Array) -> jax.Array:
        for i in range(3):
            x = apply_feed_forward(params, str(i), jax.nn.gelu(x) if i else x)
            x = jnp.where(jax.random.bernoulli(jax.random.fold_in(key, i), 0.9, x.shape), x / 0.9, 0)
        return x.astype(jnp.float32).sum()

    return (
        shapes,
        (jax.random.normal(jax.random.key(0), (workload.batch_size, workload.sequence_length, workload.width)),),
        compute_loss,
    )


def build_gpt2(workload: Gpt2) -> JaxModel:
    width = workload.width
    shapes = {
        "tokens": (workload.vocabulary_size, width),
        "positions": (workload.sequence_length, width),
    } | get_norm_shapes("last", width)
    for i in range(workload.layer_count):
        shapes |= (
            get_norm_shapes(f"{i}.attn", width)
            | get_linear_shapes(f"{i}.qkv", width, 3 * width)
            | get_linear_shapes(f"{i}.out", width, width)
        )
        shapes |= get_feed_forward_shapes(str(i), width)
    attention_implementation = "cudnn" if jax.default_backend() == "gpu" else "xla"

    def compute_loss(params: PyTree, _key: jax.Array, ids: jax.Array, target: jax.Array) -> jax.Array:
        x = params["tokens"][ids] + params["positions"]
        for i in range(workload.layer_count):
            qkv = linear(params, f"{i}.qkv", layer_norm(params, f"{i}.attn", x)).reshape(
                workload.batch_size, workload.sequence_length, workload.head_count, 3, -1
            )
            attended = jax.nn.dot_product_attention(
                *jnp.unstack(qkv, axis=3), is_causal=True, implementation=attention_implementation
            )
            x = x + linear(params, f"{i}.out", attended.reshape(x.shape))
            x = x + apply_feed_forward(params, str(i), x)
        return cross_entropy(layer_norm(params, "last", x) @ params["tokens"].astype(jnp.bfloat16).T, target)

    batch_shape = (workload.batch_size, workload.sequence_length)
    batch = tuple(jax.random.randint(jax.random.key(i), batch_shape, 0, workload.vocabulary_size) for i in range(2))
    return shapes, batch, compute_loss


BUILDERS: dict[type, Callable[..., JaxModel]] = {
    Mlp: build_mlp,
    Blocks: build_blocks,
    Gpt2: build_gpt2,
}


def create_training_step(compute_loss: Callable[..., jax.Array]) -> Callable[..., PyTree]:
    def run_step(state: PyTree, *batch: jax.Array) -> PyTree:
        params, m, v, step_count = state
        step_count = step_count + 1
        gradients = jax.grad(compute_loss)(params, jax.random.key(step_count), *batch)
        clip_scale = jnp.minimum(1.0, 1.0 / (jnp.sqrt(sum((x * x).sum() for x in gradients.values())) + 1e-6))
        m = {k: 0.9 * m[k] + 0.1 * clip_scale * gradients[k] for k in params}
        v = {k: 0.999 * v[k] + 0.001 * (clip_scale * gradients[k]) ** 2 for k in params}
        update = {
            k: m[k] / (1 - 0.9**step_count) / (jnp.sqrt(v[k] / (1 - 0.999**step_count)) + 1e-8) + 0.01 * params[k]
            for k in params
        }
        return {k: params[k] - 1e-4 * update[k] for k in params}, m, v, step_count

    return run_step
