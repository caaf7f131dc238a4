"""Pads the sequences of a Hugging Face batch on the right, in a way that does not change the loss."""

from collections.abc import Mapping
from typing import Any

import torch

from meshwright.errors import InputError

#: Dimension 1 of these inputs is the sequence, and the attention mask hides their padding.
_ZERO_PADDED_NAMES = ("attention_mask", "token_type_ids", "position_ids", "inputs_embeds")
_LABEL_NAMES = ("labels", "shift_labels")
#: These select positions from the end, or take a softmax over all positions.
_LENGTH_DEPENDENT_NAMES = ("start_positions", "end_positions", "logits_to_keep", "cache_position", "past_key_values")
#: These architectures mix or pool positions without regard to the attention mask.
_LENGTH_DEPENDENT_MODEL_TYPES = frozenset(
    {"big_bird", "canine", "convbert", "fnet", "funnel", "mobilebert", "nystromformer", "reformer", "xlnet", "yoso"}
)

#: A module that has this attribute computes a loss that need not follow the conventions of its `config`.
CUSTOM_LOSS_ATTRIBUTE = "_meshwright_has_custom_loss"


def get_padding_config(module: torch.nn.Module) -> Any:
    """Returns the transformers configuration whose conventions the loss of `module` follows, or None."""
    return None if hasattr(module, CUSTOM_LOSS_ATTRIBUTE) else getattr(module, "config", None)


def get_padding_values(batch: Mapping[str, Any], config: Any) -> dict[str, int]:
    """Returns the padding value of each tensor of `batch` whose dimension 1 is the sequence.

    `config` is the model's transformers configuration, or None. Raises `InputError` if padding could change the loss.
    """
    mask, model_type = batch.get("attention_mask"), getattr(config, "model_type", None)
    if not hasattr(config, "get_text_config"):
        raise InputError("the loss is not that of a transformers model, so its padding conventions are unknown")
    if model_type in _LENGTH_DEPENDENT_MODEL_TYPES:
        raise InputError(f'padding changes the result of the model_type "{model_type}"')
    if not isinstance(mask, torch.Tensor) or mask.dim() != 2:
        raise InputError('the batch has no "attention_mask" of the shape [batch_size, length]')
    for name in _LENGTH_DEPENDENT_NAMES:
        value = batch.get(name)
        if value is not None and not (isinstance(value, int) and value == 0):
            raise InputError(f'padding changes the result of a batch that has "{name}"')

    values: dict[str, int] = {}
    is_encoder_decoder = getattr(config, "is_encoder_decoder", False)
    for name, tensor in batch.items():
        if not isinstance(tensor, torch.Tensor) or tensor.dim() < 2 or name == "pixel_values":
            continue
        if name in _LABEL_NAMES and tensor.is_floating_point():
            continue  # Dimension 1 of regression and multi-label targets is the class.
        if is_encoder_decoder and (name in _LABEL_NAMES or name.startswith("decoder_")):
            continue
        if name not in ("input_ids", *_ZERO_PADDED_NAMES, *_LABEL_NAMES):
            raise InputError(f'the padding value of "{name}" is unknown')
        if tensor.shape[1] != mask.shape[1]:
            raise InputError(f'"{name}" has the length {tensor.shape[1]}, but "attention_mask" has {mask.shape[1]}')
        values[name] = batch.get("ignore_index", -100) if name in _LABEL_NAMES else 0

    pad_token_id = getattr(config.get_text_config(), "pad_token_id", None)
    if "input_ids" in values and pad_token_id is not None and pad_token_id >= 0:
        values["input_ids"] = pad_token_id
    elif not values.keys() & set(_LABEL_NAMES):
        # A decoder's classification head reads the last position that does not hold `pad_token_id`.
        raise InputError('the batch has no per-token "labels", so it needs "input_ids" and config.pad_token_id')
    return values


def pad_batch(batch: Mapping[str, Any], length: int, config: Any) -> dict[str, Any]:
    """Returns `batch` with its sequences padded to `length`. Raises `InputError` like `get_padding_values`."""
    result = dict(batch)
    for name, value in get_padding_values(batch, config).items():
        tensor = batch[name]
        if tensor.shape[1] > length:
            raise InputError(f'"{name}" has the length {tensor.shape[1]}; expected at most {length}')
        widths = [0, 0] * (tensor.dim() - 2) + [0, length - tensor.shape[1]]
        result[name] = torch.nn.functional.pad(tensor, widths, value=value)
    return result
