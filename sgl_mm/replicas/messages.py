"""What the ingress sends to a replica. Both sides' messages are ASGI's."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.types import Message, Scope

from sgl_mm.replicas.keys import Key

_PORTABLE = (
    *("type", "asgi", "http_version", "method", "scheme", "path", "raw_path", "root_path", "query_string"),
    *("headers", "client", "server", "subprotocols", "extensions"),
)


@dataclass(frozen=True)
class Route:
    """For the router, which finds it among a call's arguments."""

    keys: Sequence[Key] = ()
    failed: frozenset[str] = frozenset()  # replicas that this request has tried
    pinned: str = ""  # the replica that has the call which this one continues


@dataclass(frozen=True)
class Call:
    scope: Scope
    first: Message  # the whole body, or the first of the messages that `Replica.feed` gets
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


def portable(scope: Scope) -> Scope:
    """Without the server's own objects."""
    return {name: scope[name] for name in _PORTABLE if name in scope}
