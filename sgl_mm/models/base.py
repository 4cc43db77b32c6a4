"""What the runner needs from a family's model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from sgl_mm.backends.base import Backend, KVCache
from sgl_mm.checkpoint import Checkpoint
from sgl_mm.layers.attention import AttentionContext
from sgl_mm.layers.embedding import Embedding
from sgl_mm.multimodal.items import MultimodalDataItem


@dataclass(frozen=True)
class DecoderShape:
    layers: int
    kv_heads: int
    head_dim: int
    width: int
    vocab_size: int
    max_positions: int
    cross_layers: int = 0
    cross_length: int = 0  # positions that a request usually cross-attends to


class Decoder(nn.Module, ABC):
    shape: DecoderShape
    embed_tokens: Embedding
    layers: nn.ModuleList

    @abstractmethod
    def position(self, embeddings: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The input to the first layer, and each row's rotary cosines and sines."""

    @abstractmethod
    def forward(self, embeddings: Tensor, context: AttentionContext, logit_rows: Tensor) -> Tensor:
        """Float32 logits for the given rows. Calls backend ops only, so that a step can be recorded and replayed."""

    def store_cross(self, encoded: Tensor, caches: list[KVCache], slots: Tensor) -> None:
        """Project an encoder's rows into each layer's cross-KV pool."""
        raise NotImplementedError(f"{type(self).__name__} has no cross-attention")

    def attention_maps(self, queries: list[Tensor], caches: list[KVCache], slots: Tensor) -> Tensor:
        """From each layer's cross-attention queries, the scores of the heads that align with the input."""
        raise NotImplementedError(f"{type(self).__name__} has no cross-attention")


class Model(nn.Module, ABC):
    """A decoder, and a feature function for each modality that the family's processor emits.

    A feature function gives a [tokens, width] tensor for each item, the same as if the item were alone.
    """

    decoder: Decoder
    # Module paths to the checkpoint's names, by prefix. The first match wins.
    checkpoint_prefixes: tuple[tuple[str, str], ...] = ()
    # Glob patterns of the checkpoint's tensors that are left out on purpose.
    skipped_weights: tuple[str, ...] = ()

    @abstractmethod
    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        super().__init__()
        # Checkpoints to read, each with a function that names its tensors. Later ones override earlier ones.
        self.weight_sources: list[tuple[Checkpoint, Callable[[str], str]]] = [(checkpoint, str)]
        self.adapters: dict[str, Checkpoint] = {}  # LoRA adapters that a request may name

    def apply_rules(self, logits: np.ndarray, history: list[int], num_generated: int) -> np.ndarray:
        """One row of logits, without the tokens that may not follow; for requests that ask for it."""
        return logits

    def get_image_feature(self, items: Sequence[MultimodalDataItem]) -> Sequence[Tensor]:
        raise NotImplementedError(f"{type(self).__name__} takes no images")

    def get_video_feature(self, items: Sequence[MultimodalDataItem]) -> Sequence[Tensor]:
        raise NotImplementedError(f"{type(self).__name__} takes no video")

    def get_audio_feature(self, items: Sequence[MultimodalDataItem]) -> Sequence[Tensor]:
        raise NotImplementedError(f"{type(self).__name__} takes no audio")
