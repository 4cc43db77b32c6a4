"""Who gets in: middleware for --api-key and --allowed-origins."""

import secrets
from collections.abc import Collection, Iterator

from fastapi import Response
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from sgl_mm.api.error_replies import error_response
from sgl_mm.errors import RequestError

_KEY_SUBPROTOCOL = "openai-insecure-api-key."  # a browser can't give a WebSocket headers


class RequireKey:
    def __init__(self, app: ASGIApp, key: str, open_paths: Collection[str]) -> None:
        self._app, self._key, self._open_paths = app, key.encode(), open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (
            scope["type"] == "lifespan"
            or scope["path"] in self._open_paths
            or any(secrets.compare_digest(key.encode("latin-1", "replace"), self._key) for key in _keys(scope))
        ):
            await self._app(scope, receive, send)
        else:
            error = RequestError("The API key is missing or wrong.", status=401, code="invalid_api_key")
            await error_response(error)(scope, receive, send)


def _keys(scope: Scope) -> Iterator[str]:
    scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        yield key
    offered = [name for name in scope.get("subprotocols", ()) if name.startswith(_KEY_SUBPROTOCOL)]
    if offered:
        yield offered[0].removeprefix(_KEY_SUBPROTOCOL)


class AllowOrigins(CORSMiddleware):
    """CORS. Browsers don't apply it to WebSockets, so there the server must refuse a foreign page itself."""

    def __init__(self, app: ASGIApp, origins: Collection[str], expose_headers: Collection[str]) -> None:
        super().__init__(
            app,
            allow_origins=[origin.lower().rstrip("/") for origin in origins],
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=expose_headers,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket" and self._is_foreign(Headers(scope=scope)):
            await _refusal()(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)

    def preflight_response(self, request_headers: Headers) -> Response:
        if not self.is_allowed_origin(request_headers["origin"]):
            return _refusal()
        return super().preflight_response(request_headers)

    def _is_foreign(self, headers: Headers) -> bool:
        if (origin := headers.get("origin")) is None:  # no browser
            return False
        is_own = origin.partition("://")[2].lower() == headers.get("host", "?").lower()
        return not is_own and not self.is_allowed_origin(origin)


def _refusal() -> Response:
    return error_response(RequestError("This page's origin is not in --allowed-origins.", status=403))
