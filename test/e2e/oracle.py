"""PyTorch reference implementations of the `nn` ops and the optimizers."""

import math
from fnmatch import fnmatch

import torch
import torch.nn.functional as F


def compute_modified_attention(query, key, value, *extras, soft_cap=None, has_sinks=False, finite_mask=False, **mask):
    """Supports all attributes of nn.attention. The plain attention over the identity gives the mask."""
    if not (soft_cap or has_sinks or finite_mask):
        return compute_attention(query, key, value, *extras, **mask)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * mask.pop("scale", query.shape[-1] ** -0.5)
    scores = soft_cap * (scores / soft_cap).tanh() if soft_cap else scores
    masks = list(extras[: len(extras) - has_sinks])
    scores = scores + masks.pop() if masks and masks[0].is_floating_point() else scores
    identity = torch.eye(key.shape[2], dtype=key.dtype).expand(*key.shape[:3], -1)
    is_visible = compute_attention(0 * query.detach(), key.detach(), identity, *masks, **mask) > 0
    scores = scores + torch.where(is_visible, 0, torch.finfo(torch.float32).min if finite_mask else -math.inf)
    sinks = extras[-1].view(-1, 1, 1) if has_sinks else torch.tensor(torch.finfo(scores.dtype).min, dtype=scores.dtype)
    return torch.cat([scores, sinks.expand_as(scores[..., :1])], -1).softmax(-1)[..., :-1] @ value


def compute_attention(query, key, value, mask=None, causal=False, scale=None, window=None):
    keys = torch.arange(key.shape[2])
    if mask is not None and mask.dtype == torch.int32:
        mask = (mask[..., :1] <= keys) & (keys < mask[..., 1:])
    if window or (causal and mask is not None):
        distance = torch.arange(query.shape[2])[:, None] - keys
        band = (distance.abs() < (window or math.inf)) & ((distance >= 0) | (not causal))
        mask = band if mask is None else torch.where(band, mask, False if mask.dtype == torch.bool else -math.inf)
        causal = False
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=True)


def create_sequence_mask(positions):
    sequences = (positions.diff(prepend=positions[:, :1]) != 1).cumsum(1)
    return sequences[:, None, :, None] == sequences[:, None, None, :]


def select_tokens(x, slots, inverse):
    return x[torch.arange(len(x))[:, None], slots] * (slots >= 0)[..., None]


def compute_adapted_linear(x, weight, down, up, bias=None, scale=1):
    return F.linear(x, weight, bias) + scale * F.linear(F.linear(x, down), up)


def apply_rotary(x, positions=None, base=10000.0):
    position_count, head_dim = x.shape[-2:]
    frequencies = base ** (-torch.arange(0, head_dim, 2, dtype=x.dtype) / head_dim)
    positions = torch.arange(position_count)[:, None] if positions is None else positions
    angles = positions * frequencies.repeat(2)
    first_half, second_half = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-second_half, first_half], -1) * angles.sin()


def compute_matmul(lhs, rhs, transpose_lhs=False, transpose_rhs=False):
    return (lhs.mT if transpose_lhs else lhs) @ (rhs.mT if transpose_rhs else rhs)


def compute_cross_entropy(logits, labels, **settings):
    loss = F.cross_entropy(logits.flatten(0, -2), labels.flatten().long(), **settings)
    return loss.view(labels.shape) if loss.dim() else loss


def detach_with_surrogate(x, surrogate=None):
    return x.detach() if surrogate is None else x.detach() + (surrogate - surrogate.detach())


def create_iota(shape, dtype, dim=0):
    return torch.arange(shape[dim]).view(-1, *[1] * len(shape[dim:][1:])).expand(shape).to(dtype)


def create_reduction(function):
    def reduce_dims(x, dims=None, keepdim=False):
        return function(x, dims or list(range(x.dim())), keepdim).to(x.dtype)

    return reduce_dims


def compute_grouped_linear(x, weight, groups):
    y = x.new_zeros(*groups.shape, weight.shape[1])
    for group, matrix in enumerate(weight):
        y[groups == group] = F.linear(x[groups == group], matrix)
    return y


SWIGLU_REGION = """{
^body(%gate: tensor<f32>, %up: tensor<f32>):
  %silu = nn.silu %gate : tensor<f32>
  %product = nn.multiply %silu, %up : tensor<f32>
  nn.yield %product : tensor<f32>
}"""


def compute_experts(x, experts, scores, up, down, bias=None, interleaved=False):
    """The activation is `SWIGLU_REGION`."""
    hidden = compute_grouped_linear(x[..., None, :].expand(*experts.shape, -1), up, experts)
    hidden = hidden if bias is None else hidden + bias[experts]
    gate, value = (hidden[..., ::2], hidden[..., 1::2]) if interleaved else hidden.chunk(2, -1)
    return (compute_grouped_linear(F.silu(gate) * value, down, experts) * scores[..., None]).sum(-2)


def scatter_rows(indices, x, shape, maximum=False):
    table = x.new_full(shape, torch.iinfo(x.dtype).min if maximum else 0)
    return table.scatter_reduce(-2, indices.long()[..., None].expand_as(x), x, "amax" if maximum else "sum")


OPS_WITH_TORCH_NAME = """abs square sqrt rsqrt exp log sin cos tanh erf sigmoid relu
    add subtract multiply divide maximum minimum pow reshape"""

OPS = (
    {name: getattr(torch, name) for name in OPS_WITH_TORCH_NAME.split()}
    | {
        "negate": torch.neg,
        "silu": F.silu,
        "softplus": F.softplus,
        "gelu": F.gelu,
        "not": torch.logical_not,
        "and": torch.logical_and,
        "or": torch.logical_or,
        "select": torch.where,
        "compare": lambda a, b, **attributes: getattr(torch, attributes["is"])(a, b),
        "scale": lambda x, by: x * by,
        "cast": lambda x, dtype: x.to(dtype),
        "detach": detach_with_surrogate,
        "dropout": lambda x, p: x,  # Disabled, because PyTorch's random masks differ from Meshwright's.
        "matmul": compute_matmul,
        "linear": F.linear,
        "adapted_linear": compute_adapted_linear,
        "attention": lambda *operands, p=0, **settings: compute_modified_attention(*operands, **settings),
        "sequence_mask": create_sequence_mask,
        "rotary": apply_rotary,
        "select_tokens": select_tokens,
        "grouped_linear": compute_grouped_linear,
        "experts": compute_experts,
        "argsort": lambda x, descending=False, count=None: x.argsort(descending=descending, stable=True)[..., :count],
        "cumsum": lambda x: x.cumsum(-1, dtype=x.dtype),
        "gather": lambda indices, x: x.take_along_dim(indices.long()[..., None], -2),
        "scatter": scatter_rows,
        "embedding": F.embedding,
        "check_index": lambda indices, limit, ignore_index=None: indices,
        "cross_entropy": compute_cross_entropy,
        "layer_norm": lambda x, *affine, eps=1e-5: F.layer_norm(x, x.shape[-1:], *affine, eps=eps),
        "rms_norm": lambda x, *weight, eps=1e-6: F.rms_norm(x, x.shape[-1:], *weight, eps=eps),
        "softmax": lambda x, dim=-1: x.softmax(dim),
        "log_softmax": lambda x, dim=-1: x.log_softmax(dim),
        "sum": create_reduction(torch.sum),
        "mean": create_reduction(torch.mean),
        "max": create_reduction(torch.amax),
        "min": create_reduction(torch.amin),
        "argmax": lambda x, dim=-1: x.argmax(dim),
        "broadcast": lambda x, shape: x.expand(shape),
        "transpose": torch.permute,
        "slice": lambda x, dim, start, end: x.narrow(dim, start, end - start),
        "split": lambda x, dim, sizes: x.split(sizes, dim),
        "concat": lambda *parts, dim: torch.cat(parts, dim),
        "constant": lambda value, shape, dtype: torch.full(shape, value).to(dtype),
        "iota": create_iota,
    }
)


def upcast_to_f64(tensor):
    return tensor.double() if tensor.dtype == torch.float32 else tensor


def create_trainable_weights(weights):
    return {
        name: upcast_to_f64(weight).requires_grad_(weight.dtype == torch.float32) for name, weight in weights.items()
    }


def get_learning_rate_scale(completed_steps, warmup_steps=0, decay=None, total_steps=0, final_ratio=0):
    if completed_steps < warmup_steps:
        return (completed_steps + 1) / warmup_steps
    if decay is None:
        return 1
    progress = min(1, (completed_steps - warmup_steps) / (total_steps - warmup_steps))
    decay_factor = 1 - progress if decay == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return final_ratio + (1 - final_ratio) * decay_factor


def train_reference(compute_loss, weights, strategy, batches):
    """Trains in f64 with the optimizer of `strategy`. Returns the losses, the gradient norms and the final weights."""
    settings = dict(strategy.get("optimizer", {}))
    optimizer_classes = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
    optimizer_class = optimizer_classes[settings.pop("type", "sgd")]
    max_norm = settings.pop("clip_norm", math.inf)
    schedule, group_rules = settings.pop("schedule", {}), settings.pop("groups", [])
    weights, groups = create_trainable_weights(weights), []
    for name, weight in weights.items():
        if any(fnmatch(name, pattern) for pattern in strategy.get("frozen", [])):
            weight.requires_grad_(False)
        rule = next((rule for rule in reversed(group_rules) if fnmatch(name, rule["match"])), {})
        groups.append({"params": [weight], **rule})
    optimizer = optimizer_class(groups, **settings)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: get_learning_rate_scale(step, **schedule))
    losses, norms = [], []
    for batch in batches:
        optimizer.zero_grad()
        loss = compute_loss(weights, {name: upcast_to_f64(tensor) for name, tensor in batch.items()})
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(weights.values(), max_norm).item())
        optimizer.step()
        scheduler.step()
    return losses, norms, {name: weight.detach() for name, weight in weights.items()}
