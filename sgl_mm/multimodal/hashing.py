"""Cache keys. A wrong hit would answer one user about another's picture, so they are wide and complete."""

import secrets

import msgspec
import numpy as np
from blake3 import blake3

# Drawn at start, so that nobody can search offline for two items with one pad value.
_PAD_SECRET = secrets.token_bytes(32)


def digest(*fields: object, content: bytes | memoryview = b"") -> bytes:
    """256 bits. The fields are framed, so that no two different lists give the same bytes."""
    hasher = blake3(msgspec.msgpack.encode(fields))
    hasher.update(content)
    return hasher.digest()


def feature_digest(feature: np.ndarray) -> bytes:
    return digest(feature.shape, feature.dtype.str, content=np.ascontiguousarray(feature).view(np.uint8).data)


def pad_value(item_digest: bytes) -> int:
    """63 keyed bits of a digest, as a negative number: never a token id."""
    return -1 - (int.from_bytes(blake3(item_digest, key=_PAD_SECRET).digest(8)) >> 1)
