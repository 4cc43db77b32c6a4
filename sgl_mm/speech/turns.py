"""Finds where a speaker's turns start and stop in a live stream."""

from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import numpy as np

from sgl_mm.media.spectrogram import SAMPLE_RATE
from sgl_mm.speech.silero import FRAME

_STARTING_FRAMES = 3  # a click is shorter, and must not interrupt a reply
_STAYING_SHARE = 0.7  # of the threshold: so much is enough to go on speaking
_HELD_FRAMES = 30 * SAMPLE_RATE // FRAME  # outside a turn, in case the caller makes one of them


class TurnRules(NamedTuple):
    """Lengths are in samples."""

    threshold: float
    padding: int  # kept from before the speech
    silence: int  # that ends a turn, and is part of it
    longest: float


class Started(NamedTuple):
    sample: int


class Stopped(NamedTuple):
    sample: int


class TurnFinder:
    def __init__(self, speech_probability: Callable[[np.ndarray], float]) -> None:
        self._speech_probability, self.position = speech_probability, 0
        self._unread = np.zeros(0, np.float32)
        self._before: deque[np.ndarray] = deque(maxlen=_HELD_FRAMES)
        self._start: int | None = None
        self._contrary = 0  # frames in a row of speech outside a turn, or of silence within one

    def feed(self, samples: np.ndarray, rules: TurnRules) -> list[Started | np.ndarray | Stopped]:
        """The turns' edges, and their samples between them. The result doesn't depend on how the stream is cut."""
        samples = np.append(self._unread, samples)
        whole = len(samples) - len(samples) % FRAME
        self._unread = samples[whole:].copy()
        found: list[Started | np.ndarray | Stopped] = []
        for frame in samples[:whole].reshape(-1, FRAME):
            self.position += FRAME
            found += self._wait(frame, rules) if self._start is None else self._follow(frame, rules, self._start)
        return found

    def end_turn(self) -> np.ndarray:
        """From outside. Gives the samples that `feed` has held back: the turn's last, or the latest of no turn."""
        held = np.concatenate([*self._before, self._unread])
        self.position += len(self._unread)
        self._before.clear()
        self._unread, self._start, self._contrary = self._unread[:0], None, 0
        return held

    def _wait(self, frame: np.ndarray, rules: TurnRules) -> list[Started | np.ndarray]:
        self._contrary = self._contrary + 1 if self._speech_probability(frame) >= rules.threshold else 0
        self._before.append(frame.copy())
        if self._contrary < _STARTING_FRAMES:
            return []
        kept = int(min(rules.padding + _STARTING_FRAMES * FRAME, rules.longest - FRAME))
        samples = np.concatenate([*islice(reversed(self._before), kept // FRAME + 1)][::-1])[-kept:]
        self._before.clear()
        self._start, self._contrary = self.position - len(samples), 0
        return [Started(self._start), samples]

    def _follow(self, frame: np.ndarray, rules: TurnRules, start: int) -> list[np.ndarray | Stopped]:
        is_silent = self._speech_probability(frame) < rules.threshold * _STAYING_SHARE
        self._contrary = self._contrary + 1 if is_silent else 0
        has_paused = is_silent and self._contrary * FRAME >= rules.silence
        if not has_paused and self.position + FRAME - start <= rules.longest:
            return [frame]
        self._start, self._contrary = None, 0
        return [frame, Stopped(self.position)]
