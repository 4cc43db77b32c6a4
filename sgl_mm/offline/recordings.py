"""Finds recordings, and names and writes the files beside them."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import av

from sgl_mm.errors import RequestError
from sgl_mm.media.container import open_container

_SOUND = "aac ac3 aif aiff amr au caf eac3 flac m4a m4b mka mp2 mp3 oga ogg opus w64 wav weba wma wv"
_VIDEO = "3gp asf avi flv m2ts m4v mkv mov mp4 mpeg mpg mts ogv webm wmv"
SUFFIXES = frozenset("." + suffix for suffix in f"{_SOUND} {_VIDEO}".split())


@dataclass(frozen=True)
class Recording:
    source: Path
    target: Path

    def hidden(self, suffix: str) -> Path:
        return self.target.with_name(f".{self.target.name}.{suffix}")

    def stated_seconds(self) -> float:
        """By the header, which may not say: 0 then. It is only for showing progress."""
        with suppress(OSError, RequestError), self.open() as file, open_container(file, "audio") as container:
            return max(container.duration or 0, 0) / av.time_base
        return 0

    def open(self) -> IO[bytes]:
        if self.source.exists() and not self.source.is_file():  # opening a pipe would wait for ever
            raise OSError("it is not a plain file")
        return self.source.open("rb")

    def write(self, content: bytes, *, overwrite: bool) -> None:
        """The target appears whole or not at all."""
        draft = self.hidden("part")
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if not overwrite and os.path.lexists(self.target):
                raise OSError(f"{self.target} has appeared meanwhile, and only --overwrite replaces it")
            draft.replace(self.target)
        finally:
            draft.unlink(missing_ok=True)


def find_recordings(paths: Sequence[Path], extension: str) -> list[Recording]:
    """A folder gives its sound and video files at any depth. A file that is named is taken whatever its suffix."""
    folders: dict[str, dict[str, Path]] = defaultdict(dict)
    for path in paths:
        for source in _walk(path) if path.is_dir() else [path]:
            folders[os.path.realpath(source.parent)].setdefault(source.name, source)
    return [recording for folder, sources in folders.items() for recording in _name(Path(folder), sources, extension)]


def _name(folder: Path, sources: dict[str, Path], extension: str) -> Iterator[Recording]:
    """talk.mp3 gets talk.srt, which players look for, or talk.mp3.srt if a neighbour has a claim on that.

    Neighbours count whether or not they were asked for, so that the names are the same in every run.
    """
    names = set(sources)
    with suppress(OSError):
        names.update(entry.name for entry in folder.iterdir() if _is_recording(entry.name))
    claims = Counter(claim.casefold() for name in names for claim in {name, Path(name).stem})
    for name, source in sources.items():
        is_free = claims[source.stem.casefold()] == 1 and not claims[f"{source.stem}.{extension}".casefold()]
        yield Recording(source, source.with_name(f"{source.stem if is_free else name}.{extension}"))


def _walk(top: Path) -> Iterator[Path]:
    unreadable: list[OSError] = []
    for folder, subfolders, names in os.walk(top, onerror=unreadable.append):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (Path(folder, name) for name in sorted(names) if _is_recording(name))
    yield from (Path(error.filename) for error in unreadable if Path(error.filename).name)  # to be reported as failed


def _is_recording(name: str) -> bool:
    return not name.startswith(".") and Path(name).suffix.lower() in SUFFIXES
