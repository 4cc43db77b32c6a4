"""The event loop's view of the scheduler: sends requests, and routes what comes back."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from sgl_mm.errors import RequestError
from sgl_mm.grammar.messages import Grammar
from sgl_mm.ipc import messages
from sgl_mm.ipc.channel import Channel
from sgl_mm.ipc.messages import Output, ToScheduler, ToTokenizer
from sgl_mm.multimodal.binding import Prompt
from sgl_mm.sampling_params import SamplingParams


@dataclass(frozen=True)
class Job:
    """One sequence; the fields are those of `messages.Generate`."""

    prompt: Prompt
    sampling: SamplingParams
    score_from: int | None = None
    attention_maps: bool = False
    pools: bool = False
    grammar: Grammar | None = None
    aborted: asyncio.Future[None] | None = None  # ends the job, with the reason "abort"


@dataclass
class _Open:
    outputs: asyncio.Queue[Output]
    prompt: Prompt
    generated: int = 0


class SchedulerClient:
    def __init__(self, channel: Channel[ToScheduler, ToTokenizer]) -> None:
        self._channel = channel
        self._ids = itertools.count()
        self._open: dict[int, _Open] = {}
        self._flushes: deque[asyncio.Event] = deque()
        self._guarded: set[asyncio.Timeout] = set()
        self._closed_because: str | None = None
        self.stats = messages.SchedulerStats()
        self.on_first_token: Callable[[float], None] = lambda seconds: None
        self.on_next_token: Callable[[float], None] = lambda seconds: None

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

    def load(self) -> dict[str, int]:
        """In SGLang's terms. A sequence counts as waiting until its first token."""
        return {
            "num_reqs": len(self._open),
            "num_waiting_reqs": sum(not request.generated for request in self._open.values()),
            "num_tokens": sum(len(request.prompt.input_ids) + request.generated for request in self._open.values()),
        }

    def run(self, jobs: Sequence[Job]) -> "Batch":
        return Batch(self, jobs)

    def submit(self, job: Job, outputs: asyncio.Queue[Output]) -> int:
        request_id, prompt = next(self._ids), job.prompt
        self._channel.send(
            messages.Generate(
                request_id,
                prompt.input_ids,
                job.sampling,
                prompt.media,
                prompt.namespace,
                job.score_from,
                prompt.adapter,
                job.attention_maps,
                job.pools,
                job.grammar,
            )
        )
        self._open[request_id] = _Open(outputs, prompt)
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
                    features = self._open[request_id].prompt.features
                    self._channel.send(messages.Features({digest: features[digest] for digest in digests}))
                case messages.Flushed():
                    self._flushes.popleft().set()

    def _deliver(self, output: Output) -> None:
        if request := self._open.get(output.request_id):
            request.outputs.put_nowait(output)
            request.generated += output.token is not None
            if output.finish_reason or output.failure:
                del self._open[output.request_id]


class Batch:
    """The jobs of one caller, by their indices."""

    def __init__(self, client: SchedulerClient, jobs: Sequence[Job]) -> None:
        self._client, self._jobs = client, jobs
        self._ids: list[int] = []
        self._unfinished: dict[int, int] = {}

    async def outputs(self) -> AsyncGenerator[tuple[int, Output], None]:
        """Starts the jobs. One that fails raises, and closing the iterator aborts what has not finished."""
        queue: asyncio.Queue[Output] = asyncio.Queue()
        try:
            for index, job in enumerate(self._jobs):
                self._ids.append(self._client.submit(job, queue))
                self._unfinished[self._ids[index]] = index
                if job.aborted:
                    job.aborted.add_done_callback(partial(self._abort, queue, self._ids[index]))
            while self._unfinished:
                output = await queue.get()
                if (owner := self._unfinished.get(output.request_id)) is None:  # it ran on after `stop`
                    continue
                if failure := output.failure:
                    raise RequestError(failure.message, status=failure.status, param=failure.param)
                if output.finish_reason:
                    self.stop(owner)
                yield owner, output
        finally:
            for request_id in self._unfinished:
                self._client.abort(request_id)

    def stop(self, index: int) -> None:
        self._unfinished.pop(self._ids[index], None)
        self._client.abort(self._ids[index])

    def _abort(self, queue: asyncio.Queue[Output], request_id: int, _: object) -> None:
        self._client.abort(request_id)  # here, since the queue's reader may be held up by a slow client
        queue.put_nowait(Output(request_id, finish_reason="abort"))
