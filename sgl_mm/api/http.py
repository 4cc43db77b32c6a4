"""HTTP plumbing: bodies within a limit, errors in OpenAI's form, streams, the API key."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import IO, Any

import msgspec
from fastapi import Request, Response
from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from sgl_mm.api.replies import Frames
from sgl_mm.errors import RequestError
from sgl_mm.server_args import MEGABYTE
from sgl_mm.tokenizer.scheduler_client import SchedulerClient

logger = logging.getLogger(__name__)
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
# JSON allows these bare, and clients that read lines with `str.splitlines` would cut an event at them.
_UNICODE_LINE_BREAKS = {mark.encode(): f"\\u{ord(mark):04x}".encode() for mark in "\x85\u2028\u2029"}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def error_response(error: RequestError) -> Response:
    return json_response(error_body(error), error.status, {"Retry-After": "1"} if error.status == 429 else None)


async def read_body(request: Request, max_megabytes: int, flag: str = "--max-body-mb") -> bytes:
    return b"".join([piece async for piece in _limited(request, max_megabytes, flag)])


async def read_upload(request: Request, max_megabytes: int) -> tuple[dict[str, Any], IO[bytes]]:
    """A form's fields, and its `file`, which the caller closes. A large one is kept on disk."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise RequestError("The body must be multipart/form-data, with the recording as `file`.", param="file")
    pieces = _limited(request, max_megabytes, "--max-upload-mb")
    try:
        form = await MultiPartParser(request.headers, pieces, max_files=1, max_fields=64).parse()
    except (MultiPartException, ValueError) as error:
        raise RequestError(f"The form can't be read: {error}") from None
    if not isinstance(upload := form.get("file"), UploadFile):
        await form.close()
        raise RequestError("file: the form has no such file.", param="file")
    fields: dict[str, Any] = {}
    for name, value in form.multi_items():
        if not (isinstance(value, str) and value):
            continue
        if name.endswith("[]") or name == "timestamp_granularities":
            fields.setdefault(name.removesuffix("[]") + "[]", []).append(value)
        else:
            fields[name.partition("[")[0]] = value
    return {name.removesuffix("[]"): value for name, value in fields.items()}, upload.file


async def _limited(request: Request, max_megabytes: int, flag: str) -> AsyncGenerator[bytes, None]:
    too_large = RequestError(f"The body is over {max_megabytes} MB, the limit of {flag}.", status=413)
    if int(request.headers.get("content-length", 0)) > max_megabytes * MEGABYTE:
        raise too_large
    size = 0
    try:
        async for piece in request.stream():
            if (size := size + len(piece)) > max_megabytes * MEGABYTE:
                raise too_large
            yield piece
    except ClientDisconnect:
        raise RequestError("The body was cut off.") from None


class FramesResponse(Response):
    """Sends a generator's one frame as JSON, or all its frames as server-sent events.

    Headers wait for the first frame, so that an early error has its own status. The generator is
    cancelled as soon as the client leaves, whether or not it streams.
    """

    def __init__(self, frames: Frames, client: SchedulerClient, *, stream: bool) -> None:
        super().__init__()
        self._frames, self._client, self._stream = frames, client, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            responding.cancel()

        async with asyncio.TaskGroup() as tasks:
            responding = tasks.create_task(self._respond(scope, receive, send))
            watching = tasks.create_task(cancel_on_disconnect())
            responding.add_done_callback(lambda _: watching.cancel())

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_event(data: bytes, *, more: bool = True) -> None:
            for line_break, escape in _UNICODE_LINE_BREAKS.items():
                data = data.replace(line_break, escape)
            await send({"type": "http.response.body", "body": b"data: " + data + b"\n\n", "more_body": more})

        streaming, whole = False, Response()
        try:
            async with self._client.while_open(), aclosing(self._frames) as frames:
                async for frame in frames:
                    if not self._stream:
                        whole = frame if isinstance(frame, Response) else json_response(frame)
                        continue
                    if not streaming:
                        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                        streaming = True
                    await send_event(msgspec.json.encode(frame))
        except Exception as raised:
            error = as_request_error(raised)
            whole = error_response(error)
            if streaming:
                await send_event(msgspec.json.encode(error_body(error)))
        await (send_event(b"[DONE]", more=False) if streaming else whole(scope, receive, send))


class RequireKey:
    """Middleware for --api-key."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        has_key = scheme.lower() == "bearer" and secrets.compare_digest(key.encode("latin-1"), self._key)
        if has_key or scope["path"] == "/health" or scope.get("method") == "OPTIONS":
            await self._app(scope, receive, send)
        else:
            error = RequestError("The API key is missing or wrong.", status=401, code="invalid_api_key")
            await error_response(error)(scope, receive, send)


def as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    logger.error("A request failed", exc_info=error)
    return RequestError("The server failed on this request; its log has the cause.", status=500)


def error_body(error: RequestError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    # A stream's status is sent already, so there the code is all that tells a server's fault from the client's.
    code = error.code or (str(error.status) if error.status >= 500 else None)
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": code}}
