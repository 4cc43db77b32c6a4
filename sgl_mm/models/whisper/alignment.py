"""Times for words, from where the decoder looked in the audio as it read them."""

import string
import unicodedata
from collections.abc import Sequence

import numpy as np

UNSPACED_LANGUAGES = frozenset(("zh", "yue", "ja", "th", "lo", "my"))
_MEDIAN_WIDTH = 7


def token_starts(scores: np.ndarray) -> np.ndarray:
    """The audio position at which each token starts, from attention scores of [heads, tokens, positions]."""
    weights = scores.astype(np.float32)
    weights = np.exp(weights - weights.max(axis=2, keepdims=True))
    weights /= weights.sum(axis=2, keepdims=True)
    # Some positions draw attention from all tokens, so compare the tokens at each position.
    weights = (weights - weights.mean(axis=1, keepdims=True)) / (weights.std(axis=1, keepdims=True) + 1e-12)
    return _best_path(sum(map(_median_filter, weights), np.zeros(weights.shape[1:])) / len(weights))


def _median_filter(rows: np.ndarray) -> np.ndarray:
    margin = _MEDIAN_WIDTH // 2
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(rows, ((0, 0), (margin, margin)), "edge"), _MEDIAN_WIDTH, 1
    )
    return np.sort(windows)[..., margin]


def _best_path(gain: np.ndarray) -> np.ndarray:
    """Dynamic time warping: the column at which the best monotonic path from corner to corner enters each row."""
    columns = np.arange(gain.shape[1])
    best, entries, diagonals = np.cumsum(gain[0]), [], []
    for row in gain[1:]:
        from_left = np.concatenate([[-np.inf], best[:-1]])
        totals = np.cumsum(row)
        # The best path to a cell enters the row somewhere before it, and then runs along it.
        on_entry = np.maximum(best, from_left) - (totals - row)
        leading = np.maximum.accumulate(on_entry)
        entries.append(np.maximum.accumulate(np.where(on_entry == leading, columns, 0)))
        diagonals.append(from_left > best)
        best = leading + totals
    starts, column = np.zeros(len(gain), np.int64), columns[-1]
    for index in range(len(gain) - 1, 0, -1):
        starts[index] = entries[index - 1][column]
        column = starts[index] - diagonals[index - 1][starts[index]]
    return starts


def group_into_words(tokens: Sequence[bytes], *, unspaced: bool) -> list[tuple[str, int]]:
    """Each word with its punctuation and leading space, and how many tokens it has."""
    words: list[tuple[str, int]] = []
    pending, count = b"", 0
    for index, data in enumerate(tokens):
        pending, count = pending + data, count + 1
        text = pending.decode(errors="replace")
        if text.endswith("\ufffd") and index + 1 < len(tokens):  # part of a character
            continue
        starts_word = text.startswith(" ") or (unspaced and not is_punctuation(text))
        if words and (not starts_word or not words[-1][0].strip()):
            before, used = words.pop()
            text, count = before + text, used + count
        words.append((text, count))
        pending, count = b"", 0
    return words


def is_punctuation(text: str) -> bool:
    return all(character in string.punctuation or unicodedata.category(character)[0] == "P" for character in text)
