"""Chooses a request's replica: the one that has its media or prefix, unless that one is overloaded."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from sgl_mm.replicas.keys import MEDIUM_WEIGHT, Key

OVERLOAD_FACTOR, OVERLOAD_SLACK = 1.5, 8  # a replica is overloaded at factor * the least load + slack
COMMON_USES = 8  # text that more requests than this began with is a system prompt, which every replica should have
REMEMBERED_KEYS = 200_000
_MOST_LEAD = 4


@dataclass(slots=True)
class _Seen:
    replicas: set[str] = field(default_factory=set)
    uses: int = 0


class Affinity:
    def __init__(self) -> None:
        self._seen: OrderedDict[bytes, _Seen] = OrderedDict()
        # How many more new requests each has had than the others. A hash of the keys would divide them unevenly.
        self._lead: Counter[str] = Counter()

    def choose(self, keys: Sequence[Key], loads: Mapping[str, int]) -> str:
        """`loads` has the open requests of each replica that may be chosen."""
        limit = OVERLOAD_FACTOR * min(loads.values()) + OVERLOAD_SLACK
        allowed = {name: load for name, load in loads.items() if load < limit}
        holder = self._holder(keys, allowed)
        chosen = holder or min(allowed, key=lambda name: (allowed[name] + self._lead[name], self._lead[name]))
        if not holder or any(key.is_medium and key.digest not in self._seen for key in keys):
            self._count_new_request(chosen, allowed)
        for key in keys:
            seen = self._seen.setdefault(key.digest, _Seen())
            seen.replicas.add(chosen)
            seen.uses += 1
            self._seen.move_to_end(key.digest)
        while len(self._seen) > REMEMBERED_KEYS:
            self._seen.popitem(last=False)
        return chosen

    def _holder(self, keys: Sequence[Key], loads: Mapping[str, int]) -> str | None:
        held: Counter[str] = Counter()
        total = 0
        for key in keys:
            seen = self._seen.get(key.digest) or _Seen()
            if key.is_medium or seen.uses < COMMON_USES:
                total += key.weight
                held.update(dict.fromkeys(seen.replicas & loads.keys(), key.weight))
        best = max(held, key=lambda name: (held[name], -loads[name]), default=None)
        return best if best and held[best] >= min(total / 4, MEDIUM_WEIGHT) else None

    def _count_new_request(self, chosen: str, names: Collection[str]) -> None:
        self._lead[chosen] += 1
        least = min(self._lead[name] for name in names)
        self._lead = Counter({name: min(self._lead[name] - least, _MOST_LEAD) for name in names})
