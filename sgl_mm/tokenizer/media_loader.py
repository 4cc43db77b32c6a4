"""Reads and preprocesses a request's media off the event loop, through the preprocessing cache."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from sgl_mm.errors import RequestError
from sgl_mm.host import cpu_quota
from sgl_mm.media.sources import ByteAllowance, MediaReader
from sgl_mm.multimodal.hashing import digest
from sgl_mm.multimodal.processor import ProcessedMedium, Processor
from sgl_mm.pinned_lru import PinnedLRU
from sgl_mm.runner.plan import Capacity
from sgl_mm.server_args import MEGABYTE, ServerArgs
from sgl_mm.tokenizer.media_part import MediaPart
from sgl_mm.tokenizer.media_settings import MediaSettings, SettingsResolver
from sgl_mm.tokenizer.preprocessing import Preprocessor

T = TypeVar("T")
READS_AT_ONCE = 8  # per request
MAX_WORKERS = 8
MAX_BATCH_MB = 2048  # of preprocessed media


@dataclass(frozen=True)
class _File:
    part: MediaPart
    data: list[bytes]  # for each of the part's sources
    settings: MediaSettings
    key: bytes


class MediaLoader:
    def __init__(self, args: ServerArgs, processor: Processor, resolver: SettingsResolver, capacity: Capacity) -> None:
        self._args, self._processor = args, processor
        self._resolver, self._preprocessor = resolver, Preprocessor(args, processor, capacity)
        self.reader = MediaReader(args)
        self.cache: PinnedLRU[ProcessedMedium] = PinnedLRU(args.preprocess_cache_mb * MEGABYTE)
        workers = max(2, min(cpu_quota(), MAX_WORKERS))
        self._workers = ThreadPoolExecutor(workers, "preprocess")
        self._free_workers = asyncio.Semaphore(workers)
        self.hits = self.misses = 0  # of the cache
        self._unpinned = asyncio.Event()
        self._in_progress: dict[bytes, asyncio.Future[ProcessedMedium]] = {}

    def unsupported(self, what: str, param: str) -> RequestError:
        takes = ", ".join(["text", *(modality.value for modality in self._processor.placeholders)])
        return RequestError(f"{param}: this model can't take {what}. It takes: {takes}.", param=param)

    @asynccontextmanager
    async def hold(
        self, prompts: Sequence[Sequence[MediaPart]], overrides: Mapping[str, Any], salt: str | None
    ) -> AsyncIterator[list[ProcessedMedium]]:
        """The features of each prompt's parts, end to end, pinned in the cache until the block ends."""
        pinned: list[bytes] = []
        try:
            yield await self._pin_all(await self._read_all(prompts, overrides, salt), pinned)
        finally:
            for key in pinned:
                self.cache.unpin(key)
            self._unpinned.set()

    async def _read_all(
        self, prompts: Sequence[Sequence[MediaPart]], overrides: Mapping[str, Any], salt: str | None
    ) -> list[list[_File]]:
        """A medium that several prompts share is read, and counted, once."""
        if len(prompts) > 1:
            prompts = await asyncio.to_thread(_with_repeats_merged, prompts)
        parts = list(dict.fromkeys(part for own in prompts for part in own))
        if (count := max(len(parts), *map(len, prompts))) > (limit := self._args.max_media_per_request):
            raise RequestError(f"The request has {count} media, and --max-media-per-request is {limit}.")
        allowance, turns = ByteAllowance(self._args.max_media_mb), asyncio.Semaphore(READS_AT_ONCE)

        async def fetch(part: MediaPart, source: str) -> bytes:
            async with turns:
                with _blaming(part):
                    return await (
                        self.reader.read_inline(source) if part.inline else self.reader.read(source, allowance)
                    )

        async def read(part: MediaPart) -> _File:
            settings = self._settings(part, overrides)
            data = await _all_of(fetch(part, source) for source in part.sources)
            kind = part.modality, part.precomputed, part.frames, settings, salt
            key = await asyncio.to_thread(lambda: digest(kind, [digest(content=file) for file in data]))
            return _File(part, data, settings, key)

        files = dict(zip(parts, await _all_of(map(read, parts)), strict=True))
        return [[files[part] for part in own] for own in prompts]

    def _settings(self, part: MediaPart, overrides: Mapping[str, Any]) -> MediaSettings:
        if part.modality not in self._processor.placeholders:
            raise self.unsupported(f"{part.modality.value} input", part.param)
        if len(part.sources) > (limit := self._args.max_video_frames):
            message = f"{part.param} has {len(part.sources)} frames, and --max-video-frames is {limit}."
            raise RequestError(message, param=part.param)
        return self._resolver.resolve(part, overrides)

    async def _pin_all(self, prompts: list[list[_File]], pinned: list[bytes]) -> list[ProcessedMedium]:
        media, sizes = [], dict[bytes, int]()
        adds_nothing = all(
            file.part.ready or file.key in self.cache or file.key in self._in_progress
            for own in prompts
            for file in own
        )
        async with nullcontext() if adds_nothing else self._admission():
            for index, files in enumerate(prompts):
                # One prompt's media are bounded by the context, and a batch's by this.
                if sum(sizes.values()) > MAX_BATCH_MB * MEGABYTE:
                    raise RequestError(
                        f"The media of the first {index} prompts take over {MAX_BATCH_MB} MB: split the batch."
                    )
                tokens = 0
                for file in files:
                    if file.part.ready:
                        media.append(file.part.ready)
                        continue
                    with _blaming(file.part):
                        media.append(await self._pin(file))
                    pinned.append(file.key)
                    tokens, sizes[file.key] = tokens + media[-1].num_tokens, media[-1].nbytes
                    self._preprocessor.check_tokens(tokens, f"the media up to {file.part.param}")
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
        is_known = key in self.cache or key in self._in_progress
        self.hits, self.misses = self.hits + is_known, self.misses + (not is_known)
        if key not in self.cache:
            if key not in self._in_progress:
                work = self._workers.submit(self._preprocessor.run, file.part, file.data, file.settings)
                self._in_progress[key] = asyncio.wrap_future(work)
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


def _with_repeats_merged(prompts: Sequence[Sequence[MediaPart]]) -> list[list[MediaPart]]:
    first: dict[Hashable, MediaPart] = {}
    return [[first.setdefault(part.content(), part) for part in own] for own in prompts]


async def _all_of(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The first failure cancels the others."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


@contextmanager
def _blaming(part: MediaPart) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if error.code == "context_length_exceeded":  # the file is sound
            raise
        raise RequestError(
            f"{part.param}: {error.message}.", param=part.param, code=error.code or "invalid_media"
        ) from None
