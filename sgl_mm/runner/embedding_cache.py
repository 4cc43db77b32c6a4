"""Encoders' outputs on a device, and beyond a budget in host memory. What to keep is the scheduler's business."""

from collections import OrderedDict
from collections.abc import Iterator, MutableMapping

import torch
from torch import Tensor

from sgl_mm.backends.transfer import download, upload


class SpillingCache(MutableMapping[bytes, Tensor]):
    """Both copies are queued behind the device's work, and neither is waited for."""

    def __init__(self, device: torch.device, device_bytes: int) -> None:
        self._device, self._room = device, device_bytes
        self.resident: OrderedDict[bytes, Tensor] = OrderedDict()  # least recently used first
        self.spilled: dict[bytes, Tensor] = {}

    def __getitem__(self, digest: bytes) -> Tensor:
        if digest in self.spilled:
            self[digest] = upload(self.spilled[digest], self._device)
        self.resident.move_to_end(digest)
        return self.resident[digest]

    def __setitem__(self, digest: bytes, rows: Tensor) -> None:
        if digest in self:
            del self[digest]
        while self._room < rows.nbytes and self.resident:
            oldest, its_rows = next(iter(self.resident.items()))
            self.spilled[oldest] = download(its_rows)
            self._room += self.resident.pop(oldest).nbytes
        self.resident[digest] = rows
        self._room -= rows.nbytes

    def __delitem__(self, digest: bytes) -> None:
        if self.spilled.pop(digest, None) is None:
            self._room += self.resident.pop(digest).nbytes

    def __contains__(self, digest: object) -> bool:
        return digest in self.resident or digest in self.spilled

    def __iter__(self) -> Iterator[bytes]:
        return iter([*self.resident, *self.spilled])

    def __len__(self) -> int:
        return len(self.resident) + len(self.spilled)
