"""A cache with a byte budget, whose entries can be pinned while they are in use."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

Value = TypeVar("Value")


@dataclass(slots=True)
class _Entry(Generic[Value]):
    value: Value
    nbytes: int
    pins: int


class PinnedLRU(Generic[Value]):
    """Evicts the least recently used of what is not pinned. Only pinned entries can take it past its budget."""

    def __init__(self, budget: int, on_evict: Callable[[bytes], None] = lambda key: None) -> None:
        self.budget = budget
        self.nbytes = self.pinned_bytes = 0
        self._on_evict = on_evict
        self._entries: dict[bytes, _Entry[Value]] = {}
        self._unpinned: OrderedDict[bytes, None] = OrderedDict()

    def __contains__(self, key: bytes) -> bool:
        return key in self._entries

    def add_pinned(self, key: bytes, value: Value, nbytes: int) -> None:
        self._entries[key] = _Entry(value, nbytes, pins=1)
        self.nbytes += nbytes
        self.pinned_bytes += nbytes
        self._evict_down_to(self.budget)

    def add(self, key: bytes, value: Value, nbytes: int) -> None:
        """Does nothing if the key is there."""
        if key not in self:
            self.add_pinned(key, value, nbytes)
            self.unpin(key)

    def remove_pinned(self, key: bytes) -> None:
        """Undo `add_pinned`, for an entry that nobody else holds."""
        entry = self._entries.pop(key)
        assert entry.pins == 1
        self.nbytes -= entry.nbytes
        self.pinned_bytes -= entry.nbytes

    def pin(self, key: bytes) -> Value:
        entry = self._entries[key]
        if not entry.pins:
            del self._unpinned[key]
            self.pinned_bytes += entry.nbytes
        entry.pins += 1
        return entry.value

    def unpin(self, key: bytes) -> None:
        entry = self._entries[key]
        entry.pins -= 1
        if not entry.pins:
            self._unpinned[key] = None
            self.pinned_bytes -= entry.nbytes
            self._evict_down_to(self.budget)

    def get(self, key: bytes) -> Value:
        self.touch(key)
        return self._entries[key].value

    def touch(self, key: bytes) -> None:
        if key in self._unpinned:
            self._unpinned.move_to_end(key)

    def discard(self, key: bytes) -> None:
        """Evict it now, unless it is pinned."""
        if key in self._unpinned:
            self._unpinned.move_to_end(key, last=False)
            self._evict_oldest()

    def flush(self) -> None:
        self._evict_down_to(0)

    def _evict_down_to(self, nbytes: int) -> None:
        while self.nbytes > nbytes and self._unpinned:
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        key, _ = self._unpinned.popitem(last=False)
        self.nbytes -= self._entries.pop(key).nbytes
        self._on_evict(key)
