"""Moves tensors between the host and a device, without waiting for the device."""

import numpy as np
import torch
from torch import Tensor

HOST = torch.device("cpu")


def upload(x: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Work out indices on the host and send them by this: a plain copy, or indexing by a host tensor, would wait."""
    x = torch.tensor(x) if isinstance(x, np.ndarray) else x
    return x if x.device == device else pinned(x, device).to(device, non_blocking=True)


def upload_into(buffer: Tensor, x: Tensor) -> None:
    """Fills the buffer's start."""
    buffer[: len(x)].copy_(pinned(x, buffer.device), non_blocking=True)


def pinned(x: Tensor, device: torch.device) -> Tensor:
    return x.pin_memory() if device.type == "cuda" and x.is_cpu else x


def download(x: Tensor) -> Tensor:
    """A copy in pinned memory. Read it only after a `Marker` that was set later."""
    return x.to(HOST, non_blocking=True, copy=True)


class Marker:
    """A point in the device's queue of work."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()
