"""What the tokenizer process needs from a family: how its media become items and prompt text."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from sgl_mm.checkpoint import Checkpoint
from sgl_mm.multimodal.hashing import feature_digest
from sgl_mm.multimodal.items import Modality


@dataclass(frozen=True)
class Piece:
    """An item before it is bound to a prompt."""

    feature: np.ndarray
    feature_digest: bytes
    span_lengths: tuple[int, ...]
    cost: int
    padding: int = 0
    precomputed: bool = False

    @classmethod
    def of(cls, feature: np.ndarray, tokens: int, cost: int, *, padding: int = 0, precomputed: bool = False) -> "Piece":
        """A piece with one span."""
        return cls(feature, feature_digest(feature), (tokens,), cost, padding, precomputed)


@dataclass(frozen=True)
class ProcessedMedium:
    """One file after preprocessing. Nothing here depends on the prompt, so requests share it."""

    modality: Modality
    markup: str  # replaces the placeholder; it has one fill token for each span of each piece
    pieces: tuple[Piece, ...]
    warning: str | None = None  # about the file, for the reply

    @property
    def nbytes(self) -> int:
        return sum(piece.feature.nbytes for piece in self.pieces)

    @property
    def num_tokens(self) -> int:
        return sum(sum(piece.span_lengths) for piece in self.pieces)


class Processor:
    """Takes text only; a family adds its modalities. Methods run in worker threads."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.placeholders: Mapping[Modality, str] = {}  # what the chat template writes for a medium
        self.fill_tokens: Mapping[Modality, str] = {}  # the token whose embedding an item's rows replace
        self.markup_tokens: tuple[str, ...] = ()  # the other tokens that mark media
        self.part_separator = "\n"  # joins a message's parts, where the template takes only a string
        self.precomputable: Collection[Modality] = ()  # whose embeddings a request may bring; each is one bare span
        self.takes_prompts = True  # false where only the transcription routes can build one

    def adapter(self, modalities: Collection[Modality]) -> str | None:
        """The model's own adapter for a request with such media."""
        return None

    def settings(self, modality: Modality, low_detail: bool, overrides: Mapping[str, Any]) -> Any:
        """All that changes preprocessing, as a msgspec struct. Raises ValueError for a bad override."""
        if overrides:
            raise ValueError(f"this model has no setting `{next(iter(overrides))}`")

    def process_image(self, image: Image.Image, settings: Any) -> ProcessedMedium:
        """From upright RGB pixels."""
        raise NotImplementedError

    def process_audio(self, samples: np.ndarray) -> ProcessedMedium:
        """From float32 mono at 16 kHz."""
        raise NotImplementedError
