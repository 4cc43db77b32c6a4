"""What this process may use of the machine. In a container that is less than the machine has."""

import math
import os
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def cpu_quota() -> int:
    quota = _numbers("cpu.max")  # microseconds, of every so many
    return math.ceil(quota[0] / quota[1]) if len(quota) == 2 else os.cpu_count() or 1


def available_memory() -> int:
    """In bytes. The group's own count of used memory includes the page cache, so it is not used."""
    limit = _numbers("memory.max")
    available = psutil.virtual_memory().available
    return min(available, limit[0] - psutil.Process().memory_info().rss) if limit else available


def _numbers(name: str) -> list[int]:
    try:
        return [int(word) for word in (CGROUP / name).read_text().split()]
    except (OSError, ValueError):  # no such group, or "max"
        return []
