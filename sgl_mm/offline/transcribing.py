"""Transcribes recordings into the files beside them, a few at a time."""

import asyncio
import sys
from collections.abc import Iterator, Sequence
from contextlib import aclosing, closing
from typing import Any

from fastapi import Response
from tqdm import tqdm

from sgl_mm.api.error_replies import as_request_error
from sgl_mm.api.schemas import TranscriptionRequest
from sgl_mm.api.transcriptions import WARNING_HEADER, read_options, transcription
from sgl_mm.offline.journal import Journal, model_key
from sgl_mm.offline.recordings import Recording
from sgl_mm.tokenizer.manager import TokenizerManager

RECORDINGS_AT_ONCE = 4  # short ones then share batches
_BAR = "{percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s of audio [{elapsed}<{remaining}]"


class Transcribing:
    def __init__(self, manager: TokenizerManager, body: TranscriptionRequest, translate: bool, overwrite: bool) -> None:
        assert manager.transcriber
        read_options(manager.transcriber, body, translate)  # a bad flag is no recording's fault
        self._manager, self._transcriber, self._model = manager, manager.transcriber, model_key(manager)
        self._body, self._translate, self._overwrite = body, translate, overwrite
        self._failed = 0

    async def run(self, recordings: Sequence[Recording]) -> int:
        """Returns how many failed."""
        lengths = await asyncio.to_thread(list, map(Recording.stated_seconds, recordings))
        waiting = zip(recordings, lengths, strict=True)
        # The extra millisecond covers rounding, and keeps the total from 0, which the bar takes for unknown.
        with tqdm(total=sum(lengths) + 0.001, bar_format=_BAR, mininterval=0.1 if sys.stderr.isatty() else 10) as bar:
            workers = [self._work(waiting, bar) for _ in range(RECORDINGS_AT_ONCE)]
            errors = await asyncio.gather(*workers, return_exceptions=True)
        for error in filter(None, errors):
            raise error
        return self._failed

    async def _work(self, waiting: Iterator[tuple[Recording, float]], bar: "tqdm[Any]") -> None:
        for recording, seconds in waiting:
            share = _Share(bar, seconds)
            try:
                async with self._manager.client.while_open():
                    warning = await self._transcribe(recording, share)
            except OSError as error:
                self._fail(recording, f"{error.strerror}: {error.filename}." if error.filename else f"{error}.")
            except Exception as raised:
                if (problem := as_request_error(raised)).status == 503:  # the model is gone, for all of them
                    raise problem from None
                self._fail(recording, problem.message)
            else:
                if warning:
                    tqdm.write(f"{recording.source}: {warning.removeprefix('file: ')}", file=sys.stderr)
                tqdm.write(str(recording.target))
                sys.stdout.flush()
            share.finish()

    async def _transcribe(self, recording: Recording, share: "_Share") -> str | None:
        """Returns a warning if part of the recording was lost."""
        with (
            recording.open() as file,
            closing(Journal(recording.hidden("journal"), self._model, share.advance)) as kept,
        ):
            frames = transcription(
                self._manager, self._transcriber, self._body, file, translate=self._translate, ledger=kept
            )
            async with aclosing(frames):
                reply = await anext(frames)
            assert isinstance(reply, Response)
            await asyncio.to_thread(recording.write, bytes(reply.body), overwrite=self._overwrite)
            kept.remove()
        return reply.headers.get(WARNING_HEADER)

    def _fail(self, recording: Recording, problem: str) -> None:
        self._failed += 1
        tqdm.write(f"{recording.source} failed: {problem.removeprefix('file: ')}", file=sys.stderr)


class _Share:
    """One recording's part of the bar. It grows if the recording is longer than its header says."""

    def __init__(self, bar: "tqdm[Any]", seconds: float) -> None:
        self._bar, self._left = bar, seconds

    def advance(self, seconds: float) -> None:
        self._bar.total = (self._bar.total or 0) + max(seconds - self._left, 0)
        self._bar.update(seconds)
        self._left = max(self._left - seconds, 0)

    def finish(self) -> None:
        """What is left was silence."""
        self.advance(self._left)
