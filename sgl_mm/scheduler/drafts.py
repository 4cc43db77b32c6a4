"""Guesses how a reply goes on, from where its latest tokens stood earlier in the sequence."""

from array import array
from itertools import takewhile

LONGEST_MATCH, SHORTEST_MATCH = 6, 3
FIRST_LENGTH = 2


class NgramDrafter:
    """For one request. A wrong guess costs compute, so guesses grow only while they are right."""

    def __init__(self) -> None:
        self._ids = bytearray()  # searched at the speed of memory, with no index to keep
        self._length = FIRST_LENGTH

    def draft(self, cache_ids: list[int], most: int) -> list[int]:
        """`cache_ids` must only have grown since the last call."""
        new = array("q", cache_ids[len(self._ids) // 8 :])
        self._ids += new
        self._length = min(self._length, max(most, FIRST_LENGTH))
        for size in range(min(LONGEST_MATCH, len(cache_ids) - 1), SHORTEST_MATCH - 1, -1):
            if (start := self._latest_earlier(size)) is not None:
                # A match that overlaps the end is a loop, which goes on repeating.
                following = cache_ids[start + size : start + size + self._length] * self._length
                return list(takewhile(lambda token: token >= 0, following[: min(self._length, most)]))
        return []

    def learn(self, drafted: int, accepted: int) -> None:
        self._length = 2 * self._length if accepted == drafted else max(accepted + 1, self._length // 2)

    def _latest_earlier(self, size: int) -> int | None:
        tail, end = self._ids[-8 * size :], len(self._ids) - 8
        while (at := self._ids.rfind(tail, 0, end)) >= 0:
            if at % 8 == 0:
                return at // 8
            end = at + len(tail) - 1
        return None
