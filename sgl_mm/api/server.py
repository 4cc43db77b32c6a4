"""Serves HTTP on uvloop until a signal comes or the scheduler dies."""

import asyncio
import contextlib
import logging
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

import uvicorn
import uvloop

from sgl_mm.api.app import create_app
from sgl_mm.api.connection import Connection
from sgl_mm.errors import StartupError
from sgl_mm.tokenizer.manager import TokenizerManager
from sgl_mm.tokenizer.scheduler_process import SchedulerProcess

logger = logging.getLogger(__name__)
_LAST_REPLY_SECONDS = 2  # for clients to take their 503s
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, so that they never reuse one as we close it


class Server(uvicorn.Server):
    def __init__(self, manager: TokenizerManager, scheduler: SchedulerProcess, on_ready: Callable[[], None]) -> None:
        config = uvicorn.Config(
            create_app(manager),
            http=cast(type[Connection], partial(Connection, client_timeout=manager.args.client_timeout)),
            ws="websockets-sansio",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._client, self._scheduler, self._on_ready = manager.client, scheduler, on_ready
        self._drain_seconds, self._exit_code = manager.args.drain_timeout, 0

    def run_until_stopped(self, listener: socket.socket) -> int:
        try:
            listener.listen()
        except OSError as error:  # another server, which bound the port too, was ready first
            port = listener.getsockname()[1]
            raise StartupError(f"Can't listen on port {port}: {error.strerror}. Try --port or --host.") from error
        uvloop.run(self.serve([listener]))
        return self._exit_code

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self._stop, 0)
        loop.add_signal_handler(signal.SIGTERM, self._stop, self._drain_seconds)
        threading.Thread(target=self._watch_scheduler, args=(loop,), daemon=True).start()
        self._client.start()
        await super().startup(sockets)
        self._on_ready()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `startup` installs ours

    def _watch_scheduler(self, loop: asyncio.AbstractEventLoop) -> None:
        code = self._scheduler.wait_for_exit()
        with contextlib.suppress(RuntimeError):  # the loop has closed: we ended it ourselves
            loop.call_soon_threadsafe(self._on_scheduler_exit, code)

    def _on_scheduler_exit(self, code: int) -> None:
        logger.error("The scheduler ended with code %d, so the server stops.", code)
        self._exit_code = 1
        self._stop(0, "The scheduler has stopped.")

    def _stop(self, drain_seconds: float, reason: str = "The server is shutting down.") -> None:
        """Take no new connections, give running requests some time, and then fail them."""
        self.should_exit = True
        loop = asyncio.get_running_loop()
        loop.call_later(drain_seconds, self._client.close, reason)
        loop.call_later(drain_seconds + _LAST_REPLY_SECONDS, self._drop_connections)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
