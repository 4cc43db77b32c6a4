"""Serves the ingress on uvloop until a signal comes."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

import uvicorn
import uvloop

from sgl_mm.api.connection import Connection
from sgl_mm.errors import StartupError
from sgl_mm.replicas.ingress import Ingress
from sgl_mm.server_args import ServerArgs

_LAST_REPLY_SECONDS = 2  # for clients to take their 503s
_KEEP_ALIVE_SECONDS = 75


class IngressServer(uvicorn.Server):
    def __init__(self, ingress: Ingress, args: ServerArgs, on_ready: Callable[[], None]) -> None:
        config = uvicorn.Config(
            ingress.app,
            http=cast(type[Connection], partial(Connection, client_timeout=args.client_timeout)),
            ws="websockets-sansio",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._ingress, self._drain_seconds, self._on_ready = ingress, args.drain_timeout, on_ready

    def run_until_stopped(self, listener: socket.socket) -> None:
        try:
            listener.listen()
        except OSError as error:  # another server, which bound the port too, was ready first
            raise StartupError(f"Can't listen on port {listener.getsockname()[1]}: {error.strerror}.") from error
        uvloop.run(self.serve([listener]))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self._stop, 0)
        loop.add_signal_handler(signal.SIGTERM, self._stop, self._drain_seconds)
        await super().startup(sockets)
        self._on_ready()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `startup` installs ours

    def _stop(self, drain_seconds: float) -> None:
        """Take no new connections, give running requests some time, and then fail them."""
        self.should_exit = True
        loop = asyncio.get_running_loop()
        loop.call_later(drain_seconds, self._ingress.fail_open_requests)
        loop.call_later(drain_seconds + _LAST_REPLY_SECONDS, self._drop_connections)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
