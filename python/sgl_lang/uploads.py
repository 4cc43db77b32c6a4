"""Sends each file to a back end once, and again if the back end has dropped it."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from sgl_lang.backend import Backend
from sgl_lang.media import File

T = TypeVar("T")
UrlOf = Callable[[File], str]
REMEMBERED_FILES = 65536


@dataclass
class _Upload:
    url: str | None = None
    number: int = 0  # of times that it was sent
    sending: threading.Lock = field(default_factory=threading.Lock)


_uploads: weakref.WeakKeyDictionary[Backend, OrderedDict[bytes, _Upload]] = weakref.WeakKeyDictionary()
_looking_up = threading.Lock()


def with_media(backend: Backend, call: Callable[[UrlOf], T]) -> T:
    """`call` gets a function that names a file. If a file won't stay on the server, it goes inside the request."""
    stale: dict[File, int] = {}

    def url_of(file: File) -> str:
        upload = _upload_of(backend, file)
        with upload.sending:  # of forks that miss the same file, only the first sends it
            if upload.url is None or upload.number == stale.get(file):
                upload.url, upload.number = backend.upload(file.data), upload.number + 1
            used[file] = upload.number
            return upload.url

    for _ in range(2):
        used: dict[File, int] = {}
        try:
            return call(url_of)
        except Exception as error:
            if getattr(error, "code", None) != "media_not_found":
                raise
        stale = used
    return call(File.as_url)


def _upload_of(backend: Backend, file: File) -> _Upload:
    with _looking_up:
        known = _uploads.setdefault(backend, OrderedDict())
        upload = known.setdefault(file.digest, _Upload())
        known.move_to_end(file.digest)
        if len(known) > REMEMBERED_FILES:
            known.popitem(last=False)
        return upload
