"""OpenAI's batch files. The output is also the record of what is done, so there is nothing to get out of step."""

import fcntl
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
from blake3 import blake3

from sgl_mm.errors import StartupError

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class _Request(msgspec.Struct):
    custom_id: str
    url: Literal[
        "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/encode", "/generate"
    ]
    body: dict[str, Any]
    method: Literal["POST"] = "POST"


class _Named(msgspec.Struct):
    custom_id: str | None = None


class _Written(msgspec.Struct):
    id: str
    custom_id: str | None
    error: dict[str, Any] | None


@dataclass(frozen=True)
class Line:
    id: str  # from its content, so that it survives lines being added above it
    number: int
    custom_id: str | None
    request: _Request | None
    problem: str | None = None


def read_lines(path: Path) -> Iterator[Line]:
    copies, names = Counter[str](), set()
    with path.open("rb") as file:
        for number, raw in enumerate(file, 1):
            if not (text := raw.removeprefix(_BYTE_ORDER_MARK).strip()):
                continue
            content = blake3(text).hexdigest(16)
            line_id = f"batch_req_{content}_{copies[content]}"
            copies[content] += 1
            custom_id = None
            try:
                custom_id = msgspec.json.decode(text, type=_Named).custom_id
                request = msgspec.json.decode(text, type=_Request)
                if custom_id in names:
                    raise ValueError(f"an earlier line has the custom_id {custom_id!r}")
                if request.body.get("stream"):
                    raise ValueError("a batch can't stream")
            except (ValueError, RecursionError) as error:
                yield Line(line_id, number, custom_id, None, str(error))
            else:
                names.add(custom_id)
                yield Line(line_id, number, custom_id, request)


class Results:
    """The output file, open for appending. `done` says for each row in it whether it succeeded."""

    def __init__(self, path: Path, wanted: set[str]) -> None:
        self._path, self._file = path, path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.done = self._recover(wanted)
        except BlockingIOError:
            raise StartupError(f"Another run is writing to {path}.") from None

    def add(self, line: Line, status: int, body: Any) -> None:
        """`body` is the reply, or OpenAI's form of an error."""
        response = {"status_code": status, "request_id": line.id, "body": body} if line.request else None
        error = None if status == 200 else {**body["error"], "line": line.number}
        row = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        self._file.write(msgspec.json.encode(row) + b"\n")
        self._file.flush()
        self.done[line.id] = error is None

    def close(self) -> None:
        os.fsync(self._file.fileno())
        self._file.close()

    def _recover(self, wanted: set[str]) -> dict[str, bool]:
        """Drops a row that a kill cut short, and the errors of lines that have since been mended or removed."""
        done, stale, size = {}, set(), 0
        self._file.seek(0)
        for number, raw in enumerate(self._file):
            if not raw.endswith(b"\n") and b'{"id":"batch_req_'.startswith(raw[:17]):
                break
            try:
                row = msgspec.json.decode(raw, type=_Written)
            except ValueError:
                row = None
            if row is None or (row.id not in wanted and row.error is None):
                raise StartupError(
                    f"Line {number + 1} of {self._path} answers no line of the input. Name another output."
                )
            if row.id in wanted:
                done[row.id] = row.error is None
            else:
                stale.add(number)
            size += len(raw)
        self._file.truncate(size)
        if stale:
            self._rewrite_without(stale)
        return done

    def _rewrite_without(self, stale: set[int]) -> None:
        draft = self._path.with_name(self._path.name + ".tmp")
        file = draft.open("w+b")
        fcntl.flock(file, fcntl.LOCK_EX)
        self._file.seek(0)
        file.writelines(raw for number, raw in enumerate(self._file) if number not in stale)
        file.flush()
        os.fsync(file.fileno())
        draft.replace(self._path)
        self._file.close()
        self._file = file
