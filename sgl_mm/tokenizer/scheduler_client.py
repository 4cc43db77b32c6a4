"""The event loop's view of the scheduler: sends requests, and routes what comes back."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

import numpy as np

from sgl_mm.errors import RequestError
from sgl_mm.ipc import messages
from sgl_mm.ipc.channel import Channel
from sgl_mm.ipc.messages import Output, ToScheduler, ToTokenizer
from sgl_mm.sampling_params import SamplingParams
from sgl_mm.tokenizer.prompt import Prompt


@dataclass(frozen=True)
class _Open:
    outputs: asyncio.Queue[Output]
    features: Mapping[bytes, np.ndarray]


class SchedulerClient:
    def __init__(self, channel: Channel[ToScheduler, ToTokenizer]) -> None:
        self._channel = channel
        self._ids = itertools.count()
        self._open: dict[int, _Open] = {}
        self._flushes: deque[asyncio.Event] = deque()
        self._guarded: set[asyncio.Timeout] = set()
        self._closed_because: str | None = None

    def start(self) -> None:
        asyncio.get_running_loop().add_reader(self._channel.fileno(), self._receive)
        self._receive()

    def close(self, reason: str) -> None:
        """From now on every request, open or new, gets a 503."""
        self._closed_because = self._closed_because or reason
        while self._guarded:
            self._guarded.pop().reschedule(0)

    @asynccontextmanager
    async def while_open(self) -> AsyncIterator[None]:
        """Ends the block with a 503 when the client closes, whatever it is waiting for."""
        self.check_open()
        try:
            async with asyncio.timeout(None) as deadline:
                self._guarded.add(deadline)
                try:
                    yield
                finally:
                    self._guarded.discard(deadline)
        except TimeoutError:
            self.check_open()
            raise

    def check_open(self) -> None:
        if self._closed_because:
            raise RequestError(self._closed_because, status=503)

    def submit(
        self,
        prompt: Prompt,
        sampling: SamplingParams,
        score_from: int | None,
        outputs: asyncio.Queue[Output],
        *,
        attention_maps: bool = False,
    ) -> int:
        request_id = next(self._ids)
        self._channel.send(
            messages.Generate(
                request_id,
                prompt.input_ids,
                sampling,
                prompt.media,
                prompt.namespace,
                score_from,
                prompt.adapter,
                attention_maps,
            )
        )
        self._open[request_id] = _Open(outputs, prompt.features)
        return request_id

    def abort(self, request_id: int) -> None:
        """Does nothing for a request that has ended."""
        if self._open.pop(request_id, None):
            self._channel.send(messages.Abort(request_id))

    async def flush(self) -> None:
        async with self.while_open():
            self._flushes.append(done := asyncio.Event())
            self._channel.send(messages.Flush())
            await done.wait()

    def _receive(self) -> None:
        for message in self._channel.receive_all():
            match message:
                case messages.Outputs(outputs):
                    for output in outputs:
                        self._deliver(output)
                case messages.FetchFeatures(request_id, digests) if request_id in self._open:
                    features = self._open[request_id].features
                    self._channel.send(messages.Features({digest: features[digest] for digest in digests}))
                case messages.Flushed():
                    self._flushes.popleft().set()

    def _deliver(self, output: Output) -> None:
        if request := self._open.get(output.request_id):
            request.outputs.put_nowait(output)
            if output.finish_reason or output.failure:
                del self._open[output.request_id]
