"""The models and the batches of the language model benchmark."""

import random
from dataclasses import dataclass, field
from typing import Any

import peft
import torch
import transformers

Batch = dict[str, torch.Tensor]

TOKENS_PER_STEP = 8192
MEDIAN_LENGTH, MAX_LENGTH = 300, 2048
#: The fraction of each sample that is the prompt, and has no labels.
PROMPT_FRACTION = 0.4
IGNORED_LABEL = -100
LEARNING_RATE = 1e-4

LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
LLAMA_8B = LLAMA_1B | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"tie_word_embeddings": False}
LLAMA_8B_SHALLOW = LLAMA_8B | {"num_hidden_layers": 6, "vocab_size": 32000}
QWEN3_LARGE = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "vocab_size": 151936}
QWEN3_LARGE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
QWEN3_SMALL = QWEN3_LARGE | {"hidden_size": 1024, "intermediate_size": 3072}
QWEN3_MOE = QWEN3_LARGE | {"num_hidden_layers": 4, "vocab_size": 32000, "tie_word_embeddings": False}
QWEN3_MOE |= {"num_attention_heads": 32, "num_key_value_heads": 4}
QWEN3_MOE |= {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
GEMMA3_1B = {"hidden_size": 1152, "intermediate_size": 6912, "num_hidden_layers": 26, "vocab_size": 262144}
GEMMA3_1B |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "sliding_window": 512}


@dataclass(frozen=True)
class Case:
    class_name: str
    config: dict[str, int]
    #: The rank of the adapters on all projections, or 0 to train all weights.
    lora_rank: int = 0
    #: The shape of a batch without padding in which all tokens have a label, or None for samples of varying length.
    dense_shape: tuple[int, int] | None = None
    recomputes_layers: bool = False
    #: For pairs of sides, the target for the throughput of the first divided by that of the second.
    targets: dict[tuple[str, str], float] = field(default_factory=dict)

    @property
    def token_count(self) -> int:
        return self.dense_shape[0] * self.dense_shape[1] if self.dense_shape else TOKENS_PER_STEP

    def create_model(self, device: str, dtype: torch.dtype, layer_count: int | None = None) -> Any:
        torch.manual_seed(0)
        model_class = getattr(transformers, self.class_name)
        config = self.config | ({"num_hidden_layers": layer_count} if layer_count else {})
        with torch.device(device):
            model = model_class(model_class.config_class(**config, use_cache=False, max_position_embeddings=32768))
            for parameter in model.parameters():
                parameter.data = parameter.data.to(dtype)
            if self.lora_rank:
                model = peft.get_peft_model(model, peft.LoraConfig(r=self.lora_rank, target_modules="all-linear"))
        return model.train()

    def create_batches(self, count: int) -> list[Batch]:
        """Returns batches of `token_count` real tokens, padded on the right to their longest sample."""
        generator, batches = random.Random(0), []
        for _ in range(count):
            lengths = [self.dense_shape[1]] * self.dense_shape[0] if self.dense_shape else []
            while (remaining_count := self.token_count - sum(lengths)) > 0:
                length = round(MEDIAN_LENGTH * generator.lognormvariate(0, 1))
                lengths.append(min(max(length, 2), MAX_LENGTH, remaining_count))
            positions, ends = torch.arange(max(lengths)), torch.tensor(lengths)[:, None]
            mask = positions < ends
            has_label = mask if self.dense_shape else mask & (positions >= PROMPT_FRACTION * ends)
            tokens = torch.randint(self.config["vocab_size"], mask.shape) * mask
            labels = tokens.masked_fill(~has_label, IGNORED_LABEL)
            batches.append({"input_ids": tokens, "attention_mask": mask.long(), "labels": labels})
        return batches


BF16, FP8, FP8_TO_BF16 = ("ours", "baseline"), ("ours-fp8", "baseline-fp8"), ("ours-fp8", "baseline")
PRETRAINING_TARGETS = {BF16: 1.25, FP8: 1.35, FP8_TO_BF16: 1.65}
CASES = {
    "llama1b": Case("LlamaForCausalLM", LLAMA_1B, dense_shape=(4, 2048), targets=PRETRAINING_TARGETS),
    "qwen3-1.7b": Case("Qwen3ForCausalLM", QWEN3_LARGE, dense_shape=(4, 2048), targets=PRETRAINING_TARGETS),
    "llama8b-6layers": Case("LlamaForCausalLM", LLAMA_8B_SHALLOW, dense_shape=(2, 8192), targets={FP8: 1.2}),
    "qwen3-moe-4layers": Case(
        "Qwen3MoeForCausalLM", QWEN3_MOE, dense_shape=(4, 4096), targets={BF16: 1.3, FP8_TO_BF16: 1.7}
    ),
    "gemma3-1b": Case("Gemma3ForCausalLM", GEMMA3_1B, dense_shape=(4, 2048), targets={BF16: 1.3}),
    "sft-lora-0.6b": Case("Qwen3ForCausalLM", QWEN3_SMALL, lora_rank=16, targets={BF16: 2}),
    "sft-lora-1.7b": Case("Qwen3ForCausalLM", QWEN3_LARGE, lora_rank=16, targets={BF16: 1.6, FP8: 2, FP8_TO_BF16: 2}),
    "sft-full-1b": Case("LlamaForCausalLM", LLAMA_1B, targets={BF16: 1.35}),
    "sft-lora-8b": Case("LlamaForCausalLM", LLAMA_8B, lora_rank=16, recomputes_layers=True),
}
