"""What the runner needs from a family's model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from sgl_mm.backends.base import Backend
from sgl_mm.checkpoint import Checkpoint
from sgl_mm.layers.attention import AttentionContext
from sgl_mm.layers.embedding import Embedding
from sgl_mm.layers.rotary import Rotary
from sgl_mm.multimodal.items import MultimodalDataItem


@dataclass(frozen=True)
class DecoderShape:
    layers: int
    kv_heads: int
    head_dim: int
    width: int
    vocab_size: int
    max_positions: int


class Decoder(nn.Module, ABC):
    shape: DecoderShape
    embed_tokens: Embedding
    rotary: Rotary

    @abstractmethod
    def forward(self, embeddings: Tensor, context: AttentionContext, logit_rows: Tensor) -> Tensor:
        """Float32 logits for the given rows. Calls backend ops only, so that a step can be recorded and replayed."""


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

    def get_image_feature(self, items: Sequence[MultimodalDataItem]) -> Sequence[Tensor]:
        raise NotImplementedError(f"{type(self).__name__} takes no images")

    def get_video_feature(self, items: Sequence[MultimodalDataItem]) -> Sequence[Tensor]:
        raise NotImplementedError(f"{type(self).__name__} takes no video")

    def get_audio_feature(self, items: Sequence[MultimodalDataItem]) -> Sequence[Tensor]:
        raise NotImplementedError(f"{type(self).__name__} takes no audio")
