"""Reads and preprocesses a request's media off the event loop, through the preprocessing cache."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, replace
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
from sgl_mm.tokenizer.shared_work import SharedWork, Work

T = TypeVar("T")
READS_AT_ONCE = 8  # per request
MAX_WORKERS = 8
MAX_BATCH_MB = 2048  # of preprocessed media


@dataclass(frozen=True)
class _File:
    part: MediaPart
    data: list[bytes]  # for each of the part's sources
    settings: MediaSettings
    name: bytes  # the digest of the data and the salt
    units: Sequence[tuple[bytes, Work]] = ()  # what is cached, and how it is made: the file, or each of its pages
    warning: str | None = None


class MediaLoader:
    def __init__(self, args: ServerArgs, processor: Processor, resolver: SettingsResolver, capacity: Capacity) -> None:
        self._args, self._processor = args, processor
        self._resolver, self._preprocessor = resolver, Preprocessor(args, processor, capacity)
        self.reader = MediaReader(args)
        self.cache: PinnedLRU[ProcessedMedium] = PinnedLRU(args.preprocess_cache_mb * MEGABYTE)
        workers = max(2, min(cpu_quota(), MAX_WORKERS))
        # A bad document keeps its worker until --document-timeout, and pictures and sound must not wait for that.
        self._on_files, self._on_pages = SharedWork(self.cache, workers), SharedWork(self.cache, workers)
        self.hits = self.misses = 0  # of the cache
        self._unpinned = asyncio.Event()

    def close(self) -> None:
        self._preprocessor.renderer.close()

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
            name = await asyncio.to_thread(lambda: digest(salt, [digest(content=file) for file in data]))
            key = digest(part.modality, part.precomputed, part.frames, settings, name)
            return _File(part, data, settings, name, [(key, partial(self._preprocessor.run, part, data, settings))])

        files, pages = dict(zip(parts, await _all_of(map(read, parts)), strict=True)), 0
        for part, file in files.items():
            if file.settings.pages:
                with _blaming(part):
                    files[part] = await self._in_pages(file, pages)
                pages += len(files[part].units)
        return [[files[part] for part in own] for own in prompts]

    async def _in_pages(self, file: _File, earlier_pages: int) -> _File:
        (data,), name, (own, _, choice) = file.data, file.name, file.settings
        assert choice
        outline = await self._on_pages.get(digest("outline", name), partial(self._preprocessor.outline, name, data))
        numbers, warning = choice.numbers(int(outline.facts["pages"]), self._args.max_document_pages, earlier_pages)
        draw = partial(self._preprocessor.page, name, data, file.settings)
        units = [(digest("page", name, number, choice.dpi, own), partial(draw, number)) for number in numbers]
        return replace(file, units=units, warning="; ".join(filter(None, [outline.warning, warning])) or None)

    def _settings(self, part: MediaPart, overrides: Mapping[str, Any]) -> MediaSettings:
        if part.modality not in self._processor.placeholders:
            raise self.unsupported(f"{part.modality.value} input", part.param)
        if len(part.sources) > (limit := self._args.max_video_frames):
            message = f"{part.param} has {len(part.sources)} frames, and --max-video-frames is {limit}."
            raise RequestError(message, param=part.param)
        return self._resolver.resolve(part, overrides)

    async def _pin_all(self, prompts: list[list[_File]], pinned: list[bytes]) -> list[ProcessedMedium]:
        media, sizes = [], dict[bytes, int]()
        distinct = {file.part: file for own in prompts for file in own if not file.part.ready}
        needed = {self._work(f) for f in distinct.values() if any(key not in self._work(f) for key, _ in f.units)}
        slowest = self._on_pages if self._on_pages in needed else self._on_files
        async with self._admission(slowest) if needed else nullcontext():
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
                    found: list[ProcessedMedium] = []
                    for key, work in file.units:
                        found.append(await self._pin(file, key, work))
                        pinned.append(key)
                        tokens, sizes[key] = tokens + found[-1].num_tokens, found[-1].nbytes
                        page = f"page {found[-1].facts['page']} of " if file.settings.pages else ""
                        self._preprocessor.check_tokens(tokens, f"the media up to {page}{file.part.param}")
                    document = ProcessedMedium(file.part.modality, "", warning=file.warning, pages=tuple(found))
                    media.append(document if file.settings.pages else found[0])
        return media

    def _work(self, file: _File) -> SharedWork:
        return self._on_pages if file.settings.pages else self._on_files

    @asynccontextmanager
    async def _admission(self, work: SharedWork) -> AsyncIterator[None]:
        """Waits while running requests fill the cache. Nobody waits here with a pin, so it always ends."""
        async with work.turns:
            while self.cache.pinned_bytes >= max(self.cache.budget, 1):
                self._unpinned.clear()
                await self._unpinned.wait()
            yield

    async def _pin(self, file: _File, key: bytes, work: Work) -> ProcessedMedium:
        is_known = key in self._work(file)
        self.hits, self.misses = self.hits + is_known, self.misses + (not is_known)
        with _blaming(file.part):
            return await self._work(file).pin(key, work)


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
            f"{part.param}: {error.message}.", status=error.status, param=part.param, code=error.code or "invalid_media"
        ) from None
