"""The scheduler's end of the grammar process, which starts with the first grammar.

A grammar is a user's program: it can run for hours or overflow a stack. Only a process can be stopped then.
The request that it was on is refused, and the others are replayed in a new one.
"""

import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from sgl_mm.grammar.messages import Advance, Call, Forget, Guidance
from sgl_mm.ipc.channel import Channel, wait_for_any

# A step waits so long for the masks of running replies. One that is later sits the step out.
STEP_WAIT_SECONDS = 0.02


class GrammarClient:
    def __init__(self, folder: Path, tokenizer_file: Path, vocab_size: int, timeout: float) -> None:
        self._folder, self._arguments, self._timeout = folder, [str(tokenizer_file), str(vocab_size)], timeout
        self._running: tuple[subprocess.Popen[bytes], Channel[Call, Guidance]] | None = None
        self._seen: dict[int, int] = {}  # how many of each request's tokens the process has
        self._pending: dict[int, Advance] = {}  # oldest first, which is also the one being worked on
        self._unwanted: set[int] = set()  # pending, for requests that have ended
        self._oldest_since = 0.0
        self._suspect: int | None = None

    @property
    def awaited(self) -> Channel[Call, Guidance] | None:
        return self._running[1] if self._running and self._pending else None

    def exchange(self, calls: Iterable[Call]) -> list[Guidance]:
        """Sends the calls, and returns all answers that have come."""
        due = set()
        for call in calls:
            if isinstance(call, Forget):
                self._forget(call.request_id)
                continue
            if call.request_id in self._seen:
                due.add(call.request_id)
            self._ask(call)
        answers, deadline = list[Guidance](), time.monotonic() + STEP_WAIT_SECONDS
        while channel := self.awaited:
            for guidance in channel.receive_all():
                answers += self._take(guidance)
            if due.isdisjoint(self._pending) or (left := deadline - time.monotonic()) <= 0:
                break
            wait_for_any([channel], left)
        return answers + self._restart_if_stuck()

    def close(self) -> None:
        if self._running:
            process, channel = self._running
            process.kill()
            process.communicate()
            channel.close()
        self._running = None
        self._seen.clear()

    def _ask(self, call: Advance) -> None:
        if not self._pending:
            self._oldest_since = time.monotonic()
        self._pending[call.request_id] = call
        if (seen := self._seen.get(call.request_id)) is not None:
            call = msgspec.structs.replace(call, grammar=None, tokens=call.tokens[seen:])
        self._send(call)

    def _take(self, guidance: Guidance) -> list[Guidance]:
        request_id = guidance.request_id
        if request_id == next(iter(self._pending)):
            self._oldest_since = time.monotonic()
        call = self._pending.pop(request_id)
        if not guidance.error:
            self._seen[request_id] = len(call.tokens) + len(guidance.forced)
        if request_id not in self._unwanted:
            return [guidance]
        self._unwanted.remove(request_id)
        self._forget(request_id)
        return []

    def _forget(self, request_id: int) -> None:
        if request_id in self._pending:
            self._unwanted.add(request_id)
        elif self._seen.pop(request_id, None) is not None:
            self._send(Forget(request_id))

    def _restart_if_stuck(self) -> list[Guidance]:
        if not (self._running and self._pending):
            return []
        is_late = time.monotonic() - self._oldest_since > self._timeout
        if not is_late and self._running[0].poll() is None:
            return []
        self.close()
        oldest, answers = next(iter(self._pending)), []
        if is_late or oldest == self._suspect:
            error = f"took over {self._timeout} s, the limit of --grammar-timeout" if is_late else "is too complex"
            answers = self._take(Guidance(oldest, error=error))
        self._suspect = oldest  # a first crash may have another cause
        others = [call for call in self._pending.values() if call.request_id not in self._unwanted]
        self._pending.clear()
        self._unwanted.clear()
        for call in others:
            self._ask(call)
        return answers

    def _send(self, call: Call) -> None:
        if self._running is None:
            theirs, ours = self._folder / "grammar", self._folder / "guidance"
            command = [sys.executable, "-m", "sgl_mm.grammar.process", str(theirs), str(ours), *self._arguments]
            self._running = subprocess.Popen(command, stdin=subprocess.PIPE), Channel(ours, theirs, Guidance)
        self._running[1].send(call)
