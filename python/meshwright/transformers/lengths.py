"""Rounds the sequence lengths of dynamically padded batches up to a few sizes, because each shape is compiled."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from meshwright.errors import InputError
from meshwright.padding import get_padding_values, pad_batch
from meshwright.transformers.processes import max_over_processes

_MIN_LENGTH_STEP = 16
#: Shorter lengths have two sizes per doubling, and longer ones four.
_FINE_STEP_LENGTH = 512
#: With these options, an output has the sequence in another dimension than 1.
_EXTRA_OUTPUT_OPTIONS = ("output_attentions", "output_router_logits")


@dataclass(frozen=True)
class PaddedBatch:
    inputs: dict[str, Any]
    #: The original lengths of the input sequence and of the decoder's sequence, or None if they are unchanged.
    input_length: int | None = None
    decoder_length: int | None = None

    def crop_output(self, name: str, output: torch.Tensor) -> torch.Tensor:
        """Removes the padding from the model's output `name`. Per-token outputs are [batch_size, length, features]."""
        if output.dim() < 3:
            return output
        return output[:, : self.input_length if name.startswith("encoder_") else self.decoder_length].contiguous()


def round_length(length: int) -> int:
    """Returns the first of 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 640, 768, 896, 1024, ... that fits `length`."""
    power_of_two = 1 << (length - 1).bit_length()
    step = max(_MIN_LENGTH_STEP, power_of_two // (8 if length > _FINE_STEP_LENGTH else 4))
    return -(-length // step) * step


def can_pad_between_processes(trainer: Any) -> bool:
    """A user's loss may see the padding, so that the padded batch must be the one that the collator would create."""
    tokenizer = getattr(trainer.data_collator, "tokenizer", None)
    return find_standard_model(trainer) is not None or getattr(tokenizer, "padding_side", None) == "right"


def find_standard_model(trainer: Any) -> Any:
    """Returns the transformers model that computes the loss, or None if the user's code could use padded positions."""
    model = trainer.model
    if hasattr(model, "get_base_model") and not model.active_peft_config.is_prompt_learning:
        model = model.get_base_model()
    is_standard = (
        type(model).__module__.startswith("transformers.models.")
        and not vars(model).keys() & {"forward", "_loss_function"}
        and trainer.compute_loss_func is None
        and getattr(trainer.compute_loss, "__func__", None) is transformers.Trainer.compute_loss
    )
    return model if is_standard else None


def round_batch(batch: Mapping[str, Any], trainer: Any) -> PaddedBatch:
    """Collective. Pads `batch` to rounded lengths if that changes neither the loss nor the outputs of `trainer`."""
    model = find_standard_model(trainer)
    if model is None:
        return PaddedBatch(dict(batch))
    config = model.config
    if any(batch.get(name, getattr(config, name, False)) for name in _EXTRA_OUTPUT_OPTIONS):
        return PaddedBatch(dict(batch))
    try:
        get_padding_values(batch, config)
    except InputError:
        return PaddedBatch(dict(batch))
    input_length = batch["attention_mask"].shape[1]
    if not getattr(config, "is_encoder_decoder", False):
        (length,) = _round_global_lengths([input_length], config)
        return PaddedBatch(pad_batch(batch, length, config), input_length, input_length)

    decoder_values = {"labels": -100, "decoder_input_ids": 0, "decoder_attention_mask": 0}
    names = [name for name in batch if name == "labels" or name.startswith("decoder_")]
    if not names or not model.can_generate() or any(x not in decoder_values or batch[x].dim() != 2 for x in names):
        return PaddedBatch(dict(batch))
    decoder_length = batch[names[0]].shape[1]
    length, padded_decoder_length = _round_global_lengths([input_length, decoder_length], config)
    inputs = pad_batch(batch, length, config)
    for name in names:
        widths = (0, padded_decoder_length - decoder_length)
        inputs[name] = torch.nn.functional.pad(batch[name], widths, value=decoder_values[name])
    return PaddedBatch(inputs, input_length, decoder_length)


def _round_global_lengths(lengths: list[int], config: Any) -> list[int]:
    """Rounds the maximum of each length over all processes, but not beyond the model's position embeddings."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return [max(x, min(round_length(x), limit or round_length(x))) for x in max_over_processes(lengths)]
