"""Where programs run: a server, or an `sgl_mm.Engine`."""

import json
import ssl
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import httpx2

CONNECT_SECONDS = 30  # a reply has no limit: a long video can take minutes


class Backend(Protocol):
    def request(self, path: str, body: Mapping[str, Any]) -> Any:
        """The reply, or an iterator of its frames if the body asks for a stream."""

    def upload(self, data: bytes) -> str:
        """A URL that stands for the file, for as long as it is kept."""

    def flush_cache(self) -> None: ...

    def get_server_info(self) -> dict[str, Any]: ...


class ServerError(RuntimeError):
    """The server refused a call, or could not be reached. In the latter case `status` is None."""

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class RuntimeEndpoint:
    """`verify` is a file of certificates. `chat_template_name` is ignored: the server has the template."""

    def __init__(
        self,
        base_url: str,
        api_key: str | None = None,
        verify: str | None = None,
        chat_template_name: str | None = None,
    ) -> None:
        self.base_url = base_url.rstrip("/").removesuffix("/v1")
        self._http = httpx2.Client(
            base_url=self.base_url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            verify=ssl.create_default_context(cafile=verify) if verify else True,
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None),
        )
        weakref.finalize(self, self._http.close)
        self.model_info: dict[str, Any] = self._json("GET", "/get_model_info")

    def request(self, path: str, body: Mapping[str, Any]) -> Any:
        return self._events(path, body) if body.get("stream") else self._json("POST", path, json=body)

    def upload(self, data: bytes) -> str:
        return self._json("POST", "/media", content=data)["url"]

    def flush_cache(self) -> None:
        with self._open("POST", "/flush_cache"):
            pass

    def get_server_info(self) -> dict[str, Any]:
        return self._json("GET", "/get_server_info")

    def get_model_name(self) -> str:
        return self.model_info["model_path"]

    def _json(self, method: str, path: str, **content: Any) -> Any:
        with self._open(method, path, **content) as response:
            return json.loads(response.read())

    def _events(self, path: str, body: Mapping[str, Any]) -> Iterator[Any]:
        with self._open("POST", path, json=body) as response:
            for line in response.iter_lines():
                if line == "data: [DONE]":
                    return
                if line.startswith("data:"):
                    if "error" in (frame := json.loads(line.removeprefix("data:"))):
                        raise ServerError(frame["error"]["message"], response.status_code, frame["error"].get("code"))
                    yield frame
        raise ServerError(f"The stream from {self.base_url} was cut off.")

    @contextmanager
    def _open(self, method: str, path: str, **content: Any) -> Iterator[httpx2.Response]:
        try:
            with self._http.stream(method, path, **content) as response:
                if response.status_code != 200:
                    raise _refusal(response)
                yield response
        except httpx2.TransportError as error:
            raise ServerError(f"No answer from {self.base_url}: {error or type(error).__name__}") from error


def _refusal(response: httpx2.Response) -> ServerError:
    text = response.read().decode(errors="replace")
    try:
        error = json.loads(text)["error"]
        return ServerError(error["message"], response.status_code, error.get("code"))
    except (ValueError, KeyError, TypeError):  # a proxy's page
        return ServerError(f"Status {response.status_code}: {text[:500]}", response.status_code)


_default: Backend | None = None


def set_default_backend(backend: Backend) -> None:
    global _default
    _default = backend


def chosen_backend(backend: Backend | None) -> Backend:
    if (chosen := backend or _default) is None:
        raise RuntimeError('There is no back end. Call set_default_backend(RuntimeEndpoint("http://127.0.0.1:30000")).')
    return chosen


def flush_cache(backend: Backend | None = None) -> None:
    chosen_backend(backend).flush_cache()


def get_server_info(backend: Backend | None = None) -> dict[str, Any]:
    return chosen_backend(backend).get_server_info()
