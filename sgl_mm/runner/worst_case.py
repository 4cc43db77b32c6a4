"""Steps that take as much memory as any request with the default settings can."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from sgl_mm.checkpoint import Checkpoint
from sgl_mm.errors import RequestError
from sgl_mm.media.spectrogram import SAMPLE_RATE
from sgl_mm.models.registry import family_of
from sgl_mm.multimodal.items import CrossRun, Modality, MultimodalDataItem, Span
from sgl_mm.multimodal.processor import Piece, Processor
from sgl_mm.runner.plan import Capacity, Chunk, Draw, StepPlan
from sgl_mm.sampling_params import SamplingParams
from sgl_mm.server_args import ServerArgs

_PICTURE_SIZES = (4096, 4096), (4096, 1024), (4096, 64)  # past every family's limit; a strip fits any count of tiles
_PROBE_SECONDS = 90  # longer than any encoder's window


def encoder_steps(checkpoint: Checkpoint, args: ServerArgs, budget: int) -> Iterator[StepPlan]:
    """For each kind of media, the budget filled with its costliest item. A video's frames cost no more than images."""
    processor: Processor = family_of(checkpoint).processor_class()(checkpoint)
    for modality, pieces in ((Modality.IMAGE, _image_pieces), (Modality.AUDIO, _audio_pieces)):
        if piece := max(pieces(processor, args), key=lambda piece: piece.cost, default=None):
            spans, adapter = (Span(0, piece.num_tokens),), processor.adapter([modality])
            items = [
                MultimodalDataItem(modality, b"%d" % index, -1, spans, piece.cost, piece.margins, adapter=adapter)
                for index in range(max(budget // piece.cost, 1))
            ]
            yield StepPlan([], [item.with_feature(piece.feature) for item in items], [])


def decoder_step(capacity: Capacity, requests: int) -> StepPlan:
    """Prompts that fill the pool, and all end in a draw with the costliest sampling."""
    sampling = SamplingParams(1, temperature=1.0, top_p=0.9, top_k=50, repetition_penalty=1.1, top_logprobs=20)
    cross_slots, chunks = np.arange(capacity.cross_slots, dtype=np.int32).tobytes(), []
    for slots in np.array_split(np.arange(capacity.kv_slots, dtype=np.int32), min(requests, capacity.kv_slots)):
        ids, runs = [0] * len(slots), [CrossRun(len(slots), 0, capacity.cross_slots)]
        draw = Draw(0, ids)
        chunks.append(
            Chunk(
                0,
                0,
                ids,
                slots.tobytes(),
                [],
                sampling,
                len(ids) - 1,
                [],
                draw,
                cross_slots=cross_slots,
                cross_runs=runs,
            )
        )
    return StepPlan(chunks, [], [])


def _image_pieces(processor: Processor, args: ServerArgs) -> Iterator[Piece]:
    if Modality.IMAGE not in processor.placeholders:
        return
    settings: Any = processor.settings.get(Modality.IMAGE)
    given = json.loads(args.mm_process_config or "{}").get("image", {})
    settings = settings and msgspec.convert(msgspec.to_builtins(settings) | given, type(settings))
    for size in _PICTURE_SIZES:
        with contextlib.suppress(RequestError):  # settings under which it would be refused
            yield from processor.process_image(Image.new("RGB", size), settings).pieces


def _audio_pieces(processor: Processor, args: ServerArgs) -> tuple[Piece, ...]:
    def silence(seconds: int) -> tuple[Piece, ...]:
        return processor.process_audio(np.zeros(seconds * SAMPLE_RATE, np.float32)).pieces

    if not processor.takes_prompts:  # it takes one window, and fills that up itself
        return silence(1)
    if Modality.AUDIO not in processor.placeholders:
        return ()
    pieces = silence(min(_PROBE_SECONDS, args.max_clip_seconds))
    return pieces if len(set(pieces)) > 1 else silence(args.max_clip_seconds)
