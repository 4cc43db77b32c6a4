"""Sizes the KV pool. Which slot holds what is the scheduler's business."""

import torch

from sgl_mm.errors import StartupError
from sgl_mm.host import available_memory
from sgl_mm.models.base import DecoderShape

DEFAULT_SLOTS = 32768


def slot_bytes(shape: DecoderShape, dtype: torch.dtype) -> int:
    return 2 * shape.layers * shape.kv_heads * shape.head_dim * dtype.itemsize


def choose_slots(asked: int | None, context_length: int, bytes_per_slot: int) -> int:
    """By default room for a whole context and for many short ones, in at most half of the free memory."""
    fitting = available_memory() // bytes_per_slot
    slots = asked or min(max(context_length, DEFAULT_SLOTS), fitting // 2)
    if not 0 < slots <= fitting:
        raise StartupError(
            f"There is memory for the keys and values of only {fitting} tokens; lower --max-total-tokens."
        )
    return slots
