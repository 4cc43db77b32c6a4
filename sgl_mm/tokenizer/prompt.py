"""Builds token ids from text and media, and binds each piece of media to its place."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from sgl_mm.errors import RequestError, context_length_error
from sgl_mm.multimodal.hashing import digest, pad_value
from sgl_mm.multimodal.items import Modality, MultimodalDataItem, MultimodalInputs, Span
from sgl_mm.multimodal.processor import Piece, ProcessedMedium, Processor
from sgl_mm.runner.plan import Capacity
from sgl_mm.tokenizer.chat_template import ChatTemplate, Conversation
from sgl_mm.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class Prompt:
    input_ids: list[int]
    namespace: bytes
    media: MultimodalInputs = field(default_factory=MultimodalInputs)
    features: dict[bytes, np.ndarray] = field(default_factory=dict)  # by digest, for when the scheduler asks
    adapter: str | None = None


class PromptBuilder:
    """Its methods take time in proportion to the prompt, so they run in worker threads."""

    def __init__(
        self, vocabulary: Vocabulary, processor: Processor, template: ChatTemplate | None, capacity: Capacity
    ) -> None:
        self._vocabulary, self._template, self._capacity = vocabulary, template, capacity
        self._processor, self._placeholders = processor, processor.placeholders
        self._placeholder = re.compile("|".join(map(re.escape, self._placeholders.values())) or "(?!)")
        self._fill_ids = {vocabulary.tokenizer.token_to_id(token) for token in processor.fill_tokens.values()}
        # Tokenizing takes a hundred times a text's size in memory, so refuse early what can't fit.
        self._max_characters = capacity.context_length * vocabulary.longest_token

    def check_takes_prompts(self) -> None:
        if not self._processor.takes_prompts:
            raise RequestError("This model only transcribes: use /v1/audio/transcriptions or /v1/audio/translations.")

    def with_cross_attention(self, ids: list[int], medium: ProcessedMedium, salt: str | None) -> Prompt:
        """Every token's KV depends on the medium, so it is part of the namespace."""
        items, features, start = [], {}, 0
        for piece in medium.pieces:
            items.append(
                _bind_piece(medium.modality, piece, [Span(start, start := start + sum(piece.span_lengths))], salt)
            )
            features[items[-1].digest] = piece.feature
        namespace = digest(salt, [item.digest for item in items])
        return Prompt(ids, namespace, MultimodalInputs(cross_items=tuple(items)), features)

    def from_chat(self, conversation: Conversation, media: Sequence[ProcessedMedium], salt: str | None) -> Prompt:
        if self._template is None:
            raise RequestError("The model has no chat template: use /v1/completions, or start with --chat-template.")
        text = self._insert_markup(self._template.render(conversation), media)
        return self._bind(self._template.control_tokens.encode(text), media, salt)

    def from_text(self, text: str, salt: str | None, *, add_special_tokens: bool) -> Prompt:
        ids = self._vocabulary.encode(self._insert_markup(text, []), add_special_tokens=add_special_tokens)
        return self._bind(ids, [], salt)

    def from_ids(self, ids: list[int], salt: str | None) -> Prompt:
        return self._bind(ids, [], salt)

    def _insert_markup(self, text: str, media: Sequence[ProcessedMedium]) -> str:
        if len(text) > self._max_characters:
            raise context_length_error(self._capacity.context_length, f"the prompt has {len(text)} characters")
        found = self._placeholder.findall(text)
        if found != [self._placeholders[medium.modality] for medium in media]:
            raise _count_mismatch(len(found), len(media))
        markups = (medium.markup for medium in media)
        return self._placeholder.sub(lambda _: next(markups), text)

    def _bind(self, ids: list[int], media: Sequence[ProcessedMedium], salt: str | None) -> Prompt:
        """Grows each fill token to its span."""
        pieces = [(medium.modality, piece) for medium in media for piece in medium.pieces]
        fills = [position for position, token in enumerate(ids) if token in self._fill_ids]
        if len(fills) != (wanted := sum(len(piece.span_lengths) for _, piece in pieces)):
            raise _count_mismatch(len(fills), wanted)
        if not ids:
            raise RequestError("The prompt is empty.", param="prompt")
        size = self._capacity.vocab_size
        if unknown := [token for token in ids if not 0 <= token < size and token not in self._fill_ids]:
            raise RequestError(f"The token id {unknown[0]} is outside the vocabulary of {size}.", param="prompt")

        input_ids: list[int] = []
        items, features, copied, next_fill = [], {}, 0, iter(fills)
        for modality, piece in pieces:
            spans = []
            for length in piece.span_lengths:
                fill = next(next_fill)
                input_ids += ids[copied:fill] + [ids[fill]] * length
                spans.append(Span(len(input_ids) - length, len(input_ids)))
                copied = fill + 1
            items.append(_bind_piece(modality, piece, spans, salt))
            features[items[-1].digest] = piece.feature
        # An adapter changes the KV of every token, also of those before the media.
        adapter = self._processor.adapter({medium.modality for medium in media})
        return Prompt(
            input_ids + ids[copied:], digest(salt, adapter), MultimodalInputs(tuple(items)), features, adapter
        )


def _bind_piece(modality: Modality, piece: Piece, spans: list[Span], salt: str | None) -> MultimodalDataItem:
    key = digest(modality, piece.feature_digest, piece.padding, piece.precomputed, salt)
    return MultimodalDataItem(modality, key, pad_value(key), tuple(spans), piece.cost, piece.padding, piece.precomputed)


def _count_mismatch(placeholders: int, media: int) -> RequestError:
    return RequestError(f"The prompt has {placeholders} media placeholders, and the request has {media} media.")
