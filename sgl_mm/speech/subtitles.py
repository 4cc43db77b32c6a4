"""Cuts a transcript into cues that can be read, and writes SRT and WebVTT."""

import html
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sgl_mm.speech.transcript import Segment, Word

_SENTENCE_ENDS, _CLAUSE_ENDS = tuple(".?!\u3002\uff1f\uff01"), tuple(",;:\u3001\uff0c")
_BREAKING_PAUSE = 1.0  # seconds
_SHORTEST_SHOWING = 1.0


@dataclass(frozen=True)
class CueLimits:
    line_width: int
    line_count: int
    seconds: float


@dataclass(frozen=True)
class Cue:
    start: float
    end: float
    lines: list[str]


def make_cues(segments: Sequence[Segment], limits: CueLimits) -> list[Cue]:
    """A segment without word times is one cue, however many lines it takes."""
    words = [word for s in segments for word in s.words or [Word(s.text, s.start, s.end)] if word.text.strip()]
    groups, cues, shown_until = list(_group(words, limits)), [], 0.0
    for index, group in enumerate(groups):
        start = max(group[0].start, shown_until)
        following = groups[index + 1][0].start if index + 1 < len(groups) else group[-1].end
        end = max(group[-1].end, min(start + _SHORTEST_SHOWING, following), start + 0.01)
        shown_until = min(end, start + limits.seconds)
        cues.append(Cue(start, shown_until, _balanced_lines(_text(group), limits.line_width)))
    return cues


def to_srt(cues: Sequence[Cue]) -> str:
    blocks = ([str(n), f"{_clock(c.start, ',')} --> {_clock(c.end, ',')}", *c.lines] for n, c in enumerate(cues, 1))
    return "".join("\n".join(block) + "\n\n" for block in blocks)


def to_vtt(cues: Sequence[Cue], note: str | None = None) -> str:
    blocks = [["WEBVTT"], *([[f"NOTE {note}"]] if note else [])]
    for cue in cues:
        lines = (html.escape(line, quote=False) for line in cue.lines)
        blocks.append([f"{_clock(cue.start, '.')} --> {_clock(cue.end, '.')}", *lines])
    return "".join("\n".join(block) + "\n\n" for block in blocks)


def _group(words: Sequence[Word], limits: CueLimits) -> Iterator[list[Word]]:
    def fits(group: list[Word]) -> bool:
        lines = _wrap(_text(group), limits.line_width)
        return len(lines) <= limits.line_count and group[-1].end - group[0].start <= limits.seconds

    group: list[Word] = []
    for word in words:
        if group and (word.start - group[-1].end >= _BREAKING_PAUSE or _ends_sentence(group, limits)):
            yield group
            group = []
        while group and not fits([*group, word]):
            # Better after a clause than wherever the room ran out.
            ends = [n + 1 for n, w in enumerate(group) if w.text.endswith(_CLAUSE_ENDS + _SENTENCE_ENDS)]
            cut = ends[-1] if ends and 2 * ends[-1] >= len(group) else len(group)
            yield group[:cut]
            group = group[cut:]
        group.append(word)
    if group:
        yield group


def _ends_sentence(group: list[Word], limits: CueLimits) -> bool:
    """A very short one shares its cue with the next, and may only be an abbreviation."""
    text = _text(group)
    return text.rstrip("\"'\u201d").endswith(_SENTENCE_ENDS) and 3 * len(text) >= limits.line_width


def _text(group: Sequence[Word]) -> str:
    return " ".join("".join(word.text for word in group).split())


def _wrap(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_on_hyphens=False)


def _balanced_lines(text: str, width: int) -> list[str]:
    """As few lines as `width` allows, and as even as they can be."""
    lines = _wrap(text, width)
    narrowest = max(len(text) // len(lines), *map(len, text.split())) if " " in text else len(text) // len(lines)
    return next((even for w in range(narrowest, width) if len(even := _wrap(text, w)) == len(lines)), lines)


def _clock(seconds: float, separator: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{separator}{milliseconds % 1000:03}"
