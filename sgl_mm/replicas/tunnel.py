"""The ingress's end of one call to a replica."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.datastructures import MutableHeaders
from starlette.types import Message

from sgl_mm.errors import RequestError
from sgl_mm.replicas.messages import Call, Route

REPLICA_HEADER = "x-replica"
RAY_ERRORS = (RayError, RayServeException)
_LAST_REPLY_SECONDS = 5


class ReplicaLost(RequestError):
    def __init__(self) -> None:
        super().__init__("The replica that had this request has stopped. Try again.", status=503)


def no_replica() -> RequestError:
    return RequestError("No replica is ready. Try again shortly.", status=503)


class Tunnel:
    def __init__(self, replicas: DeploymentHandle[Any], route: Route, call: Call) -> None:
        self.replica = ""
        self._replicas, self._route, self._call = replicas, route, call

    async def exchange(
        self, more: AsyncGenerator[list[Message], None], wait_seconds: float
    ) -> AsyncGenerator[Message, None]:
        """The replica's messages, while it is fed `more`. Closing this cancels the call."""
        batches: Any = self._replicas.stream.options(stream=True).remote(self._route, self._call)
        feeding, has_ended = None, False
        try:
            async with asyncio.timeout(wait_seconds):
                self.replica = await anext(batches)
            feeding = asyncio.create_task(self._feed(more, batches))
            async for batch in batches:
                for message in batch:
                    if message["type"] in ("http.response.start", "websocket.accept"):
                        MutableHeaders(scope=message)[REPLICA_HEADER] = self.replica
                    yield message
            has_ended = True
        except TimeoutError:
            raise no_replica() from None
        except RAY_ERRORS as error:
            raise ReplicaLost from error
        finally:
            if feeding:
                feeding.cancel()
            if not has_ended:
                with suppress(*RAY_ERRORS):  # of a call that was never placed
                    batches.cancel()

    async def _feed(self, more: AsyncGenerator[list[Message], None], batches: Any) -> None:
        route = Route(pinned=self.replica)
        async with aclosing(more):
            async for messages in more:
                try:
                    is_taken = await self._replicas.feed.remote(route, self._call.id, messages)
                except RAY_ERRORS:
                    is_taken = False
                if not is_taken:
                    # Either the reply is on its way, or Ray routes no more to this replica and it would wait for ever.
                    await asyncio.sleep(_LAST_REPLY_SECONDS)
                    batches.cancel()
                    return
