"""The accounts of the KV pool: a slot is free, or one request's own, or in the radix cache."""

from sgl_mm.scheduler.radix_cache import RadixCache, Slots, no_slots
from sgl_mm.scheduler.request import Request


class KVManager:
    def __init__(self, capacity: int, *, reuse_prefixes: bool) -> None:
        self.capacity, self.reuse_prefixes = capacity, reuse_prefixes
        self.tree = RadixCache()
        # Used from the end, so freed slots go out before fresh ones and the pool's memory grows only as needed.
        self._free = no_slots()
        self._free.extend(range(capacity - 1, -1, -1))

    @property
    def available(self) -> int:
        return len(self._free) + self.tree.evictable

    def reusable_length(self, request: Request) -> int:
        return self.tree.match_length(request.namespace, request.cache_ids, request.logits_from)

    def attach(self, request: Request) -> None:
        """Start a request from its longest cached prefix."""
        request.node, request.slots = self.tree.acquire(request.namespace, request.cache_ids, request.logits_from)
        request.num_confirmed = request.num_scheduled

    def allocate(self, request: Request, count: int) -> None:
        if count > len(self._free):
            self._give_back(self.tree.evict(count - len(self._free)))
        assert 0 < count <= len(self._free), "admission and retraction keep room for every known token"
        request.slots += self._free[: -count - 1 : -1]
        del self._free[-count:]

    def share(self, request: Request) -> None:
        """Put a request's confirmed tokens in the tree. Where it has them already, switch to its copy."""
        start = request.num_shared
        if not self.reuse_prefixes or request.num_confirmed == start:
            return
        assert request.node
        request.node, existing = self.tree.extend(request.node, request.cache_ids, request.slots, request.num_confirmed)
        request.spare_slots += request.slots[start : start + len(existing)]
        request.slots[start : start + len(existing)] = existing
        self.free_spare(request)

    def free_spare(self, request: Request) -> None:
        if request.spare_slots and not request.steps_in_flight:
            self._give_back(request.spare_slots)
            request.spare_slots = no_slots()

    def truncate(self, request: Request, length: int) -> None:
        """Keep the KV of at most `length` tokens."""
        assert request.node and not request.steps_in_flight
        self._give_back(request.slots[max(length, request.num_shared) :])
        del request.slots[length:]
        request.num_confirmed = min(request.num_confirmed, length)
        if length < request.num_shared:
            held, (request.node, _) = request.node, self.tree.acquire(request.namespace, request.cache_ids, length)
            self.tree.release(held)

    def detach(self, request: Request) -> None:
        """Take back all of a request's slots. What it computed stays cached, until the room is needed."""
        self.share(request)
        self.free_spare(request)
        self.truncate(request, request.num_shared)
        assert request.node
        self.tree.release(request.node)
        request.node, request.slots, request.num_confirmed = None, no_slots(), 0

    def flush(self) -> None:
        self._give_back(self.tree.evict(self.tree.evictable))

    def audit_idle(self) -> None:
        nodes = list(self.tree.nodes())
        cached, held = sum(len(node.slots) for node in nodes), sum(node.locks > 0 for node in nodes)
        if held or not (self.capacity - len(self._free) == cached == self.tree.size == self.tree.evictable):
            raise RuntimeError(
                f"KV slots leaked: {len(self._free)} free and {cached} cached of {self.capacity}, {held} nodes held"
            )

    def _give_back(self, slots: Slots) -> None:
        self._free += slots[::-1]
