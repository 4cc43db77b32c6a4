"""Times a block's work on a device, without waiting for the device."""

import time
from typing import Any, Self

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[Any] = []

    def __enter__(self) -> Self:
        self._mark()
        return self

    def __exit__(self, *_: object) -> None:
        self._mark()

    def seconds(self) -> float:
        """Once the work is done."""
        start, stop = self._marks
        return start.elapsed_time(stop) / 1000 if self._on_gpu else stop - start

    def _mark(self) -> None:
        if self._on_gpu:
            self._marks.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
        else:
            self._marks.append(time.perf_counter())
