"""Keeps page faults and TLB misses out of the kernels."""

import contextlib
import ctypes
import mmap

import torch
from torch import Tensor

_ARENA_BLOCK_BYTES = 64 << 20
_ALIGNMENT = 64
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class WeightArena:
    """Lays weights end to end on huge pages. A block is unmapped when its last tensor goes."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, nbytes: int) -> Tensor:
        size = nbytes + -nbytes % _ALIGNMENT
        if size > len(self._free):
            block = mmap.mmap(-1, max(size, _ARENA_BLOCK_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and they can be off
                block.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(block, dtype=torch.uint8)
        place, self._free = self._free[:nbytes], self._free[size:]
        return place


def keep_freed_memory() -> None:
    """Make glibc reuse activations' memory. By default it unmaps large blocks, and each op faults them in again."""
    with contextlib.suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
