"""The workloads as PyTorch modules. Each has a `batch` attribute, and its `forward` returns the loss."""

import torch
import torch.nn.functional as F
from torch import nn
from workloads import Blocks, Gpt2, Llama, Mlp, Workload


class MlpNet(nn.Module):
    def __init__(self, workload: Mlp) -> None:
        super().__init__()
        sizes = [workload.width, workload.width, workload.class_count]
        self.layers = nn.Sequential(*(nn.Linear(workload.width, n) for n in sizes))
        self.batch = (
            torch.rand(workload.batch_size, workload.width),
            torch.randint(workload.class_count, (workload.batch_size,)),
        )

    def forward(self, x: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.layers(x), label)


def create_feed_forward_layers(width: int) -> list[nn.Module]:
    return [nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)]


class BlocksNet(nn.Module):
    def __init__(self, workload: Blocks) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(*create_feed_forward_layers(workload.width), nn.Dropout(0.1)) for _ in range(3)
        )
        self.batch = (torch.randn(workload.batch_size, workload.sequence_length, workload.width),)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = F.gelu(self.blocks[0](x), approximate="tanh")
        x = F.gelu(self.blocks[1](x), approximate="tanh")
        return self.blocks[2](x).sum()


class Gpt2Layer(nn.Module):
    def __init__(self, workload: Gpt2) -> None:
        super().__init__()
        self.heads = workload.head_count
        self.norm = nn.LayerNorm(workload.width)
        self.qkv = nn.Linear(workload.width, 3 * workload.width)
        self.out = nn.Linear(workload.width, workload.width)
        self.mlp = nn.Sequential(*create_feed_forward_layers(workload.width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (t.unflatten(2, (self.heads, -1)).transpose(1, 2) for t in self.qkv(self.norm(x)).chunk(3, 2))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt2Net(nn.Module):
    def __init__(self, workload: Gpt2) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(workload.vocabulary_size, workload.width))
        self.positions = nn.Parameter(0.02 * torch.randn(workload.sequence_length, workload.width))
        self.layers = nn.Sequential(
            *(Gpt2Layer(workload) for _ in range(workload.layer_count)), nn.LayerNorm(workload.width)
        )
        self.batch = tuple(
            torch.randint(workload.vocabulary_size, (workload.batch_size, workload.sequence_length)) for _ in range(2)
        )

    def forward(self, ids: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        x = self.layers(F.embedding(ids, self.tokens) + self.positions)
        return F.cross_entropy(F.linear(x, self.tokens).flatten(0, 1), target.flatten())


class LlamaLayer(nn.Module):
    def __init__(self, workload: Llama) -> None:
        super().__init__()
        self.head_dim = workload.width // workload.head_count
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(workload.width, 1e-5) for _ in range(2))
        self.q, self.out = (nn.Linear(workload.width, workload.width, bias=False) for _ in range(2))
        self.k, self.v = (
            nn.Linear(workload.width, workload.kv_head_count * self.head_dim, bias=False) for _ in range(2)
        )
        self.gate_up = nn.Linear(workload.width, 2 * workload.intermediate_size, bias=False)
        self.down = nn.Linear(workload.intermediate_size, workload.width, bias=False)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        def apply_rotary(t: torch.Tensor) -> torch.Tensor:
            low, high = t.chunk(2, -1)
            return (t * cos + torch.cat([-high, low], -1) * sin).to(t.dtype)

        normed = self.attention_norm(x)
        q, k, v = (
            projection(normed).unflatten(2, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q, self.k, self.v)
        )
        attended = F.scaled_dot_product_attention(apply_rotary(q), apply_rotary(k), v, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class LlamaNet(nn.Module):
    def __init__(self, workload: Llama) -> None:
        super().__init__()
        self.tokens, self.head = (
            nn.Parameter(0.02 * torch.randn(workload.vocabulary_size, workload.width)) for _ in range(2)
        )
        self.layers = nn.ModuleList(LlamaLayer(workload) for _ in range(workload.layer_count))
        self.norm = nn.RMSNorm(workload.width, 1e-5)
        half_dim = workload.width // workload.head_count // 2
        angles = torch.outer(
            torch.arange(workload.sequence_length), 10000.0 ** (-torch.arange(half_dim) / half_dim)
        ).repeat(1, 2)
        self.cos, self.sin = angles.cos(), angles.sin()
        self.batch = tuple(
            torch.randint(workload.vocabulary_size, (workload.batch_size, workload.sequence_length)) for _ in range(2)
        )

    def forward(self, ids: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        x = F.embedding(ids, self.tokens)
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        return F.cross_entropy(F.linear(self.norm(x), self.head).flatten(0, 1), target.flatten())


def build_model(workload: Workload, device: str) -> MlpNet | BlocksNet | Gpt2Net | LlamaNet:
    with torch.device(device):
        match workload:
            case Mlp():
                return MlpNet(workload)
            case Blocks():
                return BlocksNet(workload)
            case Gpt2():
                return Gpt2Net(workload)
            case Llama():
                return LlamaNet(workload)
