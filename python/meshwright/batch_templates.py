"""Maps the batches of a stock transformers model to a few shapes, so that a new shape needs no import.

The compiler proves that a graph's tokens are independent, but cannot know whether Python derived a constant from the
batch size or the length. Stock models do so only for their position embeddings.
"""

import sys
from typing import Any

import torch

from meshwright.batches import Batch
from meshwright.padding import CUSTOM_LOSS_ATTRIBUTE

#: A module that has this attribute runs code besides that of its class.
CUSTOM_CODE_ATTRIBUTE = "_meshwright_has_custom_code"

_STOCK_PACKAGES = ("torch.nn.", "transformers.", "peft.")
#: Longer batches get 4, 16, ... times this length.
_MIN_TEMPLATE_LENGTH = 8192


class BatchTemplates:
    def __init__(self, module: torch.nn.Module, micro_batch_count: int):
        self._batch_size = max(2, micro_batch_count)
        #: A template does not exceed any of these lengths unless its batch does.
        self._length_limits = _list_length_limits(module) if _is_stock_model(module) else []

    def disable_templates(self) -> None:
        self._length_limits = []

    def create_template(self, batch: Batch) -> Batch | None:
        """Returns a batch of meta tensors, whose packed programs are valid for `batch`, or None."""
        labels = batch.tensors.get("labels")
        if labels is None or labels.dim() != 2 or batch.tensors.keys().isdisjoint(("attention_mask", "position_ids")):
            return None
        limits = [limit for limit in self._length_limits if limit >= labels.shape[1]]
        if not limits or any(x.dim() > 0 and x.shape[:2] != labels.shape for x in batch.tensors.values()):
            return None
        length = _MIN_TEMPLATE_LENGTH
        while length < labels.shape[1]:
            length *= 4
        shape = (self._batch_size, min(length, *limits))
        return batch._replace(
            tensors={
                name: torch.empty(shape + x.shape[2:], dtype=x.dtype, device="meta") if x.dim() else x
                for name, x in batch.tensors.items()
            }
        )


def _is_stock_model(module: torch.nn.Module) -> bool:
    def is_stock(layer: torch.nn.Module) -> bool:
        code = [type(layer), *layer._forward_hooks.values(), *layer._forward_pre_hooks.values()]
        return vars(layer).keys().isdisjoint(
            ("forward", "_loss_function", CUSTOM_LOSS_ATTRIBUTE, CUSTOM_CODE_ATTRIBUTE)
        ) and all(getattr(x, "__module__", "").startswith(_STOCK_PACKAGES) for x in code)

    return hasattr(getattr(module, "config", None), "get_text_config") and all(map(is_stock, module.modules()))


def _list_length_limits(module: Any) -> list[int]:
    """Returns the lengths above which the position embeddings change or end."""
    config = module.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    original_length = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    return [
        getattr(config, "max_position_embeddings", None) or sys.maxsize,
        *([original_length] if original_length else []),
    ]
