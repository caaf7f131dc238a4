"""Tests that the import rules match PyTorch's values and gradients. Each case yields many results per compilation."""

import pytest
import torch
import torch.nn.functional as F
from oracle import FunctionModule, assert_same_gradients, compute_weighted_mean_square


def apply_unary_ops(a, b, **_):
    positive = a.abs() + 0.5
    yield from (-a, a.exp(), a.sin(), a.cos(), a.erf(), a.tanh(), a.sigmoid(), a.relu(), F.silu(a), a.square())
    yield from (positive.log(), positive.sqrt(), positive.rsqrt(), positive.reciprocal(), positive**1.5)
    yield from (F.gelu(a), F.gelu(b, approximate="tanh"), a * b.detach())
    yield from (F.leaky_relu(a), F.elu(a, 2.0), F.hardtanh(a), a * b.sign(), a * ~b.isnan(), a.xlogy(positive))
    yield from (positive.log1p(), (a * 1e-4).log1p() * 1e4, a.expm1(), (a * 1e-4).expm1() * 1e4)


def apply_binary_ops(a, b, ids, **_):
    yield from (torch.add(a, b, alpha=2), a - b[0], 1 - a, a / (b.abs() + 1), a * ids[..., None], a / 3)
    yield from (torch.maximum(a, b), torch.min(a, b), a.clamp(-0.5, 0.5), a.clamp_max(0.1), a.relu().clamp(min=0))
    yield from (torch.where((a > b) & (a < 1) | ~(b >= 0), a, 2.0), a.masked_fill(ids[..., None] == 1, 3))
    yield from (a.tril(), b.triu(1), a * (ids > 1.5)[..., None], a + torch.ones_like(b), a + b.new_full((6,), 2))
    with torch.no_grad():
        constant = b.float() * b
    yield from (a * constant + b, a * b.data)


def apply_shape_ops(a, b, **_):
    yield from (a.permute(2, 0, 1), a.mT, a[0].T, a[:, 1:, :-2], a[-1], a[..., ::2], a[..., 1::4], a[..., 3::2])
    yield from (*a.split(4, -1), *b.chunk(2, 1), *b.unbind(0), torch.stack([a, b], -2), torch.cat([a, b], 1))
    yield from (F.pad(a, (1, 2, -1, 1), value=0.5), a.repeat(2, 1, 2, 1), a[:1].expand(2, -1, -1), a[..., ::4])


def apply_indexing_ops(a, b, ids, **_):
    table = a.flatten(0, 1)
    yield from (F.embedding(ids, table, padding_idx=1), F.embedding(torch.arange(2, 5), table), table[ids - 2])
    yield from (a.gather(2, ids[..., None]), a.gather(1, ids[:2, :, None]), a.index_select(1, ids[0]))
    yield from (a[torch.arange(3), ids[:, 0]], a[:, torch.tensor([3, 0, 0])], a * F.one_hot(ids, 6))
    yield a[torch.arange(3)[None], torch.arange(4)[:, None]]
    yield a[torch.arange(3)[:, None], torch.arange(1, 3)[None]]
    yield a[..., 0] * ids[:, ids[0]]


def apply_reductions(a, b, ids, **_):
    yield from (a.sum(1), a.mean((0, 2), keepdim=True), a.amax(-1), a.amin(0), a.max(), a.var(1), b.var())
    yield from (a.max(1).values, a.min(-1, keepdim=True).values, a.cumsum(1), a.var(-1, correction=0))
    yield from (a[..., 0] * b.argmax(-1), a[0] * b.argmin(0), a * (ids > 0).sum(), a[:, 0, 0] * (ids > 2).any(1))


def apply_layers(a, b, **_):
    yield from (
        a @ b.mT,
        a @ b[0, 0],
        a[0, 0] @ b.mT,
        F.linear(a, b[0], b[1, :, 0]),
        torch.baddbmm(a[..., :4], a, b.mT),
    )
    yield from (torch.addmm(b[1, :, 0], a[0], b[0].T), a.softmax(1), a.log_softmax(-1), F.rms_norm(a, (6,), b[0, 0]))
    yield from (F.layer_norm(a, (4, 6), b[0], b[1]), F.layer_norm(a, (6,), None, b[0, 0]))
    yield F.conv2d(a[None], b.view(4, 3, 3, 2), b[0, :, 0], stride=(3, 2))


def apply_attention(a, b, ids, **_):
    sdpa = F.scaled_dot_product_attention
    causal_mask = torch.ones(4, 4, dtype=torch.bool).tril()
    yield from (sdpa(a, b, b, scale=0.3), sdpa(a, b[:, :3], b[:, 1:], is_causal=True), sdpa(a, b, a, b[0, :, :4]))
    yield from (sdpa(a, b, a, causal_mask), sdpa(a, b, a, causal_mask.T), sdpa(a, b, a, causal_mask.float()))
    yield sdpa(a, b, a, causal_mask & (ids > 0)[:, None])
    yield sdpa(a[None], b[None, :1], a[None, :1], enable_gqa=True)


def apply_cross_entropy(a, b, ids, **_):
    logits, weight = a.mT, torch.linspace(0.5, 2, 6)
    for reduction in ("none", "mean", "sum"):
        yield F.cross_entropy(logits, ids, ignore_index=1, label_smoothing=0.1, reduction=reduction)
        yield F.cross_entropy(logits, ids, weight, ignore_index=1, label_smoothing=0.1, reduction=reduction)
        yield F.cross_entropy(logits, b.mT.softmax(1), weight, label_smoothing=0.1, reduction=reduction)
    yield F.cross_entropy(a.flatten(0, 1), ids.flatten(), reduction="none")


def apply_losses(a, b, ids, **_):
    target = b.detach().sigmoid()
    yield from (F.mse_loss(a, b), F.l1_loss(a, b), F.smooth_l1_loss(a, b), F.huber_loss(a, b, delta=0.5))
    yield from (F.binary_cross_entropy_with_logits(a, target), F.binary_cross_entropy(a.sigmoid(), target))
    yield F.nll_loss(a.log_softmax(-1).flatten(0, 1), ids.flatten(), ignore_index=1)
    yield F.kl_div(a.log_softmax(-1), b.softmax(-1), reduction="batchmean")
    yield from (F.cosine_similarity(a, b, -1), F.margin_ranking_loss(a, b, target - 0.5))


def apply_composite_layers(a, b, **_):
    yield from (F.selu(a), F.softplus(a), F.glu(a), F.normalize(a, dim=-1), F.normalize(a, 1), F.logsigmoid(a))
    yield from (torch.einsum("bik,bjk->bij", a, b), a.logsumexp(-1), a.repeat_interleave(2, 1), a.narrow(2, 1, 3))


def apply_in_place_ops(a, b, ids, **_):
    x = a * 2
    view = x[0]
    x[:, 1:3] = b[:, :2]
    x += b
    x[1].mul_(3)
    x.masked_fill_(ids[..., None] == 0, 1.0)
    with torch.no_grad():
        constant = b * b
    yield from (x, view, a * constant)


def multiply_by_constants(a, b, **_):
    yield a * torch.tensor([3.0, 1.0, 4.0, 1.0, 5.0, 9.0])
    yield a.repeat(1, 1, 3).flatten() * torch.arange(216).flip(0).remainder(7)


CASES = [
    apply_unary_ops,
    apply_binary_ops,
    apply_shape_ops,
    apply_indexing_ops,
    apply_reductions,
    apply_layers,
    apply_attention,
    apply_cross_entropy,
]
CASES += [apply_losses, apply_composite_layers, apply_in_place_ops, multiply_by_constants]


@pytest.mark.parametrize("case", CASES)
def test_op_results_and_gradients_match_pytorch(case):
    def sum_results(a, b, **inputs):
        # The logarithm keeps results of large magnitude from dominating the loss.
        return sum((1 + compute_weighted_mean_square(result).square()).log() for result in case(a, b, **inputs))

    ids = torch.tensor([[1, 0, 3, 2], [2, 2, 0, 1], [3, 1, 1, 0]])
    assert_same_gradients(FunctionModule(sum_results), {"ids": ids}, tolerance=1e-5)
