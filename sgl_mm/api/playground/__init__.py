"""A page at / to try the model in. It is static, and calls the same routes as any client."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Response

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {
    "/" if file.name == "index.html" else f"/playground/{file.name}": file
    for file in Path(__file__).with_name("static").iterdir()
    if file.suffix in _MEDIA_TYPES
}
PLAYGROUND_PATHS = frozenset(_FILES)  # they need no key: a browser can't send one with them

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' blob:",
    "media-src blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # so that no string can become markup, even by our own mistake
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def add_playground(app: FastAPI) -> None:
    for path, file in _FILES.items():
        app.add_api_route(path, _responder(file), methods=["GET", "HEAD"], include_in_schema=False)


def _responder(file: Path) -> Callable[[], Awaitable[Response]]:
    content = file.read_bytes()

    async def respond() -> Response:
        return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])

    return respond
