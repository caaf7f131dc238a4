"""The tuned PyTorch step of the language model benchmark.

It has bf16 weights and activations with f32 master weights, torch.compile on each layer and on the loss, logits only
for labeled tokens, and one CUDA graph. Attention is cuDNN's for dense batches without a window, and otherwise
variable-length FlashAttention on packed batches. FP8 is torchao's tensorwise recipe, including the output projection.
"""

import importlib
from typing import Any

import torch
import transformers
from language_model_cases import IGNORED_LABEL, LEARNING_RATE, MAX_LENGTH, PROMPT_FRACTION, TOKENS_PER_STEP, Batch, Case
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

_MAX_SAMPLE_COUNT = 48
_MAX_LABEL_COUNT = 128 * (int(TOKENS_PER_STEP * (1 - PROMPT_FRACTION)) // 128 + 1)


def attend_to_packed_samples(
    module: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: object, **options: Any
) -> tuple[torch.Tensor, None]:
    query, key, value = (x[0].transpose(0, 1).contiguous() for x in (query, key, value))
    offsets, window = options["sample_offsets"], options.get("sliding_window")
    window_size = (window - 1 if window else -1, 0)
    result: Any = varlen_attn(
        query, key, value, offsets, offsets, MAX_LENGTH, MAX_LENGTH, scale=options["scaling"], window_size=window_size
    )
    return result[None], None


def attend_to_dense_samples(
    module: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: object, **options: Any
) -> tuple[torch.Tensor, None]:
    sample_count = len(options["sample_offsets"]) - 1
    query, key, value = (x[0].unflatten(1, (sample_count, -1)).transpose(0, 1) for x in (query, key, value))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        result = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=options["scaling"], enable_gqa=True
        )
    return result.transpose(1, 2).flatten(0, 1)[None], None


transformers.AttentionInterface.register("packed", attend_to_packed_samples)
transformers.AttentionInterface.register("dense", attend_to_dense_samples)


def pack_batch(case: Case, batch: Batch) -> Batch:
    """Returns tensors of fixed shapes in pinned memory, as a data loader would prepare them."""
    mask = batch["attention_mask"].bool()
    labels = functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED_LABEL)[mask]
    labeled_indices = (labels != IGNORED_LABEL).nonzero()[:, 0]
    padding = (0, (case.token_count if case.dense_shape else _MAX_LABEL_COUNT) - len(labeled_indices))
    lengths = functional.pad(mask.sum(1), (1, 0 if case.dense_shape else _MAX_SAMPLE_COUNT - len(mask)))
    tensors = {
        "input_ids": batch["input_ids"][mask][None],
        "position_ids": torch.arange(mask.shape[1]).expand_as(mask)[mask][None],
        "sample_offsets": lengths.cumsum(0).int(),
        "labeled_indices": functional.pad(labeled_indices, padding),
        "labels": functional.pad(labels[labeled_indices], padding, value=IGNORED_LABEL),
    }
    return {name: tensor.pin_memory() for name, tensor in tensors.items()}


def compute_head_loss(
    hidden: torch.Tensor, head: torch.nn.Module, indices: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    return functional.cross_entropy(head(hidden[0].index_select(0, indices)).float(), labels)


class BaselineStep:
    def __init__(self, case: Case, model: Any, example: Batch, *, uses_fp8: bool):
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._master_weights = [weight.detach().to(torch.float32, copy=True) for weight in self._weights]
        for weight, master_weight in zip(self._weights, self._master_weights, strict=True):
            weight.data, master_weight.grad = weight.data.bfloat16(), torch.zeros_like(master_weight)
        self._optimizer = torch.optim.AdamW(self._master_weights, lr=LEARNING_RATE, fused=True, capturable=True)
        self._model = model.get_base_model() if case.lora_rank else model
        is_dense = case.dense_shape and "sliding_window" not in case.config
        self._model.config._attn_implementation = "dense" if is_dense else "packed"
        if uses_fp8:
            convert_to_fp8 = importlib.import_module("torchao.float8").convert_to_float8_training
            convert_to_fp8(self._model, module_filter_fn=lambda _, name: "lora_" not in name)
        for layer in self._model.model.layers:
            layer.compile(dynamic=False)
        self._compute_head_loss = torch.compile(compute_head_loss, dynamic=False)
        self._inputs = {name: tensor.cuda() for name, tensor in pack_batch(case, example).items()}
        self._graph = torch.cuda.CUDAGraph()

    def compute_gradients(self) -> None:
        inputs = dict(self._inputs)
        indices, labels = inputs.pop("labeled_indices"), inputs.pop("labels")
        self._model.zero_grad()
        hidden = self._model.model(**inputs).last_hidden_state
        torch.autograd.backward(self._compute_head_loss(hidden, self._model.lm_head, indices, labels))

    def capture_graph(self) -> None:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(2):
                self._run_step()
        self._model.zero_grad()
        with torch.cuda.graph(self._graph):
            self._run_step()

    def enqueue_step(self, packed_batch: Batch) -> None:
        for name, tensor in packed_batch.items():
            self._inputs[name].copy_(tensor, non_blocking=True)
        self._graph.replay()

    def _run_step(self) -> None:
        self.compute_gradients()
        with torch.no_grad():
            torch.nn.utils.clip_grad_norm_(self._weights, 1.0)
            targets, gradients = ([x.grad for x in weights] for weights in (self._master_weights, self._weights))
            torch._foreach_copy_(targets, gradients)
            self._optimizer.step()
            torch._foreach_copy_(self._weights, self._master_weights)


def measure_gradient_error(case: Case, batch: Batch, layer_count: int, *, uses_fp8: bool) -> float:
    """Compiles a shallow model. Returns the relative error of its gradient against eager PyTorch on padded samples."""
    model = case.create_model("cuda", torch.bfloat16, layer_count)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if case.lora_rank:
        for weight in weights:
            torch.nn.init.normal_(weight, std=0.02)
    label_count = (batch["labels"][:, 1:] != IGNORED_LABEL).sum().item()
    for index in range(len(batch["labels"])):
        sample = {name: tensor[index : index + 1].cuda() for name, tensor in batch.items()}
        model(**sample, num_items_in_batch=label_count).loss.backward()
    expected = torch.cat([weight.grad.flatten() for weight in weights])
    BaselineStep(case, model, batch, uses_fp8=uses_fp8).compute_gradients()
    actual = torch.cat([weight.grad.flatten() for weight in weights])
    return float((actual - expected).norm() / expected.norm())
