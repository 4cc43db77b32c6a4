"""A recording's finished pieces, on disk, so that a run that was killed goes on inside it."""

import fcntl
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from blake3 import blake3

from sgl_mm import __version__
from sgl_mm.multimodal.hashing import digest
from sgl_mm.speech.transcript import Segment
from sgl_mm.tokenizer.manager import TokenizerManager


class Journal:
    """A `Ledger`. A line is a checksum and then JSON: a piece's key and its segments. It is also the run's lock."""

    def __init__(self, path: Path, model: bytes, on_advance: Callable[[float], None]) -> None:
        self._path, self._model, self._on_advance = path, model, on_advance
        self._file = path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise OSError("another run is transcribing it") from None
        self._pieces: dict[bytes, list[Segment]] = {}
        self._file.seek(0)
        for line in self._file:
            checksum, _, entry = line.strip().partition(b" ")
            if checksum == _checksum(entry):
                with suppress(ValueError):
                    key, segments = msgspec.json.decode(entry, type=tuple[bytes, list[Segment]])
                    self._pieces[key] = segments

    def find(self, key: bytes) -> list[Segment] | None:
        return self._pieces.get(digest(self._model, key))

    def add(self, key: bytes, segments: list[Segment]) -> None:
        entry = msgspec.json.encode((digest(self._model, key), segments))
        self._file.write(b"\n%b %b" % (_checksum(entry), entry))  # the break comes first: the last line may be torn
        self._file.flush()

    def advance(self, seconds: float) -> None:
        self._on_advance(seconds)

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

    def close(self) -> None:
        with self._file:
            if not self._file.tell():
                self.remove()


def model_key(manager: TokenizerManager) -> bytes:
    """All about the model that changes a transcript. Weights that were replaced in their folder count as another."""
    args, checkpoint = manager.args, manager.checkpoint
    files = sorted({*checkpoint.weight_files(), *checkpoint.folder.glob("*.json"), *checkpoint.folder.glob("*.jinja")})
    stamps = [(bytes(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()]
    return digest(__version__, stamps, args.dtype, args.quantization)


def _checksum(entry: bytes) -> bytes:
    return blake3(entry).hexdigest(8).encode()
