"""Cuts a recording at its pauses into pieces that a model can take, and leaves out the silence between them."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass

import numpy as np

from sgl_mm.media.spectrogram import HOP, SAMPLE_RATE

FRAMES_PER_SECOND = SAMPLE_RATE // HOP
# A frame has sound if it is this far above the quietest ones. The two bounds, in dB of full scale, keep dither
# from counting as sound, and keep speech over loud noise or music from counting as silence.
_ABOVE_FLOOR_DB, _ALWAYS_SILENT_DB, _ALWAYS_SOUND_DB = 8, -70, -38
# The rest are frames.
_MARGIN = 20  # of silence, kept beside sound
_SKIPPED_SILENCE = 100  # at a piece's start, from this long on: Whisper's first timestamp is at most 1 s
_CUTTING_SILENCE = 300  # models stop or invent at a pause as long as this
_PAUSE = 15
_SHORTEST_WORD, _LONGEST_WORD = 5, 150


@dataclass(frozen=True)
class SpeechPiece:
    samples: np.ndarray
    first_frame: int  # in the recording
    has_sound: np.ndarray  # for each frame
    is_whole: bool = False  # the recording is no longer than one piece

    @property
    def start(self) -> float:
        return self.first_frame / FRAMES_PER_SECOND

    @property
    def end(self) -> float:
        return self.start + len(self.samples) / SAMPLE_RATE

    def sound_seconds(self, start: float = 0, end: float = np.inf) -> float:
        return len(self._sound_frames(start, end)) / FRAMES_PER_SECOND

    def without_silence(self, start: float, end: float) -> tuple[float, float]:
        """A span, less the silence at its ends."""
        return self._span(self._sound_frames(start, end), start, end)

    def spoken_part(self, start: float, end: float, *, ends_phrase: bool) -> tuple[float, float]:
        """Where in its aligned span a word is spoken.

        A span may take in a pause and the edge of another word: after a word that ends a phrase, else before it.
        """
        frames = self._sound_frames(start, end)
        bursts = np.split(frames, np.flatnonzero(np.diff(frames) > _PAUSE) + 1)
        longest = max(bursts, key=len)
        if ends_phrase:
            return self._span(longest[:_LONGEST_WORD], start, end)
        return self._span((bursts[-1] if len(bursts[-1]) >= _SHORTEST_WORD else longest)[-_LONGEST_WORD:], start, end)

    def rest_after(self, time: float) -> "SpeechPiece":
        """From the quietest moment near `time`, since a model's timestamps are rough."""
        first = max(1, self._frame(time) - _MARGIN)
        cut = first + int(_smoothed(_power(self.samples), 5)[first : first + 2 * _MARGIN].argmin())
        cut += _silence_to_skip(self.has_sound[cut:])
        return SpeechPiece(self.samples[cut * HOP :], self.first_frame + cut, self.has_sound[cut:])

    def _frame(self, time: float) -> int:
        return round(min(max(time * FRAMES_PER_SECOND - self.first_frame, 0), len(self.has_sound)))

    def _sound_frames(self, start: float, end: float) -> np.ndarray:
        return self._frame(start) + np.flatnonzero(self.has_sound[self._frame(start) : self._frame(end)])

    def _span(self, frames: np.ndarray, start: float, end: float) -> tuple[float, float]:
        if not len(frames):
            return start, end
        first, last = (self.start + int(frame) / FRAMES_PER_SECOND for frame in (frames[0], frames[-1] + 1))
        return max(first, start), min(last, end)


def cut_at_pauses(blocks: Iterable[np.ndarray], max_seconds: float) -> Generator[SpeechPiece, None, None]:
    """Holds little more than one piece at a time. Pieces don't overlap, and only silence lies between them."""
    blocks, limit = iter(blocks), int(max_seconds * FRAMES_PER_SECOND)
    held, first_frame, fits_one = np.zeros(0, np.float32), 0, None
    while True:
        parts, size = [held], len(held)
        while size <= limit * HOP and (block := next(blocks, None)) is not None:
            parts.append(block)
            size += len(block)
        if not size:
            return
        held, is_last = np.concatenate(parts), size <= limit * HOP
        fits_one = is_last if fits_one is None else fits_one
        power = _power(held[: limit * HOP])
        has_sound = _find_sound(power)
        if not has_sound.any():
            cut = len(power) if is_last else limit - _MARGIN
        elif not (cut := _silence_to_skip(has_sound)):
            cut = _choose_cut(power, has_sound, is_last)
            yield SpeechPiece(held[: cut * HOP].copy(), first_frame, has_sound[:cut], fits_one)
        held, first_frame = held[cut * HOP :], first_frame + cut


def _power(samples: np.ndarray) -> np.ndarray:
    """Of each frame, without any constant offset."""
    return np.pad(samples, (0, -len(samples) % HOP), "edge").reshape(-1, HOP).var(axis=1, dtype=np.float64)


def _smoothed(values: np.ndarray, frames: int) -> np.ndarray:
    return np.convolve(np.pad(values, frames // 2, "edge"), np.full(frames, 1 / frames), "valid")


def _find_sound(power: np.ndarray) -> np.ndarray:
    level = 10 * np.log10(_smoothed(power, 5) + 1e-12)
    return level > np.clip(np.percentile(level, 5) + _ABOVE_FLOOR_DB, _ALWAYS_SILENT_DB, _ALWAYS_SOUND_DB)


def _silence_to_skip(has_sound: np.ndarray) -> int:
    lead = int(has_sound.argmax())
    return lead - _MARGIN if lead >= _SKIPPED_SILENCE else 0


def _choose_cut(power: np.ndarray, has_sound: np.ndarray, is_last: bool) -> int:
    edges = np.flatnonzero(np.diff(has_sound, prepend=True, append=True))
    pauses = [(int(start), int(stop)) for start, stop in edges.reshape(-1, 2) if start > 0]
    for start, stop in pauses:
        if stop - start >= _CUTTING_SILENCE:
            return start + 2 * _MARGIN
    if is_last:
        return len(power)
    # The longest pause in the second half is the likeliest end of a sentence.
    half = len(power) // 2
    late = [(stop - start, (start + stop) // 2) for start, stop in pauses if start >= half and stop - start >= _PAUSE]
    return max(late)[1] if late else half + int(_smoothed(power, _PAUSE)[half:].argmin())
