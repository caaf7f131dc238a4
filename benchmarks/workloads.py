"""The sizes of the benchmark workloads, shared by Meshwright and all baselines."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Mlp:
    """Three linear layers, cross-entropy, f32."""

    batch_size: int = 100
    width: int = 1000
    class_count: int = 10

    def count_flops(self) -> float:
        first_layer_weight_count, other_weight_count = self.width**2, self.width**2 + self.width * self.class_count
        return self.batch_size * (4 * first_layer_weight_count + 6 * other_weight_count)


@dataclass(frozen=True)
class Blocks:
    """Three blocks of layer norm, linear, GELU, linear and dropout; sum loss; bf16 compute."""

    batch_size: int = 4
    sequence_length: int = 512
    width: int = 1024

    def count_flops(self) -> float:
        return 6 * self.batch_size * self.sequence_length * 3 * 8 * self.width**2


@dataclass(frozen=True)
class Gpt2:
    """GPT-2 with tied embeddings and no dropout; bf16 compute."""

    batch_size: int = 16
    sequence_length: int = 1024
    width: int = 768
    head_count: int = 12
    layer_count: int = 12
    vocabulary_size: int = 50304

    def count_flops(self) -> float:
        weight_count = 12 * self.layer_count * self.width**2 + self.vocabulary_size * self.width
        attention_flops = 6 * self.layer_count * self.width * self.sequence_length
        return self.batch_size * self.sequence_length * (6 * weight_count + attention_flops)


@dataclass(frozen=True)
class Llama:
    """examples/llama: grouped-query attention, rotary positions, a gated MLP; bf16 compute."""

    batch_size: int = 4
    sequence_length: int = 2048
    width: int = 2048
    head_count: int = 32
    kv_head_count: int = 4
    intermediate_size: int = 5632
    layer_count: int = 22
    vocabulary_size: int = 32000

    def count_flops(self) -> float:
        kv_width = self.width // self.head_count * self.kv_head_count
        weight_count = self.width * (
            self.layer_count * (2 * self.width + 2 * kv_width + 3 * self.intermediate_size) + self.vocabulary_size
        )
        attention_flops = 6 * self.layer_count * self.width * self.sequence_length
        return self.batch_size * self.sequence_length * (6 * weight_count + attention_flops)


Workload = Mlp | Blocks | Gpt2 | Llama

WORKLOADS: dict[str, Workload] = {
    "mlp": Mlp(),
    "blocks": Blocks(),
    "gpt2-short": Gpt2(batch_size=4, sequence_length=256),
    "gpt2": Gpt2(),
    "llama": Llama(),
    "gpt2-odd": Gpt2(
        batch_size=7, sequence_length=1000, width=840, head_count=15, layer_count=10, vocabulary_size=50257
    ),
    "gpt2-batch1": Gpt2(batch_size=1),
    "gpt2-small": Gpt2(batch_size=4, sequence_length=128, width=256, head_count=4, layer_count=4, vocabulary_size=8192),
}


def uses_bf16(workload: Workload, device: str) -> bool:
    return device == "cuda" and not isinstance(workload, Mlp)


def get_timed_step_count(workload: Workload, device: str) -> int:
    """Returns the number of steps to time. On the CPU, it is chosen so that the run takes a few seconds."""
    return 90 if device == "cuda" else max(5, min(500, int(5e11 / workload.count_flops())))
