"""Reads and preprocesses a request's media off the event loop, through the preprocessing cache."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sgl_mm.errors import RequestError, context_length_error
from sgl_mm.host import cpu_quota
from sgl_mm.media.audio import decode_audio
from sgl_mm.media.embeddings import decode_embeddings
from sgl_mm.media.image import allow_pixels, decode_image
from sgl_mm.media.sources import ByteAllowance, MediaReader
from sgl_mm.multimodal.hashing import digest
from sgl_mm.multimodal.items import Modality
from sgl_mm.multimodal.processor import Piece, ProcessedMedium, Processor
from sgl_mm.pinned_lru import PinnedLRU
from sgl_mm.runner.plan import Capacity
from sgl_mm.server_args import MEGABYTE, ServerArgs

READS_AT_ONCE = 8  # per request
MAX_WORKERS = 8


@dataclass(frozen=True)
class MediaPart:
    modality: Modality
    source: str
    param: str  # where it is in the request, for errors
    low_detail: bool = False
    inline: bool = False  # the source is base64, and no URL
    precomputed: bool = False  # it holds embeddings


@dataclass(frozen=True)
class _File:
    part: MediaPart
    data: bytes
    settings: Any
    key: bytes


class MediaLoader:
    def __init__(self, args: ServerArgs, processor: Processor, capacity: Capacity) -> None:
        self._args, self._processor, self._capacity = args, processor, capacity
        self._reader = MediaReader(args)
        self.cache: PinnedLRU[ProcessedMedium] = PinnedLRU(args.preprocess_cache_mb * MEGABYTE)
        workers = max(2, min(cpu_quota(), MAX_WORKERS))
        self._workers = ThreadPoolExecutor(workers, "preprocess")
        self._free_workers = asyncio.Semaphore(workers)
        self._unpinned = asyncio.Event()
        self._in_progress: dict[bytes, asyncio.Future[ProcessedMedium]] = {}
        allow_pixels(args.max_image_pixels)

    def unsupported(self, what: str, param: str) -> RequestError:
        takes = ", ".join(["text", *(modality.value for modality in self._processor.placeholders)])
        return RequestError(f"{param}: this model can't take {what}. It takes: {takes}.", param=param)

    @asynccontextmanager
    async def hold(
        self, parts: Sequence[MediaPart], overrides: Mapping[str, Any], salt: str | None
    ) -> AsyncIterator[list[ProcessedMedium]]:
        """The parts' features, pinned in the cache until the block ends."""
        pinned: list[bytes] = []
        try:
            yield await self._pin_all(await self._read_all(parts, overrides, salt), pinned)
        finally:
            for key in pinned:
                self.cache.unpin(key)
            self._unpinned.set()

    async def _read_all(
        self, parts: Sequence[MediaPart], overrides: Mapping[str, Any], salt: str | None
    ) -> list[_File]:
        if len(parts) > (limit := self._args.max_media_per_request):
            raise RequestError(f"The request has {len(parts)} media, and --max-media-per-request is {limit}.")
        allowance, turns = ByteAllowance(self._args.max_media_mb), asyncio.Semaphore(READS_AT_ONCE)

        async def read(part: MediaPart) -> _File:
            settings = self._settings(part, overrides)
            async with turns:
                with _blaming(part):
                    reader = self._reader
                    data = await (
                        reader.read_inline(part.source) if part.inline else reader.read(part.source, allowance)
                    )
                key = await asyncio.to_thread(digest, part.modality, part.precomputed, settings, salt, content=data)
            return _File(part, data, settings, key)

        try:
            async with asyncio.TaskGroup() as group:
                reads = [group.create_task(read(part)) for part in parts]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in reads]

    def _settings(self, part: MediaPart, overrides: Mapping[str, Any]) -> Any:
        if part.modality not in self._processor.placeholders:
            raise self.unsupported(f"{part.modality.value} input", part.param)
        if part.precomputed and part.modality not in self._processor.precomputable:
            raise self.unsupported(f"{part.modality.value} embeddings", part.param)
        try:
            return self._processor.settings(part.modality, part.low_detail, overrides)
        except ValueError as error:
            raise RequestError(f"mm_processor_kwargs: {error}", param="mm_processor_kwargs") from None

    async def _pin_all(self, files: list[_File], pinned: list[bytes]) -> list[ProcessedMedium]:
        media, tokens = [], 0
        adds_nothing = all(file.key in self.cache or file.key in self._in_progress for file in files)
        async with nullcontext() if adds_nothing else self._admission():
            for file in files:
                with _blaming(file.part):
                    media.append(await self._pin(file))
                pinned.append(file.key)
                if (tokens := tokens + media[-1].num_tokens) > self._capacity.context_length:
                    finding = f"the media up to {file.part.param} already take {tokens} tokens"
                    raise context_length_error(self._capacity.context_length, finding)
        return media

    @asynccontextmanager
    async def _admission(self) -> AsyncIterator[None]:
        """Waits while running requests fill the cache. Nobody waits here with a pin, so it always ends."""
        async with self._free_workers:
            while self.cache.pinned_bytes >= max(self.cache.budget, 1):
                self._unpinned.clear()
                await self._unpinned.wait()
            yield

    async def _pin(self, file: _File) -> ProcessedMedium:
        key = file.key
        if key not in self.cache:
            if key not in self._in_progress:
                self._in_progress[key] = asyncio.wrap_future(self._workers.submit(self._preprocess, file))
                self._in_progress[key].add_done_callback(partial(self._keep, key))
            medium = await asyncio.shield(self._in_progress[key])  # others may be waiting for the same file
            if key not in self.cache:  # there was no room to keep it unpinned
                self.cache.add_pinned(key, medium, medium.nbytes)
                return medium
        return self.cache.pin(key)

    def _keep(self, key: bytes, done: asyncio.Future[ProcessedMedium]) -> None:
        """In one move, so that no request finds the file in neither place. Its askers may all have left."""
        del self._in_progress[key]
        if not done.exception():
            self.cache.add(key, done.result(), done.result().nbytes)

    def _preprocess(self, file: _File) -> ProcessedMedium:
        processor, modality = self._processor, file.part.modality
        if file.part.precomputed:
            rows = decode_embeddings(file.data, self._capacity.width)
            piece = Piece.of(rows, len(rows), cost=0, precomputed=True)
            return ProcessedMedium(modality, processor.fill_tokens[modality], (piece,))
        if modality is Modality.AUDIO:
            samples, warning = decode_audio(file.data, self._args.max_clip_seconds)
            return replace(processor.process_audio(samples), warning=warning)
        return processor.process_image(decode_image(file.data, self._args.max_image_pixels), file.settings)


@contextmanager
def _blaming(part: MediaPart) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{part.param}: {error.message}.", param=part.param, code="invalid_media") from None
