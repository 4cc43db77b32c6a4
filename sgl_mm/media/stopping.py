"""Ends a worker thread's decoding once nobody waits for it."""

import threading


class Unwanted(Exception):
    """Every request that asked for the file has left."""


def check_wanted(stop: threading.Event | None) -> None:
    if stop and stop.is_set():
        raise Unwanted
